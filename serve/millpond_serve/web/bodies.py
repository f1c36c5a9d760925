"""The limits on a request's body: its type, its size, its pace, and the bytes in flight."""

import asyncio
import re
from contextlib import AsyncExitStack
from typing import NamedTuple

from anyio import to_thread
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope

from millpond_platform.common.errors import RequestError
from millpond_platform.common.parsing import NestingGauge
from millpond_platform.system.settings import ServiceSettings
from millpond_platform.wire.openai.files import MAX_PART_BYTES
from millpond_platform.wire.openpond.bundle import LARGEST_ARTIFACT_BYTES
from millpond_serve.web.flow_control import IS_QUEUED
from millpond_serve.web.routing import UPLOADS, leads_to_console
from millpond_serve.web.turns import Turns

OTHER_VERSION = re.compile(r'vnd\.openpond.*;\s*version="?(?!2\b)\w', re.IGNORECASE)
_JSON = re.compile(r"application/([\w.-]+\+)?json\s*(;|$)", re.IGNORECASE)
_PART = re.compile("/v1/uploads/[^/]+/parts")
FORM_OVERHEAD = 64 << 10
_PIECE_BYTES = 256 << 10
_SMALL_BYTES = 1 << 20  # a body up to this size never waits for room
_SHARES = 4  # a team may hold one such share of the bytes in flight
_MAX_BODIES_PER_TEAM = 16  # since each has its buffers, however short it is
_QUEUED_WEIGHT = 8  # Serve keeps several copies in memory of a body that it queues
_STALL_SECONDS = 60


class _Rule(NamedTuple):
    max_bytes: int
    is_json: bool = True
    fix: str = "Send less at once."


class BodyLimits:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self._team_share = max(1, settings.max_bytes_in_flight // _SHARES)
        self._turns = Turns(settings.max_bytes_in_flight, self._team_share)

    def wrap(self, scope: Scope, receive: Receive, request: AsyncExitStack) -> Receive:
        """Wraps `receive` in the limits. The body's room is given back when `request` closes."""
        headers, rule = Headers(scope=scope), self._rule(scope)
        size, is_whole, gauge = 0, False, NestingGauge()

        def gauge_nesting(content: bytes) -> None:
            for start in range(0, len(content), _PIECE_BYTES):  # between pieces, the loop goes on
                gauge.feed(content[start : start + _PIECE_BYTES])

        async def receiving() -> Message:
            nonlocal size, is_whole
            message = await (receive() if is_whole else _in_time(receive))
            is_whole = not message.get("more_body")
            if content := message.get("body"):
                if not size:
                    await self._take_room(scope, _announced_size(headers, rule), request)
                if (size := size + len(content)) > rule.max_bytes:
                    raise _too_large(rule)
                if rule.is_json:
                    await to_thread.run_sync(gauge_nesting, content)
            return message

        return receiving

    async def _take_room(self, scope: Scope, size: int, request: AsyncExitStack) -> None:
        if size <= _SMALL_BYTES:
            return
        caller = scope["caller"]
        if not scope.get(IS_QUEUED):
            size = max(size, self._team_share // _MAX_BODIES_PER_TEAM)
        elif self._turns.must_wait(caller.team, size := size * _QUEUED_WEIGHT):
            raise RequestError("too_many_requests", "Other uploads are under way. Try again.")
        await request.enter_async_context(self._turns.turn(caller, size))

    def _rule(self, scope: Scope) -> _Rule:
        path, file_bytes = scope["path"], self._settings.max_upload_bytes + FORM_OVERHEAD
        part_bytes = MAX_PART_BYTES + FORM_OVERHEAD
        if path in ("/v1/files", UPLOADS):
            # The console's form has a training file, a held-out one and a template.
            most = 2 * file_bytes if path == UPLOADS else file_bytes
            if scope.get(IS_QUEUED) and most > part_bytes:
                fix = (
                    "Send the file in parts, by `millpond submit` or /v1/uploads, or ask the "
                    "operator to start Ray Serve with Millpond's flow control."
                )
                return _Rule(part_bytes, False, fix)
            return _Rule(most, False)
        if _PART.fullmatch(path):
            return _Rule(part_bytes, False, "Send smaller parts.")
        if leads_to_console(path):
            return _Rule(FORM_OVERHEAD, False)
        if path == "/v1/training/artifacts":
            return _Rule(LARGEST_ARTIFACT_BYTES)
        return _Rule(512 << 10 if path.startswith("/v1/model-projects") else _SMALL_BYTES)


async def _in_time(receive: Receive) -> Message:
    """Receives the next message, and refuses a silent client so that it gives up its room."""
    try:
        async with asyncio.timeout(_STALL_SECONDS):
            return await receive()
    except TimeoutError:
        message = f"Nothing of the body came for {_STALL_SECONDS:g} seconds. Send it again."
        raise RequestError("request_timeout", message) from None


def _announced_size(headers: Headers, rule: _Rule) -> int:
    """Returns the body's largest possible size, and refuses headers that break the rule."""
    length = headers.get("content-length", "")
    size = int(length) if length.isdecimal() else rule.max_bytes
    if size > rule.max_bytes:
        raise _too_large(rule)
    kind = headers.get("content-type", "application/json")
    is_json = _JSON.match(kind) and not OTHER_VERSION.search(kind)
    if headers.get("content-encoding", "identity") != "identity" or (rule.is_json and not is_json):
        wanted = "application/json, or the protocol's version 2" if rule.is_json else "a form"
        message = f"Send the body uncompressed, with the Content-Type of {wanted}."
        raise RequestError("unsupported_media_type", message, "Content-Type")
    return size


def _too_large(rule: _Rule) -> RequestError:
    message = f"The body is over {rule.max_bytes:,} bytes, the limit for this route. {rule.fix}"
    return RequestError("payload_too_large", message)
