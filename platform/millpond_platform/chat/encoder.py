"""Encodes text exactly as inference does, and finds text that would be read as a control token."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from operator import add
from typing import Any

from millpond_platform.chat.messages import Chat
from millpond_platform.common.errors import BadRowError

Pieces = dict[str, list[int]]

_LAST_PIECES = 16  # of a prompt, which the next one of the chat may write differently

# Runs of spaces and plain words are added tokens too, and any template holds some.
_TAG = re.compile(r"<.+>|\[.+]")


class Encoder:
    """Encodes text in cached pieces, cut at control tokens, where a tokenizer starts afresh.

    A chat of n replies is rendered n times over, and a system prompt repeats in every row.
    """

    def __init__(self, tokenizer: Any, sample: str) -> None:
        """`sample` is a rendered chat, which shows the control tokens that the template uses."""
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = list(self._backend.get_added_tokens_decoder().values())
        self._boundaries = [
            token.content
            for token in added
            if token.content in sample
            and not (token.lstrip or token.normalized or token.single_word)
            and sum(token.content in other.content for other in added) == 1
        ]
        self._cut = re.compile(f"({any_of(self._boundaries).pattern})")
        self._pieces: Pieces = {}
        self._opening, self._opening_ids = "", list[int]()  # of the last long text

    def prepare(self, texts: Iterable[str]) -> Pieces:
        """Encodes a batch on all cores. It changes nothing, so another thread may call it."""
        pieces = list({piece for text in texts for piece in self._split(text)})
        encodings = self._backend.encode_batch_fast(pieces, add_special_tokens=False)
        return {piece: done.ids for piece, done in zip(pieces, encodings, strict=True)}

    def use(self, prepared: Pieces) -> None:
        """Replaces the pieces of the batch before with these."""
        self._pieces = prepared

    def _split(self, text: str) -> list[str]:
        """Splits the text before each boundary. A look-ahead pattern is several times slower."""
        parts = self._cut.split(text)
        return [parts[0], *map(add, parts[1::2], parts[2::2])]

    def encode(self, text: str) -> list[int]:
        """Encodes a text, and reuses the ids of an opening shared with the last long one."""
        known = len(self._opening)
        if known and text.startswith(self._opening) and self._cut.match(text, known):
            ids, pieces = self._opening_ids.copy(), self._split(text[known:])[1:]
        else:
            ids, pieces = [], self._split(text)
        if pieces[_LAST_PIECES + 1 :]:
            early, pieces = pieces[:-_LAST_PIECES], pieces[-_LAST_PIECES:]
            self._add(early, ids)
            self._opening, self._opening_ids = text[: -sum(map(len, pieces))], ids.copy()
        self._add(pieces, ids)
        return ids

    def _add(self, pieces: list[str], ids: list[int]) -> None:
        for piece in pieces:
            if piece not in self._pieces:
                self._pieces[piece] = self._backend.encode(piece, add_special_tokens=False).ids
            ids += self._pieces[piece]

    def encode_reply(self, prompt: str, reply: str) -> tuple[list[int], list[int]]:
        """Encodes both. The prompt keeps its own ids, even if a token could span the join."""
        prompt_ids, joint = self.encode(prompt), self.encode(prompt + reply)
        if joint[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, joint[len(prompt_ids) :]
        # Encoded on its own, a reply may gain a leading space; after an anchor it does not.
        for anchor in ("", "\n", *self._boundaries):
            anchor_ids = self.encode(anchor)
            reply_ids = self.encode(anchor + reply)[len(anchor_ids) :]
            if self.decode(prompt_ids + reply_ids) == self.decode(joint):
                return prompt_ids, reply_ids
        raise BadRowError(
            None, "has a reply that cannot be tokenised apart from its prompt. Change its start."
        )

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


class ControlTokens:
    """Finds special tokens in text, and the unflagged added tokens that the template writes."""

    def __init__(self, tokenizer: Any, template: str, sample: str) -> None:
        """`sample` is a rendered one-turn chat, which shows the tags that mark a turn."""
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special]
        tags = [t.content for t in added if _TAG.fullmatch(t.content) and t.content in template]
        turn_marks = [tag for tag in tags if tag in sample and "think" not in tag.lower()]
        self._special = any_of(special)
        self._in_input = any_of(special + tags)
        self._within = re.compile(f"(?=(?:{self._in_input.pattern})).", re.DOTALL)
        # A reply may write <think> or <tool_call> itself, and a system prompt may ask it to.
        self._in_any_turn = any_of(special + turn_marks)

    def opens(self, text: str) -> bool:
        """Says whether a text starts as a rendered chat does."""
        return bool(self._in_any_turn.match(text))

    def cut(self, text: str) -> list[str]:
        """Cuts a user's text inside each control token, so that its pieces encode as mere text."""
        if not self._in_input.search(text):
            return [text]
        ends = [found.end() for found in self._within.finditer(text)]
        return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]

    def refuse_in(self, chat: Chat) -> None:
        for field, text, tokens in self._texts(chat):
            if found := tokens.search(text):
                raise BadRowError(
                    field,
                    f"holds {found[0]}, which the model would read as a control token and not as "
                    "text. Remove or reword it.",
                )

    def _texts(self, chat: Chat) -> Iterator[tuple[str, str, re.Pattern[str]]]:
        if chat.text:
            yield "text", chat.text, self._special
        if chat.tools:
            yield "tools", _text_in(chat.tools), self._in_any_turn
        if chat.variables:
            yield "chat_template_kwargs", _text_in(chat.variables), self._in_any_turn
        for number, message in enumerate(chat.messages, 1):
            text = message["content"] if len(message) == 2 else _text_in(message)
            is_input = message["role"] in ("user", "tool")
            yield f"message {number}", text, self._in_input if is_input else self._in_any_turn


def _text_in(value: Any) -> str:
    """Returns all the text in a value. JSON's escapes would hide a token that has a quote in it."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return "\0".join(map(_text_in, value))
    return value if isinstance(value, str) else ""
