"""What a training method may ask of the model, and what the training loop asks of a method.

The model gives one output for each trained token: its log-probability, or a row of figures from a
reward model or PPO. Any loss over those outputs has the gradient of `-sum(weight * output)`, where
a weight is `-dloss/doutput`. So a method only chooses weights, and the fast paths never know which
method they serve. A divergence from a teacher needs the whole vocabulary, so it has its own calls.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from millpond_platform.data.tokens import Tokens
from millpond_platform.grading.grades import Grade
from millpond_platform.packing.forest import Example, Floats
from millpond_platform.packing.lessons import Lesson
from millpond_platform.packing.samples import Sample, SampleRequest
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.schedule import AdamParams

# Gives the weights of a row's examples, from its index and their outputs.
WeighRow = Callable[[int, list[Floats]], list[Floats]]


class Engine(Protocol):
    """A model and its optimizer. All workers make the same calls, and get the same results."""

    def forward(self, examples: Sequence[Example]) -> list[Floats]:
        """Returns the outputs of each example's trained tokens, computed without dropout."""

    def forward_backward(
        self, examples: Sequence[Example], weights: Sequence[Floats]
    ) -> list[Floats]:
        """Adds the gradient of `-sum(weight * output)`, and returns the outputs."""

    def forward_rows(self, rows: Sequence[Sequence[Example]]) -> list[list[Floats]]:
        """Returns the outputs that `forward_backward_rows` would, rounded in the same way."""

    def forward_backward_rows(
        self, rows: Sequence[Sequence[Example]], weigh: WeighRow
    ) -> list[list[Floats]]:
        """Does as `forward_backward`, where a row's weights depend on that row's outputs.

        A row that fits one micro-batch needs only one forward pass. `weigh` may be called on any
        one worker, or on all.
        """

    def divergences(self, examples: Sequence[Example], shown: Sequence[Example]) -> list[Floats]:
        """Returns the divergence from the plan's teacher at each trained token.

        The teacher reads `shown`, which has the same trained tokens, after any other prompt.
        """

    def distill(
        self, examples: Sequence[Example], shown: Sequence[Example], weights: Sequence[Floats]
    ) -> list[Floats]:
        """Returns the same, and adds the gradient of `sum(weight * divergence)`."""

    def optim_step(self, adam: AdamParams) -> float:
        """Applies and clears the gradient. Returns its norm before clipping, which may be NaN."""

    def sample(self, requests: Sequence[SampleRequest]) -> list[Sample]:
        """Generates a reply to each request, from the weights as they are now."""

    def as_reference(self) -> AbstractContextManager[None]:
        """Has the weights of step 0 give the outputs, for a plan with a KL term."""


class Row(NamedTuple):
    examples: Sequence[Example]
    # Each example's log-probability under the model at step 0, for a method that has a reference.
    reference: Floats = np.zeros(0)
    lesson: Lesson | None = None  # for a method that teaches itself

    @classmethod
    def of(cls, plan: Plan, tokens: Tokens, row: int) -> "Row":
        lesson = tokens.lesson_of(row) if plan.teaches_itself else None
        return cls(tokens.examples_of([row]), lesson=lesson)


class StepContext(NamedTuple):
    step: int
    adam: AdamParams
    # Grades the replies to the step's rows, which come in groups of one size.
    grade: Callable[[Sequence[Sample]], list[Grade]] = lambda samples: [Grade(None)] * len(samples)
    # Gives the tokens that show SDPO's teacher a reply that succeeded, or feedback.
    advise: Callable[[Sample | str], NDArray[np.int32]] = lambda advice: (
        np.zeros(0, np.int32) if isinstance(advice, str) else advice.tokens
    )


class Metrics(NamedTuple):
    loss: float
    gradient_norm: float
    own: dict[str, float]  # the method's, by their names in `metrics.jsonl`
    tokens: int | None = None  # before sharing, where the rows do not tell


class RowScore(NamedTuple):
    loss: float  # summed over the terms
    terms: int  # its tokens in SFT, and else 1
    credit: float | None = None  # for ranking its replies as the data does, from 0 to 1
    rewards: tuple[float, ...] = ()


class Method(Protocol):
    def step(self, engine: Engine, rows: Sequence[Row], context: StepContext) -> Metrics:
        """Trains on one step's rows."""

    def evaluate(self, engine: Engine, rows: Sequence[Row]) -> list[RowScore]:
        """Scores each held-out row."""


@runtime_checkable
class HasReference(Protocol):
    def log_probs(self, engine: Engine, rows: Sequence[Row]) -> list[Floats]:
        """Returns what becomes each row's `reference`, if the model is at step 0."""
