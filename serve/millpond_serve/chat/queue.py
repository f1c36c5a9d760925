"""Bounds the chat requests, and passes them to the engine, team by team. It imports no torch."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing

from millpond_platform.common.errors import MillpondError, RequestError
from millpond_platform.common.text import counted
from millpond_platform.scheduler.service import Service
from millpond_platform.store.keys import Caller
from millpond_platform.system.redaction import without_paths
from millpond_platform.wire.openai.chat import ChatRequest, Piece
from millpond_serve.chat.models import ChatTarget, find_model
from millpond_serve.web.turns import Turns

# Takes a model's key and a request. An error is yielded, because Ray would wrap a raised one.
Replies = Callable[[str, ChatRequest], AsyncGenerator[Piece | MillpondError, None]]


class ChatQueue:
    def __init__(self, service: Service, replies: Replies) -> None:
        self._service, self._settings, self._replies = service, service.settings, replies
        places = self._settings.chat_concurrency
        # One place is kept for other teams, who would otherwise wait for a whole reply.
        self._places = Turns(places, team_share=max(1, places - 1))
        self.requests: Counter[str] = Counter()  # by team, waiting or running

    async def pieces(
        self, caller: Caller, found: ChatTarget, request: ChatRequest
    ) -> AsyncGenerator[Piece, None]:
        team, seconds = caller.team, self._settings.chat_seconds
        self._admit(team, request)
        deadline = asyncio.get_running_loop().time() + seconds
        self.requests[team] += 1
        try:
            async with AsyncExitStack() as stack:
                async with asyncio.timeout_at(deadline):
                    await stack.enter_async_context(self._places.turn(caller))
                source = await stack.enter_async_context(
                    aclosing(self._replies(str(found.key), request))
                )
                while True:
                    async with asyncio.timeout_at(deadline):  # never around a yield
                        piece = await anext(source, None)
                    if piece is None:
                        return
                    if isinstance(piece, MillpondError):
                        # A model that was deleted while the request waited is just not found.
                        await asyncio.to_thread(find_model, self._service, team, found.model.id)
                        job_id = found.key.job_id
                        folder = job_id and self._service.run_folder_of(team, job_id)
                        piece.message = without_paths(piece.message, self._settings, folder)
                        raise piece if isinstance(piece, RequestError) else piece.at("model")
                    yield piece
        except TimeoutError:
            raise RequestError(
                "chat_timeout",
                f"The reply took over {seconds:g} seconds, with waiting and loading. Try again or "
                "lower max_tokens, or ask the operator to raise MILLPOND_CHAT_SECONDS.",
            ) from None
        finally:
            self.requests[team] -= 1

    def _admit(self, team: str, request: ChatRequest) -> None:
        if (request.most_tokens or 0) > (most := self._settings.chat_max_tokens):
            field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
            message = (
                f"{field} may be at most {most:,}. Lower it, or ask the operator to raise "
                "MILLPOND_CHAT_MAX_TOKENS."
            )
            raise RequestError("limit_exceeded", message, field)
        if self.requests[team] >= self._settings.chat_queue:
            requests = counted(self.requests[team], "chat request")
            message = f"Your team has {requests} open. Wait for one to end."
            raise RequestError("too_many_requests", message)
