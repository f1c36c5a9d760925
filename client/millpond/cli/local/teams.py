"""Manages teams on the service's own machine, with the methods that `Client` has for it."""

from typing import Self

from millpond_platform.common.documents import parse
from millpond_platform.results.holdings import Team, TeamChange

_KEYS = {"quota": "quotaBytes", "retention_days": "retentionDays"}


class LocalTeams:
    def __enter__(self) -> Self:
        from millpond_platform.scheduler.service import Service
        from millpond_platform.system.settings import ServiceSettings

        self._service = Service(ServiceSettings.read())
        return self

    def __exit__(self, *_: object) -> None:
        self._service.database.close()

    def teams(self) -> list[Team]:
        from millpond_platform.scheduler.teams import list_teams

        return list_teams(self._service).teams

    def set_team(self, team: str, **given: int | None) -> Team:
        from millpond_platform.scheduler.teams import change_team

        change = parse(TeamChange, {_KEYS[name]: value for name, value in given.items()})
        return change_team(self._service, team, change)

    def delete_team(self, team: str) -> Team:
        from millpond_platform.scheduler.team_deletion import delete_team

        return delete_team(self._service, team)
