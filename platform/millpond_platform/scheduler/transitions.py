"""Records a job's progress: its offering, attempts, training events, and requests to stop."""

import time
from collections.abc import Callable, Sequence
from functools import reduce

from sqlalchemy import func, select

from millpond_platform.common.errors import ConflictError
from millpond_platform.common.text import counted
from millpond_platform.common.units import dollars
from millpond_platform.pricing.offerings import Offering
from millpond_platform.pricing.time_left import Progress
from millpond_platform.results import events
from millpond_platform.results.job import State
from millpond_platform.scheduler import metric_events, uncovered
from millpond_platform.scheduler.documents import Choice
from millpond_platform.scheduler.service import Service
from millpond_platform.store import owned
from millpond_platform.store.journal import Journal
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import AttemptRow, IdleGroupRow, JobDocumentsRow, JobRow

_REQUESTS = {
    State.CANCELLING: ("Cancelling", "cancel the job"),
    State.STOPPING: ("Stopping after this step", "stop the job after the step that it is in"),
}


def mark_admitted(journal: Journal, offering: Offering) -> None:
    journal.job.admitted_at = journal.now
    rate = dollars(journal.job.hourly_rate)
    price = f"{'a going rate of ' * offering.is_at_going_rate}${rate:g} an hour"
    journal.move(State.ADMITTING, "Admitted", f"Admitted to {offering} at {price}.")


def wait_for_node(journal: Journal, phase: str, seconds: float) -> None:
    message = f"{phase}. The wait is free, and lasts {seconds:g} seconds at most."
    _provision(journal, phase)
    journal.job.phase = phase
    journal.add_event("gpu_waiting", message, {"availabilityId": journal.job.offering_id})


def fall_back(journal: Journal, choice: Choice) -> None:
    job, rate = journal.job, dollars(choice.hourly_rate)
    message = (
        f"{job.offering_id} is out of stock, so the job moves to {choice.offering_id} at "
        f"${rate:g} an hour."
    )
    data = {"from": job.offering_id, "to": choice.offering_id, "hourlyCostUsd": rate}
    choice.apply(job, journal.session.get_one(JobDocumentsRow, job.id))
    journal.add_event("gpu_fallback", message, data, "warning")


def record_attempt(journal: Journal, attempt: AttemptRow, offering: Offering) -> None:
    job, worker = journal.job, attempt.worker or {}
    journal.session.add(attempt)
    if attempt.warm_group_id:
        journal.session.delete(journal.session.get_one(IdleGroupRow, attempt.warm_group_id))
    job.node_id = worker["physicalWorkerId"]
    uncovered.attempt_started(journal.session, attempt, worker["physicalWorkerId"])
    _provision(journal, "Starting the workers")
    _set_phase(journal, "Starting the workers")
    relation = "has the warm workers of" if attempt.warm_group_id else "is"
    journal.add_event(
        "gpu_allocation_state",
        f"Attempt {attempt.number} {relation} the Ray job {attempt.group_id}, on {offering.id}.",
        offering.model_dump(include={"provider", "gpu_count"})
        | {"availabilityId": offering.id, "hourlyCostUsd": dollars(attempt.hourly_rate)}
        | worker,
    )


def record_idle_group(journal: Journal, attempt: AttemptRow, kind: str | None) -> None:
    """Hands over the group of an attempt that has ended. Without a `kind`, it is to end too."""
    job = journal.job
    may_stay = kind and job.state != State.CANCELLING  # or Ray has been told to end it
    journal.session.add(
        IdleGroupRow(
            id=attempt.group_id,
            team=job.team,
            kind=kind,
            ray_session=attempt.ray_session,
            node_id=job.node_id or "",
            gpu_count=job.gpu_count,
            turns=attempt.turn,
            idle_since=attempt.heartbeat_at,
            dismissed_at=None if may_stay else journal.now,
        )
    )


def _provision(journal: Journal, phase: str) -> None:
    if journal.job.state in (State.ADMITTING, State.RUNNING):
        journal.move(State.PROVISIONING, phase, "Provisioning the workers.")


def record_event(
    journal: Journal,
    attempt: AttemptRow,
    event: events.Event,
    redact: Callable[[str], str],
    sampling: metric_events.Sampling | None,
) -> None:
    job = journal.job
    match event:
        case events.Placed():
            _set_phase(journal, "Loading the model")
        case events.Note():
            journal.add_event(event.kind or "note", redact(event.text))
            if event.kind == "scoring_reference":
                _set_phase(journal, "Scoring the reference")
        case events.Timed(part="reference"):
            _set_phase(journal, "Measuring the base model")
        case events.Started():
            if job.steps_done > event.from_step:
                message = f"The steps after {event.from_step:,} were not saved, and will run again."
                journal.add_event(
                    "steps_lost", message, {"from": job.steps_done, "to": event.from_step}
                )
            attempt.step = job.steps_done = event.from_step
            execution = event.execution
            start = f"Resuming from step {event.from_step:,}" if event.from_step else "Starting"
            message = (
                f"{start}: {execution.workers} x {execution.device}, {execution.precision}, ZeRO "
                f"{execution.zero}, micro-batches of {execution.token_budget:,} tokens."
            )
            if job.state == State.PROVISIONING:
                phase = "Sampling and grading" if job.qualify_groups else "Measuring the base model"
                journal.move(State.RUNNING, "Scoring" if job.rows_to_score else phase, message)
            else:
                journal.log(message)
        case events.Stepped():
            is_new = event.step > max(attempt.step, _furthest_before(journal, attempt))
            attempt.step = job.steps_done = event.step
            _set_phase(journal, "Training" if event.step < job.steps_planned else "Evaluating")
            if is_new:  # a retry repeats some steps, with the same result
                metric_events.record_step(journal, event, sampling)
        case events.Evaluated():
            metric_events.record_evaluation(journal, event)
        case events.Sampled() if not (sampling and sampling.is_graded):  # or Evaluated has it
            metric_events.record_graded_replies(journal, event)
        case events.Qualified():
            metric_events.record_qualification(journal, event.qualification)
            _set_phase(journal, "Releasing the workers")
        case events.Scored():
            job.rows_scored = event.done
            journal.log(f"Scored {event.done:,} of {counted(event.total, 'row')}.")
            _set_phase(journal, "Scoring" if event.done < event.total else "Releasing the workers")
        case events.Checkpointed() if job.event_count < metric_events.MAX_STEP_EVENTS:
            data = {"checkpointId": event.name, "step": event.step}
            journal.event("checkpoint", data, f"Saved step {event.step:,}.")
        case events.Published():
            _set_phase(journal, "Releasing the workers")


def record_progress(attempt: AttemptRow, reported: Sequence[events.Event]) -> None:
    if reported:
        before = Progress.model_validate(attempt.progress or {})
        attempt.progress = reduce(Progress.after, reported, before).model_dump(mode="json")


def _furthest_before(journal: Journal, attempt: AttemptRow) -> int:
    """Returns the last step that any earlier attempt reached."""
    if attempt.number == 1:
        return 0
    earlier = (AttemptRow.job_id == attempt.job_id, AttemptRow.number < attempt.number)
    return journal.session.scalar(select(func.max(AttemptRow.step)).where(*earlier)) or 0


def _set_phase(journal: Journal, phase: str) -> None:
    if journal.job.state in (State.PROVISIONING, State.RUNNING):
        journal.job.phase = phase


def require_version(job: JobRow, expected: int) -> None:
    if job.version != expected:
        message = f"The job is now {job.state}, at version {job.version}. Read it, and ask again."
        raise ConflictError("stale_version", message, "expectedVersion")


def request_state(
    service: Service, caller: Caller, name: str, wanted: State, expected_version: int | None = None
) -> JobRow:
    """Asks a job to stop or to cancel. Asking again changes nothing."""
    with service.database.writing() as session:
        job = owned.find(session, JobRow, caller.team, name, lock=True)
        state = State(job.state)
        if expected_version is not None:
            require_version(job, expected_version)
        if state is wanted or (state, wanted) == (State.CANCELLED, State.CANCELLING):
            return job
        if state.is_terminal or state is State.CANCELLING:
            raise ConflictError("job_finished", f"The job is already {state}. Nothing was changed.")
        if (state, wanted) == (State.QUEUED, State.STOPPING):
            message = "The job has not started, so it has nothing to keep. Cancel it instead."
            raise ConflictError("job_not_started", message)
        if wanted is State.STOPPING and job.rows_to_score:
            message = "An evaluation has no steps. Cancel it, which keeps the rows it has scored."
            raise ConflictError("job_not_stoppable", message)
        ask(Journal(session, job, time.time()), caller, wanted)
    return job


def ask(journal: Journal, caller: Caller, wanted: State) -> None:
    phase, what = _REQUESTS[wanted]
    journal.move(wanted, phase, f"{caller.user} asked to {what}.")
