"""The one transaction that ends a job: its state, receipt, bill, timings and day of deletion."""

from collections.abc import Sequence
from typing import NamedTuple

from millpond_platform.contracts.job import Level, State
from millpond_platform.contracts.submission import Submission
from millpond_platform.jobs import ledger, outputs
from millpond_platform.jobs.folders import Harvest
from millpond_platform.jobs.lifecycle import Finish
from millpond_platform.jobs.planning import Planned
from millpond_platform.pricing.forecast import Forecast
from millpond_platform.pricing.offerings import Offering
from millpond_platform.store.journal import Journal, shortened
from millpond_platform.store.tables import AttemptRow, JobDocumentsRow, TimingRow

_SECONDS_A_DAY = 24 * 3600


class Documents(NamedTuple):
    submission: Submission
    planned: Planned
    forecast: Forecast

    @classmethod
    def of(cls, row: JobDocumentsRow) -> "Documents":
        return cls(
            Submission.model_validate(row.submission),
            Planned.model_validate(row.planned),
            Forecast.model_validate(row.forecast),
        )


def close_books(
    journal: Journal,
    finish: Finish,
    documents: Documents,
    attempts: Sequence[AttemptRow],
    harvest: Harvest,
    offering: Offering | None,
) -> None:
    session, job, now, failure = journal.session, journal.job, journal.now, finish.failure
    job.steps_done = harvest.steps
    if failure:
        job.terminal_reason = shortened(f"{failure.code}: {failure.message}")
    if job.retention_days is not None:
        job.delete_at = now + job.retention_days * _SECONDS_A_DAY
    message = failure.message if failure else f"Finished after {job.steps_done:,} steps."
    level: Level = "error" if finish.state is State.FAILED else "info"
    journal.move(finish.state, finish.state.capitalize(), message, level)
    ledger.settle(session, job)
    receipt, rows = outputs.seal(
        job, documents.submission, documents.planned, attempts, harvest.artifacts, now
    )
    session.get_one(JobDocumentsRow, job.id).receipt = receipt.model_dump()
    session.add_all(rows)
    if harvest.record and offering:
        record = harvest.record.model_dump(mode="json")
        session.add(
            TimingRow(
                job_id=job.id, cohort=offering.cohort, team=job.team, created_at=now, record=record
            )
        )
