"""Turns chats into examples: each reply follows the very tokens that inference puts before it."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np

from millpond_platform.chat.encoder import ControlTokens, Encoder, Pieces
from millpond_platform.chat.messages import Chat, Message, shortened
from millpond_platform.chat.template import ChatTemplate, Exchange
from millpond_platform.chat.tokenizer import ChatTokenizer, Endings
from millpond_platform.chat.variables import ExtraKeys, RowVariables, VariableUsage
from millpond_platform.chat.window import MAX_RENDERED_WHOLE, SpliceError, TurnBoundaries, Window
from millpond_platform.common.errors import BadRowError
from millpond_platform.common.messages import say
from millpond_platform.packing.forest import Example


class TokenisedRow(NamedTuple):
    examples: list[Example]
    trimmed: bool


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]
    is_trimmed: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)


class _Rendered(NamedTuple):
    chat: Chat  # as its template takes it
    template: ChatTemplate
    exchanges: list[Exchange]


class ExampleMaker:
    def __init__(self, chat_tokenizer: ChatTokenizer, *, limit: int, completion_only: bool) -> None:
        self._chat_tokenizer = chat_tokenizer
        self._tokenizer = chat_tokenizer.tokenizer
        self._limit = limit
        self._completion_only = completion_only
        self.endings = Endings(chat_tokenizer)
        self._extra_keys = ExtraKeys()
        sample = "".join(chat_tokenizer.template().sample()) if chat_tokenizer.source else ""
        self.encoder = Encoder(self._tokenizer, sample)
        self.control_tokens = ControlTokens(self._tokenizer, chat_tokenizer.source, sample)

    @cached_property
    def _variables(self) -> RowVariables:
        tokenizer = self._chat_tokenizer
        return RowVariables(
            tokenizer.template(self.endings.stop_ids),
            tokenizer.variables,
            switch_follows_rows=tokenizer.switch_follows_rows,
        )

    def usage(self) -> VariableUsage:
        """Returns what the rows so far gave their template."""
        if not self._chat_tokenizer.source:
            return VariableUsage()
        return self._variables.usage._replace(dropped_keys=tuple(self._extra_keys.dropped))

    def tokenise(self, batches: Iterable[Sequence[Chat]]) -> Iterator[TokenisedRow | BadRowError]:
        """Tokenises chats. One batch is encoded, without the GIL, while the next is rendered."""
        with ThreadPoolExecutor(1) as background:
            waiting: Iterable[TokenisedRow | BadRowError] = ()
            for chats in batches:
                rendered = [self._render_or_fault(chat) for chat in chats]
                texts = [text for row in rendered for text in _texts_of(row)]
                pieces = background.submit(self.encoder.prepare, texts)
                yield from waiting
                waiting = self._finish(rendered, pieces)
            yield from waiting

    def _render_or_fault(self, chat: Chat) -> _Rendered | str | BadRowError:
        try:
            return self._render(chat) if chat.text is None else self.checked_text(chat, chat.text)
        except BadRowError as fault:
            return fault

    def _finish(
        self, rendered: list[_Rendered | str | BadRowError], pieces: Future[Pieces]
    ) -> Iterator[TokenisedRow | BadRowError]:
        self.encoder.use(pieces.result())
        for row in rendered:
            try:
                if isinstance(row, str):
                    yield TokenisedRow([self._plain_text(row)], trimmed=False)
                else:
                    yield row if isinstance(row, BadRowError) else self._examples(*row)
            except BadRowError as fault:
                yield fault

    def _replies(self, chat: Chat) -> list[int]:
        return chat.replies if self._completion_only else chat.replies[-1:]

    def template_for(self, chat: Chat) -> ChatTemplate:
        return self._variables.template_for(chat)

    def adapted(self, chat: Chat, template: ChatTemplate) -> Chat:
        """Returns the chat as its template takes it, or refuses one that holds control tokens."""
        chat = self._extra_keys.fitted(chat, template)
        self.control_tokens.refuse_in(chat)
        return template.dialect.with_usable_ids(chat)

    def _render(self, chat: Chat) -> _Rendered:
        template = self.template_for(chat)
        chat = self.adapted(chat, template)
        exchanges = [
            template.exchange(chat.messages[: reply + 1], chat.tools)
            for reply in self._replies(chat)
            if len(chat.messages) <= MAX_RENDERED_WHOLE  # else one at a time, as far as they fit
        ]
        return _Rendered(chat, template, exchanges)

    def _examples(
        self, chat: Chat, template: ChatTemplate, exchanges: list[Exchange]
    ) -> TokenisedRow:
        turns = list(map(self.encode, exchanges, (chat.messages[at] for at in self._replies(chat))))
        if turns and all(turn.length <= self._limit for turn in turns):
            return self.joined(chat, turns)
        try:
            return self.joined(chat, self._fitted(chat, template, splices=True))
        except SpliceError:
            return self.joined(chat, self._fitted(chat, template, splices=False))

    def joined(self, chat: Chat, turns: Iterable[Turn]) -> TokenisedRow:
        """Joins the turns into one example, or several if the template rewrites earlier turns."""
        examples: list[Example] = []
        tokens: list[int] = []
        spans: list[slice] = []
        trimmed = False
        for reply, turn in zip(self._replies(chat), turns, strict=True):
            follows_a_reply = chat.messages[reply - 1]["role"] == "assistant"
            if follows_a_reply and turn.prompt[-1] in self.endings.stop_ids:
                raise BadRowError(
                    f"message {reply + 1}",
                    "follows another reply, and the chat template opens no turn for it. Join them.",
                )
            if turn.prompt[: len(tokens)] != tokens:
                examples.append(_example(tokens, spans))
                spans = []
            tokens = turn.prompt + turn.reply
            spans.append(slice(len(turn.prompt) if self._completion_only else 1, turn.length))
            trimmed |= turn.is_trimmed
        return TokenisedRow([*examples, _example(tokens, spans)], trimmed)

    def _fitted(self, chat: Chat, template: ChatTemplate, *, splices: bool) -> Iterator[Turn]:
        """Yields each reply after the whole chat before it, or else after its later turns."""
        boundaries = TurnBoundaries(chat)
        whole = window = Window(template, boundaries, 0, splices=splices)
        full_until = 0  # up to this message, no prompt of the whole chat leaves room for a reply
        for reply in self._replies(chat):
            turn, message = None, chat.messages[reply]
            if reply > full_until:
                turn = self.encode(whole.exchange(reply), message)
                if turn.length <= self._limit:
                    yield turn
                    continue
                if len(turn.prompt) >= self._limit:
                    full_until = _full_until(boundaries, reply)
            if turn is None or window is not whole:
                turn = self.encode(window.exchange(reply), message)
            if turn.length > self._limit:
                if len(turn.reply) >= self._limit:
                    size = f"is a reply of {len(turn.reply):,} tokens"
                    raise self._too_long(f"message {reply + 1}", size, "shorten it")
                start = self._next_start(template, boundaries, window.start, reply)
                if start != window.start:
                    window.verify()
                    window = Window(template, boundaries, start, splices=splices)
                    turn = self.encode(window.exchange(reply), message)
            if turn.length > self._limit:
                turn = self._cut_prompt(
                    turn, template, chat, boundaries.messages(window.start, reply)
                )
            yield turn._replace(is_trimmed=True)
        whole.verify()
        window.verify()

    def encode(self, exchange: Exchange, message: Message) -> Turn:
        text = exchange.reply.removesuffix(self.endings.false_end)
        prompt, reply = self.encoder.encode_reply(exchange.prompt, text)
        if not prompt:
            raise BadRowError(None, "has a reply with no prompt before it. Add a user turn.")
        return Turn(prompt, self.endings.end_reply(reply, is_a_call="tool_calls" in message))

    def checked_text(self, chat: Chat, text: str) -> str:
        """Refuses control tokens in plain text, unless it opens or ends as a rendered chat does."""
        if self.endings.ends(text):
            return text.rstrip()
        if not self.control_tokens.opens(text):
            self.control_tokens.refuse_in(chat)
        return text

    def _plain_text(self, text: str) -> Example:
        tokens = np.array(self.with_bos(self.endings.end_text(self.encoder.encode(text))), np.int32)
        if len(tokens) <= len(self._bos) + 1:
            raise BadRowError("text", "has only control tokens. Fill it in, or remove the row.")
        if len(tokens) > self._limit:
            raise self._too_long("text", f"is {len(tokens):,} tokens long", "split it")
        return Example(tokens, np.arange(len(tokens)) > 0)

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    @cached_property
    def _bos(self) -> list[int]:
        """Returns the BOS token, for a tokenizer that starts plain text with one."""
        first: list[int] = self._tokenizer("a")["input_ids"][:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    def _next_start(
        self, template: ChatTemplate, boundaries: TurnBoundaries, start: int, reply: int
    ) -> int:
        """Returns where a window that this reply has outgrown starts again.

        Half of it goes, so that the next replies fit the same example. Were only as much dropped
        as has to be, each would need an example of the full length. The last reply keeps the most.
        """

        def fits(start: int) -> bool:
            window = Window(template, boundaries, start, splices=False)
            turn = self.encode(window.exchange(reply), boundaries.chat.messages[reply])
            return turn.length <= self._limit

        turn = max(start, boundaries.turn_of(reply))
        for starts in (boundaries.turns(start, reply), boundaries.steps(turn, reply)):
            low = 0 if reply == boundaries.chat.replies[-1] else len(starts) // 2
            if starts[low:] and fits(starts[low]):
                return starts[low]
            if (found := bisect_left(starts, True, low + 1, key=fits)) < len(starts):
                return starts[found]
            start = max([start, *starts])
        return start

    def _cut_prompt(
        self, turn: Turn, template: ChatTemplate, chat: Chat, messages: list[Message]
    ) -> Turn:
        """Cuts the user's text and the tools' results, once there is no whole turn to drop."""
        length = turn.length
        while turn.length > self._limit:
            shorter = shortened(messages, turn.length - self._limit, self._tokenizer)
            if shorter is None:
                size = f"would be cut, with {length:,} tokens in all"
                if chat.tools:
                    raise self._too_long("tools", size, "list fewer")
                size = f"leaves the user's text no room, with {length:,} tokens in all"
                raise self._too_long(None, size, "shorten the system prompt or the reply")
            messages = shorter
            self.control_tokens.refuse_in(Chat(messages, []))  # two halves may spell one
            turn = self.encode(template.exchange(messages, chat.tools), messages[-1])
        return turn

    def _too_long(self, field: str | None, size: str, fix: str) -> BadRowError:
        fault = f"{size}, and an example may have {self._limit:,}."
        return BadRowError(field, fault, say("Raise {--max-length}, or {fix}.", fix=fix))


def _texts_of(row: _Rendered | str | BadRowError) -> list[str]:
    if isinstance(row, _Rendered):
        return list(map("".join, row.exchanges))
    return [row] if isinstance(row, str) else []


def _example(tokens: list[int], spans: list[slice]) -> Example:
    trained = np.zeros(len(tokens), np.bool_)
    for span in spans:
        trained[span] = True
    return Example(np.array(tokens, np.int32), trained)


def _full_until(boundaries: TurnBoundaries, reply: int) -> int:
    """Returns the message at which a template may drop old reasoning, and so make room again."""
    end = len(boundaries.chat.messages)
    opens_turn = boundaries.turn_of(reply) == reply - 1
    return end if opens_turn else min(boundaries.turns(reply, end), default=end)
