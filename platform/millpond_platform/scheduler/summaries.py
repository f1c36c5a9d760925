"""Reads what a list of jobs shows besides their rows: each one's model and final loss."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.store.tables import JobDocumentsRow, JobRow, OutputRow


class Summary(NamedTuple):
    model: str | None = None
    loss: float | None = None  # on the held-out rows, once the job has ended


def read_summaries(session: Session, jobs: Sequence[JobRow]) -> dict[str, Summary]:
    """Returns a summary for each job by its id, in one query."""
    is_result = (OutputRow.job_id == JobDocumentsRow.job_id) & (OutputRow.path == "result.json")
    query = (
        select(JobDocumentsRow.job_id, JobDocumentsRow.spec, OutputRow.output)
        .outerjoin(OutputRow, is_result)
        .where(JobDocumentsRow.job_id.in_([job.id for job in jobs]))
    )
    return {job.id: Summary() for job in jobs} | {
        job_id: Summary(
            spec.get("recipe", {}).get("baseModel", {}).get("id"),
            result["metadata"].get("finalLoss") if result else None,
        )
        for job_id, spec, result in session.execute(query)
    }
