"""What every request passes before a route sees it: the key, the media types and the limits.

It is closed by default, so a new route needs a key without anyone having to remember that.
Under /console, and nowhere else, a session that was opened with a key stands for it.
"""

import re
from typing import NamedTuple

from anyio import to_thread
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from millpond_platform.contracts.bundle import LARGEST_ARTIFACT_BYTES
from millpond_platform.contracts.strict_json import NestingGauge
from millpond_platform.errors import RequestError
from millpond_platform.jobs.admission import require_team
from millpond_platform.jobs.service import Service
from millpond_platform.store.keys import Caller, find_caller
from millpond_serve.console import door
from millpond_serve.refusals import error_response
from millpond_serve.routing import look_up

DOCS_ASSETS = "/docs/assets"
_OPEN = ("/healthz", "/openapi.json", "/docs")
_TEAM_HEADER = "X-OpenPond-Team-Id"
_FORM_OVERHEAD = 64 << 10
_PIECE_BYTES = 256 << 10
_JSON = re.compile(r"application/([\w.-]+\+)?json\s*(;|$)", re.IGNORECASE)
_OTHER_VERSION = re.compile(r'vnd\.openpond.*;\s*version="?(?!2\b)\w', re.IGNORECASE)


class _BodyRule(NamedTuple):
    most_bytes: int
    is_json: bool = True


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "lifespan":
                await self._app(scope, receive, send)
            return
        path, headers = scope["path"], Headers(scope=scope)
        is_console, has_answered = door.leads_to_console(path), False

        async def sending(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(door.hardened(message, path) if is_console else message)

        try:
            if is_console:
                await to_thread.run_sync(door.admit, self._service, scope)
            elif path not in _OPEN and not path.startswith(f"{DOCS_ASSETS}/"):
                scope["caller"] = await self._authenticate(headers)
                _check_accept(headers)
            await self._app(scope, _limited(receive, headers, self._rule(path)), sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_answered:
                raise
            refusal = door.refusal(scope, error) if is_console else error_response(path, error)
            await refusal(scope, receive, sending)

    async def _authenticate(self, headers: Headers) -> Caller:
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        caller = None
        if scheme.lower() in ("bearer", "apikey"):
            key = secret.strip().encode()
            caller = await look_up(self._service, find_caller, key)
        if caller is None:
            fault = "This key is unknown or revoked" if secret else "The request has no key"
            raise RequestError(
                "unauthenticated",
                f"{fault}. Send `Authorization: Bearer KEY`, with a key that the operator has "
                "made by `millpond keys create`.",
            )
        require_team(caller.team, headers.get(_TEAM_HEADER, caller.team), _TEAM_HEADER)
        return caller

    def _rule(self, path: str) -> _BodyRule:
        if path == "/v1/files":
            return _BodyRule(self._service.settings.max_upload_bytes + _FORM_OVERHEAD, False)
        if path == door.UPLOADS:  # a training file, a held-out one and a template
            return _BodyRule(2 * (self._service.settings.max_upload_bytes + _FORM_OVERHEAD), False)
        if door.leads_to_console(path):
            return _BodyRule(_FORM_OVERHEAD, False)
        if path == "/v1/training/artifacts":
            return _BodyRule(LARGEST_ARTIFACT_BYTES)
        return _BodyRule(512 << 10 if path.startswith("/v1/model-projects") else 1 << 20)


def too_large(most_bytes: int) -> RequestError:
    message = f"The body is over {most_bytes:,} bytes, the limit for this route. Send less at once."
    return RequestError("payload_too_large", message)


def _check_accept(headers: Headers) -> None:
    if all(map(_OTHER_VERSION.search, headers.get("accept", "").split(","))):
        message = "This service speaks version 2 of the protocol. Ask for that in Accept."
        raise RequestError("unsupported_version", message, "Accept")


def _check_before_reading(headers: Headers, rule: _BodyRule) -> None:
    length, kind = (
        headers.get("content-length", ""),
        headers.get("content-type", "application/json"),
    )
    if length.isdecimal() and int(length) > rule.most_bytes:
        raise too_large(rule.most_bytes)
    is_sound = _JSON.match(kind) and not _OTHER_VERSION.search(kind)
    if headers.get("content-encoding", "identity") != "identity" or (rule.is_json and not is_sound):
        wanted = "application/json, or the protocol's version 2" if rule.is_json else "a form"
        message = f"Send the body uncompressed, with the Content-Type of {wanted}."
        raise RequestError("unsupported_media_type", message, "Content-Type")


def _limited(receive: Receive, headers: Headers, rule: _BodyRule) -> Receive:
    size, gauge = 0, NestingGauge()

    def gauge_nesting(content: bytes) -> None:
        for start in range(0, len(content), _PIECE_BYTES):  # between pieces, the loop gets its turn
            gauge.feed(content[start : start + _PIECE_BYTES])

    async def receiving() -> Message:
        nonlocal size
        message = await receive()
        if content := message.get("body"):
            _check_before_reading(headers, rule)
            if (size := size + len(content)) > rule.most_bytes:
                raise too_large(rule.most_bytes)
            if rule.is_json:
                await to_thread.run_sync(gauge_nesting, content)
        return message

    return receiving
