"""The HTTP application, and the middleware that checks every request's key. It needs no Ray.

Routes are closed by default, so a new one needs a key without anyone having to remember that.
Under /console, and nowhere else, a session that was opened with a key stands for it.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from anyio import CapacityLimiter, to_thread
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from millpond_platform.admission.admit import require_team
from millpond_platform.common.documents import refusal_of
from millpond_platform.common.errors import RequestError
from millpond_platform.scheduler.service import Service
from millpond_platform.store.keys import Caller, find_caller, why_refused
from millpond_platform.wire.openai.common import OpenAiError
from millpond_platform.wire.openpond.job import ApiError
from millpond_serve.api import (
    all_teams,
    evaluations,
    holdings,
    native,
    operations,
    sweeps,
    teams,
    usage,
)
from millpond_serve.api.openai import chat, files, fine_tuning, fine_tuning_jobs, graders, uploads
from millpond_serve.api.openpond import jobs, preparations, projects, training
from millpond_serve.chat.queue import ChatQueue, Replies
from millpond_serve.console import auth
from millpond_serve.console.site import add_console
from millpond_serve.web.bodies import OTHER_VERSION, BodyLimits
from millpond_serve.web.errors import RETRY_SECONDS, error_response
from millpond_serve.web.quota import QuotaMiddleware
from millpond_serve.web.routing import BODY_MODELS, leads_to_console, look_up
from millpond_serve.web.turns import limited

DOCS_ASSETS = "/docs/assets"
_OPEN = ("/healthz", "/openapi.json", "/docs")
_TEAM_HEADER = "X-OpenPond-Team-Id"
_MAX_REQUESTS_PER_TEAM = 250  # of the 1,000 that the replica takes at once


class AuthMiddleware:
    """Checks the key, applies the limits, and turns any error into the route's own reply."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._bodies = BodyLimits(service.settings)
        self._requests: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "lifespan":
                await self._app(scope, receive, send)
            return
        path, headers = scope["path"], Headers(scope=scope)
        is_console, has_answered = leads_to_console(path), False

        async def sending(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            if seconds := RETRY_SECONDS.get(message.get("status", 0)):
                MutableHeaders(scope=message).setdefault("Retry-After", str(seconds))
            await send(auth.with_security_headers(message, path) if is_console else message)

        try:
            if is_console:
                await to_thread.run_sync(auth.authenticate, self._service, scope)
            elif path not in _OPEN and not path.startswith(f"{DOCS_ASSETS}/"):
                scope["caller"] = await self._authenticate(headers)
                _check_accept(headers)
            async with AsyncExitStack() as request:
                if caller := scope.get("caller"):
                    request.enter_context(
                        limited(self._requests, caller.team, _MAX_REQUESTS_PER_TEAM)
                    )
                await self._app(scope, self._bodies.wrap(scope, receive, request), sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_answered:
                raise
            refusal = auth.refusal(scope, error) if is_console else error_response(path, error)
            await refusal(scope, receive, sending)

    async def _authenticate(self, headers: Headers) -> Caller:
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        key = secret.strip().encode() if scheme.lower() in ("bearer", "apikey") else b""
        if not (caller := await look_up(self._service, find_caller, key)):
            fault = "The request has no key"
            if secret:
                fault = await look_up(self._service, why_refused, key)
            raise RequestError(
                "unauthenticated",
                f"{fault}. Send `Authorization: Bearer KEY`, with a key that the operator has "
                "made by `millpond keys create`.",
            )
        require_team(caller.team, headers.get(_TEAM_HEADER, caller.team), _TEAM_HEADER)
        return caller


def _check_accept(headers: Headers) -> None:
    if all(map(OTHER_VERSION.search, headers.get("accept", "").split(","))):
        message = "This service speaks version 2 of the protocol. Ask for that in Accept."
        raise RequestError("unsupported_version", message, "Accept")


def build_api(service: Service, replies: Replies) -> FastAPI:
    api = FastAPIOffline(
        title="Millpond",
        version=version("millpond"),
        summary="LoRA fine-tuning, by the OpenPond training protocol.",
        redoc_url=None,
        static_url=DOCS_ASSETS,
        swagger_ui_parameters={"validatorUrl": None},
        separate_input_output_schemas=False,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.state.service, api.state.chat_queue = service, ChatQueue(service, replies)
    api.state.slow_threads, api.state.slow_calls = CapacityLimiter(1_000), Counter()
    api.state.grader_queue = graders.GraderQueue()
    like_openai = (files, uploads, fine_tuning, fine_tuning_jobs, graders, chat)
    own = (native, sweeps, evaluations, usage, holdings, all_teams, teams, operations)
    for module in (jobs, training, preparations, projects, *like_openai, *own):
        error = OpenAiError if module in like_openai else ApiError
        api.include_router(module.router, responses={"default": {"model": error}})
    add_console(api)
    api.add_middleware(QuotaMiddleware, service=service)  # inside the next, which finds the team
    api.add_middleware(AuthMiddleware, service=service)
    api.exception_handler(RequestValidationError)(_refuse_parameter)
    api.exception_handler(HTTPException)(_refuse_route)
    api.openapi = cache(partial(_complete_openapi, api.openapi))  # type: ignore[method-assign]
    return api


async def _refuse_parameter(request: Request, raised: RequestValidationError) -> Response:
    fault = raised.errors()[0]
    name = str(fault["loc"][-1])
    refusal = refusal_of(fault | {"loc": (name,)}, {name: None}, "", "invalid_request")
    return error_response(request.scope["path"], refusal)


async def _refuse_route(request: Request, raised: HTTPException) -> Response:
    if raised.status_code == 400:
        error = RequestError("invalid_form", f"The form cannot be read: {raised.detail}")
    else:
        code = "method_not_allowed" if raised.status_code == 405 else "route_not_found"
        route = f"{request.method} {request.scope['path']:.200}"
        error = RequestError(code, f"There is no route {route}. /docs lists them.")
    response = error_response(request.scope["path"], error)
    response.headers.update(raised.headers or {})
    return response


def _complete_openapi(make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Adds what FastAPI cannot see: the bodies that routes parse, and the key."""
    document = make()
    bodies = [(model, "validation") for model in dict.fromkeys(BODY_MODELS)]
    _, schemas = models_json_schema(bodies, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}]
    document["paths"]["/healthz"]["get"]["security"] = []
    return document
