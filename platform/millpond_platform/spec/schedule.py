"""How many steps a run takes, and the optimizer's parameters at each. Nothing here has state."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from millpond_platform.spec.recipe import Optimizer
from millpond_platform.spec.run_options import OptimizerOptions

_MAX_VALIDATIONS = 10


class AdamParams(NamedTuple):
    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float  # 0 is no clipping


@dataclass(frozen=True)
class Schedule:
    """A run's steps, counted from 1. They cross epoch boundaries, so only the last may be short."""

    rows: int
    optimizer: Optimizer
    options: OptimizerOptions = field(default_factory=OptimizerOptions)

    @property
    def rows_wanted(self) -> int:
        # As a float, 100 x 1.1 is a little over 110.
        return math.ceil(self.rows * Fraction(str(self.optimizer.epochs)))

    @property
    def rows_seen(self) -> int:
        return min(self.rows_wanted, self.optimizer.max_steps * self.optimizer.rows_per_step)

    @property
    def steps(self) -> int:
        return -(-self.rows_seen // self.optimizer.rows_per_step)

    def epochs_at(self, step: int) -> float:
        """Returns how many epochs have been trained once that step is done."""
        return min(step * self.optimizer.rows_per_step, self.rows_seen) / self.rows

    def at(self, step: int) -> AdamParams:
        options = self.options
        return AdamParams(
            learning_rate=self.learning_rate(step),
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            epsilon=options.adam_epsilon,
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm,
        )

    def learning_rate(self, step: int) -> float:
        """Returns the rate after a linear warm-up and then the decay. No step has a rate of 0."""
        peak = self.optimizer.learning_rate
        peak_step = max(1, math.ceil(self.steps * Fraction(str(self.options.warmup_ratio))))
        if step <= peak_step:
            return peak * (step / peak_step)
        left = (self.steps - step + 1) / (self.steps - peak_step + 1)
        decays = {"linear": left, "cosine": math.sin(math.pi / 2 * left) ** 2, "constant": 1}
        return peak * decays[self.options.lr_schedule]

    def epoch_ends(self) -> set[int]:
        """Returns the steps that end an epoch, except the last. Many epochs are thinned out."""
        epochs = range(1, -(-self.rows_seen // self.rows))
        stride = max(1, -(-len(epochs) // _MAX_VALIDATIONS))
        ends = {-(-epoch * self.rows // self.optimizer.rows_per_step) for epoch in epochs[::stride]}
        return ends - {self.steps}
