"""Tells from a row's columns what kind of row it is, and makes a chat of it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from millpond_platform.chat.messages import Chat
from millpond_platform.chat.parsing.builder import (
    CHAT_SETTINGS,
    ChatBuilder,
    holds_messages,
    is_whole_chat,
    system_text,
    with_system_prompt,
)
from millpond_platform.chat.parsing.labels import Numbers, refuse_labelled_row
from millpond_platform.chat.parsing.preferences import column_flags, preference_fault, whole_prompt
from millpond_platform.chat.parsing.turns import ROLES, refuse_media, take_bookkeeping
from millpond_platform.chat.parsing.values import (
    Fields,
    as_fields,
    as_list,
    as_required_text,
    as_text,
    is_blank,
    is_empty,
)
from millpond_platform.common.data_files import Columns
from millpond_platform.common.errors import BadRowError
from millpond_platform.common.messages import Slot, say
from millpond_platform.common.text import listed, plain_key, quoted, typeable
from millpond_platform.data.tasks import TASK_KEYS, is_task, refuse_held_out_task, task_chat

CHAT_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("prompt", "question", "problem", "instruction", "input", "query")
PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
    *((prompt, "expectedoutput") for prompt in ("instruction", "question", "input")),
)
_MESSAGE_KEYS = {"role", "from", "content", "value", "speaker"}
_ROLE_KEYS = ("role", "from", "speaker")
_BODY_KEYS = {"content", "value", "text", "parts", "toolcalls"}
ALPACA_KEYS = ("input", "context", "passage", "choices")  # which follow its instruction
_REPLY_KEYS = {"chosen", *(completion for _, completion in PAIRS)}
# Beside any other column, `text` may be half of a pair and not a document.
ABOUT_A_DOCUMENT = re.compile(
    r"|unnamed.*|meta.*|.*(id|idx|index|url|source|title|date|time|timestamp|count|score|length)"
    r"|author|language|lang|license|file|filename|path|dump|split|tags|notes?|comments?"
)
MAX_SHAPES_NAMED = 10
_ROOM_IN_A_SHAPES_NAME = 300  # characters, for the ignored columns
MAX_IGNORED_KEPT = 1_000
_FLAGS = say("{--prompt-column} and {--completion-column}")
_OR_GRPO = say(
    " To train on prompts whose replies are sampled, use {--method} grpo with a grader, opd with a "
    "teacher, or opsd with worked solutions."
)


class UnknownShapeError(BadRowError):
    pass


@dataclass(frozen=True)
class Shape:
    name: str
    required: tuple[str, ...]
    to_chat: Callable[[Fields], Chat]
    optional: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()  # by the row's own spelling


_TASK = Shape("OpenPond tasks", ("input",), task_chat)


class RowReader:
    """Makes a chat of each row by its own columns, so one file may mix shapes."""

    def __init__(
        self, columns: Columns, *, for_training: bool = True, numbers: Numbers | None = None
    ) -> None:
        self._columns, self._for_training, self._numbers = columns, for_training, numbers
        self.shapes: dict[str, Shape] = {}
        self.ignored: dict[str, None] = {}  # the columns that held something and were not used
        self.empty_prompts: Counter[str] = Counter()  # rows, by the named column that was empty

    def read(self, row: Mapping[str, Any]) -> tuple[str | None, Chat]:
        """Returns the row's own id, if it has one, and its chat."""
        fields = as_fields(row, None)
        refuse_media(fields)  # before any columns are offered, since no choice would mend it
        if not self._columns.completion and (fault := preference_fault(row, is_whole_chat)):
            raise UnknownShapeError(None, fault)
        try:
            shape = self._shape(row, fields)
        except UnknownShapeError:
            self.refuse_wrapper(row, row, alone=len(row) == 1)
            self._name_missing_column(fields)
            refuse_lone_message(row)
            raise
        if len(self.shapes) < MAX_SHAPES_NAMED:
            self.shapes[shape.name] = shape
        try:
            chat = shape.to_chat(fields)
        except BadRowError as fault:
            own_names = (typeable(name) for name in row if plain_key(name) == fault.field)
            fault.field = next(own_names, fault.field)
            refuse_whole_columns([fields.get(plain_key(key)) for key in shape.required])
            self.refuse_wrapper(row, [key for key in row if plain_key(key) in shape.required])
            raise
        if isinstance(self._columns.prompt, tuple):
            prompts = self._columns.prompts
            self.empty_prompts.update(one for one in prompts if is_empty(fields[plain_key(one)]))
        if unused := [name for name in self._unused(row, shape, chat) if not is_empty(row[name])]:
            reply = shape.required[-1] if chat.text is None else None
            refuse_labelled_row(row, unused, reply, self._numbers)
        unused += [f"messages[].{key}" for key in take_bookkeeping(chat.messages)]
        for name in unused:
            if len(self.ignored) < MAX_IGNORED_KEPT:
                self.ignored[name] = None
        return own_id_in(fields), chat

    def _unused(self, row: Mapping[str, Any], shape: Shape, chat: Chat) -> Iterable[str]:
        if shape is _TASK:
            return (name for name in row if plain_key(name) not in TASK_KEYS)
        if chat.text is not None:  # which has no place for a system prompt or tools
            used = {plain_key(shape.required[0]), "id", ""}
            return (name for name in row if plain_key(name) not in used)
        return shape.ignored

    def _shape(self, row: Mapping[str, Any], fields: Fields) -> Shape:
        if not self._columns.completion and is_task(fields):
            if self._for_training:
                refuse_held_out_task(fields)
            return _TASK
        # Gemini's word is too common to name a shape by itself.
        if not self._columns.completion and is_gemini_chat(fields):
            return find_shape(tuple(row), Columns(completion="contents"))
        # In a table that mixes shapes, a pair has an empty cell under `messages`.
        if any(key in fields and is_blank(fields[key]) for key in CHAT_KEYS):
            with suppress(UnknownShapeError):
                filled = tuple(name for name in row if not is_blank(row[name]))
                return find_shape(filled, self._columns)
        return find_shape(tuple(row), self._columns)

    def refuse_wrapper(
        self, row: Mapping[str, Any], keys: Iterable[str], *, alone: bool = False
    ) -> None:
        """Refuses an object that keeps all the rows under one key, as exports often do."""
        for key in keys:
            if self._holds_rows(row[key], alone=alone):
                fault = (
                    "wraps its rows in an outer object, under {key}. Save that list alone, as a "
                    "JSON array or with one row on each line."
                )
                if len(row) > 2:
                    fault += " If the object is itself a row, name its columns with {flags}."
                raise UnknownShapeError(None, say(fault, key=listed([key]), flags=_FLAGS)) from None

    def _holds_rows(self, value: Any, *, alone: bool) -> bool:
        if isinstance(value, dict):
            return any(self._holds_rows(part, alone=False) for part in value.values())
        if not (isinstance(value, list) and value):
            return False
        if not isinstance(value[0], dict):
            return isinstance(value[0], list) and any(map(is_message, value[0][:1]))
        if not _MESSAGE_KEYS.isdisjoint(map(plain_key, value[0])):
            return False
        with suppress(UnknownShapeError):
            return bool(find_shape(tuple(value[0]), self._columns))
        return alone

    def _name_missing_column(self, fields: Fields) -> None:
        for shape in self.shapes.values():
            for key in shape.required:
                if plain_key(key) not in fields:
                    raise BadRowError(key, "is missing. Add it, or remove the row.") from None


def own_id_in(fields: Fields) -> str | None:
    own_id = fields.get("id")
    has_id = isinstance(own_id, str | int | float) and not is_blank(own_id)
    return str(own_id).strip() if has_id else None


def is_message(value: Any) -> bool:
    """Tells one turn of a chat from a row that happens to have a column `role`."""
    if not isinstance(value, Mapping):
        return False
    fields = {plain_key(key): item for key, item in value.items()}
    return (
        any(plain_key(str(fields[key])) in ROLES for key in _ROLE_KEYS if key in fields)
        and not _BODY_KEYS.isdisjoint(fields)
        and _REPLY_KEYS.isdisjoint(fields)
    )


def is_gemini_chat(fields: Fields) -> bool:
    if not holds_messages(contents := fields.get("contents")):
        return False
    return not isinstance(contents, list) or any(map(is_message, contents))


def refuse_lone_message(row: Mapping[str, Any]) -> None:
    if is_message(row):
        fault = (
            "has one message in a row, and a row must be a whole chat. Gather each chat's "
            'messages in a list, as {"messages": [...]}.'
        )
        if len(row) > 2:
            fix = " If a row does hold a prompt and its reply, choose {flags} from: {names}."
            fault += say(fix, flags=_FLAGS, names=listed(row))
        raise UnknownShapeError(None, fault) from None


def refuse_whole_columns(columns: Sequence[Any]) -> None:
    # pandas keys a column's values by the row's number.
    if len(columns) > 1 and all(
        (isinstance(column, dict) and "0" in column)
        or (isinstance(column, list) and len(column) > 1 and isinstance(column[0], str))
        for column in columns
    ):
        raise UnknownShapeError(
            None,
            "holds whole columns in one object. Write an object for each row, as pandas does with "
            'to_json(orient="records").',
        ) from None


@lru_cache(maxsize=256)
def find_shape(names: tuple[str, ...], columns: Columns) -> Shape:
    shape = _shape_of(names, columns)
    used = {*map(plain_key, shape.required), *shape.optional, *CHAT_SETTINGS, "id", ""}
    if ignored := tuple(name for name in names if plain_key(name) not in used):
        name = f"{shape.name}, ignoring {listed(ignored, _ROOM_IN_A_SHAPES_NAME)}"
        return replace(shape, name=name, ignored=ignored)
    return shape


def _shape_of(names: tuple[str, ...], columns: Columns) -> Shape:
    spelling = {plain_key(name): name for name in names}
    keys = set(spelling)
    if columns.completion:
        return _named_shape(names, keys, columns.prompts, columns.completion)
    for key in CHAT_KEYS:
        if key in keys:
            return _instructed(Shape(f"chats in {key}", (key,), partial(_chat, key)))

    pairs = [pair for pair in PAIRS if keys.issuperset(pair)]
    if any(prompt == "instruction" for prompt, _ in pairs):
        pairs = [pair for pair in pairs if pair[0] != "input"]
    if len(pairs) == 1:
        [(prompt, completion)] = pairs
        parts = whole_prompt(prompt, names)
        if prompt == "instruction" and set(map(plain_key, parts)) <= {prompt, *ALPACA_KEYS}:
            return _pair_shape([prompt], completion, [key for key in ALPACA_KEYS if key in keys])
        if len(parts) == 1:
            shape = _pair_shape([prompt], completion)
            return _instructed(shape) if prompt == "input" else shape
        fault = (
            "has the columns {names}, which could be read in more than one way. To keep all that "
            "the reply may rest on in the prompt, in this order, give {flags}."
        )
        flags = column_flags(parts, spelling[completion])
        raise UnknownShapeError(None, say(fault, names=listed(names), flags=flags))
    if "text" in keys and all(map(ABOUT_A_DOCUMENT.fullmatch, keys - {"text"})):
        return _lone_shape("text")
    fault = say(
        "has the columns {names}, which {doubt}. Name them with {flags}, or give "
        "{--completion-column} alone for plain text.",
        names=listed(names),
        doubt="could be read in more than one way" if pairs else "do not say what to train on",
        flags=_FLAGS,
    )
    is_prompt = not pairs and not keys.isdisjoint(QUESTION_KEYS)
    raise UnknownShapeError(None, fault + _several_prompts(names) + (_OR_GRPO if is_prompt else ""))


def _instructed(shape: Shape) -> Shape:
    """Adds `instructions` as the system prompt, for the shapes of OpenAI's Responses API."""

    def to_chat(fields: Fields) -> Chat:
        chat = shape.to_chat(fields)
        if is_empty(given := fields.get("instructions")):
            return chat
        return with_system_prompt(chat, system_text(given, "instructions"))

    return replace(shape, to_chat=to_chat, optional=(*shape.optional, "instructions"))


def _named_shape(
    names: tuple[str, ...], keys: set[str], prompts: tuple[str, ...], completion: str
) -> Shape:
    for column in (*prompts, completion):
        if plain_key(column) not in keys:
            fault = say(
                "has no column {column}. Choose {flag} from: {names}.",
                column=quoted(column),
                flag=Slot("setting", "prompt-column" if column in prompts else "completion-column"),
                names=listed(names),
            )
            raise UnknownShapeError(None, fault + _several_prompts(names))
    return _pair_shape(prompts, completion) if prompts else _lone_shape(completion)


def _several_prompts(names: tuple[str, ...]) -> str:
    if sum(not is_blank(name) for name in names) <= 2:
        return ""
    return say(" Give {--prompt-column} each column that the prompt needs, such as a passage.")


def _pair_shape(prompts: Sequence[str], completion: str, extras: Sequence[str] = ()) -> Shape:
    parts = (*prompts, *extras)
    name = f"{' + '.join(parts)} to {completion}"
    to_chat = partial(_pair, parts, completion)
    return Shape(name, (*prompts, completion), to_chat, (*extras, "history"))


def _lone_shape(column: str) -> Shape:
    def to_chat(fields: Fields) -> Chat:
        if holds_messages(fields[plain_key(column)]):
            return _chat(plain_key(column), fields)
        return Chat([], [], text=as_required_text(fields[plain_key(column)], column))

    return Shape(f"the column {column} alone", (column,), to_chat)


def _chat(key: str, fields: Fields) -> Chat:
    builder = ChatBuilder()
    builder.add_messages(fields[key], key)
    if builder.ends_with_a_prompt:
        for column in sorted(_REPLY_KEYS & fields.keys()):
            if fields[column]:
                fault = f"may be the reply to {key}. Say so with " + _FLAGS + "."
                raise BadRowError(column, fault + _OR_GRPO)
    return builder.finish(fields)


def _pair(prompts: tuple[str, ...], completion: str, fields: Fields) -> Chat:
    builder = ChatBuilder()
    used = {*map(plain_key, prompts), plain_key(completion)}
    if "history" not in used:
        add_history(builder, fields.get("history"))
    add_prompt(builder, {name: fields[plain_key(name)] for name in prompts})
    builder.add_completion(fields[plain_key(completion)], completion)
    return builder.finish({key: value for key, value in fields.items() if key not in used})


def add_prompt(builder: ChatBuilder, columns: dict[str, Any]) -> None:
    """Adds the columns as one user turn, with a blank line between them."""
    filled = {name: value for name, value in columns.items() if not is_empty(value)}
    for name, value in filled.items():
        if holds_messages(value):
            if len(filled) > 1:
                fault = "holds messages, which no other column can join. Move its text into them."
                raise BadRowError(name, fault)
            builder.add_messages(value, name, trained=False)
            return
    parts = []
    for name, value in filled.items():
        # Beside a question, a list is its passages or its choices.
        lines = value if isinstance(value, list) and len(filled) > 1 else [value]
        parts.append("\n".join(as_text(line, name) for line in lines))
    builder.add_text("user", "\n\n".join(parts), next(iter(columns)))


def add_history(builder: ChatBuilder, value: Any) -> None:
    history = as_list(value, "history")
    if holds_messages(history):
        builder.add_messages(history, "history")
        return
    for index, turn in enumerate(history):
        if not isinstance(turn, list) or len(turn) != 2:
            raise BadRowError(f"history[{index}]", "is not a pair. Write [prompt, reply].")
        builder.add_text("user", turn[0], f"history[{index}][0]")
        builder.add_text("assistant", turn[1], f"history[{index}][1]")
