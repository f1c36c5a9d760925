"""Deletes an upload with every copy of its rows: tokens, caches, plans and finished jobs' replies.

A deletion is recorded in the transaction that drops the upload, and that record is removed last.
So the reconciler finishes an interrupted deletion, and repeats it when a job with the rows ends.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from millpond_platform.common.errors import NotFoundError, ServiceError
from millpond_platform.results.job import State
from millpond_platform.scheduler.redaction import redact_folder, reissue_receipt
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.methods import METHODS, MethodName
from millpond_platform.store import owned
from millpond_platform.store.journal import Journal
from millpond_platform.store.lease import read_lease
from millpond_platform.store.tables import (
    DeletionRow,
    FileRow,
    InputRow,
    JobDocumentsRow,
    JobRow,
    Owned,
    PlanRow,
    UploadRow,
)

ERASE = "erase/"  # starts the path of a deletion that `erasure` carries out
_FILES = "files/"
_SECONDS_BETWEEN_TRIES = 60
_SECONDS_UNTIL_ORPHANED = 3600
_MAX_EXPIRED_AT_ONCE = 100


def delete_file(service: Service, team: str, name: str) -> None:
    """Deletes an upload. On return, only an unfinished job still has its rows."""
    now, path = time.time(), _FILES + name
    with locked(service) as session:
        drop_file(session, owned.find(session, FileRow, team, name), now)
    try:
        purge_file(service, team, path, now)
    except OSError as error:
        raise ServiceError(
            f"{name} is deleted, but the storage cannot be used now, so its copies are still "
            "there. They will be deleted when the storage is back."
        ) from error
    service.database.erase_remnants()


def drop_file(session: Session, row: FileRow, now: float) -> None:
    """Drops an upload's row. Call `purge_file` next, or the reconciler will."""
    _drop(session, row, _FILES + row.id, now, due_at=now + _SECONDS_BETWEEN_TRIES)


def schedule(
    session: Session, team: str, path: str, now: float, seconds: float = _SECONDS_BETWEEN_TRIES
) -> None:
    """Has the reconciler carry out a deletion after that long."""
    session.merge(DeletionRow(team=team, path=path, requested_at=now, due_at=now + seconds))


def sweep(service: Service, now: float) -> None:
    """Drops the files and the uploads in parts that have expired, and carries out one deletion."""
    files = select(FileRow).where(FileRow.expires_at <= now).limit(_MAX_EXPIRED_AT_ONCE)
    uploads = select(UploadRow).where(UploadRow.expires_at <= now).limit(_MAX_EXPIRED_AT_ONCE)
    due = select(DeletionRow).where(DeletionRow.due_at <= now).order_by(DeletionRow.due_at).limit(1)
    due = due.where(~DeletionRow.path.startswith(ERASE))
    with service.database.reading() as session:
        if not (session.scalar(files) or session.scalar(uploads) or session.scalar(due)):
            return
    with locked(service) as session:
        for file in session.scalars(files).all():
            _drop(session, file, _FILES + file.id, now, due_at=now)
        for upload in session.scalars(uploads.with_for_update()).all():
            _drop(session, upload, parts_folder(upload), now, due_at=now)
        if not (deletion := session.scalar(due)):
            return
        team, (kind, _, name) = deletion.team, deletion.path.partition("/")
        table = JobRow if kind == "jobs" else FileRow
        if session.scalar(select(table.id).filter_by(id=name)):  # it got its row after all
            session.delete(deletion)
            return
        deletion.due_at = now + _SECONDS_BETWEEN_TRIES  # one that fails holds up no other
    if kind == "files":
        purge_file(service, team, deletion.path, now)
        service.database.erase_remnants()
        return
    service.storage(team).remove_folder(deletion.path)
    with service.database.writing() as session:
        session.execute(delete(DeletionRow).filter_by(team=team, path=deletion.path))


def parts_folder(upload: UploadRow) -> str:
    return f"uploads/{upload.id}"


def delete_if_orphaned(service: Service, team: str, path: str) -> None:
    """Schedules the deletion of `files/ID` or `jobs/ID`, in case that id never gets its row."""
    now = time.time()
    with service.database.writing() as session:
        due_at = now + _SECONDS_UNTIL_ORPHANED
        session.add(DeletionRow(team=team, path=path, requested_at=now, due_at=due_at))


def require_uploads(session: Session, team: str, paths: Iterable[str]) -> None:
    """Refuses if one of these paths is of an upload that has been deleted."""
    for path in _deleted(session, team, paths):
        message = f"{path.removeprefix(_FILES)} has been deleted. Upload the data again."
        raise NotFoundError("file_not_found", message)


@contextmanager
def reading_uploads(service: Service, team: str, paths: list[str]) -> Iterator[None]:
    """Guards a data check: if an upload is deleted meanwhile, the new tokens are deleted too."""
    with service.database.reading() as session:
        require_uploads(session, team, paths)
    try:
        yield
    finally:
        with service.database.reading() as session:
            for path in _deleted(session, team, paths):
                purge_file(service, team, path, time.time())
                require_uploads(session, team, [path])


def why_not_recoverable(job: JobRow) -> str | None:
    if job.model_deleted_at is not None:
        return f"The model of {job.id} has been deleted, with its checkpoints. Submit a new job."
    if job.data_deleted_at is None:
        return None
    return (
        f"An upload that {job.id} was trained or scored on has been deleted, and its tokens with "
        "it. Upload the data again and submit a new job, which can start from this one's weights."
    )


def drop_unused_tokens(session: Session, service: Service, team: str) -> None:
    """Removes the team's tokens that no job has, its token cache and its cached plans.

    None of them says which upload it came from. Hold the lease's lock, as admission does.
    """
    storage = service.storage(team)
    needed = set(session.scalars(select(InputRow.path).filter_by(team=team)))
    for path in {f"tokens/{name}" for name in storage.names_in("tokens")} - needed:
        read_lease(session, lock=True)  # PostgreSQL ends an idle transaction, and frees its lock
        storage.remove(path)
    session.execute(delete(PlanRow).filter_by(team=team))
    for cached in service.settings.of_team(team).cache("tokens").glob("*"):
        cached.unlink(missing_ok=True)


@contextmanager
def locked(service: Service) -> Iterator[Session]:
    """Opens a transaction during which no job is admitted or ends."""
    with service.database.writing() as session:
        read_lease(session, lock=True)
        yield session


def _drop(session: Session, row: Owned, path: str, now: float, due_at: float) -> None:
    session.delete(row)
    session.merge(DeletionRow(team=row.team, path=path, requested_at=now, due_at=due_at))


def _deleted(session: Session, team: str, paths: Iterable[str]) -> list[str]:
    names = {path.removeprefix(_FILES) for path in paths if path.startswith(_FILES)}
    kept = session.scalars(select(FileRow.id).where(FileRow.team == team, FileRow.id.in_(names)))
    return [_FILES + name for name in sorted(names.difference(kept))]


def purge_file(service: Service, team: str, path: str, now: float) -> None:
    """Removes a dropped upload and its copies, and then ends or postpones its deletion."""
    _remove_content(service, team, path.removeprefix(_FILES))
    service.sandbox.remove_abandoned(now)
    with service.database.reading() as session:
        finished = [job for job in _jobs_using(session, team, path) if State(job.state).is_terminal]
    for job in finished:
        _purge_job(service, job, path, now)
    with locked(service) as session:
        drop_unused_tokens(session, service, team)
        if not (deletion := session.get(DeletionRow, (team, path))):
            return
        jobs = _jobs_using(session, team, path)
        # A check that was under way may yet write tokens, and be killed before it can tidy up.
        last_write = deletion.requested_at + service.settings.check_seconds
        if any(State(job.state).is_terminal for job in jobs):  # it has ended meanwhile
            deletion.due_at = now
        elif now <= last_write:
            deletion.due_at = last_write + _SECONDS_BETWEEN_TRIES
        elif jobs:
            deletion.due_at = None
        else:
            session.delete(deletion)


def _remove_content(service: Service, team: str, name: str) -> None:
    """Removes an upload, with the staging file and the parts that a killed write leaves."""
    storage = service.storage(team)
    partial = [one for one in storage.names_in("files") if one.startswith(f".{name}.")]
    for one in (name, *partial):
        storage.remove(_FILES + one)
    with service.database.reading() as session:
        upload = session.scalar(select(UploadRow).filter_by(file_id=name))
    if upload:
        storage.remove_folder(parts_folder(upload))
        with service.database.writing() as session:  # it has the file's name
            session.execute(delete(UploadRow).filter_by(id=upload.id))


def _jobs_using(session: Session, team: str, path: str) -> list[JobRow]:
    query = select(JobRow).join(InputRow).where(InputRow.team == team, InputRow.path == path)
    return list(session.scalars(query))


def _purge_job(service: Service, job: JobRow, path: str, now: float) -> None:
    name, inputs = path.removeprefix(_FILES), delete(InputRow).filter_by(job_id=job.id)
    with service.database.reading() as session:
        if not (documents := session.get(JobDocumentsRow, job.id)):  # it was deleted meanwhile
            return
    parent = documents.spec["data"].get("parent")
    if parent and parent["id"] == name:  # it holds no rows, and is part of the job's own adapter
        with service.database.writing() as session:
            session.execute(inputs.filter_by(path=path))
        return
    has_samples = bool(documents.planned["recipe"].get("millpond", {}).get("samples"))
    has_replies = has_samples or METHODS[cast(MethodName, job.method)].samples
    has_replies |= bool(job.rows_to_score)
    redacted = redact_folder(service.run_folder(job).storage, has_replies=has_replies)
    with locked(service) as session:
        journal = Journal.if_unchanged(session, job, now)
        if session.get(InputRow, (job.id, path)):
            journal.job.data_deleted_at = journal.job.data_deleted_at or now
            message = f"{name} was deleted, and with it this job's tokens and its replies' texts."
            journal.add_event("retention", message, {"fileId": name})
        journal.job.stored_bytes = None
        reissue_receipt(journal, redacted)
        session.execute(inputs.where((InputRow.path == path) | InputRow.path.like("tokens/%")))
