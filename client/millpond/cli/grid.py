"""Reads flags that give several numbers, and makes the recipe that a sweep's jobs share."""

import re
from collections.abc import Sequence
from typing import Any

from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.settings import Setting

_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})*,0\d\d(,\d{3})*")  # as in 2,048, which is no list


def numbers_in(setting: Setting, text: str, *, sweeps: bool) -> list[int | float]:
    kind = "an integer" if setting.type is int else "a number"
    example = "2e-4" if setting.name == "lr" else "8" if setting.type is int else "0.5"
    fault = f"{setting.flag} is {text!r:.80}. Give {kind} such as {example}"
    if _THOUSANDS.fullmatch(text):
        raise RecipeError(f"{fault}, with no comma in it.")
    if "," in text and not sweeps:
        raise RecipeError(
            f"Only `submit` and `estimate` take several values of {setting.flag}. Give this "
            "command one."
        )
    try:
        return [setting.type(one) for one in text.split(",")]
    except ValueError:
        raise RecipeError(f"{fault}{', or several with commas between' * sweeps}.") from None


def shared_part(recipes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns what all the recipes have alike.

    That leaves out the swept settings, and defaults that follow them, as alpha follows the rank.
    The service fills those in again for each job.
    """
    shared = {}
    for key, value in recipes[0].items():
        values = [recipe.get(key) for recipe in recipes]
        if all(one == value for one in values):
            shared[key] = value
        elif all(isinstance(one, dict) for one in values):
            shared[key] = shared_part([recipe[key] for recipe in recipes])
    return shared
