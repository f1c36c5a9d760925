"""`millpond teams`: with MILLPOND_API_KEY it asks the service, and otherwise works on its files."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from millpond.cli.flags import option, switch
from millpond.cli.local.teams import LocalTeams
from millpond.cli.remote import connect
from millpond.cli.storage import Yes, confirm
from millpond.cli.terminal import Terminal
from millpond.installation import is_light_client
from millpond_platform.common.errors import InputError, NotFoundError
from millpond_platform.common.text import counted
from millpond_platform.common.units import bytes_in, file_size
from millpond_platform.results.holdings import MAX_RETENTION_DAYS, Team

if TYPE_CHECKING:
    from millpond.client import Client

_Name = Annotated[str, typer.Argument(metavar="TEAM", help="The team's name.")]


def _operator(terminal: Terminal) -> "Client | LocalTeams":
    is_remote = os.environ.get("MILLPOND_API_KEY") or is_light_client()
    return connect(terminal) if is_remote else terminal.enter_context(LocalTeams())


def list_all(terminal: Terminal) -> None:
    """List the teams, with their storage and their settings."""
    found = _operator(terminal).teams()
    if terminal.as_json:
        terminal.print_json({"teams": [team.model_dump() for team in found]})
    else:
        header = ["Team", "Storage", "Quota", "Default retention", "Unfinished jobs", "State"]
        terminal.print_table(header, map(_row, found))


def _row(team: Team) -> list[str]:
    return [
        team.team_id,
        file_size(team.used_bytes),
        "" if team.quota_bytes is None else file_size(team.quota_bytes),
        counted(team.retention_days, "day") if team.retention_days else "",
        str(team.unfinished_jobs),
        team.state,
    ]


def change(
    terminal: Terminal,
    team: _Name,
    quota: Annotated[str | None, option("SIZE", "The storage quota, such as 500GB.")] = None,
    no_quota: Annotated[bool, switch("--no-quota", "Remove the quota.")] = False,
    retention_days: Annotated[
        int | None,
        option(
            "DAYS",
            "The retention of new jobs that set none, and of uploads that nothing uses.",
            min=1,
            max=MAX_RETENTION_DAYS,
        ),
    ] = None,
    no_retention: Annotated[bool, switch("--no-retention", "Remove that default.")] = False,
) -> None:
    """Set a team's storage quota or its default retention."""
    if (quota is not None and no_quota) or (retention_days and no_retention):
        raise InputError("A setting cannot be both given and removed. Leave one flag out.")
    given: dict[str, Any] = {}
    if quota is not None or no_quota:
        given["quota"] = None if quota is None else bytes_in(quota, "--quota")
    if retention_days or no_retention:
        given["retention_days"] = retention_days
    if not given:
        raise InputError("Give --quota, --no-quota, --retention-days or --no-retention.")
    changed = _operator(terminal).set_team(team, **given)
    if terminal.as_json:
        terminal.print_json(changed.model_dump())
    else:
        terminal.print(changed.summary)


def delete(terminal: Terminal, team: _Name, yes: Yes = False) -> None:
    """Delete a team for good: its keys, jobs, models, uploads and projects."""
    operator = _operator(terminal)
    if not (found := next((one for one in operator.teams() if one.team_id == team), None)):
        message = f"There is no team {team!r:.200}. `millpond teams list` shows the teams."
        raise NotFoundError("team_not_found", message)
    confirm(terminal, found.consequences, team, given=yes)
    after = operator.delete_team(team)
    if terminal.as_json:
        terminal.print_json(after.model_dump())
    elif after.state == "deleted":
        terminal.print(f"Deleted the team {team}.")
    else:
        terminal.print(
            f"The keys of {team} no longer work. The service deletes the rest once it is running "
            "and the team's jobs and workers have ended. `millpond teams list` shows it until then."
        )
