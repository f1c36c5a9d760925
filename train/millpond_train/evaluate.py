"""Held-out loss, through the same fast paths as training."""

from collections.abc import Callable

import numpy as np

from millpond_platform.data.tokens import Tokens
from millpond_platform.runs.evaluation import evaluation_groups
from millpond_train.engine import Engine


def row_losses(
    engine: Engine, tokens: Tokens, check_time: Callable[[], None]
) -> tuple[tuple[float, int], ...]:
    """Each row's summed loss, and the number of trained tokens that it is over."""
    groups = evaluation_groups(tokens)
    by_example = [loss for examples in groups for loss in engine.losses(examples, check_time)]
    first_examples = tokens.row_starts[:-1]
    losses = np.add.reduceat(by_example, first_examples)
    counts = np.add.reduceat(tokens.trained, tokens.example_starts[first_examples], dtype=np.int64)
    return tuple(zip(losses.tolist(), counts.tolist(), strict=True))
