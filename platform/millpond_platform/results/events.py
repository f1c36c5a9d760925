"""The events that a worker reports while it trains."""

from typing import Annotated, Literal

from pydantic import Field

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.results.rollouts import Qualification
from millpond_platform.results.scores import Accuracy, Metric
from millpond_platform.results.scoring import ScoredRow
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.flags import omitted_at


class Placed(Document):
    """The workers have their devices. The run's time limit counts from here."""

    type: Literal["placed"] = "placed"


NoteKind = Literal["execution_changed", "save_passed_over", "scoring_reference"]


class Note(Document):
    type: Literal["note"] = "note"
    text: str
    kind: Annotated[NoteKind | None, UNLESS_USED] = None


class Heartbeat(Document):
    """Long work is going on, that has nothing to report yet."""

    type: Literal["pulse"] = "pulse"


class Started(Document):
    """An attempt begins. It does again whatever earlier ones did after `from_step`."""

    type: Literal["started"] = "started"
    from_step: int
    execution: Execution
    base_weight_bytes: int  # held by the first worker


class Stepped(Document):
    type: Literal["step"] = "step"
    step: int
    loss: float
    gradient_norm: float
    learning_rate: float
    tokens: int  # before sharing
    seconds: float
    peak_memory_bytes: int  # on its device, of the worker that has used most
    ended_at: float | None = None  # in seconds since 1970
    # The method's own, by their names in `metrics.jsonl`.
    metrics: Annotated[dict[str, float], UNLESS_USED] = Field(default_factory=dict)


class Evaluated(Document):
    type: Literal["evaluated"] = "evaluated"
    step: int
    loss: float
    seconds: float
    # Each row's summed loss and the terms in that sum, where the step may come to be compared.
    rows: Annotated[tuple[tuple[float, int], ...], UNLESS_USED] = ()
    # For preference data: the share of rows that are ranked rightly, and each reply's reward.
    accuracy: Annotated[Accuracy | None, UNLESS_USED] = None
    rewards: Annotated[tuple[tuple[float, ...], ...], UNLESS_USED] = ()
    credits: Annotated[tuple[float, ...], UNLESS_USED] = ()  # whose mean is the accuracy
    # For a method that samples. It has no held-out loss, so the losses are minus the rewards.
    reward: float | None = omitted_at(None)


class Reply(Document):
    prompt: str
    expected: str
    generated: str
    passed: Annotated[dict[Metric, bool], UNLESS_USED] = Field(default_factory=dict)
    is_cut: bool | None = None  # it ran out of room; None in events from before that was kept
    reward: float | None = omitted_at(None)
    reward_parts: Annotated[dict[str, float], UNLESS_USED] = Field(default_factory=dict)
    grader_error: str | None = omitted_at(None)


class Sampled(Document):
    type: Literal["sampled"] = "sampled"
    step: int
    replies: tuple[Reply, ...]

    @property
    def reward(self) -> float | None:
        """Returns the mean of the rewards that the graders gave, if they gave any."""
        rewards = [reply.reward for reply in self.replies if reply.reward is not None]
        return sum(rewards) / len(rewards) if rewards else None


class Qualified(Document):
    """Ends a qualification, which publishes nothing."""

    type: Literal["qualified"] = "qualified"
    qualification: Qualification


class Scored(Document):
    """An evaluation has scored its next rows. It ends, and publishes nothing, once all are done."""

    type: Literal["scored"] = "scored"
    done: int
    total: int
    seconds: float
    rows: tuple[ScoredRow, ...]


class Checkpointed(Document):
    type: Literal["checkpoint"] = "checkpoint"
    step: int
    name: str


class Published(Document):
    type: Literal["published"] = "published"
    step: int  # the last that was trained
    adapter_sha256: str
    loss: float | None
    out_of_time: bool
    weights_step: Annotated[int | None, UNLESS_USED] = None  # that the adapter is of


class Released(Document):
    """The workers hold nothing of the run any more, and wait for another."""

    type: Literal["released"] = "released"


TimedPart = Literal["download", "load", "reference", "sampling", "checkpoint", "publication"]


class Timed(Document):
    """The time that a part of the run took. Steps and evaluations carry their own times."""

    type: Literal["timed"] = "timed"
    part: TimedPart
    seconds: float
    ended_at: float  # in seconds since 1970
    share: float = omitted_at(1.0)  # of the part, where an earlier attempt did the rest


Event = (
    Placed
    | Note
    | Heartbeat
    | Started
    | Stepped
    | Evaluated
    | Sampled
    | Qualified
    | Scored
    | Checkpointed
    | Published
    | Released
    | Timed
)
