"""/v1/chat/completions and /v1/models, in OpenAI's shape."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from millpond_platform.scheduler import job_deletion
from millpond_platform.wire.openai.chat import (
    ChatRequest,
    Chunk,
    Completion,
    DeletedModel,
    Piece,
    TunedModel,
)
from millpond_platform.wire.openai.common import Page
from millpond_serve.chat import models
from millpond_serve.chat.queue import ChatQueue
from millpond_serve.web.errors import error_response
from millpond_serve.web.routing import Calling, Router, reply, slow

router = Router(prefix="/v1", tags=["OpenAI's"])

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or a proxy in front may hold the pieces back
]


@router.get("/models")
def list_models(call: Calling) -> Page[TunedModel]:
    """Lists the team's jobs that can be chatted with, newest first, and then the base models."""
    return Page[TunedModel](data=models.list_models(call.service, call.team))


@router.get("/models/{model:path}")
def get_model(call: Calling, model: str) -> TunedModel:
    return models.find_model(call.service, call.team, model).model


@router.delete("/models/{model:path}")
@slow
def delete_model(call: Calling, model: str) -> DeletedModel:
    """Deletes a job's weights and checkpoints. The job stays, with its scores and its data."""
    job_id = models.job_of_whole_model(call.service, call.team, model)
    job_deletion.delete_model(call.service, call.team, job_id)
    return DeletedModel(id=model)


@router.post("/chat/completions", response_model=Completion)
def create_chat_completion(call: Calling, body: ChatRequest) -> Response:
    """Generates a reply, for trying a model. With `stream`, it comes as server-sent events."""
    found = models.find_model(call.service, call.team, body.model)
    queue: ChatQueue = call.request.app.state.chat_queue
    return _ChatResponse(found.model.id, body, queue.pieces(call.caller, found, body))


class _ChatResponse(Response):
    """Generates the reply, and stops if the client disconnects.

    The status waits for the first piece, so that a refusal is still an ordinary error.
    """

    def __init__(
        self, model: str, request: ChatRequest, pieces: AsyncGenerator[Piece, None]
    ) -> None:
        super().__init__()
        self._model, self._request, self._pieces = model, request, pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering = asyncio.create_task(self._answer(scope, receive, send))
        tasks = [answering, asyncio.create_task(until_gone())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces) as pieces:
            if not self._request.stream:
                whole = Completion.of(self._model, [piece async for piece in pieces])
                await reply(whole)(scope, receive, send)
                return
            events = self._events(await anext(pieces), scope["path"])
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            async for event in events:
                body = f"data: {event}\n\n".encode()
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    async def _events(self, piece: Piece, path: str) -> AsyncIterator[str]:
        blank = Chunk(model=self._model, choices=[])

        def chunk(**parts: object) -> str:
            # As ASCII, since some readers of events end a line at U+2028 too.
            return json.dumps(blank.model_copy(update=parts).model_dump(), separators=(",", ":"))

        try:
            yield chunk(choices=[piece])
            async for piece in self._pieces:
                yield chunk(choices=[piece.model_copy(update={"usage": None})])
        except Exception as error:  # too late for a status
            yield bytes(error_response(path, error).body).decode()
            return
        if self._request.stream_options.include_usage:
            yield chunk(usage=piece.usage)
        yield "[DONE]"
