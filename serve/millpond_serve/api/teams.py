"""/v1/millpond/operator/teams: each team's storage and settings, and deleting a team."""

from millpond_platform.common.errors import ConflictError
from millpond_platform.results.holdings import Team, TeamChange, Teams
from millpond_platform.scheduler import team_deletion, teams
from millpond_serve.web.routing import Call, OperatorCalling, Router, slow

router = Router(prefix="/v1/millpond/operator/teams", tags=["For the operator"])


@router.get("")
@slow
def list_teams(call: OperatorCalling) -> Teams:
    """Lists the teams that have a key, and those that are being deleted."""
    return teams.list_teams(call.service)


@router.patch("/{team}")
@slow
def change_team(call: OperatorCalling, team: str, body: TeamChange) -> Team:
    """Sets a team's default retention or its storage quota."""
    return teams.change_team(call.service, team, body)


@router.delete("/{team}")
@slow
def delete_team(call: OperatorCalling, team: str) -> Team:
    """Deletes a team with all that it has. Its state is `deleting` until its jobs have ended."""
    return delete_other_team(call, team)


def delete_other_team(call: Call, team: str) -> Team:
    if team == call.team:
        raise ConflictError(
            "own_team",
            f"This key belongs to {team}, and would be deleted too. Use the key of another team, "
            "or run `millpond teams delete` on the server without MILLPOND_API_KEY.",
        )
    return team_deletion.delete_team(call.service, team)
