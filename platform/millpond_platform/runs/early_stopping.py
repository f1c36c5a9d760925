"""Ends a run once its held-out loss or reward has stopped improving."""

import math
from collections.abc import Iterable

from millpond_platform.common.text import counted
from millpond_platform.results.events import Evaluated
from millpond_platform.spec.run_options import RunOptions


def plateau(validations: Iterable[Evaluated], settings: RunOptions) -> str | None:
    """Says why training is over, or returns None if it goes on.

    It depends only on the validations, so a resumed run stops where an unbroken one does.
    """
    lowest, improved_at, since = math.inf, 0, 0
    for one in sorted(validations, key=lambda one: one.step):
        if one.loss < lowest - settings.early_stopping_delta:
            lowest, improved_at, since = one.loss, one.step, 0
        elif (since := since + 1) == settings.early_stopping:
            figure = "loss" if one.reward is None else "reward"
            margin = settings.early_stopping_delta
            return (
                f"The held-out {figure} has not improved{f' by {margin:g}' * bool(margin)} in the "
                f"{counted(since, 'validation')} since step {improved_at:,}, so training stopped "
                f"early, at step {one.step:,}."
            )
    return None
