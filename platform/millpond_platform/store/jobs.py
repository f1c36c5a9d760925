"""Reading jobs for display. Clients poll these, so they are built once and skip the ORM."""

from typing import cast

from sqlalchemy import bindparam, select

from millpond_platform.errors import NotFoundError
from millpond_platform.store.database import Database
from millpond_platform.store.owned import invalid_cursor
from millpond_platform.store.tables import JobRow

_JOBS = JobRow.__table__.c
_SHOWN = select(
    _JOBS.user_id.label("user"),
    *_JOBS[
        "id", "number", "team", "name", "content_hash", "project_id", "portable_project_id",
        "project_revision", "state", "phase", "version", "queue_position", "steps_done",
        "steps_planned", "spent", "terminal_reason", "created_at", "updated_at", "completed_at",
        "recovery",
    ],
).where(_JOBS.team == bindparam("team"))  # fmt: skip
_ONE = _SHOWN.where(_JOBS.id == bindparam("id"))
_PAGE = _SHOWN.where(_JOBS.number < bindparam("before"))
_PAGE = _PAGE.order_by(_JOBS.number.desc()).limit(bindparam("limit"))
_PROJECT_PAGE = _PAGE.where(_JOBS.project_id == bindparam("project"))
_PAST_EVERY_NUMBER = 2**31 - 1


def shown_job(database: Database, team: str, name: str) -> JobRow:
    for row in database.rows(_ONE, team=team, id=name):
        return cast(JobRow, row)
    raise NotFoundError.of("job", name)


def shown_page(
    database: Database, team: str, limit: int, cursor: str | None, project: str | None = None
) -> tuple[list[JobRow], str | None]:
    """Newest first, with the cursor for those after them."""
    try:
        before = _PAST_EVERY_NUMBER if cursor is None else shown_job(database, team, cursor).number
    except NotFoundError:
        raise invalid_cursor("cursor") from None
    query = _PAGE if project is None else _PROJECT_PAGE
    rows = database.rows(query, team=team, before=before, limit=limit + 1, project=project)
    return cast(list[JobRow], rows[:limit]), rows[-2].id if len(rows) > limit else None
