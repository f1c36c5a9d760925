"""Lets an operator list and cancel the jobs of every team."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.common.errors import ConflictError, NotFoundError
from millpond_platform.results.job import State
from millpond_platform.scheduler.queue import UNFINISHED
from millpond_platform.scheduler.service import Service
from millpond_platform.scheduler.transitions import request_state
from millpond_platform.store.keys import Caller
from millpond_platform.store.owned import invalid_cursor
from millpond_platform.store.tables import JobRow

_MIN_PREFIX = len("job-") + 4


def page_of_jobs(
    session: Session, team: str | None, limit: int, cursor: str | None, *, only_unfinished: bool
) -> tuple[list[JobRow], str | None]:
    """Returns a page of one team's jobs or of all teams', newest first, and the next cursor."""
    query = select(JobRow).order_by(JobRow.number.desc()).limit(limit + 1)
    query = query.where(JobRow.deleted_at.is_(None))
    if team is not None:
        query = query.where(JobRow.team == team)
    if only_unfinished:
        query = query.where(JobRow.state.in_(UNFINISHED))
    if cursor is not None:
        if (last := session.scalar(select(JobRow.number).filter_by(id=cursor))) is None:
            raise invalid_cursor("cursor")
        query = query.where(JobRow.number < last)
    rows = list(session.scalars(query))
    return rows[:limit], rows[-2].id if len(rows) > limit else None


def cancel(service: Service, operator: Caller, id_or_prefix: str) -> JobRow:
    """Cancels any team's job. Names repeat across teams, so it takes only an id or its prefix."""
    prefix = f"job-{id_or_prefix.removeprefix('job-')}"
    query = select(JobRow.id, JobRow.team).where(JobRow.id.startswith(prefix, autoescape=True))
    query = query.filter_by(deleted_at=None)
    found = service.database.rows(query.limit(2)) if len(prefix) >= _MIN_PREFIX else []
    if not found:
        raise NotFoundError.of("job", id_or_prefix)
    if len(found) > 1:
        message = f"Several jobs' ids start with {prefix}. Give more of the id."
        raise ConflictError("ambiguous_job", message)
    acting = Caller(found[0].team, f"The operator {operator.user}")
    return request_state(service, acting, found[0].id, State.CANCELLING)
