"""A run's events over all its attempts, from which its metrics and result are worked out."""

import math
from collections.abc import Collection, Iterable

from pydantic_core import to_json

from millpond_platform.common.errors import MillpondError
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.results.events import (
    Checkpointed,
    Evaluated,
    Event,
    Published,
    Qualified,
    Sampled,
    Scored,
    Started,
    Stepped,
)
from millpond_platform.results.result import (
    CutReplies,
    Failure,
    Findings,
    Grading,
    HeldOutLoss,
    HeldOutReward,
    HeldOutRows,
    Result,
    Rewarded,
    Sample,
)
from millpond_platform.results.rollouts import Qualification
from millpond_platform.results.scores import Passed, RewardScore, loss_change, scores_of
from millpond_platform.results.scoring import ScoredRow, Scoring
from millpond_platform.runs.early_stopping import plateau
from millpond_platform.runs.evaluation import validation_steps
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.graders import GraderSummary
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.run_options import RunOptions

_METRICS = {"step", "loss", "gradient_norm", "learning_rate", "tokens", "seconds"}
_OF_A_DIVERGENCE = {"divergence", "top_k", "divergence_cap"}
_OF_A_DIVERGENCE |= {"temperature", "top_p", "max_new_tokens"}  # of the replies that it is taken on


def _grading(plan: Plan, settings: RunOptions) -> Grading:
    """Identifies the graders by what they compute, whatever their names, order and places."""
    graders = [*map(GraderSummary.of, plan.graders or settings.graders)]
    return Grading(
        held_out_sha256=plan.held_out.sha256,
        graders_sha256=canonical_hash(sorted(grader.sha256 for grader in graders)),
        graders=tuple(grader.name for grader in graders),
    )


def _loss_settings(plan: Plan, rows: int) -> dict[str, object]:
    """Returns what the held-out loss depends on, beside its rows and any reference."""
    options = plan.method_options
    if not plan.samples:
        return options.model_dump(exclude={"sft_weight"})  # which that loss leaves out
    if not (teacher := plan.teacher):  # it is the expected reply's cross-entropy
        return {"samples": rows}
    weights = [teacher.base_model.revision, teacher.adapter and teacher.adapter.sha256]
    own = options.model_dump(include=_OF_A_DIVERGENCE)
    return {"samples": rows, "teacher": canonical_hash(weights), **own}


def _reference(plan: Plan) -> list[str | None]:
    return [plan.base_model.revision, plan.quantize, plan.parent.sha256 if plan.parent else None]


class History:
    """The events of all attempts, with only the latest record of each step."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.steps: dict[int, Stepped] = {}
        self.evaluations: dict[int, Evaluated] = {}
        self.samples: dict[int, Sampled] = {}
        self.checkpoints: dict[int, str] = {}
        self.execution: Execution | None = None
        self.published: Published | None = None
        self.qualification: Qualification | None = None
        self.scored_rows: list[ScoredRow] = []
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case Started():
                self.execution = event.execution
                self._forget_after(event.from_step)
                if event.execution.environment:  # which came in with the wider room for replies
                    self._forget_old_replies()
            case Stepped():
                self.steps[event.step] = event
            case Evaluated():
                self.evaluations[event.step] = event
            case Sampled():
                self.samples[event.step] = event
            case Checkpointed():
                self.checkpoints[event.step] = event.name
            case Published():
                self.published = event
            case Qualified():
                self.qualification = event.qualification
            case Scored():
                self.scored_rows[event.done - len(event.rows) :] = event.rows

    def metrics(self) -> bytes:
        lines = (step.model_dump(include=_METRICS) | step.metrics for step in self.steps.values())
        return b"".join(to_json(line) + b"\n" for line in lines)

    def until(self, last: int) -> list[Event]:
        """Returns the events that a run which resumes from step `last` inherits."""
        kinds = (self.steps, self.evaluations, self.samples)
        return [event for by_step in kinds for step, event in by_step.items() if step <= last]

    def updates_until(self, last: int) -> int:
        """Counts the optimizer's updates. A step that samples makes none, one or several."""
        steps = (one for step, one in self.steps.items() if step <= last)
        return last + sum(int(one.metrics.get("updates", 1)) - 1 for one in steps)

    def best(self, among: Collection[int]) -> Evaluated | None:
        """Returns the earliest evaluation with the lowest loss, among the given steps.

        The steps are given so that the point at which an earlier attempt happened to end cannot
        change what a resumed run publishes.
        """
        found = (one for step, one in self.evaluations.items() if step in among and one.rows)
        return min(found, key=lambda one: (one.loss, one.step), default=None)

    def plateau(self, among: Collection[int], settings: RunOptions) -> str | None:
        """Says why early stopping ends the run, by the evaluations at the given steps.

        Those before the first update do not count, since there would be nothing to publish.
        """
        if not settings.early_stopping:
            return None
        updated = (step for step, one in self.steps.items() if one.metrics.get("updates", 1))
        first = min(updated, default=math.inf)
        counted = (one for at, one in self.evaluations.items() if at in among and at >= first)
        return plateau(counted, settings)

    def findings(self, step: int) -> Findings:
        before, after = self._losses.get(0), self._losses.get(step)
        change, samples = None, self._before_and_after(step)
        if before and after and before.rows and after.rows:
            old, new = ([loss for loss, _ in one.rows] for one in (before, after))
            change = loss_change(old, new, [tokens for _, tokens in after.rows])
        pairs = [(one.reward.before, one.reward.after) for one in samples if one.reward]
        rewards = [(old, new) for old, new in pairs if old is not None and new is not None]
        return Findings(
            published_step=step,
            baseline_loss=before.loss if before else None,
            final_loss=after.loss if after else None,
            loss_change=change,
            scores=scores_of(sample.passed for sample in samples),
            cut_replies=CutReplies.among(samples),
            baseline_accuracy=before.accuracy if before else None,
            held_out_accuracy=after.accuracy if after else None,
            held_out_reward=RewardScore.of(
                [old for old, _ in rewards], [new for _, new in rewards]
            ),
        )

    def result(self, plan: Plan, settings: RunOptions, error: MillpondError | None) -> Result:
        baseline = self._losses[0].loss if 0 in self._losses else None
        last, published = max(self.steps, default=0), self.published
        step = published.weights_step if published else None
        findings = self.findings(step) if step else Findings(baseline_loss=baseline)
        validations = validation_steps(plan, settings)
        best = self.best({*validations, last}) if validations else None
        return Result(
            **dict(findings) | {"final_loss": published.loss if published else None},
            status="failed" if error else "succeeded",
            error=Failure.of(error) if error else None,
            steps=last,
            planned_steps=plan.schedule.steps,
            method=plan.method,
            held_out_losses=tuple(
                HeldOutLoss(
                    step=at, loss=one.loss, accuracy=one.accuracy.value if one.accuracy else None
                )
                for at, one in sorted(self._losses.items())
            ),
            held_out_rewards=tuple(
                HeldOutReward(step=at, reward=one.reward)
                for at, one in sorted(self.evaluations.items())
                if one.reward is not None
            ),
            grading=_grading(plan, settings) if findings.held_out_reward else None,
            qualification=self.qualification,
            early_stop=self.plateau(validations, settings),
            scoring=self._scoring(plan, settings),
            best_step=best.step if best else None,
            best_loss=best.loss if best and best.reward is None else None,
            best_checkpoint=self.checkpoints.get(best.step) if best else None,
            adapter_sha256=published.adapter_sha256 if published else None,
            plan_sha256=plan.sha256,
            sources=plan.sources,
            execution=self.execution,
            peak_memory_bytes=max((s.peak_memory_bytes for s in self.steps.values()), default=None),
            samples=self._before_and_after(step or max(self.samples, default=0)),
            held_out_rows=self._rows(plan, step) if step else None,
        )

    def _scoring(self, plan: Plan, settings: RunOptions) -> Scoring | None:
        if not settings.evaluate:
            return None
        graders = [_grading(plan, settings).graders_sha256, settings.answer_regex]
        return Scoring(
            subject=settings.evaluate.subject or "the model",
            method=plan.method,
            planned_rows=plan.held_out.rows,
            graders_sha256=canonical_hash(graders) if settings.graders or graders[1] else None,
            rows=tuple(self.scored_rows),
        )

    @property
    def _losses(self) -> dict[int, Evaluated]:
        return {step: one for step, one in self.evaluations.items() if one.reward is None}

    def _forget_after(self, last: int) -> None:
        for by_step in (self.steps, self.evaluations, self.samples, self.checkpoints):
            for step in [step for step in by_step if step > last]:
                del by_step[step]

    def _forget_old_replies(self) -> None:
        """Drops the replies that an older release cut short, which would flatter the gain."""
        for step, sampled in list(self.samples.items()):
            if any(reply.is_cut is None for reply in sampled.replies):
                del self.samples[step]

    def _rows(self, plan: Plan, step: int) -> HeldOutRows | None:
        if not (evaluation := self._losses.get(step)) or not evaluation.rows:
            return None
        losses, tokens = zip(*evaluation.rows, strict=True)
        return HeldOutRows(
            sha256=plan.held_out.rows_sha256,
            tokens=tokens,
            losses=losses,
            rewards=evaluation.rewards,
            credits=evaluation.credits,
            loss_settings=_loss_settings(plan, len(losses)),
            reference=canonical_hash(_reference(plan)) if plan.has_reference else None,
        )

    def _before_and_after(self, step: int) -> tuple[Sample, ...]:
        if not step or not {0, step} <= self.samples.keys():
            return ()
        return tuple(
            Sample(
                prompt=old.prompt,
                expected=old.expected,
                before=old.generated,
                after=new.generated,
                passed={
                    metric: Passed(before=old.passed[metric], after=after)
                    for metric, after in new.passed.items()
                    if metric in old.passed
                },
                cut=None
                if old.is_cut is None or new.is_cut is None
                else Passed(before=old.is_cut, after=new.is_cut),
                reward=Rewarded(before=old.reward, after=new.reward)
                if any(one.reward is not None or one.grader_error for one in (old, new))
                else None,
            )
            for old, new in zip(self.samples[0].replies, self.samples[step].replies, strict=True)
        )
