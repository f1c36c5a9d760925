"""`result.json` and `metrics.jsonl`, which are both worked out from the events."""

from collections.abc import Iterable
from typing import Literal

from millpond_platform.contracts.common import Document
from millpond_platform.errors import MillpondError
from millpond_platform.runs.events import Evaluated, Event, Published, Sampled, Started, Stepped
from millpond_platform.runs.execution import Execution
from millpond_platform.runs.plan import Plan

_METRICS = {"step", "loss", "gradient_norm", "learning_rate", "tokens", "seconds"}


class Failure(Document):
    code: str
    message: str

    @classmethod
    def of(cls, error: MillpondError) -> "Failure":
        return cls(code=error.code, message=str(error))


class HeldOutLoss(Document):
    step: int
    loss: float


class Sample(Document):
    prompt: str
    expected: str
    before: str
    after: str


class Result(Document):
    format: Literal["millpond.result.v1"] = "millpond.result.v1"
    status: Literal["succeeded", "failed"]
    error: Failure | None
    steps: int
    planned_steps: int
    baseline_loss: float | None
    final_loss: float | None
    held_out_losses: tuple[HeldOutLoss, ...]
    adapter_sha256: str | None
    plan_sha256: str
    execution: Execution | None
    peak_memory_bytes: int | None
    samples: tuple[Sample, ...]


class History:
    """A run's events over all its attempts, with each step once."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.steps: dict[int, Stepped] = {}
        self.evaluations: dict[int, Evaluated] = {}
        self.samples: dict[int, Sampled] = {}
        self.execution: Execution | None = None
        self.published: Published | None = None
        for event in events:
            match event:
                case Started():
                    self.execution = event.execution
                    self._forget_after(event.from_step)
                case Stepped():
                    self.steps[event.step] = event
                case Evaluated():
                    self.evaluations[event.step] = event
                case Sampled():
                    self.samples[event.step] = event
                case Published():
                    self.published = event

    def metrics(self) -> bytes:
        lines = (step.model_dump_json(include=_METRICS) for step in self.steps.values())
        return "".join(f"{line}\n" for line in lines).encode()

    def until(self, last: int) -> list[Event]:
        """What a run that goes on from that step inherits."""
        kinds = (self.steps, self.evaluations, self.samples)
        return [event for by_step in kinds for step, event in by_step.items() if step <= last]

    def result(self, plan: Plan, error: MillpondError | None) -> Result:
        losses = {step: event.loss for step, event in sorted(self.evaluations.items())}
        return Result(
            status="failed" if error else "succeeded",
            error=Failure.of(error) if error else None,
            steps=max(self.steps, default=0),
            planned_steps=plan.schedule.steps,
            baseline_loss=losses.get(0),
            final_loss=self.published.loss if self.published else None,
            held_out_losses=tuple(HeldOutLoss(step=at, loss=loss) for at, loss in losses.items()),
            adapter_sha256=self.published.adapter_sha256 if self.published else None,
            plan_sha256=plan.sha256,
            execution=self.execution,
            peak_memory_bytes=max((s.peak_memory_bytes for s in self.steps.values()), default=None),
            samples=self._before_and_after(),
        )

    def _forget_after(self, last: int) -> None:
        for by_step in (self.steps, self.evaluations, self.samples):
            for step in [step for step in by_step if step > last]:
                del by_step[step]

    def _before_and_after(self) -> tuple[Sample, ...]:
        if 0 not in self.samples or len(self.samples) < 2:
            return ()
        pairs = zip(self.samples[0].replies, self.samples[max(self.samples)].replies, strict=True)
        return tuple(
            Sample(
                prompt=old.prompt, expected=old.expected, before=old.generated, after=new.generated
            )
            for old, new in pairs
        )
