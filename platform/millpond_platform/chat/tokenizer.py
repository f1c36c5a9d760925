"""A model's tokenizer, with the chat template and the stop tokens that a run will use."""

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from millpond_platform.chat.added_tokens import choose_tokens, require_usable, write_tokens
from millpond_platform.chat.template import ChatTemplate
from millpond_platform.chat.variables import fault_in
from millpond_platform.common.errors import ModelError, RecipeError
from millpond_platform.common.hashes import sha256
from millpond_platform.common.messages import say
from millpond_platform.common.template_files import template_in
from millpond_platform.models.files import ModelFiles
from millpond_platform.spec.vocabulary import AddedToken

_TAG = re.compile(r"\s*<[^<>\s]+>")


@dataclass(frozen=True)
class ChatTokenizer:
    tokenizer: Any
    revision: str
    source: str  # the template; empty for a model that has none
    variables: dict[str, Any]
    today: date | None
    model_stop_ids: tuple[int, ...]
    switch_follows_rows: bool = False  # or else `variables` holds the setting that was asked for
    added: tuple[AddedToken, ...] = ()  # which `tokenizer` has, and `revision` does not cover

    @property
    def template_hash(self) -> str:
        return sha256(self.source.encode())

    def template(self, stop_ids: tuple[int, ...] = ()) -> ChatTemplate:
        if not self.source:
            raise ModelError(
                "The model has no chat template, so only plain text can be trained on it. Give "
                + say("{--chat-template} a Jinja file or a model to borrow one from, or choose ")
                + "the model's instruct version."
            )
        variables = self.tokenizer.special_tokens_map | self.variables
        stops = self.tokenizer.convert_ids_to_tokens(list(stop_ids))
        return ChatTemplate(self.source, variables, self.today, stops)

    def stop_ids(self) -> tuple[int, ...]:
        """Returns the stop tokens, led by the end of a turn, which a base model may not list."""
        if not self.source:
            return tuple(dict.fromkeys(self.model_stop_ids))
        template = self.template()
        end_of_turn = self.added_ids(template.sample().reply)[:1]
        stops = [*end_of_turn, *self.model_stop_ids]
        after_a_call = self.added_ids(template.after_a_call())
        if end_of_turn and not set(stops) & set(after_a_call):  # a call has an end of its own
            added = self.tokenizer.added_tokens_decoder
            stops += [token for token in after_a_call[-1:] if added[token].special]
        return tuple(dict.fromkeys(stops))

    def added_ids(self, text: str) -> list[int]:
        """Returns those of a text's tokens that were added to the ordinary vocabulary."""
        added = self.tokenizer.added_tokens_decoder
        ids = self.tokenizer(text.strip(), add_special_tokens=False)["input_ids"]
        return [token for token in ids if token in added]


def load_tokenizer(files: ModelFiles) -> Any:
    try:
        # Where mistral-common is installed, tekken.json would give a tokenizer without templates.
        tokenizer = AutoTokenizer.from_pretrained(
            files.folder, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # transformers raises many kinds over a tokenizer
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot load the tokenizer of {files.id}: {cause}") from None
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.backend_tokenizer.encode(
        "a", add_special_tokens=False
    ):
        raise ModelError(f"{files.id} has no usable tokenizer. Save its tokenizer.json there.")
    if not tokenizer.special_tokens_map:  # as from tekken.json, though templates need these two
        for name in ("bos_token", "eos_token"):
            for token in _configured_ids(files.folder, f"{name}_id")[:1]:
                setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(token))
    return tokenizer


def with_tokens(tokenizer: Any, tokens: Sequence[AddedToken]) -> Any:
    """Returns the tokenizer as it will load from published files that have these tokens."""
    if not tokens:
        return tokenizer
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(folder := Path(scratch))
        write_tokens(folder, tokens)
        extended = load_tokenizer(ModelFiles(tokenizer.name_or_path, folder, None))
    extended.name_or_path = tokenizer.name_or_path
    return extended


def chat_tokenizer(
    files: ModelFiles,
    config_files: ModelFiles,
    template: str | None,
    variables: dict[str, Any],
    *,
    has_reasoning: bool,
    new_tokens: Sequence[str] = (),
    parents_tokens: Sequence[AddedToken] = (),
) -> ChatTokenizer:
    if fault := fault_in(variables):
        raise RecipeError(say("{--template-kwargs} {fault}", fault=fault))
    tokenizer = load_tokenizer(files)
    source = template or _own_template(tokenizer) or template_in(files.folder)
    today = date.today() if "strftime_now" in source else None
    configured = _configured_ids(config_files.folder, "eos_token_id")
    added: tuple[AddedToken, ...] = ()
    if new_tokens or parents_tokens:
        added = choose_tokens(tokenizer, new_tokens, parents_tokens, source, configured)
        tokenizer = with_tokens(tokenizer, added)
        require_usable(tokenizer, new_tokens, added)
    stop_ids = [tokenizer.eos_token_id, *configured]
    known = tuple(token for token in stop_ids if token is not None and token < len(tokenizer))
    revision = files.tokenizer_revision()
    made = ChatTokenizer(tokenizer, revision, source, variables, today, known, added=added)
    switches = made.template().switches if source else []
    if not switches or any(switch.name in variables for switch in switches):
        return made
    usual = switches[0].set_to(has_reasoning)
    return replace(made, variables=usual | variables, switch_follows_rows=True)


def _own_template(tokenizer: Any) -> str:
    template = tokenizer.chat_template or ""
    return str(template.get("default", "") if isinstance(template, dict) else template)


def _configured_ids(folder: Path, key: str) -> list[int]:
    for file in (folder / "generation_config.json", folder / "config.json"):
        if file.exists():
            try:
                ids = json.loads(file.read_bytes()).get(key)
            except ValueError as error:
                raise ModelError(f"{file} is not valid JSON ({error}). Correct it.") from None
            if ids is not None:
                return ids if isinstance(ids, list) else [ids]
    return []


class Endings:
    """Ends each reply and text with exactly one stop token."""

    def __init__(self, chat_tokenizer: ChatTokenizer) -> None:
        self._chat_tokenizer = chat_tokenizer
        self.stop_ids = chat_tokenizer.stop_ids()
        if not self.stop_ids:
            raise ModelError("The model names no token to stop on. Set eos_token in its tokenizer.")
        self._stops = tuple(chat_tokenizer.tokenizer.convert_ids_to_tokens(list(self.stop_ids)))

    @cached_property
    def false_end(self) -> str:
        """Returns the end of turn of a borrowed template, if this model reads it as mere text."""
        tokenizer = self._chat_tokenizer
        closing = tokenizer.template().sample().reply
        tag = _TAG.match(closing)
        # Before a real end token, a tag such as </answer> is a part of the reply.
        if tag and not tokenizer.added_ids(tag[0] if "|" in tag[0] else closing):
            return closing
        return ""

    def end_reply(self, ids: list[int], *, is_a_call: bool) -> list[int]:
        if stops := [ids.index(token) for token in self.stop_ids if token in ids]:
            return ids[: min(stops) + 1]
        return [*ids, self._next_turns[is_a_call]]

    def ends(self, text: str) -> bool:
        return text.rstrip().endswith(self._stops)

    def end_text(self, ids: list[int]) -> list[int]:
        if not ids or ids[-1] not in self.stop_ids:
            return [*ids, (self._chat_tokenizer.model_stop_ids or self.stop_ids)[0]]
        end = len(ids)
        while end > 1 and ids[end - 2] == ids[-1]:
            end -= 1
        return ids[:end]

    @cached_property
    def _next_turns(self) -> dict[bool, int]:
        """Returns the tokens that open the next turn, which end a reply that nothing closes."""
        template, ends = self._chat_tokenizer.template(), {}
        for is_a_call in (False, True):
            opening = template.next_turn(after_a_call=is_a_call).lstrip()
            stops = zip(self.stop_ids, self._stops, strict=True)
            ends[is_a_call] = next(
                (token for token, text in stops if opening.startswith(text)), self.stop_ids[0]
            )
        return ends
