"""Stores a team's uploads, and finds the uploads and the parent adapter that a job names."""

import hashlib
import io
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any, cast

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from millpond_platform.common.data_files import known_format
from millpond_platform.common.documents import Ref, VersionedRef
from millpond_platform.common.errors import DataError, MillpondError, ParentError, RequestError
from millpond_platform.results.adapter import ARCHIVE, nothing_published
from millpond_platform.results.file_list import MODEL_LIST
from millpond_platform.scheduler import deletion, quota, retention
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.job import DataFile, JobData
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.run_options import MoreUploads
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import DeletionRow, FileRow, JobRow, OutputRow, new_id

_LONGEST_NAME_BYTES = 255
_PIECE_BYTES = 1 << 20


def store_upload(
    service: Service,
    caller: Caller,
    filename: str,
    purpose: str,
    content: IO[bytes],
    kept_seconds: int | None = None,
) -> FileRow:
    name = checked_name(filename, "file")
    if not content.seek(0, io.SEEK_END):
        raise DataError(f"{name} is empty. Give a file with examples in it.").at("file")
    quota.check_room(service, caller.team, content.tell(), f"{name} takes")
    content.seek(0)
    row = new_file(caller, name, purpose, kept_seconds)
    with storing(service, row, pieces_of(content)):
        return row


def checked_name(filename: str, field: str) -> str:
    name = PureWindowsPath(filename).name  # some clients send the whole path, with either slash
    if name in ("", "..") or not name.isprintable() or len(name.encode()) > _LONGEST_NAME_BYTES:
        message = f"The file's name {filename!r:.80} cannot be used. Give it a short, plain one."
        raise RequestError("invalid_filename", message, field)
    try:
        if name != ARCHIVE:
            known_format(Path(name))
    except DataError as error:
        raise error.at(field) from None
    return name


def file_too_large(name: str, most_bytes: int) -> RequestError:
    return RequestError(
        "payload_too_large",
        f"{name} is over the limit of {most_bytes:,} bytes. Compress it or split it, or ask the "
        "operator to raise MILLPOND_MAX_UPLOAD_BYTES.",
    )


def new_file(caller: Caller, name: str, purpose: str, kept_seconds: int | None) -> FileRow:
    """Returns a new file's row, whose size and hash are filled in as the file is stored."""
    now = time.time()
    return FileRow(
        id=new_id("file"),
        team=caller.team,
        user=caller.user,
        created_at=now,
        filename=name,
        purpose=purpose,
        size=0,
        sha256="",
        expires_at=None if kept_seconds is None else now + kept_seconds,
    )


@contextmanager
def storing(service: Service, row: FileRow, pieces: Iterator[bytes]) -> Iterator[Session]:
    """Stores the content, and yields the transaction that adds the row. A refusal keeps nothing."""
    storage, path, content = service.storage(row.team), path_of(row), _HashingReader(pieces)
    deletion.delete_if_orphaned(service, row.team, path)
    storage.copy_in(path, cast(IO[bytes], content))
    row.size, row.sha256 = content.size, content.digest.hexdigest()
    try:
        with service.database.writing() as session:
            yield session
            quota.require_room(session, row.team, row.size, f"{row.filename} takes")
            session.add(row)
            session.execute(delete(DeletionRow).filter_by(team=row.team, path=path))
    except MillpondError:
        storage.remove(path)
        raise


def pieces_of(content: IO[bytes]) -> Iterator[bytes]:
    while piece := content.read(_PIECE_BYTES):
        yield piece


class _HashingReader(io.RawIOBase):
    """Reads pieces as one file, so that it is hashed and stored in a single pass."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")
        self.digest, self.size = hashlib.sha256(), 0

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        piece, self._rest = rest[: len(buffer)], rest[len(buffer) :]
        buffer[: len(piece)] = piece
        self.digest.update(piece)
        self.size += len(piece)
        return len(piece)


def path_of(row: FileRow) -> str:
    return f"files/{row.id}"


def data_file(row: FileRow) -> DataFile:
    return DataFile(id=row.id, path=path_of(row), name=row.filename, sha256=row.sha256)


def find_upload(session: Session, team: str, ref: Ref, field: str) -> FileRow:
    row = owned.find(session, FileRow, team, ref.id, field=f"{field}.id")
    require_hash(ref, row.sha256, field)
    if isinstance(ref, VersionedRef) and ref.revision != 1:
        at = f"{field}.revision"
        raise RequestError("invalid_request", f"{at} should be 1: an upload never changes.", at)
    return row


def require_hash(ref: Ref, actual: str, field: str) -> None:
    if ref.content_hash != actual:
        at = f"{field}.contentHash"
        raise RequestError("content_hash_mismatch", f"{at} should be {actual}.", at)


def uploaded_data(
    session: Session, team: str, train: FileRow, held_out: Sequence[FileRow], recipe: Recipe
) -> JobData:
    """Returns these uploads as a job's data, followed by the recipe's `moreUploads`."""
    more = recipe.millpond.more_uploads or MoreUploads()

    def side(first: Sequence[FileRow], further: Sequence[Ref], key: str) -> tuple[DataFile, ...]:
        field = f"recipe.millpond.moreUploads.{key}"
        rows = [*first, *(find_upload(session, team, ref, field) for ref in further)]
        return tuple(map(data_file, rows))

    return JobData(
        train=side([train], more.train, "train"),
        held_out=side(held_out, more.held_out, "heldOut"),
        kept_out=side([], more.kept_out, "keptOut"),
    )


def find_parent(session: Session, team: str, name: str, will_export: bool) -> DataFile:
    """Returns what a job has published, or an uploaded adapter, to train further."""
    if name.startswith("file-"):
        upload = owned.find(session, FileRow, team, name, field="data.parent")
        return data_file(upload).model_copy(update={"name": ARCHIVE})
    job = owned.find(session, JobRow, team, name.removesuffix(":adapter"), field="data.parent")
    if job.model_deleted_at is not None:
        raise ParentError(retention.why_gone(job)).at("data.parent")
    stored = select(OutputRow).filter_by(job_id=job.id).order_by(OutputRow.position)
    if not (row := session.scalar(stored.where(OutputRow.path.in_([ARCHIVE, MODEL_LIST])))):
        raise nothing_published(job.id, job.state)
    if will_export and not job.is_exportable:  # the new adapter holds the parent's weights
        message = "The parent may not be exported. Give this stage exportApproved false too."
        raise RequestError("export_not_approved", message, "isExportable")
    path, output = f"jobs/{job.id}/{row.path}", row.output
    return DataFile(id=output["id"], path=path, name=row.path, sha256=output["contentHash"])
