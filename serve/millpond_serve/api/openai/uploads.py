"""/v1/uploads: a file that is sent in parts. A completed upload is an ordinary file."""

import hashlib
import io
import time
from collections.abc import Iterator
from typing import IO

from anyio import to_thread

from millpond_platform.admission import inputs
from millpond_platform.common.errors import ConflictError, RequestError
from millpond_platform.scheduler import quota
from millpond_platform.scheduler.deletion import parts_folder
from millpond_platform.scheduler.service import Service
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import FileRow, UploadRow, new_id
from millpond_platform.system.storage import Storage
from millpond_platform.wire.openai.files import Upload, UploadCompletion, UploadPart, UploadRequest
from millpond_serve.api.openai.files import file_view
from millpond_serve.web.routing import Call, Calling, Router, file_form, file_in, slow

router = Router(prefix="/v1/uploads", tags=["Files"])

_IDLE_SECONDS = 3600


@router.post("")
def create_upload(call: Calling, body: UploadRequest) -> Upload:
    """Starts an upload, which expires with its parts an hour after the last of them."""
    name, now = inputs.checked_name(body.filename, "filename"), time.time()
    if body.bytes > (most := call.service.settings.max_upload_bytes):
        raise inputs.file_too_large(name, most).at("bytes")
    row = UploadRow(
        id=new_id("upload"),
        team=call.team,
        user=call.caller.user,
        created_at=now,
        filename=name,
        purpose=body.purpose,
        size=body.bytes,
        expires_at=now + _IDLE_SECONDS,
        file_seconds=body.kept_seconds,
    )
    quota.check_room(call.service, call.team, row.size, f"{name} takes")
    with call.service.database.writing() as session:
        quota.require_room(session, call.team, row.size, f"{name} takes")
        session.add(row)
    return _view(row)


@router.post("/{upload_id}/parts", openapi_extra=file_form("data", {}))
async def add_upload_part(call: Calling, upload_id: str) -> UploadPart:
    """Adds a part of at most 64 MiB. Parts may come in any order, and in parallel."""
    _pending(await to_thread.run_sync(call.find, UploadRow, upload_id))
    async with call.request.form(max_files=1, max_fields=8) as form:
        return await call.slowly(add_part, call, upload_id, file_in(form, "data").file)


@router.post("/{upload_id}/complete")
@slow
def complete_upload(call: Calling, upload_id: str, body: UploadCompletion) -> Upload:
    """Joins the parts in the order given, into the reply's `file`. A repeat gets the same file."""
    row = call.find(UploadRow, upload_id)
    try:
        return _join_parts(call.service, _pending(row), body)
    except (RequestError, OSError):  # another request may have taken the parts
        row = call.find(UploadRow, upload_id)
        if row.file_id:
            return _view(row, call.find(FileRow, row.file_id))
        _pending(row)
        raise


@router.post("/{upload_id}/cancel")
@slow
def cancel_upload(call: Calling, upload_id: str) -> Upload:
    with call.service.database.writing() as session:
        row = owned.find(session, UploadRow, call.team, upload_id, lock=True)
        if row.status != "cancelled":
            _pending(row).status = "cancelled"
    call.service.storage(call.team).remove_folder(parts_folder(row))
    return _view(row)


def add_part(call: Call, upload_id: str, content: IO[bytes]) -> UploadPart:
    size, storage = content.seek(0, io.SEEK_END), call.service.storage(call.team)
    with call.service.database.writing() as session:
        row = _pending(owned.find(session, UploadRow, call.team, upload_id, lock=True))
        # Twice its size leaves room for parts that are sent again.
        if not 0 < size <= row.size or row.received + size > 2 * row.size:
            raise RequestError(
                "invalid_request",
                f"The upload is of {row.size:,} bytes and has had {row.received:,}, so a part of "
                f"{size:,} cannot belong to it. Create another with the file's size.",
                "data",
            )
        row.received += size
        row.expires_at = time.time() + _IDLE_SECONDS
    part = UploadPart(id=new_id("part"), created_at=int(time.time()), upload_id=row.id)
    content.seek(0)
    storage.copy_in(f"{parts_folder(row)}/{part.id}", content)
    try:
        _pending(call.find(UploadRow, upload_id))
    except RequestError:  # it was closed meanwhile
        storage.remove_folder(parts_folder(row))
        raise
    return part


def _join_parts(service: Service, row: UploadRow, request: UploadCompletion) -> Upload:
    parts = service.storage(row.team).under(parts_folder(row))
    _check_parts(row, parts, request.part_ids)
    md5 = hashlib.md5(usedforsecurity=False)

    def pieces() -> Iterator[bytes]:
        for part in request.part_ids:
            with parts.open(part) as content:
                for piece in inputs.pieces_of(content):
                    if request.md5:
                        md5.update(piece)
                    yield piece

    caller = Caller(row.team, row.user, is_operator=False)
    file = inputs.new_file(caller, row.filename, row.purpose, row.file_seconds)
    with inputs.storing(service, file, pieces()) as session:
        if request.md5 and request.md5.lower() != md5.hexdigest():
            message = f"The parts' md5 is {md5.hexdigest()}. Check their order, or send them again."
            raise RequestError("content_hash_mismatch", message, "md5")
        row = _pending(owned.find(session, UploadRow, row.team, row.id, lock=True))
        row.status, row.file_id = "completed", file.id
    service.storage(row.team).remove_folder(parts_folder(row))
    return _view(row, file)


def _check_parts(row: UploadRow, parts: Storage, names: list[str]) -> None:
    stored = {name for name in parts.names_in("") if not name.startswith(".")}
    if unknown := [name for name in names if name not in stored]:
        fault = f"The upload has no part {unknown[0]!r:.80}. Give the ids that its parts were given"
    elif len(set(names)) < len(names):
        fault = "A part is named twice. Name each once"
    elif (size := sum(map(parts.size, names))) != row.size:
        fault = f"These parts have {size:,} bytes, and the upload is of {row.size:,}. Name them all"
    else:
        return
    raise RequestError("invalid_request", f"{fault}.", "part_ids")


def _pending(row: UploadRow) -> UploadRow:
    """Returns the upload, or refuses one that is completed or cancelled."""
    if row.status != "pending":
        raise ConflictError("upload_closed", f"{row.id} is {row.status}. Create another upload.")
    return row


def _view(row: UploadRow, file: FileRow | None = None) -> Upload:
    return Upload(
        id=row.id,
        bytes=row.size,
        created_at=int(row.created_at),
        expires_at=int(row.expires_at),
        filename=row.filename,
        purpose=row.purpose,
        status=row.status,
        file=file_view(file) if file else None,
    )
