"""Data files that a team has uploaded."""

import time
from pathlib import Path, PureWindowsPath
from typing import IO

from sqlalchemy.orm import Session

from millpond_platform.contracts.canonical import file_sha256
from millpond_platform.contracts.files import File
from millpond_platform.contracts.wire import Ref, VersionedRef
from millpond_platform.data.readers.files import known_format
from millpond_platform.errors import DataError, RequestError
from millpond_platform.jobs.service import Service
from millpond_platform.runs.lineage import ARCHIVE
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import FileRow, new_id

_LONGEST_NAME_BYTES = 255


def store_upload(
    service: Service, caller: Caller, filename: str, purpose: str, content: IO[bytes]
) -> FileRow:
    name = PureWindowsPath(filename).name  # some clients send the whole path, with either slash
    if name in ("", "..") or not name.isprintable() or len(name.encode()) > _LONGEST_NAME_BYTES:
        message = f"The file's name {filename!r:.80} cannot be used. Give it a short, plain one."
        raise RequestError("invalid_filename", message, "file")
    try:
        if name != ARCHIVE:
            known_format(Path(name))
    except DataError as error:
        raise error.at("file") from None
    digest = file_sha256(content)
    if not (size := content.seek(0, 2)):
        raise DataError(f"{name} is empty. Give a file with examples in it.").at("file")
    row = FileRow(
        id=new_id("file"),
        team=caller.team,
        user=caller.user,
        created_at=time.time(),
        filename=name,
        purpose=purpose,
        size=size,
        sha256=digest,
    )
    content.seek(0)
    service.storage(caller.team).copy_in(path_of(row), content)
    with service.database.writing() as session:
        session.add(row)
    return row


def delete_upload(service: Service, team: str, name: str) -> None:
    """A job has its own copy of the tokens, so none is harmed."""
    with service.database.writing() as session:
        row = owned.find(session, FileRow, team, name, lock=True)
        session.delete(row)
    service.storage(team).remove(path_of(row))


def find_upload(session: Session, team: str, ref: Ref, field: str) -> FileRow:
    row = owned.find(session, FileRow, team, ref.id, field=f"{field}.id")
    if ref.content_hash != row.sha256:
        at = f"{field}.contentHash"
        raise RequestError("content_hash_mismatch", f"{at} should be {row.sha256}.", at)
    if isinstance(ref, VersionedRef) and ref.revision != 1:
        at = f"{field}.revision"
        raise RequestError("invalid_request", f"{at} should be 1: an upload never changes.", at)
    return row


def path_of(row: FileRow) -> str:
    return f"files/{row.id}"


def file_view(row: FileRow) -> File:
    return File(
        id=row.id,
        bytes=row.size,
        created_at=int(row.created_at),
        filename=row.filename,
        purpose=row.purpose,
        sha256=row.sha256,
    )
