"""Deletes a job's data and outputs after `retentionDays`, and enforces `exportApproved`."""

import json
from collections.abc import Iterable

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from millpond_platform.common.errors import ConflictError, RequestError
from millpond_platform.models import bucket_cache
from millpond_platform.results.file_list import (
    MODEL_FOLDER,
    MODEL_LIST,
    adapter_weights_of,
    model_list_of,
)
from millpond_platform.scheduler import deletion
from millpond_platform.scheduler.redaction import forget_graders
from millpond_platform.scheduler.service import Service
from millpond_platform.store import owned
from millpond_platform.store.journal import Journal
from millpond_platform.store.lease import Lease, read_lease
from millpond_platform.store.tables import (
    BundleRow,
    DeletionRow,
    FileRow,
    InputRow,
    JobRow,
    OutputRow,
    PreparationRow,
)
from millpond_platform.system.storage import Storage

IS_COPY_OF_PARENT = InputRow.path.like("tokens/%.safetensors")
_MIN_DAYS = 1  # so that what was paid for can be fetched
_MAX_DAYS = 365_000  # so that the time can still be written as a date
_SECONDS_PER_DAY = 24 * 3600
_SECONDS_BETWEEN_TRIES = 3600


def deletion_time(job: JobRow) -> float | None:
    """Returns when the job's data and outputs are deleted, or None if it runs or keeps them."""
    if job.completed_at is None or job.retention_days is None:
        return None
    return job.completed_at + min(max(job.retention_days, _MIN_DAYS), _MAX_DAYS) * _SECONDS_PER_DAY


def has_expired(job: JobRow, now: float) -> bool:
    """Returns whether the job's retention is over. It checks the date, as a sweep may be late."""
    due_at = deletion_time(job)
    return due_at is not None and (job.delete_at is None or due_at <= now)


def is_kept(job: JobRow, now: float) -> bool:
    """Returns whether the job's weights have neither expired nor been deleted."""
    return job.model_deleted_at is None and not has_expired(job, now)


def why_gone(job: JobRow) -> str:
    if job.model_deleted_at is not None:
        return f"The model of {job.id} has been deleted. Train it again."
    return f"{job.id} was deleted, as its retentionDays asked. Train it again."


def schedule_deletion(journal: Journal) -> None:
    """Sets the deletion time of a job that ends, and resumes the deletions that waited for it."""
    job = journal.job
    job.delete_at = deletion_time(job)
    inputs = select(InputRow.path).filter_by(job_id=job.id)
    waiting = update(DeletionRow).where(DeletionRow.team == job.team, DeletionRow.path.in_(inputs))
    journal.session.execute(waiting.values(due_at=journal.now))
    if job.rows_to_score:
        _release_scored_weights(journal)


def _release_scored_weights(journal: Journal) -> None:
    """Lets go of the models of an evaluation, which cannot run again, so that they can expire."""
    session, job, now = journal.session, journal.job, journal.now
    own = select(InputRow).filter_by(job_id=job.id)
    for row in session.scalars(own.where(IS_COPY_OF_PARENT | InputRow.path.like("jobs/%"))).all():
        session.delete(row)
        if row.path.startswith("jobs/"):
            _resume_expiry(session, row, now)
    deletion.schedule(session, job.team, f"jobs/{job.id}/tokens", now, 0)


def _resume_expiry(session: Session, freed: InputRow, now: float) -> None:
    """Has a model's own job swept again, if only this input kept the model past its retention."""
    owner = owned.find(session, JobRow, freed.team, freed.path.split("/")[1])
    using = select(InputRow.job_id).filter_by(team=freed.team, path=freed.path)
    if has_expired(owner, now) and not session.scalar(using.limit(1)):
        owner.delete_at = now


def require_models(session: Session, team: str, paths: Iterable[str]) -> None:
    """Refuses if one of these paths is of a deleted model, whose files may not have gone yet."""
    for name in (path.split("/")[1] for path in paths if path.startswith("jobs/")):
        if (owner := owned.find(session, JobRow, team, name)).model_deleted_at is not None:
            raise ConflictError("data_deleted", why_gone(owner))


def sweep(service: Service, lease: Lease, now: float) -> None:
    """Deletes one job's files and then its rows, so that an interrupted sweep is repeated."""
    with service.database.reading() as session:
        due = select(JobRow).where(JobRow.delete_at <= now).order_by(JobRow.delete_at).limit(1)
        if not (seen := session.scalar(due)):
            return
    storage = service.storage(seen.team)
    model, adapter = model_list_of(seen.id), adapter_weights_of(seen.id)
    with lease.writing() as session:  # one that fails goes to the back, and holds up no other
        Journal.if_unchanged(session, seen, now).job.delete_at = now + _SECONDS_BETWEEN_TRIES
    with lease.writing() as session:
        using = select(InputRow.job_id).filter_by(team=seen.team)
        heir = session.scalar(using.where(InputRow.path.in_([model, adapter])).limit(1))
        # Under the lease's lock, so that no job is admitted with it.
        if not heir and _published_a_model(session, seen):
            storage.remove(model)
        elif not heir:
            storage.remove(adapter)
    _remove_files(storage, seen, keeps_model=bool(heir))
    with lease.writing() as session:
        journal = Journal.if_unchanged(session, seen, now)
        forget_graders(journal)
        journal.job.stored_bytes = None
        if release_inputs(session, storage, journal.job, now):
            journal.job.delete_at = None
            message = "Its data and artifacts were deleted, as retentionDays asks."
            if heir:
                message += f" Its model is kept while a job uses it, such as {heir}."
            journal.add_event("retention", message)
        deletion.drop_unused_tokens(session, service, seen.team)


def _published_a_model(session: Session, job: JobRow) -> bool:
    return bool(session.scalar(select(OutputRow.path).filter_by(job_id=job.id, path=MODEL_LIST)))


def _remove_files(storage: Storage, job: JobRow, *, keeps_model: bool) -> None:
    folder = storage.under(f"jobs/{job.id}")
    if not keeps_model:
        storage.remove_folder(f"jobs/{job.id}")
        bucket_cache.forget(folder.under(MODEL_FOLDER))
        return
    # An adapter's run.json says where its base model is.
    kept = {MODEL_FOLDER, MODEL_LIST} if folder.exists(MODEL_LIST) else {"adapter", "run.json"}
    for name in {*folder.names_in("")} - kept:
        (folder.remove_folder if folder.is_folder(name) else folder.remove)(name)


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


def release_inputs(session: Session, storage: Storage, job: JobRow, now: float) -> bool:
    """Deletes the inputs that no other job has. Returns False if a preparation needs one."""
    waiting = select(PreparationRow.submission).filter_by(team=job.team, state="prepared")
    prepared = json.dumps(list(session.scalars(waiting)))
    own = session.scalars(select(InputRow).filter_by(job_id=job.id)).all()
    freed = [row for row in own if not row.path.startswith("files/") or _name(row) not in prepared]
    for row in freed:
        session.delete(row)
    needed = set(session.scalars(select(InputRow.path).filter_by(team=job.team)))
    for row in freed:
        read_lease(session, lock=True)  # PostgreSQL ends an idle transaction, and frees its lock
        if row.path.startswith("bundles/") and row.path not in needed:
            storage.remove_folder(row.path)
            session.execute(delete(BundleRow).filter_by(team=job.team, manifest_hash=_name(row)))
        elif row.path.startswith("jobs/"):  # a model, which its own job's sweep deletes
            _resume_expiry(session, row, now)
        elif row.path not in needed:
            storage.remove(row.path)
            session.execute(delete(FileRow).filter_by(team=job.team, id=_name(row)))
    return len(freed) == len(own)


def _name(row: InputRow) -> str:
    return row.path.partition("/")[2]
