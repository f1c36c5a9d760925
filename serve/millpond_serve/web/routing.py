"""What the routes share: the caller, the parsed body, downloads and a place for slow work."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import partial, wraps
from typing import Annotated, Any, ParamSpec, TypeVar
from urllib.parse import quote

from anyio import to_thread
from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel
from starlette.datastructures import FormData, UploadFile
from starlette.responses import Response, StreamingResponse

from millpond_platform.common.documents import parse
from millpond_platform.common.errors import NotFoundError, RequestError
from millpond_platform.common.parsing import parse_json
from millpond_platform.scheduler.service import Service
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import Owned
from millpond_platform.system.storage import Storage
from millpond_serve.web.errors import json_response
from millpond_serve.web.turns import limited

HOME = "/console"
ASSETS, UPLOADS = f"{HOME}/assets", f"{HOME}/new"
BODY_MODELS: list[type[BaseModel]] = []  # that the OpenAPI document must define
_OCTETS = "application/octet-stream"
BYTES: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {_OCTETS: {}}}}}
_MAX_SLOW_CALLS_PER_TEAM = 64

_T = TypeVar("_T")
_P = ParamSpec("_P")
_Row = TypeVar("_Row", bound=Owned)


def leads_to_console(path: str) -> bool:
    return path in ("/", HOME) or path.startswith(f"{HOME}/")


async def look_up(service: Service, query: Callable[..., _T], *arguments: Any) -> _T:
    """Runs a query by index. SQLite's never waits, and is quicker than a hand-over to a thread."""
    if service.database.is_local:
        return query(service.database, *arguments)
    return await to_thread.run_sync(query, service.database, *arguments)


class Call:
    """A request whose key has been checked, with the service that answers it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.service: Service = request.app.state.service
        self.caller: Caller = request.scope["caller"]
        self.team = self.caller.team

    def find(self, table: type[_Row], name: str) -> _Row:
        """Returns the team's row with this id. Another team's is not found."""
        with self.service.database.reading() as session:
            return owned.find(session, table, self.team, name)

    async def slowly(self, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Runs work that may wait minutes in a separate pool, so that reads never wait for it."""
        state, bound = self.request.app.state, partial(work, *args, **kwargs)
        with limited(state.slow_calls, self.team, _MAX_SLOW_CALLS_PER_TEAM):
            return await to_thread.run_sync(bound, limiter=state.slow_threads)


async def _call(request: Request) -> Call:  # async, or FastAPI would call it in a thread
    return Call(request)


async def _operators_call(request: Request) -> Call:
    if not (call := Call(request)).caller.is_operator:
        message = "This needs an operator's key, which `millpond keys create --operator` makes."
        raise RequestError("operator_only", message)
    return call


Calling = Annotated[Call, Depends(_call)]
OperatorCalling = Annotated[Call, Depends(_operators_call)]  # refuses any other key


class Router(APIRouter):
    """A router whose routes take their JSON as a parameter named `body`, and return a model.

    FastAPI would parse a body on the event loop, and more laxly than the protocol allows.
    """

    def add_api_route(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        signature = inspect.signature(endpoint)
        parameters = dict(signature.parameters)
        if body := parameters.pop("body", None):
            options["openapi_extra"] = json_body(body.annotation)

        @wraps(endpoint)
        async def handle(**arguments: Any) -> Response:
            if body:  # in a thread, since validating an envelope means hashing it
                content = await arguments["call"].request.body()
                arguments["body"] = await to_thread.run_sync(
                    lambda: parse(body.annotation, parse_json(content))
                )
            if inspect.iscoroutinefunction(endpoint):
                return reply(await endpoint(**arguments))
            return await to_thread.run_sync(lambda: reply(endpoint(**arguments)))

        handle.__signature__ = signature.replace(parameters=[*parameters.values()])  # type: ignore[attr-defined]
        super().add_api_route(path, handle, **options)


def slow(route: Callable[..., _T]) -> Callable[..., Awaitable[_T]]:
    """Makes a route run through `Call.slowly`, since it may wait for the sandbox or storage."""

    @wraps(route)
    async def run(call: Call, **arguments: Any) -> _T:
        return await call.slowly(route, call, **arguments)

    return run


def json_body(model: type[BaseModel]) -> dict[str, Any]:
    """Returns the `openapi_extra` of a route that takes this model as JSON."""
    BODY_MODELS.append(model)
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def file_form(field: str, others: dict[str, Any]) -> dict[str, Any]:
    """Returns the `openapi_extra` of a route that takes a form with a file."""
    fields = {field: {"type": "string", "format": "binary"}} | others
    schema = {"type": "object", "properties": fields, "required": [field]}
    content = {"multipart/form-data": {"schema": schema}}
    return {"requestBody": {"required": True, "content": content}}


def file_in(form: FormData, field: str) -> UploadFile:
    if isinstance(file := form.get(field), UploadFile):
        return file
    message = f"The form has no file. Send one as `curl -F {field}=@data.jsonl` does."
    raise RequestError("invalid_request", message, field)


def reply(document: BaseModel | Response) -> Response:
    if isinstance(document, Response):
        return document
    try:
        return Response(document.model_dump_json(), media_type="application/json")
    except ValueError:  # a recipe may hold half of a surrogate pair, which only an escape can carry
        return json_response(document.model_dump())


def download(storage: Storage, path: str, filename: str) -> Response:
    if not storage.exists(path):
        raise NotFoundError("content_deleted", f"{filename} is no longer stored.")

    def pieces() -> Iterator[bytes]:
        with storage.open(path) as file:
            while piece := file.read(1 << 20):
                yield piece

    headers = {
        "Content-Length": str(storage.size(path)),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(pieces(), headers=headers, media_type=_OCTETS)
