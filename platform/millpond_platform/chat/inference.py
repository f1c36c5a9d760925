"""Turns a chat request into the prompt that training used, and reads the reply as it comes.

Nothing is handed on that later text could take back, such as the first half of a stop string.
"""

import re
import secrets
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig

from millpond_platform.chat.base_setup import BaseSetup
from millpond_platform.chat.encoder import ControlTokens, any_of
from millpond_platform.chat.messages import Chat
from millpond_platform.chat.parsing.builder import ChatBuilder
from millpond_platform.chat.reply_formats import (
    OPENERS,
    THOUGHT_MARKS,
    Call,
    before_calls,
    is_harmony,
    may_become_harmony,
    open_thought,
    split_calls,
    split_thought,
)
from millpond_platform.chat.tokenizer import load_tokenizer, with_tokens
from millpond_platform.chat.variables import RenderedPrompt, refuse_unusable, render_prompt
from millpond_platform.common.errors import BadRowError, ModelError, RequestError
from millpond_platform.models.files import find_model, find_tokenizer, verify_revision
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.vocabulary import AddedToken
from millpond_platform.wire.openai.chat import ChatRequest, Delta, Function, ToolCall

_MAX_TOKEN_LENGTH = 64  # characters, on average. It only spares tokenising a hopeless prompt

_THOUGHT_TAGS = [tag for marks in THOUGHT_MARKS for tag in (marks.opener, marks.closer)]

RenderWork = Callable[[Path], RenderedPrompt | None]


class Prompt(NamedTuple):
    ids: list[int]
    room: int  # tokens that the reply may have
    lead: str  # what the template has every reply start with
    opens_thinking: bool
    calls_unlisted_tools: bool = False


class Limits(NamedTuple):
    prompt_tokens: int
    reply_tokens: int


class Prompter:
    def __init__(self, plan: Plan | BaseSetup, template: str) -> None:
        pin = plan.base_model
        if not template:
            raise ModelError(
                "This model was trained on plain text and has no chat template, so it cannot chat. "
                "Have it continue a text, with the code in its README.md."
            )
        tokens = plan.added_tokens if isinstance(plan, Plan) else ()
        self._tokenizer, self._longest = _pinned_tokenizer(
            pin.id, pin.revision, pin.tokenizer_revision, tokens
        )
        self.backend = self._tokenizer.backend_tokenizer
        added = self.backend.get_added_tokens_decoder().values()
        self.special_tokens = tuple(token.content for token in added if token.special)
        variables = self._tokenizer.special_tokens_map | plan.template_kwargs
        self._template = template
        self._render = partial(render_prompt, template, variables, plan.template_date)

    def prompt(
        self,
        request: ChatRequest,
        limits: Limits,
        run: Callable[[RenderWork], RenderedPrompt | None] = lambda work: work(Path()),
    ) -> Prompt:
        """Builds the request's prompt. `run` runs the template, in a sandbox if it is untrusted."""
        most = min(limits.prompt_tokens, (self._longest or limits.prompt_tokens + 1) - 1)
        try:
            chat = _chat_of(request)
            rendered = run(partial(self._render, chat, most * _MAX_TOKEN_LENGTH))
            if rendered is None:
                raise _too_long(f"over {most:,}", most)
            ControlTokens(self._tokenizer, self._template, rendered.sample).refuse_in(chat)
        except BadRowError as fault:
            raise _refusal(fault) from None
        ids: list[int] = self.backend.encode(rendered.text, add_special_tokens=False).ids
        if len(ids) > most:
            raise _too_long(f"{len(ids):,}", most)
        room = request.most_tokens or limits.reply_tokens
        room = min(room, self._longest - len(ids)) if self._longest else room
        opens_thinking = bool(open_thought(rendered.text))
        return Prompt(ids, room, rendered.lead, opens_thinking, rendered.calls_unlisted_tools)


@lru_cache(maxsize=4)
def _pinned_tokenizer(
    name: str, revision: str, tokenizer_revision: str, tokens: tuple[AddedToken, ...]
) -> tuple[Any, int | None]:
    """Returns the model's tokenizer, and the longest sequence that the model takes."""
    model = find_model(name, revision)
    files = find_tokenizer(model, tokenizer_revision)
    verify_revision(name, "tokenizerRevision", tokenizer_revision, files.tokenizer_revision())
    tokenizer = with_tokens(load_tokenizer(files), tokens)
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    config = AutoConfig.from_pretrained(model.folder, trust_remote_code=False).get_text_config()
    return tokenizer, getattr(config, "max_position_embeddings", None)


def _chat_of(request: ChatRequest) -> Chat:
    builder = ChatBuilder(allows_empty_replies=True)  # a model may have given one
    builder.add_messages(request.messages, "messages", trained=False)
    if not builder.ends_with_a_prompt:
        raise BadRowError("messages", "ends with a reply. End it with a user's or a tool's turn.")
    builder.add_tools(request.offered_tools, "tools")
    chat = builder.build_prompt()._replace(variables=request.chat_template_kwargs)
    refuse_unusable(request.chat_template_kwargs)
    chat.to_bytes()  # which refuses half of a character
    return chat


def _refusal(error: BadRowError) -> RequestError:
    """Turns a bad row's error into the refusal of a request."""
    field = re.sub(r"^message (\d+)", lambda at: f"messages[{int(at[1]) - 1}]", error.field or "")
    reason = error.fault + " Change the request." * bool(error.fix_in_a_file)
    return RequestError("invalid_request", f"{field or 'The chat'} {reason}", field or "messages")


def _too_long(count: str, most: int) -> RequestError:
    message = f"The prompt has {count} tokens, and may have {most:,}. Send fewer or shorter turns."
    return RequestError("context_length_exceeded", message, "messages")


class ReplyReader:
    def __init__(self, prompt: Prompt, request: ChatRequest, special: Collection[str]) -> None:
        self._prompt, self._tools = prompt, request.offered_tools
        self._reads_calls = bool(self._tools) or (
            prompt.calls_unlisted_tools and request.tool_choice == "auto"
        )
        self._max_calls = None if request.parallel_tool_calls else 1
        self._stop, self._special = any_of(request.stop), any_of(special)
        marks = [*request.stop, *special, *_THOUGHT_TAGS, *OPENERS]
        self._beginnings = {mark[:end] for mark in marks for end in range(1, len(mark))}
        self._longest_mark = max(map(len, marks))
        self._text, self._sent = "", (0, 0)
        self.has_met_a_stop = False

    def read(self, more: str) -> Delta:
        self._text += more
        if found := self._stop.search(self._text):
            self._text, self.has_met_a_stop = self._text[: found.start()], True
        text = self._text
        starts = range(max(len(text) - self._longest_mark, 0), len(text))
        sure = text[: next((at for at in starts if text[at:] in self._beginnings), None)]
        lead = self._prompt.lead
        if lead.startswith(sure) or (is_harmony(lead) and may_become_harmony(sure)):
            return Delta()
        reasoning, answer = self._split(sure)
        content = before_calls(answer) if self._reads_calls else answer
        # Space before a call is the template's, and a blank may yet turn into a think block.
        return self._unsent(
            reasoning, content.rstrip() if self._reads_calls or answer.isspace() else content
        )

    def finish(self) -> Delta:
        reasoning, answer = self._split(self._text)
        content, calls = split_calls(answer, self._tools) if self._reads_calls else (answer, [])
        delta = self._unsent(reasoning, content)
        delta.tool_calls = [_tool_call(*one) for one in enumerate(calls[: self._max_calls])]
        return delta

    def _split(self, text: str) -> tuple[str, str]:
        lead = self._prompt.lead
        if lead.strip() and text.startswith(lead) and not is_harmony(lead):
            return "", text.removeprefix(lead)
        reasoning, answer = split_thought(text, is_open=self._prompt.opens_thinking)
        return reasoning, answer.removeprefix(lead) if answer == text else answer

    def _unsent(self, *texts: str) -> Delta:
        """Returns the text not yet sent, without control tokens, which no later turn may hold."""
        reasoning, content = (self._special.sub("", text) for text in texts)
        sent, self._sent = self._sent, (len(reasoning), len(content))
        return Delta(
            reasoning_content=reasoning[sent[0] :] or None, content=content[sent[1] :] or None
        )


def _tool_call(index: int, call: Call) -> ToolCall:
    name = secrets.token_hex(5)[:9]  # Mistral's template takes only nine letters and digits
    return ToolCall(index=index, id=name, function=Function(**call._asdict()))
