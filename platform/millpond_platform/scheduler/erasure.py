"""The reconciler's part in deleting jobs, models, teams and unused uploads."""

import time
from collections.abc import Callable

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from millpond_platform.common.errors import ConflictError
from millpond_platform.results.holdings import some_ids
from millpond_platform.scheduler import deletion, job_deletion, team_deletion
from millpond_platform.scheduler.holdings import Uses, path_of, stored_uploads
from millpond_platform.scheduler.service import Service
from millpond_platform.store import owned
from millpond_platform.store.tables import (
    AttemptRow,
    BundleRow,
    DeletionRow,
    FileRow,
    IdleGroupRow,
    TeamRow,
)

_SECONDS_PER_SWEEP = 2
_SECONDS_BETWEEN_TRIES = 60
_SECONDS_BETWEEN_EXPIRIES = 60


class Eraser:
    def __init__(self, service: Service, forget_group: Callable[[str], bool]) -> None:
        """`forget_group` deletes what Ray has of a worker group, or returns False if it runs."""
        self._service, self._forget_group = service, forget_group
        self._next_expiry = 0.0

    def sweep(self, now: float) -> None:
        """Carries out the deletions that are due, for as long as a tick can spare."""
        database, began, done = self._service.database, time.monotonic(), []
        due = select(DeletionRow.team, DeletionRow.path).where(
            DeletionRow.due_at <= now, DeletionRow.path.startswith(deletion.ERASE)
        )
        for team, path in database.rows(due.order_by(DeletionRow.due_at)):
            postponed = update(DeletionRow).filter_by(team=team, path=path)
            with database.writing() as session:  # one that fails holds up no other
                session.execute(postponed.values(due_at=now + _SECONDS_BETWEEN_TRIES))
            if self._carry_out(team, path, now):
                done.append((team, path))
            if time.monotonic() - began > _SECONDS_PER_SWEEP:
                break
        if done and database.erase_remnants():
            with database.writing() as session:
                for team, path in done:
                    session.execute(delete(DeletionRow).filter_by(team=team, path=path))
        if now >= self._next_expiry:
            self._next_expiry = now + _SECONDS_BETWEEN_EXPIRIES
            kept_by_default = select(TeamRow.team).where(TeamRow.retention_days.is_not(None))
            for (team,) in database.rows(kept_by_default):
                self._expire_unused_uploads(team, now)

    def _carry_out(self, team: str, path: str, now: float) -> bool:
        """Returns whether the deletion's record can go, once the database has been cleaned."""
        service, job_id = self._service, path.rpartition("/")[2]
        if path == team_deletion.TEAM:
            team_deletion.advance(service, team, now, _SECONDS_PER_SWEEP)
            with service.database.reading() as session:
                return session.get(DeletionRow, (team, path)) is None
        if path == team_deletion.LEFTOVERS:
            team_deletion.remove_leftovers(service, team)
        elif path.startswith(job_deletion.MODEL):
            job_deletion.purge_model(service, team, job_id, now)
        else:
            job_deletion.purge_job(service, team, job_id, now)
            with service.database.reading() as session:
                attempts = session.scalars(select(AttemptRow).filter_by(job_id=job_id))
                groups = {attempt.group_id for attempt in attempts}
            return not [group for group in groups if not self._end_group(group, now)]
        return True

    def _end_group(self, group_id: str, now: float) -> bool:
        """Dismisses a group that ran a deleted job, unless another job is using it."""
        with deletion.locked(self._service) as session:
            if idle := session.get(IdleGroupRow, group_id):
                idle.dismissed_at = idle.dismissed_at or now
                return False
            still_open = select(AttemptRow.job_id).filter_by(warm_group_id=group_id, outcome=None)
            if session.scalar(still_open):
                return False
        return self._forget_group(group_id)

    def _expire_unused_uploads(self, team: str, now: float) -> None:
        with deletion.locked(self._service) as session:
            uses = Uses(session, team)
            for row in stored_uploads(session, team):
                if (expiry := uses.expiry(row)) is None or expiry > now:
                    continue
                if isinstance(row, FileRow):
                    deletion.drop_file(session, row, now)
                else:
                    _remove_bundle(session, self._service, row)


def delete_bundle(service: Service, team: str, name: str) -> None:
    """Deletes a staged bundle that no job uses. One that a job uses goes with the job."""
    with deletion.locked(service) as session:
        row = owned.find(session, BundleRow, team, name)
        if users := Uses(session, team).of(path_of(row)):
            message = f"{name} is the data of {some_ids(users)}. Delete the jobs instead."
            raise ConflictError("bundle_in_use", message)
        _remove_bundle(session, service, row)
    service.database.erase_remnants()


def _remove_bundle(session: Session, service: Service, row: BundleRow) -> None:
    """Removes the row, and the folder unless the same bundle was staged under another key too."""
    session.delete(row)
    if not owned.first(session, BundleRow, row.team, BundleRow.manifest_hash == row.manifest_hash):
        service.storage(row.team).remove_folder(path_of(row))
        deletion.drop_unused_tokens(session, service, row.team)
