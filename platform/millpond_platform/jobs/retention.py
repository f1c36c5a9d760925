"""`retentionDays` and `exportApproved`: when a job's data and artifacts go, and who gets them."""

import json
import shutil

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from millpond_platform.errors import RequestError
from millpond_platform.jobs.service import Service
from millpond_platform.store.journal import Journal
from millpond_platform.store.lease import Lease
from millpond_platform.store.tables import (
    BundleRow,
    FileRow,
    InputRow,
    JobRow,
    PlanRow,
    PreparationRow,
)


def sweep(service: Service, lease: Lease, now: float) -> None:
    """One job a call. The files go before the rows, so a sweep that was cut short is done again."""
    with service.database.reading() as session:
        due = select(JobRow).where(JobRow.delete_at <= now).order_by(JobRow.delete_at).limit(1)
        if not (seen := session.scalar(due)):
            return
    with lease.writing() as session:
        journal = Journal.if_unchanged(session, seen, now)
        job, storage = journal.job, service.storage(seen.team)
        storage.remove_folder(f"jobs/{job.id}")
        for path in _needed_by_no_other(session, job):
            kind, _, name = path.partition("/")
            if kind == "bundles":
                storage.remove_folder(path)
                session.execute(delete(BundleRow).filter_by(team=job.team, manifest_hash=name))
            else:
                storage.remove(path)
                session.execute(delete(FileRow).filter_by(team=job.team, id=name))
        # The caches hold its tokens too, under names that do not say whose they are.
        shutil.rmtree(service.settings.of_team(job.team).cache("tokens"), ignore_errors=True)
        session.execute(delete(PlanRow).filter_by(team=job.team))
        session.execute(delete(InputRow).filter_by(job_id=job.id))
        job.delete_at = None
        journal.tell(
            "retention", "The job's data and artifacts were deleted, as retentionDays asks."
        )


def require_exportable(session: Session, team: str, path: str) -> None:
    forbidding = (
        select(JobRow.id).join(InputRow).where(InputRow.team == team, InputRow.path == path)
    )
    if job_id := session.scalar(forbidding.where(~JobRow.is_exportable).limit(1)):
        raise not_exportable(job_id)


def not_exportable(job_id: str) -> RequestError:
    return RequestError(
        "export_not_approved",
        f"{job_id} was submitted with exportApproved false, so its data and artifacts cannot be "
        "downloaded. The operator can read them in the service's storage.",
    )


def _needed_by_no_other(session: Session, job: JobRow) -> list[str]:
    own = select(InputRow.path).filter_by(job_id=job.id)
    others = select(InputRow.path).where(InputRow.team == job.team, InputRow.job_id != job.id)
    waiting = select(PreparationRow.submission).filter_by(team=job.team, state="prepared")
    prepared = json.dumps(list(session.scalars(waiting)))
    paths = session.scalars(own.where(InputRow.path.not_in(others)))
    return [path for path in paths if json.dumps(path.partition("/")[2]) not in prepared]
