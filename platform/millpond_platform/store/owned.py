"""Finding and paging what a team owns."""

from typing import Any, NamedTuple, TypeVar

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from millpond_platform.errors import NotFoundError, RequestError
from millpond_platform.store.tables import Owned

_Row = TypeVar("_Row", bound=Owned)


class Paging(NamedTuple):
    limit: int
    after: str | None  # the id of the last item of the page before
    after_field: str
    newest_first: bool = True


def first(
    session: Session, table: type[_Row], team: str, *conditions: Any, lock: bool = False
) -> _Row | None:
    query = select(table).where(table.team == team, *conditions).order_by(table.number).limit(1)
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
    return row


def matching(wanted: dict[Any, str | None]) -> list[ColumnElement[bool]]:
    """Filters for the columns whose value was given."""
    return [column == value for column, value in wanted.items() if value is not None]


def invalid_cursor(field: str) -> RequestError:
    message = f"{field} is not from this list. Start again without it."
    return RequestError("invalid_cursor", message, field)


def page(
    session: Session, table: type[_Row], team: str, paging: Paging, *filters: ColumnElement[bool]
) -> tuple[list[_Row], str | None]:
    """The rows, and the cursor for those after them. Rows made meanwhile shift nothing."""
    query = select(table).where(table.team == team, *filters)
    if paging.after is not None:
        if not (last := first(session, table, team, table.id == paging.after)):
            raise invalid_cursor(paging.after_field)
        beyond = table.number < last.number if paging.newest_first else table.number > last.number
        query = query.where(beyond)
    order = table.number.desc() if paging.newest_first else table.number.asc()
    rows = list(session.scalars(query.order_by(order).limit(paging.limit + 1)))
    has_more = len(rows) > paging.limit
    return rows[: paging.limit], rows[-2].id if has_more else None
