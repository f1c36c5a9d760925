"""A model's tokenizer, with the chat template and the stop tokens that a run will use."""

import json
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from millpond_platform.contracts.canonical import sha256
from millpond_platform.data.template import ChatTemplate
from millpond_platform.errors import ModelError, RecipeError
from millpond_platform.runs.model import ModelFiles

_RESERVED_VARIABLES = {
    "messages",
    "conversations",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
}


@dataclass(frozen=True)
class ChatTokenizer:
    tokenizer: Any
    revision: str
    source: str  # the template; empty for a model that has none
    variables: dict[str, Any]
    today: date | None
    model_stop_ids: tuple[int, ...]

    @property
    def template_hash(self) -> str:
        return sha256(self.source.encode())

    def template(self) -> ChatTemplate:
        if not self.source:
            raise ModelError(
                "The model has no chat template, so only plain text can be trained on it. Give a "
                "Jinja template with --chat-template FILE, or choose the model's instruct version."
            )
        variables = self.tokenizer.special_tokens_map | self.variables
        return ChatTemplate(self.source, variables, self.today)

    def stop_ids(self) -> tuple[int, ...]:
        """The token that ends a turn comes first. A base model may not stop on it by itself."""
        after_reply = self.template().sample().reply.strip() if self.source else ""
        ids = self.tokenizer(after_reply, add_special_tokens=False)["input_ids"]
        added = self.tokenizer.added_tokens_decoder
        ends = [token for token in ids if token in added][:1]
        return tuple(dict.fromkeys([*ends, *self.model_stop_ids]))


def load_tokenizer(files: ModelFiles) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds over a tokenizer
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot load the tokenizer of {files.id}: {cause}") from None
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.backend_tokenizer.encode(
        "a", add_special_tokens=False
    ):
        raise ModelError(f"{files.id} has no usable tokenizer. Save its tokenizer.json there.")
    return tokenizer


def chat_tokenizer(
    files: ModelFiles,
    config_files: ModelFiles,
    template: str | None,
    variables: dict[str, Any],
    *,
    has_reasoning: bool,
) -> ChatTokenizer:
    for name in sorted(variables.keys() & _RESERVED_VARIABLES):
        raise RecipeError(f"--template-kwargs cannot set {name}, which Millpond sets. Remove it.")
    if not isinstance(variables.get("enable_thinking", False), bool):
        raise RecipeError("The template variable enable_thinking must be true or false, unquoted.")
    tokenizer = load_tokenizer(files)
    source = template or _own_template(tokenizer)
    if re.search(r"\benable_thinking\b", source):
        variables = {"enable_thinking": has_reasoning} | variables
    today = date.today() if "strftime_now" in source else None
    stop_ids = [tokenizer.eos_token_id, *_generation_stop_ids(config_files.folder)]
    known = tuple(token for token in stop_ids if token is not None and token < len(tokenizer))
    return ChatTokenizer(tokenizer, files.tokenizer_revision(), source, variables, today, known)


def _own_template(tokenizer: Any) -> str:
    template = tokenizer.chat_template or ""
    return str(template.get("default", "") if isinstance(template, dict) else template)


def _generation_stop_ids(folder: Path) -> list[int]:
    for file in (folder / "generation_config.json", folder / "config.json"):
        if file.exists():
            try:
                ids = json.loads(file.read_bytes()).get("eos_token_id")
            except ValueError as error:
                raise ModelError(f"{file} is not valid JSON ({error}). Correct it.") from None
            if ids is not None:
                return ids if isinstance(ids, list) else [ids]
    return []
