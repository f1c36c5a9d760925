"""Adds the console to the application, with its routes for signing in and out."""

import re

from fastapi import APIRouter, Depends, FastAPI, Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from millpond_platform.common.errors import NotFoundError
from millpond_platform.store.keys import end_sign_in, start_sign_in, why_refused
from millpond_serve.console.auth import (
    COOKIE,
    LIFETIME_SECONDS,
    SIGN_IN,
    Session,
    with_session_cookie,
)
from millpond_serve.console.forms import Posted, texts, verified_form
from millpond_serve.console.rendering import Refusal, redirect, render
from millpond_serve.console.routes import all_teams, holdings, job, job_list, new_job, sweep, teams
from millpond_serve.web.routing import ASSETS, HOME

_router = APIRouter()

_OWN_PAGE = re.compile(rf"{HOME}(/[\w-]+)*(\?[!-~]*)?", re.ASCII)


def add_console(api: FastAPI) -> None:
    api.mount(ASSETS, StaticFiles(packages=[(__package__, "assets")]))
    routers = (one.router for one in (job_list, job, sweep, new_job, holdings, all_teams, teams))
    for router in (*routers, _router):
        api.include_router(router, dependencies=[Depends(verified_form)], include_in_schema=False)


@_router.get(SIGN_IN)
def show_sign_in(request: Request) -> Response:
    onward = _own_page(request.query_params.get("next", ""))
    if "caller" in request.scope:
        return redirect(onward)
    known = request.scope["console_session"]
    session = Session(None, known.csrf_token) if known else Session()  # for a form in another tab
    page = render(request, "sign_in.html", session=session, onward=onward)
    return with_session_cookie(request, page, session)


@_router.post(SIGN_IN)
def sign_in(request: Request, form: Posted) -> Response:
    typed, database = texts(form), request.app.state.service.database
    onward = _own_page(typed.get("next", ""))
    key = typed.get("key", "").strip().encode(errors="replace")
    if token := start_sign_in(database, key, LIFETIME_SECONDS):
        _end_current(request)  # its cookie is replaced, so nobody could sign out of it later
        return with_session_cookie(request, redirect(onward), Session(token))
    message = f"{why_refused(database, key)}. Ask the operator for a new one."
    return render(request, "sign_in.html", Refusal(403, message, "key"), onward=onward)


@_router.post(f"{HOME}/sign-out")
def sign_out(request: Request) -> Response:
    _end_current(request)
    response = redirect(SIGN_IN)
    response.delete_cookie(COOKIE, HOME)
    return response


def _end_current(request: Request) -> None:
    if token := request.scope["console_session"].sign_in:
        end_sign_in(request.app.state.service.database, token)


def _own_page(wanted: str) -> str:
    return wanted if _OWN_PAGE.fullmatch(wanted) else HOME


@_router.get("/")
@_router.get(f"{HOME}/")
@_router.get(f"{HOME}/jobs")
@_router.get(f"{HOME}/sign-out")
def go_home() -> Response:
    return redirect(HOME)


@_router.api_route(HOME + "/{path:path}", methods=["GET", "POST"])
def find_no_page() -> Response:
    raise NotFoundError("page_not_found", "The console has no such page. Check the address.")
