"""The operator's settings for each team: a default retention and a storage quota."""

import time

from sqlalchemy import func, select, union
from sqlalchemy.orm import Session

from millpond_platform.common.text import counted
from millpond_platform.results.holdings import Team, TeamChange, Teams
from millpond_platform.scheduler import ledger, quota
from millpond_platform.scheduler.deletion import locked
from millpond_platform.scheduler.queue import UNFINISHED
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.job import JobSpec
from millpond_platform.store.tables import JobRow, KeyRow, TeamRow


def list_teams(service: Service) -> Teams:
    deleting = select(TeamRow.team).where(TeamRow.deleting_since.is_not(None))
    names = sorted(name for (name,) in service.database.rows(union(select(KeyRow.team), deleting)))
    return Teams(teams=[read_team(service, name) for name in names])


def read_team(service: Service, team: str) -> Team:
    quota.measure_jobs(service, team)
    with service.database.reading() as session:
        return describe(session, team)


def describe(session: Session, team: str) -> Team:
    row = session.get(TeamRow, team) or TeamRow(team=team)
    has_keys = session.scalar(select(KeyRow.id).filter_by(team=team).limit(1))
    unfinished = select(func.count()).where(JobRow.team == team, JobRow.state.in_(UNFINISHED))
    return Team(
        team_id=team,
        used_bytes=quota.used_bytes(session, team),
        quota_bytes=row.quota_bytes,
        retention_days=row.retention_days,
        unfinished_jobs=session.scalar(unfinished) or 0,
        state="deleting" if row.deleting_since else "active" if has_keys else "deleted",
    )


def change_team(service: Service, team: str, change: TeamChange) -> Team:
    with locked(service) as session:
        ledger.require_known_team(session, team)
        row = settings_of(session, team)
        if "quota_bytes" in change.model_fields_set:
            row.quota_bytes = change.quota_bytes
        days = change.retention_days
        if "retention_days" in change.model_fields_set and days != row.retention_days:
            row.retention_days, row.retention_since = days, time.time()
    return read_team(service, team)


def settings_of(session: Session, team: str) -> TeamRow:
    """Returns the team's row, locked. It adds one if there is none, so hold the lease's lock."""
    if not (row := session.get(TeamRow, team, with_for_update=True)):
        session.add(row := TeamRow(team=team))
    return row


def with_default_retention(session: Session, team: str, spec: JobSpec) -> JobSpec:
    """Gives the team's default to a job that has no retention of its own, and says so."""
    days = session.scalar(select(TeamRow.retention_days).filter_by(team=team))
    if days is None or spec.retention_days is not None:
        return spec
    note = (
        f"The job's data and outputs will be deleted {counted(days, 'day')} after it ends, which "
        "is your team's default retention."
    )
    return spec.model_copy(update={"retention_days": days, "notes": (*spec.notes, note)})
