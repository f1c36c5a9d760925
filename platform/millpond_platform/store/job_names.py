"""Finds a team's job by its name, its id, or the start of its id."""

import re

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from millpond_platform.common.documents import timestamp
from millpond_platform.common.errors import ConflictError, NotFoundError
from millpond_platform.spec.job import JOB_ID
from millpond_platform.store.tables import JobRow

_ID_START = re.compile("(?:job-)?([0-9a-f]{4,16})")
_MAX_LISTED = 10


def named_job(session: Session, team: str, name: str, field: str | None = None) -> JobRow:
    """Returns the only job that matches. A whole id is never read as another job's name."""
    matches = [] if JOB_ID.fullmatch(name := name.strip()) else [JobRow.name == name]
    if start := _ID_START.fullmatch(name):
        matches.append(JobRow.id.startswith(f"job-{start[1]}"))
    query = select(JobRow, func.count().over()).where(JobRow.team == team, or_(*matches))
    query = query.where(JobRow.deleted_at.is_(None))
    found = session.execute(query.order_by(JobRow.number.desc()).limit(_MAX_LISTED)).all()
    if not found:
        message = (
            f"Your team has no job {name!r:.200}. Give a job's name, its id, or at least the "
            "first 4 digits of its id. `millpond jobs` lists them."
        )
        raise NotFoundError("job_not_found", message, field)
    newest: JobRow = found[0][0]
    if (count := found[0][1]) == 1:
        return newest
    lines = [f"{name!r:.200} matches {count:,} jobs. Give the id of one, or the start of it:"]
    lines += [
        f"  {job.id}  {timestamp(job.created_at)[:16]}Z  {job.state}  {job.name!r:.60}"
        for job, _ in found
    ]
    if count > _MAX_LISTED:
        lines.append(f"  and {count - _MAX_LISTED:,} older")
    raise ConflictError("ambiguous_job", "\n".join(lines), field)
