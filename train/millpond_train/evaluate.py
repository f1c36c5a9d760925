"""Held-out loss, through the same fast paths as training."""

from millpond_platform.data.tokens import Tokens
from millpond_train.engine import Engine

_ROWS_PACKED_TOGETHER = 256


def held_out_loss(engine: Engine, tokens: Tokens) -> float:
    """The mean over the trained tokens."""
    total = 0.0
    for start in range(0, tokens.rows, _ROWS_PACKED_TOGETHER):
        rows = range(start, min(start + _ROWS_PACKED_TOGETHER, tokens.rows))
        total += engine.summed_loss(tokens.examples_of(rows))
    return total / int(tokens.trained.sum())
