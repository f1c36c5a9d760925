"""Deletes a job, or only its model. A deleted job leaves its line of the ledger, with no text.

One transaction hides the job and records the deletion. The storage follows, and the reconciler
repeats that part, so a deletion that was interrupted is finished.
"""

import time
from collections.abc import Iterator, Set
from contextlib import contextmanager

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from millpond_platform.common.errors import ConflictError, NotFoundError, ServiceError
from millpond_platform.models import bucket_cache
from millpond_platform.results.adapter import ARCHIVE
from millpond_platform.results.file_list import MODEL_FOLDER
from millpond_platform.results.holdings import JobDeletion, some_ids
from millpond_platform.results.job import State
from millpond_platform.runs.folder import PARENT_FILE
from millpond_platform.scheduler import deletion, quota, retention
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.scheduler.holdings import Uses, path_of, stored_uploads
from millpond_platform.scheduler.service import Service
from millpond_platform.store import owned
from millpond_platform.store.journal import Journal
from millpond_platform.store.tables import (
    AttemptRow,
    DeletionRow,
    EventRow,
    FileRow,
    FineTuningRow,
    InputRow,
    JobDocumentsRow,
    JobRow,
    LogRow,
    OutputRow,
    PreparationRow,
    SweepRow,
)

JOB, MODEL = f"{deletion.ERASE}job/", f"{deletion.ERASE}model/"  # with an id, a deletion's path
DELETED_NAME = "(deleted)"


def preview(
    service: Service, team: str, job_ids: list[str], *, model_only: bool, keep_uploads: bool = False
) -> list[JobDeletion]:
    """Says what deleting these jobs would take, newest first, as a model must outlast its users.

    It refuses as the deletions would, except for a job's own state.
    """
    quota.measure_jobs(service, team)
    with service.database.reading() as session:
        jobs = [owned.find(session, JobRow, team, name) for name in dict.fromkeys(job_ids)]
        plans: list[JobDeletion] = []
        for job in sorted(jobs, key=lambda job: -job.number):
            gone = {plan.id for plan in plans}
            plans.append(_checked(session, job, model_only, keep_uploads, gone))
        going = {upload.id for plan in plans for upload in plan.uploads}
        for plan in plans:
            plan.kept_uploads[:] = [one for one in plan.kept_uploads if one.id not in going]
        return plans


def delete_job(service: Service, team: str, job_id: str, *, keep_uploads: bool) -> JobDeletion:
    now = time.time()
    with _deleting(service, team, job_id) as (session, job):
        plan = _checked(session, job, model_only=False, keep_uploads=keep_uploads)
        files = [one.id for one in plan.uploads if one.kind == "file"]
        for name in files:
            deletion.drop_file(session, owned.find(session, FileRow, team, name), now)
        kept = FileRow.id.in_([one.id for one in plan.kept_uploads])
        session.execute(update(FileRow).where(kept).values(released_at=now))
        for prefix in ("files/", "bundles/") if keep_uploads else ("files/",):
            own = delete(InputRow).filter_by(job_id=job.id)
            session.execute(own.where(InputRow.path.startswith(prefix)))
        strike_out(session, job, now)
    with _finishing_later(job_id):
        for name in files:
            deletion.purge_file(service, team, f"files/{name}", now)
        purge_job(service, team, job_id, now)
    service.database.erase_remnants()
    return plan.model_copy(update={"is_deleted": True})


def delete_model(service: Service, team: str, job_id: str) -> JobDeletion:
    """Deletes a job's weights and checkpoints. Its data, scores, events and logs stay."""
    now = time.time()
    with _deleting(service, team, job_id) as (session, job):
        plan = _checked(session, job, model_only=True, keep_uploads=True)
        job.model_deleted_at = now
        _release_model(session, job)
        deletion.schedule(session, team, MODEL + job.id, now)
    with _finishing_later(f"The model of {job_id}"):
        purge_model(service, team, job_id, now)
    return plan.model_copy(update={"is_deleted": True})


def strike_out(session: Session, job: JobRow, now: float) -> None:
    """Takes from the database all that it has of a finished job, but who spent what and when."""
    for table in (EventRow, LogRow, OutputRow, JobDocumentsRow, PreparationRow):
        session.execute(delete(table).filter_by(job_id=job.id))
    asked = delete(FineTuningRow).filter_by(team=job.team, idempotency_key=job.idempotency_key)
    session.execute(asked)
    session.execute(update(AttemptRow).filter_by(job_id=job.id).values(message=None, progress=None))
    _release_model(session, job)
    job.name, job.idempotency_key, job.terminal_reason = DELETED_NAME, f"deleted {job.id}", None
    job.content_hash = job.project_id = job.portable_project_id = ""
    job.recovery = job.recovery and job.recovery | {"resourceApproval": None}
    job.deleted_at, job.delete_at, job.stored_bytes, job.reserved_bytes = now, None, None, 0
    job.version += 1  # so that a sweep which has read the job gives up
    if job.sweep_id:
        _leave_sweep(session, job, job.sweep_id)
    deletion.schedule(session, job.team, JOB + job.id, now)


def remove_folder(service: Service, team: str, job_id: str) -> None:
    folder = service.storage(team).under(f"jobs/{job_id}")
    folder.remove_folder("")
    bucket_cache.forget(folder.under(MODEL_FOLDER))


def purge_job(service: Service, team: str, job_id: str, now: float) -> None:
    """Removes a deleted job's folder, and the tokens and bundles that no other job has."""
    remove_folder(service, team, job_id)
    service.sandbox.remove_abandoned(now)
    with deletion.locked(service) as session:
        job = session.scalars(select(JobRow).filter_by(id=job_id)).one()
        if job.team == team and job.stored_bytes is None:  # else this, or its team's, is done
            retention.release_inputs(session, service.storage(team), job, now)
            deletion.drop_unused_tokens(session, service, team)
            job.stored_bytes = 0


def purge_model(service: Service, team: str, job_id: str, now: float) -> None:
    folder = service.storage(team).under(f"jobs/{job_id}")
    for name in folder.names_in(""):
        if name in quota.WEIGHTS or name.startswith("."):  # or a write that was cut short
            (folder.remove_folder if folder.is_folder(name) else folder.remove)(name)
    folder.remove(PARENT_FILE)
    bucket_cache.forget(folder.under(MODEL_FOLDER))
    with deletion.locked(service) as session:
        if not (pending := session.get(DeletionRow, (team, MODEL + job_id))):
            return
        session.delete(pending)
        if job := owned.first(session, JobRow, team, JobRow.id == job_id, lock=True):
            own = delete(InputRow).filter_by(job_id=job_id)
            session.execute(own.where(retention.IS_COPY_OF_PARENT))
            deletion.drop_unused_tokens(session, service, team)  # a parent is copied there
            job.stored_bytes = None
            Journal(session, job, now).add_event("retention", "Its model was deleted on request.")


@contextmanager
def _deleting(service: Service, team: str, job_id: str) -> Iterator[tuple[Session, JobRow]]:
    quota.measure_jobs(service, team)
    with deletion.locked(service) as session:
        job = owned.find(session, JobRow, team, job_id, lock=True)
        if not State(job.state).is_terminal:
            raise ConflictError(
                "job_not_finished",
                f"{job.id} is still {job.state}, so nothing was deleted. Wait for it to end, or "
                "cancel it first, as `millpond delete --cancel` does.",
            )
        yield session, job


@contextmanager
def _finishing_later(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServiceError(
            f"{what} is deleted, but the storage cannot be used now, so its files are still "
            "there. They will be deleted when the storage is back."
        ) from error


def _checked(
    session: Session,
    job: JobRow,
    model_only: bool,
    keep_uploads: bool,
    gone: Set[str] = frozenset(),
) -> JobDeletion:
    """Plans one deletion, as it will be once the jobs in `gone` have been deleted."""
    if model_only and job.model_deleted_at is not None:
        raise NotFoundError("model_not_found", retention.why_gone(job), "model")
    if keep_uploads and not model_only and not job.is_exportable:
        message = f"{job.id} forbids the download of its uploads, so they cannot outlive it."
        raise ConflictError("export_not_approved", message, "keepUploads")
    uses = Uses(session, job.team)
    derived = [one for one in _derived_from(session, job) if one.id not in gone]
    scoring = {one.id for one in derived if one.rows_to_score}
    _require_unneeded(session, job, {*uses.of(f"jobs/{job.id}")} - gone | scoring)
    own = [row for row in stored_uploads(session, job.team) if job.id in uses.of(path_of(row))]
    uploads = list(map(uses.described, own))
    only_its = [one for one in uploads if {*one.used_by} - gone == {job.id}]
    copying = [one for one in derived if retention.is_kept(one, time.time())]
    going = [] if model_only or keep_uploads else only_its
    return JobDeletion(
        id=job.id,
        name=job.name,
        user_id=job.user,
        state=State(job.state),
        model_only=model_only,
        bytes=(job.model_bytes if model_only else job.stored_bytes) or 0,
        uploads=going,
        kept_uploads=[one for one in uploads if one not in going],
        derived_jobs=[one.id for one in copying if not one.rows_to_score],
    )


def _require_unneeded(session: Session, job: JobRow, users: Set[str]) -> None:
    """Refuses while another job works with this one's model, or has an adapter that needs it."""
    needing = []
    for user in session.scalars(select(JobRow).where(JobRow.id.in_(users)).order_by(JobRow.number)):
        plan = JobDocuments.read(session, user.id).planned.plan
        published = select(OutputRow.path).filter_by(job_id=user.id, path=ARCHIVE)
        is_adapter_of_it = plan.base_job == job.id and session.scalar(published)
        if user.completed_at is None or (is_adapter_of_it and retention.is_kept(user, time.time())):
            needing.append(user.id)
    if needing:
        raise ConflictError(
            "model_in_use",
            f"The model of {job.id} is needed by {some_ids(needing)}, for work "
            "that has not ended or as the base of an adapter. Delete those jobs or their models "
            "first.",
        )


def _derived_from(session: Session, job: JobRow) -> list[JobRow]:
    """Returns the jobs that were given a copy of this one's weights."""
    later = select(JobRow, JobDocumentsRow.spec).join(JobDocumentsRow)
    later = later.where(JobRow.team == job.team, JobRow.number > job.number)
    return [
        one
        for one, spec in session.execute(later.order_by(JobRow.number))
        if (one.recovery or {}).get("sourceJobId") == job.id
        or (spec["data"].get("parent") or {}).get("path", "").startswith(f"jobs/{job.id}/")
    ]


def _leave_sweep(session: Session, job: JobRow, sweep_id: str) -> None:
    """Takes the job's settings out of its sweep, which is deleted with its last job."""
    sweep = owned.find(session, SweepRow, job.team, sweep_id)
    sweep.points = {name: point for name, point in sweep.points.items() if name != job.id}
    if not sweep.points:
        session.delete(sweep)


def _release_model(session: Session, job: JobRow) -> None:
    of_its_model = InputRow.path.startswith(f"jobs/{job.id}/")
    session.execute(delete(InputRow).where(InputRow.team == job.team, of_its_model))
