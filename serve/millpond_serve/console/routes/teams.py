"""The operator's pages for teams: their storage, their settings, and deleting one."""

from collections.abc import Mapping

from fastapi import APIRouter
from starlette.responses import Response

from millpond_platform.common.documents import parse
from millpond_platform.common.errors import InputError, RequestError
from millpond_platform.common.units import bytes_in
from millpond_platform.results.holdings import TeamChange
from millpond_platform.scheduler import ledger, teams
from millpond_serve.api.teams import delete_other_team
from millpond_serve.console.forms import Posted, number, texts
from millpond_serve.console.rendering import Refusal, redirect, render
from millpond_serve.web.routing import HOME, Call, OperatorCalling, slow

_PAGE = f"{HOME}/teams"

router = APIRouter(prefix=_PAGE)


@router.get("")
@slow
def list_teams(call: OperatorCalling) -> Response:
    return render(call.request, "teams.html", teams=teams.list_teams(call.service).teams)


@router.get("/{name}")
@router.get("/{name}/delete")
@slow
def show_team(call: OperatorCalling, name: str) -> Response:
    return _page(call, name, None, {})


@router.post("/{name}")
@slow
def change_team(call: OperatorCalling, name: str, form: Posted) -> Response:
    typed = texts(form)
    days, quota = (typed.get(field, "").strip() for field in ("retentionDays", "quota"))
    try:
        asked = {
            "retentionDays": number(days, "retentionDays", "The retention") if days else None,
            "quotaBytes": bytes_in(quota, "The quota") if quota else None,
        }
        teams.change_team(call.service, name, parse(TeamChange, asked))
    except InputError as error:
        return _page(call, name, Refusal.of(error), typed)
    return redirect(_PAGE)


@router.post("/{name}/delete")
@slow
def delete_team(call: OperatorCalling, name: str, form: Posted) -> Response:
    if texts(form).get("confirmation", "").strip() != name:
        error = RequestError("not_confirmed", f"Nothing was deleted. Type {name:.100} to confirm.")
        return _page(call, name, Refusal.of(error), {})
    delete_other_team(call, name)
    return redirect(_PAGE)


def _page(call: Call, name: str, refusal: Refusal | None, typed: Mapping[str, str]) -> Response:
    with call.service.database.reading() as session:
        ledger.require_known_team(session, name)
    team = teams.read_team(call.service, name)
    return render(call.request, "team.html", refusal, team=team, typed=typed)
