"""Held-out loss, through the same fast paths as training."""

from collections.abc import Callable

from millpond_platform.data.tokens import Tokens
from millpond_platform.runs.evaluation import evaluation_groups
from millpond_train.engine import Engine


def held_out_loss(engine: Engine, tokens: Tokens, check_time: Callable[[], None]) -> float:
    """The mean over the trained tokens."""
    total = 0.0
    for examples in evaluation_groups(tokens):
        total += engine.summed_loss(examples, check_time)
    return total / int(tokens.trained.sum())
