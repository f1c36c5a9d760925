"""/v1/files, in OpenAI's shape."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from starlette.datastructures import UploadFile
from starlette.responses import Response

from millpond_platform.contracts.files import DeletedFile, File, FilePage
from millpond_platform.errors import RequestError
from millpond_platform.jobs import retention, uploads
from millpond_platform.jobs.uploads import file_view
from millpond_platform.store import owned
from millpond_platform.store.tables import FileRow
from millpond_serve.downloads import BYTES, download
from millpond_serve.gate import too_large
from millpond_serve.routing import Calling, reply

router = APIRouter(prefix="/v1/files", tags=["Files"])

_PURPOSES = ("fine-tune", "evals", "user_data")
_FIELDS = {
    "file": {"type": "string", "format": "binary"},
    "purpose": {"enum": _PURPOSES, "default": _PURPOSES[0]},
}
_FORM = {
    "multipart/form-data": {
        "schema": {"type": "object", "properties": _FIELDS, "required": ["file"]}
    }
}


@router.post("", response_model=File, openapi_extra={"requestBody": {"content": _FORM}})
async def upload_file(call: Calling) -> Response:
    """The name's ending gives the format. The rows are checked when a job names the file."""
    async with call.request.form(max_files=1, max_fields=8) as form:
        file, purpose = form.get("file"), form.get("purpose", _PURPOSES[0])
        if not isinstance(file, UploadFile):
            message = "The form has no file. Send one as `curl -F file=@data.jsonl` does."
            raise RequestError("invalid_request", message, "file")
        if purpose not in _PURPOSES:
            message = f"purpose should be one of {', '.join(_PURPOSES)}."
            raise RequestError("invalid_request", message, "purpose")
        if (file.size or 0) > (most := call.service.settings.max_upload_bytes):
            raise too_large(most)
        name = file.filename or ""
        row = await call.slowly(uploads.store_upload, call.caller, name, purpose, file.file)
    return reply(file_view(row))


@router.get("", response_model=FilePage)
def list_files(
    call: Calling,
    purpose: str | None = None,
    sha256: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    filters = owned.matching({FileRow.purpose: purpose, FileRow.sha256: sha256})
    paging = owned.Paging(limit, after, "after", newest_first=order == "desc")
    with call.service.database.reading() as session:
        rows, cursor = owned.page(session, FileRow, call.team, paging, *filters)
    first, last = (rows[0].id, rows[-1].id) if rows else (None, None)
    files = list(map(file_view, rows))
    return reply(FilePage(data=files, first_id=first, last_id=last, has_more=cursor is not None))


@router.get("/{file_id}", response_model=File)
def get_file(call: Calling, file_id: str) -> Response:
    with call.service.database.reading() as session:
        return reply(file_view(owned.find(session, FileRow, call.team, file_id)))


@router.get("/{file_id}/content", **BYTES)
def get_file_content(call: Calling, file_id: str) -> Response:
    with call.service.database.reading() as session:
        row = owned.find(session, FileRow, call.team, file_id)
        retention.require_exportable(session, call.team, uploads.path_of(row))
    return download(call.service.storage(call.team), uploads.path_of(row), row.filename)


@router.delete("/{file_id}", response_model=DeletedFile)
def delete_file(call: Calling, file_id: str) -> Response:
    uploads.delete_upload(call.service, call.team, file_id)
    return reply(DeletedFile(id=file_id))
