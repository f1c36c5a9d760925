"""Tells from a row's columns what kind of row it is, and makes a chat of it."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from millpond_platform.data.chat import Chat
from millpond_platform.data.messages import ChatBuilder, refuse_media
from millpond_platform.data.rows import BadRowError, Columns, plain_key
from millpond_platform.data.values import (
    as_fields,
    as_json_data,
    as_list,
    as_required_text,
    as_structure,
    as_text,
    is_blank,
)

Fields = dict[str, Any]

_CHAT_KEYS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
)
_SYSTEM_KEYS = ("system", "systemprompt")
_MORE_PROMPT_KEYS = ("input", "context")
# Beside one of these, `text` is more likely half of a pair than a document.
_NOT_PLAIN_TEXT = {"label", "labels", "target", "summary", "category", "sentiment", "intent"} | {
    key for pair in _PAIRS for key in pair
}
_FLAGS = "--prompt-column and --completion-column"


class UnknownShapeError(BadRowError):
    pass


@dataclass(frozen=True)
class Shape:
    name: str
    required: tuple[str, ...]
    to_chat: Callable[[Fields], Chat]


class RowReader:
    """Each row is judged by its own columns, so one file may mix shapes."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.shapes: dict[str, Shape] = {}

    def read(self, row: Mapping[str, Any]) -> tuple[str | None, Chat]:
        """The row's own id, if it has one, and its chat."""
        fields = as_fields(row, None)
        try:
            shape = find_shape(tuple(row), self._columns)
        except UnknownShapeError:
            self._name_missing_column(fields)
            raise
        self.shapes[shape.name] = shape
        refuse_media(fields)
        own_id = fields.get("id")
        has_id = isinstance(own_id, str | int | float) and not is_blank(own_id)
        return str(own_id).strip() if has_id else None, shape.to_chat(fields)

    def _name_missing_column(self, fields: Fields) -> None:
        for shape in self.shapes.values():
            for key in shape.required:
                if plain_key(key) not in fields:
                    raise BadRowError(key, "is missing. Add it, or remove the row.") from None


@lru_cache(maxsize=256)
def find_shape(names: tuple[str, ...], columns: Columns) -> Shape:
    keys = {plain_key(name) for name in names}
    if columns.completion:
        return _named_shape(names, keys, columns.prompt, columns.completion)
    if "expectedoutput" in keys or {"schemaversion", "input"} <= keys:
        return Shape("OpenPond tasks", ("input",), _task)
    for key in _CHAT_KEYS:
        if key in keys:
            return Shape(f"chats in {key}", (key,), partial(_chat, key))

    pairs = [pair for pair in _PAIRS if keys.issuperset(pair)]
    if ("instruction", "output") in pairs and ("input", "output") in pairs:
        pairs.remove(("input", "output"))
    if len(pairs) == 1:
        [(prompt, completion)] = pairs
        extras = [key for key in _MORE_PROMPT_KEYS if key in keys and key != prompt]
        if prompt == "instruction" or not extras:
            return _pair_shape(prompt, completion, extras)
    if "text" in keys and not keys & _NOT_PLAIN_TEXT:
        return _text_shape("text")
    fault = "could be read in more than one way" if pairs else "do not say what to train on"
    raise UnknownShapeError(
        None,
        f"has the columns {_listed(names)}, which {fault}. Name the two to use with {_FLAGS}, or "
        "give --completion-column alone for plain text.",
    )


def _named_shape(
    names: tuple[str, ...], keys: set[str], prompt: str | None, completion: str
) -> Shape:
    for column in (prompt, completion):
        if column and plain_key(column) not in keys:
            raise UnknownShapeError(
                None, f"has no column {column!r}. Give {_FLAGS} two of: {_listed(names)}."
            )
    return _pair_shape(prompt, completion, []) if prompt else _text_shape(completion)


def _listed(names: Iterable[str]) -> str:
    return ", ".join([repr(name.strip()[:40]) for name in names if name.strip()][:30]) or "(none)"


def _pair_shape(prompt: str, completion: str, extras: list[str]) -> Shape:
    name = f"{' + '.join([prompt, *extras])} to {completion}"
    return Shape(name, (prompt, completion), partial(_pair, prompt, completion, extras))


def _text_shape(column: str) -> Shape:
    def to_chat(fields: Fields) -> Chat:
        return Chat([], [], text=as_required_text(fields[plain_key(column)], column))

    return Shape(f"plain text in {column}", (column,), to_chat)


def _chat(key: str, fields: Fields) -> Chat:
    builder = ChatBuilder()
    builder.add_messages(fields[key], key)
    return _finish(builder, fields)


def _pair(prompt: str, completion: str, extras: list[str], fields: Fields) -> Chat:
    builder = ChatBuilder()
    asked, answered = fields[plain_key(prompt)], fields[plain_key(completion)]
    if "history" not in (plain_key(prompt), plain_key(completion)):
        _add_history(builder, fields.get("history"))
    if _holds_messages(asked):
        builder.add_messages(asked, prompt, trained=False)
    else:
        parts = [as_text(asked, prompt), *(as_text(fields[key], key) for key in extras)]
        builder.add_text("user", "\n\n".join(part for part in parts if part.strip()), prompt)
    if _holds_messages(answered):
        builder.add_messages(answered, completion)
    else:
        builder.add_text("assistant", answered, completion)
    used = {plain_key(prompt), plain_key(completion)}
    return _finish(builder, {key: value for key, value in fields.items() if key not in used})


def _holds_messages(value: Any) -> bool:
    """Also as JSON text, which is how a table's cell must hold them."""
    if isinstance(value, str) and value.startswith("[") and '"role"' in value:
        try:
            value = as_structure(value, "")
        except BadRowError:
            return False
        return all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value)
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _add_history(builder: ChatBuilder, value: Any) -> None:
    history = as_list(value, "history")
    if _holds_messages(history):
        builder.add_messages(history, "history")
        return
    for index, turn in enumerate(history):
        if not isinstance(turn, list) or len(turn) != 2:
            raise BadRowError(f"history[{index}]", "is not a pair. Write [prompt, reply].")
        builder.add_text("user", turn[0], f"history[{index}][0]")
        builder.add_text("assistant", turn[1], f"history[{index}][1]")


def _finish(builder: ChatBuilder, fields: Fields) -> Chat:
    system_key = next((key for key in _SYSTEM_KEYS if not is_blank(fields.get(key))), "system")
    tools_key = "tools" if fields.get("tools") else "functions"
    system = as_text(fields.get(system_key), system_key)
    return builder.build(system=system, tools=fields.get(tools_key), tools_field=tools_key)


def _task(fields: Fields) -> Chat:
    """An `openpond.taskData.v1` row. A reviewed batch keeps its target in the metadata."""
    given = _task_part(fields, "input")
    reviewed = _task_part(
        _task_part(_task_part(fields, "metadata"), "admission"), "supervisedTarget"
    )
    target, target_at = reviewed, "metadata.admission.supervisedTarget"
    if not reviewed:
        target, target_at = _task_part(fields, "expectedOutput"), "expectedOutput"

    builder = ChatBuilder()
    if given.get("messages"):
        builder.add_messages(given["messages"], "input.messages")
    else:
        builder.add_text("user", _task_text(given, "prompt", "input"), "input")
    if target.get("messages"):
        builder.add_messages(target["messages"], f"{target_at}.messages")
    elif target or not given.get("messages"):
        builder.add_text("assistant", _task_text(target, "text", target_at), target_at)
    instructions = _task_part(fields, "policyVisibleContext").get("instructions")
    system = as_text(instructions, "policyVisibleContext.instructions")
    return builder.build(system=system, tools=given.get("tools"), tools_field="input.tools")


def _task_part(parent: Fields, name: str) -> Fields:
    value = as_fields(parent, None).get(plain_key(name))
    if isinstance(value, str) and value.strip() and not value.lstrip().startswith("{"):
        return {"prompt" if name == "input" else "text": value}
    part = as_structure(value, name) or {}
    as_fields(part, name)
    return dict(part)


def _task_text(part: Fields, key: str, at: str) -> str:
    if isinstance(part.get(key), str) or not part:
        return str(part.get(key, ""))
    return json.dumps(as_json_data(part, at), ensure_ascii=False, sort_keys=True)
