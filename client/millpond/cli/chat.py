"""`millpond chat`, with a model on the service or in a folder."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from millpond.cli.flags import option
from millpond.cli.terminal import Terminal, literal
from millpond.connection import Connection
from millpond.installation import require_whole_product
from millpond.job_names import job_or_location, needs_no_lookup
from millpond_platform.common.documents import parse
from millpond_platform.common.errors import InputError, MillpondError, NotFoundError, ServiceError
from millpond_platform.common.parsing import parse_json
from millpond_platform.wire.openai.chat import (
    ChatRequest,
    Chunk,
    Completion,
    Piece,
    StreamOptions,
    TunedModel,
)

Replier = Callable[[ChatRequest], Iterator[Piece]]

_ON_THE_SERVICE = re.compile(r"ft:.*|job-[0-9a-f]{16}(:.*)?")
_NAME = re.compile(r"(?P<first>\w[\w.-]{0,95})(/\w[\w.-]{0,95})?", re.ASCII)
_MAX_BYTES = 1 << 20
_HELP = "Type a message. /new starts again, Ctrl-C stops a reply, and Ctrl-D ends."


def chat(
    terminal: Terminal,
    target: Annotated[
        str,
        typer.Argument(
            metavar="JOB_OR_DIR",
            help="A job's name or id, a run folder, or a fine-tuned or base model's name.",
        ),
    ],
    system: Annotated[str | None, option("TEXT", "The system prompt.")] = None,
    tools: Annotated[Path | None, option("FILE", "A JSON list of tools to offer.")] = None,
    template_kwargs: Annotated[
        str | None, option("JSON", "Chat template variables, which override the run's.")
    ] = None,
    temperature: Annotated[
        float, option("X", "The sampling temperature, from 0 (greedy) to 2.", min=0, max=2)
    ] = 0,
    top_p: Annotated[
        float, option("X", "The cutoff for top-p (nucleus) sampling.", min=0, max=1)
    ] = 1,
    seed: Annotated[int | None, option("N", "The seed for sampling.")] = None,
    max_tokens: Annotated[int | None, option("N", "The most tokens in a reply.", min=1)] = None,
    model: Annotated[
        str | None, option("FOLDER", "The base model's folder, if it has moved.")
    ] = None,
) -> None:
    """Chat with a fine-tuned model, or with a base model.

    Text that is piped in is one message, and gets one reply.
    """
    is_interactive = sys.stdin.isatty() and not terminal.as_json
    if sys.stdin.isatty() and terminal.as_json:
        terminal.note("Type the message, and end it with Ctrl-D.")
    target = _job_or_model(terminal, target)
    opening = [{"role": "system", "content": system}] if system else []
    asked = {"role": "user", "content": "" if is_interactive else _piped()}
    settings = {"temperature": temperature, "top_p": top_p, "seed": seed, "max_tokens": max_tokens}
    variables = None
    if template_kwargs:
        variables = parse_json(os.fsencode(template_kwargs), "--template-kwargs")
    given = {
        "model": target if _is_on_the_service(target) or _is_a_name(target) else "folder",
        "messages": [*opening, asked],
        "tools": _tools(tools),
        "chat_template_kwargs": variables,
    }
    request = parse(ChatRequest, given | settings)
    replier = _replier(terminal, target, model)
    if is_interactive:
        _chat_loop(terminal, replier, request, opening)
    elif terminal.as_json:
        terminal.print_json(Completion.of(target, replier(request)).model_dump())
    else:
        _show(terminal, replier, request)


def _job_or_model(terminal: Terminal, target: str) -> str:
    """Returns the id of the job that is meant, if one is. The service's own models come first."""
    if _is_on_the_service(target) or needs_no_lookup(target):
        return target
    if _NAME.fullmatch(target) and os.environ.get("MILLPOND_API_KEY"):
        with suppress(NotFoundError):
            _of_the_service(terminal, target)
            return target
    if (found := job_or_location(target)) != target:
        terminal.note(f"{target} is {found}.")
    return found


def _is_on_the_service(target: str) -> bool:
    # Not pathlib, which raises on a name that is too long for a file.
    return bool(_ON_THE_SERVICE.fullmatch(target)) and not os.path.isdir(target)  # noqa: PTH112


def _is_a_name(target: str) -> bool:
    """Tells a base model's name from a path, even a mistyped one such as runs/frist."""
    parts = _NAME.fullmatch(target)
    return bool(parts and not Path(parts["first"]).exists())


def _replier(terminal: Terminal, target: str, base_model: str | None) -> Replier:
    if _is_on_the_service(target):
        if base_model:
            raise InputError(
                "--model is for a folder, since a job has its own base model. Leave it out."
            )
        return _of_the_service(terminal, target)
    if _is_a_name(target) and os.environ.get("MILLPOND_API_KEY") and not base_model:
        try:
            return _of_the_service(terminal, target)
        except NotFoundError:
            terminal.note(f"The service has no model {target}, so this machine will load it.")
    require_whole_product(f"Chatting with {target} on this machine", "Or give a job's id.")
    from millpond.cli.local.folders import chat_locally

    terminal.status("Loading the model")
    return chat_locally(target, base_model, is_a_name=_is_a_name(target))


def _of_the_service(terminal: Terminal, name: str) -> Replier:
    connection = terminal.enter_context(closing(Connection(None, None, None)))
    connection.get(TunedModel, f"/v1/models/{quote(name, safe='', errors='replace')}")
    return partial(_from_service, connection)


def _from_service(connection: Connection, request: ChatRequest) -> Iterator[Piece]:
    streaming = {"stream": True, "stream_options": StreamOptions(include_usage=True)}
    last = None
    body = request.model_copy(update=streaming).model_dump()
    for event in connection.events("/v1/chat/completions", body):
        if fault := json.loads(event).get("error"):
            raise ServiceError(fault["message"])
        chunk = Chunk.model_validate_json(event)
        if last and chunk.usage:  # which a stream gives after its last piece
            yield last.model_copy(update={"usage": chunk.usage})
            return
        for last in chunk.choices:
            if not last.finish_reason:
                yield last
    raise ServiceError(f"{connection.url} ended the reply early. Try again.")


def _piped() -> str:
    content = sys.stdin.buffer.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise InputError("The message is over 1 MiB. Pipe in a shorter one.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("The message is not UTF-8 text. Convert it.") from None
    if not text.strip():
        raise InputError("The message is empty. Pipe one in, or run this in a terminal.")
    return text.removesuffix("\n").removesuffix("\r")


def _tools(file: Path | None) -> Any:
    try:
        return parse_json(file.read_bytes(), str(file)) if file else None
    except OSError as error:
        raise InputError(f"Cannot read --tools {file}: {error.strerror}.") from None


def _chat_loop(
    terminal: Terminal, replier: Replier, request: ChatRequest, opening: list[dict[str, Any]]
) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` editing and a history)

    terminal.clear()
    terminal.note(_HELP)
    messages: list[dict[str, Any]] = list(opening)
    pending_calls: list[str] = []  # the names of the tool calls that have no result yet
    while True:
        try:
            line = input(literal(f"{pending_calls[0]} returns> " if pending_calls else "> ").plain)
        except EOFError:
            terminal.note("")
            return
        if line.strip() == "/new":
            messages, pending_calls = list(opening), []
        elif line.strip() and pending_calls[1:]:
            messages.append({"role": "tool", "content": line})
            del pending_calls[0]
        elif line.strip():
            turns = [*messages, {"role": "tool" if pending_calls else "user", "content": line}]
            try:
                answer = _show(terminal, replier, request.model_copy(update={"messages": turns}))
            except MillpondError as error:
                terminal.print_error(str(error))
            except KeyboardInterrupt:
                terminal.clear()
                terminal.note("\nStopped. That turn is left out of the chat.")
            else:
                reply = answer.choices[0].message
                if reply.tool_calls or (reply.content or "").strip():
                    messages = [*turns, reply.model_dump()]
                    pending_calls = [call.function.name for call in reply.tool_calls]


def _show(terminal: Terminal, replier: Replier, request: ChatRequest) -> Completion:
    terminal.status("Waiting for the model")
    answer = Completion.of(request.model, _printing(terminal, replier(request)))
    if answer.choices[0].finish_reason == "length":
        terminal.note("The reply was cut off at its token limit.")
    return answer


def _printing(terminal: Terminal, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Prints each piece, with reasoning on standard error so that a pipe gets only the answer."""
    has_open_line = is_reasoning = False
    for piece in pieces:
        terminal.clear()
        delta = piece.delta
        if delta.reasoning_content:
            typer.echo(literal(delta.reasoning_content).plain, err=True, nl=False)
            is_reasoning = True
        if is_reasoning and (delta.content or piece.finish_reason):
            typer.echo("\n", err=True)
            is_reasoning = False
        text = delta.content or ""
        has_open_line = not text.endswith("\n") if text else has_open_line
        if piece.finish_reason:
            text += "\n" * has_open_line
        for call in delta.tool_calls:
            shown = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
            text += f"{json.dumps(shown, ensure_ascii=False)}\n"
        print(literal(text).plain, end="", file=terminal.out.file, flush=True)
        yield piece
