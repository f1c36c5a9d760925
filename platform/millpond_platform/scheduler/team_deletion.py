"""Deletes a team: first its keys, then its jobs once they have ended, and then all the rest.

Each step is safe to repeat, and the reconciler goes on wherever a request stopped. The team's lines
of the ledger move to a name that no key can have, so a new team of the same name starts empty.
"""

import math
import time
from contextlib import suppress

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from millpond_platform.common.documents import timestamp
from millpond_platform.results.holdings import Team
from millpond_platform.results.job import State
from millpond_platform.scheduler import deletion, job_deletion, ledger, teams
from millpond_platform.scheduler.queue import UNFINISHED
from millpond_platform.scheduler.service import Service
from millpond_platform.store import owned, tables
from millpond_platform.store.journal import Journal
from millpond_platform.store.tables import (
    BalanceRow,
    DeletionRow,
    FileRow,
    IdleGroupRow,
    JobRow,
    KeyRow,
    SignInRow,
    TeamRow,
)
from millpond_platform.system.storage import Storage

TEAM, LEFTOVERS = f"{deletion.ERASE}team", f"{deletion.ERASE}leftovers"  # deletions' paths
EMPTIED = (
    *(tables.FileRow, tables.UploadRow, tables.BundleRow, tables.InputRow, tables.PlanRow),
    *(tables.ProjectRow, tables.SaveRow, tables.PreparationRow, tables.FineTuningRow),
    *(tables.SweepRow, tables.TimingRow),
)
_SECONDS_BETWEEN_TRIES = 2


def delete_team(service: Service, team: str) -> Team:
    """Locks the team out and cancels its jobs. It is deleted at once if none holds a worker."""
    now = time.time()
    with deletion.locked(service) as session:
        row = teams.settings_of(session, team)
        if row.deleting_since is None:
            ledger.require_known_team(session, team)
            row.deleting_since = now
        keys = select(KeyRow.id).filter_by(team=team)
        session.execute(delete(SignInRow).where(SignInRow.key_id.in_(keys)))
        session.execute(delete(KeyRow).filter_by(team=team))
        unfinished = select(JobRow).where(JobRow.team == team, JobRow.state.in_(UNFINISHED))
        for job in session.scalars(unfinished.with_for_update()).all():
            if job.state != State.CANCELLING:
                message = "The operator is deleting the team."
                Journal(session, job, now).move(State.CANCELLING, "Cancelling", message)
        deletion.schedule(session, team, TEAM, now)
        has_things = owned.first(session, FileRow, team) or owned.first(session, JobRow, team)
    with suppress(OSError):  # the reconciler will try again
        # A command that was not given the service's MILLPOND_STORAGE leaves this to the service.
        if service.storage(team).exists("") or not has_things:
            advance(service, team, now, math.inf)
    service.database.erase_remnants()
    with service.database.reading() as session:
        return teams.describe(session, team)


def advance(service: Service, team: str, now: float, seconds: float) -> None:
    """Carries the deletion on for about that long, unless it has to wait for workers."""
    began = time.monotonic()
    with service.database.reading() as session:
        since = session.get_one(TeamRow, team).deleting_since
        # Outside the lock, only what has an id is removed, which a new team's things cannot share.
        jobs = session.scalars(select(JobRow.id).filter_by(team=team, deleted_at=None)).all()
        files = session.scalars(select(FileRow.id).filter_by(team=team)).all()
    with deletion.locked(service) as session:
        if since is None or session.get_one(TeamRow, team).deleting_since != since:
            return
        if _is_at_work(session, team, now):
            deletion.schedule(session, team, TEAM, now, _SECONDS_BETWEEN_TRIES)
            return
    for name in (*jobs, *files):
        if time.monotonic() - began > seconds:
            with service.database.writing() as session:
                deletion.schedule(session, team, TEAM, now, 0)
            return
        (_delete_job if name.startswith("job-") else _delete_file)(service, team, name, now)
    with deletion.locked(service) as session:
        row = session.get_one(TeamRow, team, with_for_update=True)
        if row.deleting_since == since:
            _empty(session, service, team)
            _close_ledger(session, team, f"{team} (deleted {timestamp(now)[:19]}Z)")
            row.deleting_since, row.deleted_at = None, now
            row.quota_bytes = row.retention_days = row.retention_since = None
            deletion.schedule(session, team, LEFTOVERS, now, service.settings.check_seconds)
            session.execute(delete(DeletionRow).filter_by(team=team, path=TEAM))


def remove_leftovers(service: Service, team: str) -> None:
    """Removes what requests that were under way have written since, unless the name is in use."""
    with deletion.locked(service) as session:
        session.get_one(TeamRow, team, with_for_update=True)  # so that no key is made meanwhile
        if teams.describe(session, team).state == "deleted":
            _empty(session, service, team)


def _is_at_work(session: Session, team: str, now: float) -> bool:
    """Dismisses the team's warm workers, and returns whether any worker or job has yet to end."""
    warm = update(IdleGroupRow).filter_by(team=team, dismissed_at=None)
    session.execute(warm.values(dismissed_at=now))
    has_group = session.scalar(select(IdleGroupRow.id).filter_by(team=team).limit(1))
    return bool(has_group or owned.first(session, JobRow, team, JobRow.state.in_(UNFINISHED)))


def _delete_job(service: Service, team: str, name: str, now: float) -> None:
    job_deletion.remove_folder(service, team, name)
    with deletion.locked(service) as session:
        if job := owned.first(session, JobRow, team, JobRow.id == name, lock=True):
            job_deletion.strike_out(session, job, now)


def _delete_file(service: Service, team: str, name: str, now: float) -> None:
    service.storage(team).remove(f"files/{name}")
    with service.database.writing() as session:
        session.execute(delete(FileRow).filter_by(id=name))


def _empty(session: Session, service: Service, team: str) -> None:
    for table in EMPTIED:
        session.execute(delete(table).filter_by(team=team))
    service.storage(team).remove_folder("")
    Storage.at(service.settings.of_team(team).home).remove_folder("")


def _close_ledger(session: Session, team: str, label: str) -> None:
    session.execute(update(JobRow).filter_by(team=team).values(team=label))
    if balance := session.get(BalanceRow, team):
        ledger.change_balance(session, label, balance.amount, adding=True)
        session.delete(balance)
