"""Finds and pages what a team owns, and finds what an idempotency key has already made."""

from typing import Any, NamedTuple, TypeVar, cast

from sqlalchemy import ColumnElement, bindparam, select
from sqlalchemy.orm import Session

from millpond_platform.common.errors import ConflictError, NotFoundError, RequestError
from millpond_platform.store.database import Database
from millpond_platform.store.tables import BundleRow, JobRow, Owned, PreparationRow

_Row = TypeVar("_Row", bound=Owned)

_JOBS = JobRow.__table__.c
_SHOWN = select(
    _JOBS.user_id.label("user"),
    *_JOBS[
        "id", "number", "team", "name", "content_hash", "project_id", "portable_project_id",
        "project_revision", "state", "phase", "version", "queue_position", "steps_done",
        "steps_planned", "spent", "terminal_reason", "created_at", "updated_at", "completed_at",
        "recovery", "kind", "method", "parameterization", "qualify_groups", "steps_skipped",
        "rows_to_score", "rows_scored",
    ],
).where(_JOBS.team == bindparam("team"), _JOBS.deleted_at.is_(None))  # fmt: skip
_ONE = _SHOWN.where(_JOBS.id == bindparam("id"))
_PAGE = _SHOWN.where(_JOBS.number < bindparam("before"))
_PAGE = _PAGE.order_by(_JOBS.number.desc()).limit(bindparam("limit"))
_PROJECT_PAGE = _PAGE.where(_JOBS.project_id == bindparam("project"))
_PAST_EVERY_NUMBER = 2**31 - 1

_KeyedRow = TypeVar("_KeyedRow", BundleRow, JobRow, PreparationRow)


class Paging(NamedTuple):
    limit: int
    after: str | None  # the id of the last item of the page before
    after_field: str
    newest_first: bool = True


def _of(table: type[Owned], team: str) -> ColumnElement[bool]:
    is_its = table.team == team
    return is_its & JobRow.deleted_at.is_(None) if table is JobRow else is_its


def first(
    session: Session, table: type[_Row], team: str, *conditions: Any, lock: bool = False
) -> _Row | None:
    query = select(table).where(_of(table, team), *conditions).order_by(table.number).limit(1)
    return session.scalar(query.with_for_update() if lock else query)


def find(
    session: Session,
    table: type[_Row],
    team: str,
    name: str,
    *,
    field: str | None = None,
    lock: bool = False,
) -> _Row:
    query = select(table).where(table.id == name)
    row = session.scalar(query.with_for_update() if lock else query)
    if row is None or row.team != team:
        raise NotFoundError.of(table.__tablename__.removesuffix("s"), name, field)
    if isinstance(row, JobRow) and row.deleted_at is not None:
        raise NotFoundError("job_not_found", f"{name} has been deleted.", field)
    return row


def matching(wanted: dict[Any, str | None]) -> list[ColumnElement[bool]]:
    """Returns filters for the columns whose value was given."""
    return [column == value for column, value in wanted.items() if value is not None]


def invalid_cursor(field: str) -> RequestError:
    message = f"{field} is not from this list. Start again without it."
    return RequestError("invalid_cursor", message, field)


def page(
    session: Session, table: type[_Row], team: str, paging: Paging, *filters: ColumnElement[bool]
) -> tuple[list[_Row], str | None]:
    """Returns a page of rows and the next cursor. Rows that are added meanwhile shift nothing."""
    query = select(table).where(_of(table, team), *filters)
    if paging.after is not None:
        # It may be a job that has been deleted since.
        if not (last := session.scalar(select(table).filter_by(team=team, id=paging.after))):
            raise invalid_cursor(paging.after_field)
        beyond = table.number < last.number if paging.newest_first else table.number > last.number
        query = query.where(beyond)
    order = table.number.desc() if paging.newest_first else table.number.asc()
    rows = list(session.scalars(query.order_by(order).limit(paging.limit + 1)))
    has_more = len(rows) > paging.limit
    return rows[: paging.limit], rows[-2].id if has_more else None


def shown_job(database: Database, team: str, name: str) -> JobRow:
    for row in database.rows(_ONE, team=team, id=name):
        return cast(JobRow, row)
    raise NotFoundError.of("job", name)


def shown_page(
    database: Database, team: str, limit: int, cursor: str | None, project: str | None = None
) -> tuple[list[JobRow], str | None]:
    """Returns a page of jobs, newest first, and the next cursor."""
    before = _PAST_EVERY_NUMBER
    if cursor is not None:  # which may be a job that has been deleted since
        if not (last := database.rows(select(JobRow.number).filter_by(team=team, id=cursor))):
            raise invalid_cursor("cursor")
        before = last[0].number
    query = _PAGE if project is None else _PROJECT_PAGE
    rows = database.rows(query, team=team, before=before, limit=limit + 1, project=project)
    return cast(list[JobRow], rows[:limit]), rows[-2].id if len(rows) > limit else None


def find_by_idempotency_key(
    session: Session, table: type[_KeyedRow], team: str, key: str, content_hash: str
) -> _KeyedRow | None:
    row = first(session, table, team, table.idempotency_key == key)
    if row and row.content_hash != content_hash:
        raise key_reused("operationId" if table is PreparationRow else "idempotencyKey")
    return row


def key_reused(field: str) -> ConflictError:
    message = f"This {field} was already used for other content. Give new content a new one."
    return ConflictError("idempotency_conflict", message, field)
