"""Says how a job ended and what to do next, where its state alone would mislead."""

from typing import NamedTuple

from millpond_platform.common.errors import (
    NonFiniteError,
    NoSignalError,
    OutOfMemoryError,
    WallTimeError,
)
from millpond_platform.pricing.caps import SPEND_CAP_REACHED
from millpond_platform.results.job import State
from millpond_platform.results.result import EARLY_STOP
from millpond_platform.scheduler.deletion import why_not_recoverable
from millpond_platform.store.tables import JobRow
from millpond_serve.console.reading import Run, Stored

# A recovery has its source's settings, so it would fail in the same way.
_CHANGES = {
    NonFiniteError.code: "a lower learning rate",
    NoSignalError.code: "other data, graders or settings, and “Qualify first”",
    OutOfMemoryError.code: "a lower “Max length”, a base model in 4 bits, or a larger GPU",
}
_CHANGES_IN_FULL_TUNING = _CHANGES | {
    OutOfMemoryError.code: "a lower “Max length”, more GPU memory, or no “Full tuning”"
}


class Badge(NamedTuple):
    label: str
    tone: str  # a class of the style sheet


class Outcome(NamedTuple):
    tone: str  # of its notice
    what: list[str]
    code: str | None = None
    advice: str | None = None
    should_resubmit: bool = False


def badge(job: JobRow) -> Badge:
    if stopped_early(job):
        return Badge("Stopped early", "stopped")
    return Badge(job.state.capitalize(), job.state)


def stopped_early(job: JobRow) -> bool:
    is_short = job.steps_done < job.steps_planned
    return job.state == State.SUCCEEDED and is_short and not _evaluated_job(job)


def outcome_of(run: Run, remarks: list[str], stored: Stored) -> Outcome | None:
    """Returns the notice for a job, or None if it has not ended or did just what was asked."""
    job = run.job
    if job.state == State.SUCCEEDED and not stopped_early(job):
        return Outcome("", remarks) if remarks else None
    if not State(job.state).is_terminal:
        return None
    where = "before it had a report" if job.qualify_groups else "before its first step"
    if job.rows_to_score:
        return _of_evaluation(job, remarks)
    if job.steps_done:
        where = f"at step {job.steps_done:,} of {job.steps_planned:,}"
    saved = max(stored.checkpoints.values(), default=None)
    left = [*_what_is_left(run, saved, stored.was_deleted), *remarks]
    code, _, reason = (job.terminal_reason or "").partition(": ")
    if code == EARLY_STOP:
        return Outcome("", [reason, *left])
    if job.state == State.SUCCEEDED:
        return Outcome("warning", [f"It was stopped {where}.", *left])
    if job.state == State.CANCELLED:
        return Outcome("", [f"It was cancelled {where}.", *left], should_resubmit=saved is None)
    what = [reason, f"It ended {where}.", *left]
    if why_not_recoverable(job):
        saved = None
    elif source := _evaluated_job(job):  # its page has no form, since it has nothing to train
        advice = f"To evaluate again, run “millpond recover {source} --evaluation-only”."
        return Outcome("bad", what, code, advice)
    return Outcome("bad", what, code, _advice(code, saved, run), saved is None or code in _CHANGES)


def _of_evaluation(job: JobRow, remarks: list[str]) -> Outcome:
    code, _, reason = (job.terminal_reason or "").partition(": ")
    what = [reason, f"It scored {job.rows_scored:,} of {job.rows_to_score:,} rows.", *remarks]
    if job.state == State.CANCELLED:
        return Outcome("", what)
    return Outcome(
        "bad", what, code, "Fix the cause or raise the cap, and run “millpond eval” again."
    )


def _evaluated_job(job: JobRow) -> str | None:
    """Returns the source of a recovery that only evaluates."""
    return job.recovery["sourceJobId"] if job.recovery and job.recovery.get("mode") else None


def _what_is_left(run: Run, saved: int | None, was_deleted: bool) -> list[str]:
    if was_deleted or run.job.qualify_groups:
        return []
    noun = run.plan.published_folder
    if run.published_step:
        return [f"Its {noun} is from step {run.published_step:,}."]
    if saved is None:
        return [f"It left no {noun}."]
    return [f"It left no {noun}, but has a checkpoint from step {saved:,}."]


def _advice(code: str, checkpoint_step: int | None, run: Run) -> str:
    if change := (_CHANGES_IN_FULL_TUNING if run.plan.is_full else _CHANGES).get(code):
        return f"Submit it again with {change}. A recovery would keep the settings that failed."
    is_at_cap = code in (SPEND_CAP_REACHED, WallTimeError.code)
    if checkpoint_step is not None:
        how = "under a new cap" if is_at_cap else "once that is fixed"
        return f"Recover it {how}, to resume from step {checkpoint_step:,}."
    if is_at_cap:
        return "There is nothing to recover. Submit it again with a higher cap."
    return (
        "There is nothing to recover. Fix the cause that this and the log give, and submit it "
        "again. If the fault is the service's, give the operator the job's id."
    )
