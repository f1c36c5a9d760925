"""A sweep's grid: the values of some numeric settings, and a job for each combination of them."""

import math
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from itertools import product
from typing import Any

from millpond_platform.common.documents import LARGEST_INTEGER
from millpond_platform.common.errors import RecipeError
from millpond_platform.common.messages import Message
from millpond_platform.spec.settings import SETTINGS, Setting

MAX_JOBS = 32
SWEEP_ID_START = re.compile("sweep-[0-9a-f]{4,16}")
SWEEPABLE = {one.key: one for one in SETTINGS.values() if one.type in (int, float)}

Point = dict[str, int | float]  # by the settings' keys
Grid = Mapping[str, Sequence[int | float]]


def points_of(grid: Grid) -> list[Point]:
    """Returns every combination, with the last setting changing fastest."""
    for key, values in grid.items():
        setting = _sweepable(key)
        if not values or not all(map(_is_number, values)):
            raise _refusal(setting, " needs one or more numbers to sweep over.")
        if len(set(values)) < len(values):
            raise _refusal(setting, " has the same value twice. Give each value once.")
    if not grid:
        raise RecipeError("A sweep needs a setting to vary, such as lr.").at("grid")
    if (jobs := math.prod(map(len, grid.values()))) > MAX_JOBS:
        raise RecipeError(
            f"These values make {jobs:,} combinations, and a sweep has at most {MAX_JOBS} jobs. "
            "Give fewer values, or make several sweeps."
        ).at("grid")
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def label_of(point: Mapping[str, int | float]) -> str:
    """Returns text such as `lr=0.0002 batch-size=8`."""
    return " ".join(f"{SWEEPABLE[key].flag[2:]}={value:.15g}" for key, value in point.items())


def _is_number(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and abs(value) <= LARGEST_INTEGER  # which refuses a NaN too


def _sweepable(key: str) -> Setting:
    if setting := SWEEPABLE.get(key):
        return setting
    guesses = get_close_matches(key[:80], SWEEPABLE, 1)
    fix = f"Did you mean {guesses[0]}?" if guesses else f"Choose from: {', '.join(SWEEPABLE)}."
    message = f"{key!r:.80} is not a numeric setting, so it cannot be swept. {fix}"
    raise RecipeError(message).at(f"grid.{key:.80}")


def _refusal(setting: Setting, complaint: str) -> RecipeError:
    return RecipeError(Message(setting.slot, complaint)).at(f"grid.{setting.key}")
