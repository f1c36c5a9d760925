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
from millpond_platform.pricing.caps import SPEND_CAP_REACHED, Allowance
from millpond_platform.runs.result import Failure, Result
from millpond_platform.store.tables import AttemptRow, JobRow

SUCCEEDED = "succeeded"
STUCK = Failure(
    code="service_failed",
    message="The service could not start the job, or use its folder. The cause is in its log.",
)
MOST_FAULTS = 3
MOST_ATTEMPTS = 20
_SECONDS_TO_END = 2
SECONDS_TO_CLEAN_UP = 60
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
    is_out_of_patience: bool = False  # with a trouble that the job has had for too long
    # The rest is about the job's open attempt.
    ray_job: RayJob = RayJob.UNKNOWN
    ended_at: float | None = None
    is_clean: bool = True  # Ray shows no actor or placement group of it
    result: Result | None = None
    is_readable: bool = True  # its run folder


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
    if last and last.outcome == SUCCEEDED:  # a cancel that comes too late changes nothing
        return Finish(State.SUCCEEDED)
    if job.state == State.CANCELLING:
        return Finish(State.CANCELLED, Failure(code="cancelled", message="It was cancelled."))
    if failure := _reason_to_give_up(job, attempts, seen):
        return Finish(State.FAILED, failure)
    if not seen.has_offering:
        return Step.WAIT
    if job.state == State.QUEUED:
        return Step.ADMIT if seen.has_turn else Step.WAIT
    return Step.LAUNCH


def allowance(job: JobRow) -> Allowance:
    return Allowance(job.spend_cap, job.wall_seconds, job.hourly_rate)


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
        if seen.is_out_of_patience:
            return CloseAttempt(STUCK, is_clean=True)
        return Step.SUBMIT
    if seen.ray_job is RayJob.ENDED:
        if seen.is_clean or now - (seen.ended_at or 0) > SECONDS_TO_CLEAN_UP:
            return _closed(seen, WorkerLostError.code, "The Ray job ended without a result.")
        return Step.WAIT
    if (
        is_cancelled or billed > allowance(job).seconds - _SECONDS_TO_END
    ):  # its own watchdog has failed
        return Step.END_RAY_JOB
    # Before its first step, a run would have nothing to publish.
    return Step.ASK_TO_STOP if job.state == State.STOPPING and attempt.step else Step.WAIT


def _closed(seen: Observation, code: str, message: str) -> Action:
    if not seen.is_readable:  # it may hold a result
        return CloseAttempt(STUCK, seen.is_clean) if seen.is_out_of_patience else Step.WAIT
    failure = seen.result.error if seen.result else Failure(code=code, message=message)
    return CloseAttempt(failure, seen.is_clean)


def _reason_to_give_up(
    job: JobRow, attempts: Sequence[AttemptRow], seen: Observation
) -> Failure | None:
    last = attempts[-1] if attempts else None
    outcome = last.outcome if last else None
    if outcome in (WallTimeError.code, SPEND_CAP_REACHED):
        return allowance(job).failure()
    if last and outcome:
        if outcome not in _RETRIED:
            return Failure(code=outcome, message=last.message or outcome)
        faults = sum(attempt.outcome in _FAULTS for attempt in attempts)
        if faults >= MOST_FAULTS or len(attempts) >= MOST_ATTEMPTS:
            return Failure(code=outcome, message=f"{last.message} That was attempt {last.number}.")
        if not last.is_clean:
            message = f"{last.message} Its workers are still there, so it was not tried again."
            return Failure(code=outcome, message=message)
        if allowance(job).seconds - billed_seconds(attempts) < job.least_seconds:
            return allowance(job).failure()
    if seen.is_out_of_patience and not seen.has_offering:
        message = f"The offering {job.offering_id} did not come back. Submit the job again."
        return Failure(code="offering_withdrawn", message=message)
    return STUCK if seen.is_out_of_patience else None
