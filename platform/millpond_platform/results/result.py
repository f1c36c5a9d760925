"""`result.json`, which says how a run ended, and the evaluations derived from it."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from millpond_platform.common.display import Readable, Rows
from millpond_platform.common.documents import UNLESS_USED, Document, Text
from millpond_platform.common.errors import MillpondError
from millpond_platform.common.sources import SourceCounts
from millpond_platform.results.rollouts import Qualification
from millpond_platform.results.scores import (
    Accuracy,
    Interval,
    Metric,
    Passed,
    RewardScore,
    Score,
    nats,
    percent,
)
from millpond_platform.results.scoring import Scoring
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.methods import MethodName

EvaluationKind = Literal["baseline", "candidate"]

_DECIDING: tuple[Metric, ...] = ("answer", "toolCall", "exact")  # a reply's score is by the first

# The keys that the methods add to a line of `metrics.jsonl`.
METHOD_METRICS = (
    "preferenceAccuracy",
    "preferenceMargin",
    "chosenReward",
    "rejectedReward",
    "chosenLogProbability",
    "rejectedLogProbability",
    "kl",
    "meanReward",
    "rewardStd",
    "noSignalShare",
    "replyTokens",
    "cutOffShare",
    "entropy",
    "graderErrors",
    "clipFraction",
    "policyLoss",
    "valueLoss",
    "valueClipFraction",
    "meanReturn",
    "explainedVariance",
    "samplingLogprobMae",
    "updates",
    "samplingSeconds",
    "gradingSeconds",
)
REWARD_PART = "reward/"  # before a grader's name, in the key of its own mean score


EARLY_STOP = "early_stopping"  # begins the terminal reason of a job that it ended


class Failure(Document):
    code: str
    message: Text

    @classmethod
    def of(cls, error: MillpondError) -> "Failure":
        return cls(code=error.code, message=error.message)


class HeldOutLoss(Document):
    step: int
    loss: float
    accuracy: float | None = omitted_at(None)


class HeldOutReward(Document):
    step: int
    reward: float


class Rewarded(Document):
    """A held-out row's rewards. None is a reply that the graders could not score."""

    before: float | None
    after: float | None


class Sample(Document):
    prompt: str
    expected: str
    before: str
    after: str
    passed: dict[Metric, Passed] = Field(default_factory=dict)
    cut: Passed | None = None  # whether each reply ran out of room
    reward: Rewarded | None = omitted_at(None)


class CutReplies(Document):
    """How many replies ran out of room before they ended."""

    samples: int
    before: int
    after: int

    @classmethod
    def among(cls, samples: Sequence[Sample]) -> "CutReplies | None":
        if not (known := [sample.cut for sample in samples if sample.cut]):
            return None
        before, after = sum(one.before for one in known), sum(one.after for one in known)
        return cls(samples=len(known), before=before, after=after)

    def cells(self) -> list[str]:
        name = f"Replies cut short, of {self.samples:,}"
        return [name, f"{self.before:,}", f"{self.after:,}", f"{self.after - self.before:+,}"]


class HeldOutRows(Document):
    """The loss of each held-out row, with which two runs are compared."""

    sha256: str  # of their tokens
    tokens: tuple[int, ...]  # that are trained. A row of preference data counts as 1
    losses: tuple[float, ...]  # summed over those, under the published adapter
    rewards: Annotated[tuple[tuple[float, ...], ...], UNLESS_USED] = ()  # of each row's replies
    credits: Annotated[tuple[float, ...], UNLESS_USED] = ()  # whose mean is the accuracy
    # What else the loss depends on: its settings, and a hash of the model at step 0.
    loss_settings: Annotated[dict[str, Any], UNLESS_USED] = Field(default_factory=dict)
    reference: str | None = omitted_at(None)


class Grading(Document):
    """What two runs must share for their held-out rewards to be compared."""

    held_out_sha256: str
    graders_sha256: str
    graders: tuple[str, ...]  # their names, which the hash leaves out


class Findings(Document):
    """The published adapter's loss and scores, beside those of the model before training."""

    published_step: int | None = None
    baseline_loss: float | None = None
    final_loss: float | None = None
    loss_change: Interval | None = None
    scores: tuple[Score, ...] = ()
    cut_replies: CutReplies | None = None
    baseline_accuracy: Annotated[Accuracy | None, UNLESS_USED] = None
    held_out_accuracy: Annotated[Accuracy | None, UNLESS_USED] = None
    held_out_reward: RewardScore | None = omitted_at(None)

    def table(self) -> list[list[str]]:
        """Returns the rows that go under `TABLE_HEADER`."""
        rows = [score.cells() for score in self.scores]
        if new := self.held_out_accuracy:
            old = self.baseline_accuracy
            start, gain = (
                (f"{old.value:.0%}", f"{100 * (new.value - old.value):+.0f} points")
                if old
                else ("", "")
            )
            rows.insert(0, [f"Preference accuracy, of {new.rows:,}", start, percent(new), gain])
        if self.held_out_reward:
            rows.insert(0, self.held_out_reward.cells())
        if self.cut_replies:
            rows.append(self.cut_replies.cells())
        if (before := self.baseline_loss) is None or (after := self.final_loss) is None:
            return rows
        change = nats(self.loss_change) if self.loss_change else f"{after - before:+.4f}"
        return [["Loss", f"{before:.4f}", f"{after:.4f}", change], *rows]


TABLE_HEADER = ["Held out (95% intervals)", "Before", "After", "Change"]


class _Outcome(Document):
    format: Literal["millpond.result.v1"] = "millpond.result.v1"
    status: Literal["succeeded", "failed"]
    error: Failure | None
    steps: int
    planned_steps: int
    method: MethodName = omitted_at("sft")


class Result(Readable, Findings, _Outcome):
    held_out_losses: tuple[HeldOutLoss, ...]
    best_step: int | None = None
    best_loss: float | None = None
    best_checkpoint: str | None = None
    adapter_sha256: str | None
    plan_sha256: str
    sources: tuple[SourceCounts, ...] = omitted_at(())
    execution: Execution | None
    peak_memory_bytes: int | None
    samples: tuple[Sample, ...]
    held_out_rows: HeldOutRows | None = None
    held_out_rewards: tuple[HeldOutReward, ...] = omitted_at(())  # in place of the losses
    grading: Grading | None = omitted_at(None)
    qualification: Qualification | None = omitted_at(None)
    early_stop: str | None = omitted_at(None)  # why, if early stopping ended the run
    scoring: Scoring | None = omitted_at(None)  # of an evaluation

    @property
    def best_reward(self) -> float | None:
        """Returns the held-out reward at `best_step`, where that is what chose the step."""
        return self.reward_at(self.best_step)

    def reward_at(self, step: int | None) -> float | None:
        return next((one.reward for one in self.held_out_rewards if one.step == step), None)

    def _facts(self) -> dict[str, object]:
        return {
            "Status": self.status,
            "Error": self.error and self.error.message,
            "Steps": f"{self.steps:,} of {self.planned_steps:,}",
            "Published step": self.published_step,
            "Held-out loss": None if self.final_loss is None else f"{self.final_loss:.4f}",
            "Verdict": self.qualification and self.qualification.verdict,
        }

    def _rows(self) -> Rows:
        return [TABLE_HEADER, *self.table()]


class ScoredReply(Document):
    prompt: str
    expected: str
    output: str
    passed: dict[Metric, bool]
    score: int | float  # from 0 to 1
    reward: float | None = omitted_at(None)


class Evaluation(Document):
    """A job's output of the kind `evaluation`: of the base model, or of the fine-tuned one."""

    format: Literal["millpond.evaluation.v1"] = "millpond.evaluation.v1"
    kind: EvaluationKind
    policy_version: int
    loss: float | None
    score: float | None
    scores: dict[Metric, Interval]
    replies: tuple[ScoredReply, ...]
    reward: Interval | None = omitted_at(None)


def evaluations_of(result: Result) -> Iterator[Evaluation]:
    """Yields the evaluations before and after training, where anything was measured."""
    sides: list[tuple[EvaluationKind, str, int, float | None]] = [
        ("baseline", "before", 0, result.baseline_loss),
        ("candidate", "after", result.published_step or result.steps, result.final_loss),
    ]
    scored = [sample for sample in result.samples if sample.passed or sample.reward]
    rewards = [one for sample in scored if sample.reward for _, one in sample.reward]
    by_reward = bool(result.held_out_reward) and all(0 <= (one or 0) <= 1 for one in rewards)
    for kind, side, step, loss in sides:
        replies = tuple(_reply(sample, side, by_reward=by_reward) for sample in scored)
        accuracy = result.baseline_accuracy if kind == "baseline" else result.held_out_accuracy
        score = accuracy.value if accuracy else None
        if loss is not None or replies:
            yield Evaluation(
                kind=kind,
                policy_version=step,
                loss=loss,
                score=sum(one.score for one in replies) / len(replies) if replies else score,
                scores={one.metric: getattr(one, side) for one in result.scores},
                replies=replies,
                reward=getattr(result.held_out_reward, side, None),
            )


def _reply(sample: Sample, side: str, *, by_reward: bool) -> ScoredReply:
    """Scores a reply from 0 to 1, as the protocol asks: by its reward, if the rewards lie there."""
    passed = {metric: getattr(both, side) for metric, both in sample.passed.items()}
    reward = getattr(sample.reward, side, None)
    verdicts = [] if by_reward else [int(passed[one]) for one in _DECIDING if one in passed]
    return ScoredReply(
        prompt=sample.prompt,
        expected=sample.expected,
        output=getattr(sample, side),
        passed=passed,
        score=verdicts[0] if verdicts else min(max(reward or 0, 0), 1),
        reward=reward,
    )
