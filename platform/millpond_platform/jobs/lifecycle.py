"""What to do next with a job, from what is stored and what Ray shows. It has no side effects."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from millpond_platform.contracts.job import State
from millpond_platform.errors import (
    RunInterruptedError,
    StorageError,
    WallTimeError,
    WorkerLostError,
)
from millpond_platform.runs.result import Failure, Result
from millpond_platform.store.tables import AttemptRow, JobRow

SUCCEEDED = "succeeded"
MOST_FAULTS = 3
MOST_ATTEMPTS = 20
SECONDS_TO_CLEAN_UP = 60
SECONDS_OF_GRACE = 60  # past the time limit, before the trainer's own watchdog is given up on
_FAULTS = (WorkerLostError.code, StorageError.code)
_RETRIED = (*_FAULTS, RunInterruptedError.code)


class RayJob(Enum):
    UNKNOWN = auto()
    ACTIVE = auto()
    ENDED = auto()


@dataclass(frozen=True)
class Observation:
    ray_session: str
    has_turn: bool = False
    has_offering: bool = True
    # The rest is about the job's open attempt.
    ray_job: RayJob = RayJob.UNKNOWN
    ended_at: float | None = None
    is_clean: bool = True  # Ray shows no actor or placement group of it
    result: Result | None = None


class Step(Enum):
    WAIT = auto()
    ADMIT = auto()
    LAUNCH = auto()  # record a new attempt
    SUBMIT = auto()  # hand the recorded attempt to Ray
    ASK_TO_STOP = auto()
    END_RAY_JOB = auto()


@dataclass(frozen=True)
class CloseAttempt:
    failure: Failure | None
    is_clean: bool


@dataclass(frozen=True)
class Finish:
    state: State
    failure: Failure | None = None


Action = Step | CloseAttempt | Finish


def next_action(
    job: JobRow, attempts: Sequence[AttemptRow], seen: Observation, now: float
) -> Action:
    last = attempts[-1] if attempts else None
    if last and last.outcome is None:
        return _during(job, last, billed_seconds(attempts), seen, now)
    if job.state == State.CANCELLING:
        return Finish(State.CANCELLED, Failure(code="cancelled", message="It was cancelled."))
    if last and last.outcome == SUCCEEDED:
        return Finish(State.SUCCEEDED)
    if failure := _reason_to_give_up(job, attempts, seen):
        return Finish(State.FAILED, failure)
    if job.state == State.QUEUED:
        return Step.ADMIT if seen.has_turn else Step.WAIT
    return Step.LAUNCH


def billed_seconds(attempts: Sequence[AttemptRow]) -> float:
    return sum(attempt.heartbeat_at - attempt.started_at for attempt in attempts)


def _during(
    job: JobRow, attempt: AttemptRow, billed: float, seen: Observation, now: float
) -> Action:
    is_cancelled = job.state == State.CANCELLING
    if attempt.ray_session != seen.ray_session:
        return _closed(seen, RunInterruptedError.code, "Ray was restarted.")
    if seen.ray_job is RayJob.UNKNOWN:
        if attempt.was_seen or is_cancelled:
            return _closed(seen, RunInterruptedError.code, "Ray has no record of the attempt.")
        return Step.SUBMIT
    if seen.ray_job is RayJob.ENDED:
        if seen.is_clean or now - (seen.ended_at or 0) > SECONDS_TO_CLEAN_UP:
            return _closed(seen, WorkerLostError.code, "The Ray job ended without a result.")
        return Step.WAIT
    if is_cancelled or billed > job.seconds_allowed + SECONDS_OF_GRACE:
        return Step.END_RAY_JOB
    # Before its first step, a run would have nothing to publish.
    return Step.ASK_TO_STOP if job.state == State.STOPPING and attempt.step else Step.WAIT


def _closed(seen: Observation, code: str, message: str) -> CloseAttempt:
    failure = seen.result.error if seen.result else Failure(code=code, message=message)
    return CloseAttempt(failure, seen.is_clean)


def _reason_to_give_up(
    job: JobRow, attempts: Sequence[AttemptRow], seen: Observation
) -> Failure | None:
    last = attempts[-1] if attempts else None
    outcome = last.outcome if last else None
    if outcome == WallTimeError.code or billed_seconds(attempts) >= job.seconds_allowed:
        message = (
            f"The job reached its time limit of {job.seconds_allowed:,g} seconds, the lesser of "
            "budget.maximumWallSeconds and the recipe's wallTimeMs. Submit it with more."
        )
        return Failure(code=WallTimeError.code, message=message)
    if last and outcome:
        if outcome not in _RETRIED:
            return Failure(code=outcome, message=last.message or outcome)
        faults = sum(attempt.outcome in _FAULTS for attempt in attempts)
        if faults >= MOST_FAULTS or len(attempts) >= MOST_ATTEMPTS:
            return Failure(code=outcome, message=f"{last.message} That was attempt {last.number}.")
        if not last.is_clean:
            message = f"{last.message} Its workers are still there, so it was not tried again."
            return Failure(code=outcome, message=message)
    if not seen.has_offering:
        message = f"The offering {job.offering_id} is no longer there. Submit the job again."
        return Failure(code="offering_withdrawn", message=message)
    return None
