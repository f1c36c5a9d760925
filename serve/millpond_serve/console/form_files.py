"""The files of the form for a new job. A field holds an upload's id, or an earlier job's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.datastructures import UploadFile

from millpond_platform.admission import inputs
from millpond_platform.common.errors import RecipeError, RequestError
from millpond_platform.common.hashes import file_sha256
from millpond_platform.common.sources import SIDES
from millpond_platform.scheduler import retention
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.spec.job import JOB_ID, JobSpec
from millpond_platform.store import owned
from millpond_platform.store.tables import FileRow, JobRow
from millpond_serve.console.job_fields import JOB_FIELD, KEPT_FIELDS, SIDE_FIELDS, TEMPLATE_FIELD
from millpond_serve.web.routing import Call

MAX_TEMPLATE_BYTES = 48 << 10
# A job keeps its own copy of a grader or a recipe, so the upload need only outlast the form.
FORM_SECONDS = 24 * 3600
_TEMPLATE_NAME = "chat-template"  # with an ending, it would be taken for data of that format


class Kept(NamedTuple):
    """What a field can use again."""

    id: str
    filename: str
    size: int | None = None


def keep_upload(call: Call, field: str, file: UploadFile) -> FileRow:
    """Stores posted data or a template, unless the team already has the same file."""
    name, limit = file.filename or "", call.service.settings.max_upload_bytes
    if field == TEMPLATE_FIELD:
        _template_in(file.file)
        file.file.seek(0)
        name = _TEMPLATE_NAME
    elif (file.size or 0) > limit:
        message = (
            f"{name:.255} is over the limit of {limit:,} bytes. Upload a part, or compress it."
        )
        raise RequestError("payload_too_large", message)
    # A second copy would belong to no job, and so outlive the retention of the first.
    digest = file_sha256(file.file)
    same = (FileRow.sha256 == digest, FileRow.filename == name, FileRow.expires_at.is_(None))
    with call.service.database.reading() as session:
        known = owned.first(session, FileRow, call.team, *same)
    file.file.seek(0)
    return known or inputs.store_upload(call.service, call.caller, name, "fine-tune", file.file)


def kept_files(call: Call, typed: Mapping[str, str]) -> dict[str, Kept]:
    """Returns what the fields name, except any that is deleted or is another team's."""
    with call.service.database.reading() as session:
        found = {
            field: _kept(session, call.team, field, typed[field])
            for field in KEPT_FIELDS
            if field in typed
        }
    return {field: kept for field, kept in found.items() if kept}


def data_of(call: Call, typed: Mapping[str, str], field: str) -> str | list[Any] | None:
    """Returns the uploads that a field of data names, as the short request takes them."""
    if not JOB_ID.fullmatch(name := typed.get(field, "")):
        return name or None
    with call.service.database.reading() as session:
        spec = spec_of(session, call.team, name, field)
    entries: list[Any] = _uploads_of(spec, field)
    sources = (spec.recipe.millpond.sources or {}).get(SIDES[SIDE_FIELDS.index(field)], ())
    place = 0
    for source in sources:  # which takes the place of its files, with its weight and its limit
        files = list(source.files)
        place = next(at for at in range(place, len(entries)) if entries[at:][: len(files)] == files)
        entries[place : place + len(files)] = [source.wire()]
    return entries or None


def template_of(call: Call, typed: Mapping[str, str]) -> str | None:
    if JOB_ID.fullmatch(name := typed[TEMPLATE_FIELD]):
        with call.service.database.reading() as session:
            return spec_of(session, call.team, name, TEMPLATE_FIELD).recipe.millpond.chat_template
    with opened(call, typed, TEMPLATE_FIELD) as (_, file):
        return _template_in(file)


def spec_of(session: Session, team: str, job_id: str, field: str | None) -> JobSpec:
    """Returns an earlier job's spec. It must be exportable, since the new job would show it."""
    job = owned.find(session, JobRow, team, job_id, field=field)
    if not job.is_exportable:
        message = f"{job.id} was submitted with exportApproved false. Choose its files again."
        raise RequestError("export_not_approved", message, field)
    return JobDocuments.read(session, job.id).spec


@contextmanager
def opened(call: Call, typed: Mapping[str, str], field: str) -> Iterator[tuple[str, IO[bytes]]]:
    """Opens an upload. It must be exportable, since the check or the job will show its text."""
    with call.service.database.reading() as session:
        upload = owned.find(session, FileRow, call.team, typed[field], field=field)
        retention.require_exportable(session, call.team, inputs.path_of(upload))
    with call.service.storage(call.team).open(inputs.path_of(upload)) as file, blamed_on(field):
        yield upload.filename, file


@contextmanager
def blamed_on(field: str) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        error.field = field
        raise


def _kept(session: Session, team: str, field: str, name: str) -> Kept | None:
    ids = [name]
    if JOB_ID.fullmatch(name):
        try:
            spec = spec_of(session, team, name, field)
        except RequestError:
            return None
        if field not in SIDE_FIELDS:
            own = spec.recipe.millpond
            has = {JOB_FIELD: own.graders, TEMPLATE_FIELD: own.chat_template}.get(field)
            noun = "graders" if field == JOB_FIELD else "template"
            return Kept(name, f"the {noun} of {name}") if has else None
        ids = _uploads_of(spec, field)
    query = select(FileRow).where(FileRow.team == team, FileRow.id.in_(ids))
    rows = {row.id: row for row in session.scalars(query)}
    if not ids or rows.keys() != set(ids):
        return None
    more = f" and {len(ids) - 1:,} more" if ids[1:] else ""
    return Kept(name, rows[ids[0]].filename + more, sum(row.size for row in rows.values()))


def _uploads_of(spec: JobSpec, field: str) -> list[str]:
    return [file.id for file in spec.data.sides[SIDE_FIELDS.index(field)]]


def _template_in(file: IO[bytes]) -> str:
    content = file.read(MAX_TEMPLATE_BYTES + 1)
    try:
        source = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        source = ""
    is_json = source.lstrip().startswith('{"')
    if len(content) > MAX_TEMPLATE_BYTES or is_json or "messages" not in source:
        message = (
            f"A chat template is Jinja that reads `messages`, in UTF-8, of at most "
            f"{MAX_TEMPLATE_BYTES >> 10} KiB. Give one such as a model's chat_template.jinja."
        )
        raise RequestError("invalid_request", message, TEMPLATE_FIELD)
    return source
