"""Ends a job in one transaction: its state, receipt, bill, timings and deletion date."""

from collections.abc import Sequence

from sqlalchemy import select

from millpond_platform.common.errors import NoSignalError
from millpond_platform.common.text import counted
from millpond_platform.common.units import dollars, usd
from millpond_platform.pricing.offerings import Offering
from millpond_platform.results.job import Level, State
from millpond_platform.results.result import EARLY_STOP
from millpond_platform.scheduler import ledger, metric_events, outputs, retention, sweeps, uncovered
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.scheduler.evidence import evidence_of
from millpond_platform.scheduler.job_folder import JobOutputs
from millpond_platform.scheduler.lifecycle import Finish
from millpond_platform.store.journal import Journal, shortened
from millpond_platform.store.tables import AttemptRow, EventRow, TimingRow

TOO_LATE, NOT_CHARGED, TIME_SPENT = "too_late", "not_charged", "time_spent"  # kinds of event


def finish_job(
    journal: Journal,
    finish: Finish,
    documents: JobDocuments,
    attempts: Sequence[AttemptRow],
    job_outputs: JobOutputs,
    offering: Offering | None,
    capability_hash: str,
) -> None:
    session, job, now, failure = journal.session, journal.job, journal.now, finish.failure
    job.steps_done, job.rows_scored = job_outputs.steps, job_outputs.rows_scored
    job.steps_skipped = min(job.steps_skipped, job.steps_done)
    if failure:
        job.terminal_reason = shortened(f"{failure.code}: {failure.message}")
    elif job_outputs.early_stop:
        job.terminal_reason = f"{EARLY_STOP}: {job_outputs.early_stop}"
    if len(attempts) > 1:
        metric_events.discard_lost(journal)
    if job_outputs.phases:
        journal.event(TIME_SPENT, dict(job_outputs.phases), "How many seconds each phase took.")
    if job.spent and not _is_chargeable(journal, finish, job_outputs):
        amount, job.spent = dollars(job.spent), 0
        nothing = "scored no rows" if job.rows_to_score else "saved no weights"
        message = f"The job {nothing}, so its {usd(amount)} is not charged."
        journal.add_event(NOT_CHARGED, message, {"waivedUsd": amount})
        uncovered.bill_waived(session, job, attempts)
    message = failure.message if failure else _success_message(journal, job_outputs)
    level: Level = "error" if finish.state is State.FAILED else "info"
    journal.move(finish.state, finish.state.capitalize(), message, level)
    ledger.settle(session, job)
    sweeps.pass_on_leftover(journal)
    retention.schedule_deletion(journal)
    evidence = evidence_of(job.id, documents.spec.provenance, job_outputs.qualification)
    outputs.issue_receipt(
        journal, documents, attempts, job_outputs.artifacts, capability_hash, evidence
    )
    if job_outputs.record and offering:
        record = job_outputs.record.model_dump(mode="json")
        session.add(
            TimingRow(
                job_id=job.id, cohort=offering.cohort, team=job.team, created_at=now, record=record
            )
        )


def _is_chargeable(journal: Journal, finish: Finish, job_outputs: JobOutputs) -> bool:
    """Tells whether the job left something of its own, or was cancelled after showing a loss.

    Without the second rule, a team could try settings for free by cancelling each job early."""
    job = journal.job
    if job_outputs.qualification or (finish.failure and finish.failure.code == NoSignalError.code):
        return True  # either is a verdict on the data and the graders
    if job.rows_scored:
        return True
    inherited = job.recovery["completedGroups"] if job.recovery else 0
    for artifact in job_outputs.artifacts:
        if artifact.kind == "checkpoint" and artifact.metadata["policyVersion"] > inherited:
            return True
        # A recovery that fails before a step of its own only publishes what it was given.
        if artifact.kind == "adapter" and (not finish.failure or job_outputs.steps > inherited):
            return True
    losses = select(EventRow.sequence).where(
        EventRow.job_id == job.id, EventRow.type.in_(["metric", metric_events.DISCARDED])
    )
    return finish.state is State.CANCELLED and journal.session.scalar(losses.limit(1)) is not None


def _success_message(journal: Journal, job_outputs: JobOutputs) -> str:
    """Returns the job's last message, after recording any cancel or stop that came too late."""
    job = journal.job
    if job.rows_to_score:
        if job.state == State.CANCELLING:
            message = "The cancel came too late: every row was already scored."
            journal.add_event(TOO_LATE, message, level="warning")
        return f"Scored {counted(job.rows_scored, 'row')}, and trained nothing."
    if qualification := job_outputs.qualification:
        if job.state in (State.CANCELLING, State.STOPPING):
            message = "The request to end it came too late: the groups were already graded."
            journal.add_event(TOO_LATE, message, level="warning")
        return f"Sampled and graded {counted(qualification.groups, 'group')}, and trained nothing."
    is_short = job.steps_done < job.steps_planned and not (job.recovery or {}).get("mode")
    if job.state == State.CANCELLING:
        message = "The cancel came too late: the job had already published its weights."
        journal.add_event(TOO_LATE, message, level="warning")
    elif job.state == State.STOPPING and job.steps_done == job.steps_planned:
        message = "The stop came too late: the job had already reached its last step."
        journal.add_event(TOO_LATE, message, level="warning")
    if is_short:
        return f"Stopped after {job.steps_done:,} of {counted(job.steps_planned, 'step')}."
    return f"Finished after {counted(job.steps_done, 'step')}."
