"""Keeps anything from being added to a team while it is deleted, or by its old keys afterwards."""

from typing import Any

from sqlalchemy import Connection, select

from millpond_platform.common.errors import ConflictError
from millpond_platform.store.tables import KeyRow, Owned, TeamRow


def refuse_if_deleted(_: Any, connection: Connection, row: Owned) -> None:
    """Runs before each insert of an owned row, since a request may outlast the check of its key."""
    query = select(TeamRow.deleting_since, TeamRow.deleted_at).filter_by(team=row.team)
    if not (team := connection.execute(query.with_for_update()).first()):
        return
    if team.deleting_since is not None:
        message = f"The team {row.team} is being deleted. `millpond teams list` shows when it is."
        raise ConflictError("team_deleted", message)
    holder = select(KeyRow.id).filter_by(team=row.team, user=row.user).limit(1)
    if team.deleted_at and not isinstance(row, KeyRow) and not connection.scalar(holder):
        raise ConflictError("team_deleted", f"The team {row.team} has been deleted.")
