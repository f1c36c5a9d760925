"""Refuses an upload that cannot fit its team's storage quota, without reading the rest of it."""

from anyio import to_thread
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from millpond_platform.scheduler import quota
from millpond_platform.scheduler.service import Service
from millpond_serve.web.bodies import FORM_OVERHEAD
from millpond_serve.web.routing import UPLOADS

_STORING = ("/v1/files", UPLOADS, "/v1/training/artifacts")


class QuotaMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and scope["path"] in _STORING:
            team = scope["caller"].team
            free = await to_thread.run_sync(quota.free_bytes, self._service, team)
            if free is not None:
                receive = await self._within(free, team, Headers(scope=scope), receive)
        await self._app(scope, receive, send)

    async def _within(self, free: int, team: str, headers: Headers, receive: Receive) -> Receive:
        """Checks the announced size, and then what arrives. The exact check follows the upload."""
        size, length = 0, headers.get("content-length", "")

        async def require(body_bytes: int) -> None:
            if (least := body_bytes - FORM_OVERHEAD) > free:
                what = "The upload takes at least"
                await to_thread.run_sync(quota.check_room, self._service, team, least, what)

        async def receiving() -> Message:
            nonlocal size
            message = await receive()
            await require(size := size + len(message.get("body", b"")))
            return message

        await require(int(length) if length.isdecimal() else 0)
        return receiving
