"""From chats to examples: each reply after the very tokens that inference would put before it."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from millpond_platform.data.chat import Chat, Message
from millpond_platform.data.control_tokens import ControlTokens
from millpond_platform.data.encoder import Encoder, Pieces
from millpond_platform.data.rows import BadRowError
from millpond_platform.data.template import ChatTemplate, Exchange, Tools
from millpond_platform.data.tokenizer import ChatTokenizer
from millpond_platform.errors import ModelError
from millpond_platform.runs.packing import Example


class TokenisedRow(NamedTuple):
    examples: list[Example]
    trimmed: bool


class _Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)


class ExampleMaker:
    def __init__(self, chat_tokenizer: ChatTokenizer, *, limit: int, completion_only: bool) -> None:
        self._chat_tokenizer = chat_tokenizer
        self._tokenizer = chat_tokenizer.tokenizer
        self._limit = limit
        self._completion_only = completion_only
        self._stop_ids = chat_tokenizer.stop_ids()
        if not self._stop_ids:
            raise ModelError("The model names no token to stop on. Set eos_token in its tokenizer.")
        sample = "".join(self._template.sample()) if chat_tokenizer.source else ""
        self._encoder = Encoder(self._tokenizer, sample)
        self._control_tokens = ControlTokens(self._tokenizer, chat_tokenizer.source, sample)

    @cached_property
    def _template(self) -> ChatTemplate:
        return self._chat_tokenizer.template()

    def tokenise(self, chats: Sequence[Chat]) -> Iterator[TokenisedRow | BadRowError]:
        return self.tokenise_batches([chats])

    def tokenise_batches(
        self, batches: Iterable[Sequence[Chat]]
    ) -> Iterator[TokenisedRow | BadRowError]:
        """The tokenizer needs no GIL, so it encodes one batch while Python renders the next."""
        with ThreadPoolExecutor(1) as background:
            waiting: Iterable[TokenisedRow | BadRowError] = ()
            for chats in batches:
                rendered = [self._render_or_fault(chat) for chat in chats]
                texts = ["".join(turn) for row in rendered if isinstance(row, list) for turn in row]
                pieces = background.submit(self._encoder.prepare, texts)
                yield from waiting
                waiting = self._finish(chats, rendered, pieces)
            yield from waiting

    def _render_or_fault(self, chat: Chat) -> list[Exchange] | BadRowError:
        try:
            return self._render(chat)
        except BadRowError as fault:
            return fault

    def _finish(
        self,
        chats: Sequence[Chat],
        rendered: list[list[Exchange] | BadRowError],
        pieces: Future[Pieces],
    ) -> Iterator[TokenisedRow | BadRowError]:
        self._encoder.use(pieces.result())
        for chat, row in zip(chats, rendered, strict=True):
            try:
                yield row if isinstance(row, BadRowError) else self._examples(chat, row)
            except BadRowError as fault:
                yield fault

    def _replies(self, chat: Chat) -> list[int]:
        return chat.replies if self._completion_only else chat.replies[-1:]

    def _render(self, chat: Chat) -> list[Exchange]:
        self._control_tokens.refuse_in(chat)
        if chat.text is not None:
            return [Exchange("", chat.text)]
        return [
            self._template.exchange(chat.messages[: reply + 1], chat.tools)
            for reply in self._replies(chat)
        ]

    def _examples(self, chat: Chat, exchanges: list[Exchange]) -> TokenisedRow:
        if chat.text is not None:
            return TokenisedRow([self._plain_text(chat.text)], trimmed=False)
        runs: list[list[_Turn]] = []
        trimmed = False
        for reply, exchange in zip(self._replies(chat), exchanges, strict=True):
            turn = self._encode(exchange)
            if (
                turn.prompt[-1] in self._stop_ids
                and chat.messages[reply - 1]["role"] == "assistant"
            ):
                raise BadRowError(
                    f"message {reply + 1}",
                    "follows another reply, and the chat template opens no turn for it. Join them.",
                )
            if turn.length > self._limit:
                turn, trimmed = self._shorten(chat.messages[: reply + 1], chat.tools, turn), True
            # Unless the template has rewritten the earlier turns, one example holds them all.
            earlier = runs[-1][-1] if runs else None
            if earlier and turn.prompt[: earlier.length] == earlier.prompt + earlier.reply:
                runs[-1].append(turn)
            else:
                runs.append([turn])
        return TokenisedRow([self._example(run) for run in runs], trimmed)

    def _encode(self, exchange: Exchange) -> _Turn:
        prompt, reply = self._encoder.encode_reply(*exchange)
        if not prompt:
            raise BadRowError(None, "has a reply with no prompt before it. Add a user turn.")
        stops = [reply.index(token) for token in self._stop_ids if token in reply]
        return _Turn(prompt, reply[: min(stops) + 1] if stops else [*reply, self._stop_ids[0]])

    def _example(self, run: list[_Turn]) -> Example:
        tokens = np.array(run[-1].prompt + run[-1].reply, np.int32)
        trained = np.zeros(len(tokens), np.bool_)
        for turn in run:
            trained[len(turn.prompt) if self._completion_only else 1 : turn.length] = True
        return Example(tokens, trained)

    def _plain_text(self, text: str) -> Example:
        end = (self._chat_tokenizer.model_stop_ids or self._stop_ids)[0]
        tokens = np.array([*self._opening, *self._encoder.encode(text), end], np.int32)
        if len(tokens) > self._limit:
            raise self._too_long("text", f"is {len(tokens):,} tokens long", "split it")
        return Example(tokens, np.arange(len(tokens)) > 0)

    @cached_property
    def _opening(self) -> list[int]:
        """The BOS token, for a tokenizer that starts plain text with one."""
        first: list[int] = self._tokenizer("a")["input_ids"][:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    def _shorten(self, messages: list[Message], tools: Tools, turn: _Turn) -> _Turn:
        """Drops the oldest whole turns, and then trims what is left of the prompt from the left."""
        field = f"message {len(messages)}"
        if len(turn.reply) >= self._limit:
            raise self._too_long(field, f"is a reply of {len(turn.reply):,} tokens", "shorten it")

        def since(start: int) -> list[Message]:
            return [m for at, m in enumerate(messages) if at >= start or m["role"] == "system"]

        def encoded(start: int) -> _Turn:
            return self._encode(self._template.exchange(since(start), tools))

        starts = _turn_starts(messages)
        fitting = bisect_left(starts, True, key=lambda start: encoded(start).length <= self._limit)
        if fitting < len(starts):
            return encoded(starts[fitting])

        prompt, reply = encoded(starts[-1])
        excess = len(prompt) + len(reply) - self._limit
        # A model that has a BOS token depends on it. Some others only call a turn marker so.
        bos = self._tokenizer.bos_token_id
        kept = int(prompt[0] == bos and prompt.count(bos) == 1 and excess + 1 < len(prompt))
        if tools:
            bare = self._template.render(since(starts[-1])[:-1], None, prompting=True)
            before_tools = len(commonprefix([prompt, self._encoder.encode(bare)]))  # noqa: RUF071
            if kept + excess > before_tools:
                size = f"would be cut, with {self._limit + excess:,} tokens in all"
                raise self._too_long("tools", size, "list fewer")
        return _Turn(prompt[:kept] + prompt[kept + excess :], reply)

    def _too_long(self, field: str, size: str, fix: str) -> BadRowError:
        return BadRowError(
            field, f"{size}, and an example may have {self._limit:,}. Raise --max-length, or {fix}."
        )


def _turn_starts(messages: list[Message]) -> list[int]:
    """The user messages from which a chat can begin: none between a call and its result."""
    starts = [0]
    awaits_result = False
    for at, message in reversed(list(enumerate(messages))):
        if message["role"] == "user" and at and not awaits_result:
            starts.insert(1, at)
        awaits_result = message["role"] == "tool" or (awaits_result and "tool_calls" not in message)
    return starts
