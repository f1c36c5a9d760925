"""A row as a prompt for the policy, beside what only its graders may see."""

import base64
import hashlib
import json
import math
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any, NamedTuple

from millpond_platform.chat.messages import Chat, Message, json_bytes
from millpond_platform.chat.parsing.values import as_text
from millpond_platform.common.errors import BadRowError


class Prompt(NamedTuple):
    chat: Chat  # which waits for its reply
    expected: str | None
    columns: dict[str, Any]
    has_reasoning: bool = False  # in the expected reply
    # These two are for a model that teaches itself, and for other methods the reader drops them.
    reply: Message | None = None  # the expected one, or a worked solution
    context: str | None = None  # TRL's `privileged_context`

    @classmethod
    def before(cls, chat: Chat, reply: int, columns: dict[str, Any]) -> "Prompt":
        """Makes a prompt of the messages before a reply, which is then the expected one."""
        asked = chat._replace(messages=chat.messages[:reply], replies=[], masked=None)
        thinks = chat._replace(replies=[reply]).has_reasoning
        return cls(asked, text_of(chat.messages[reply]), columns, thinks, chat.messages[reply])

    def to_bytes(self) -> bytes:
        # Evaluations pair rows by hashes of these bytes, so a row has no field that it lacks.
        return json_bytes(self if self.reply or self.context else self[:-2])

    @classmethod
    def from_bytes(cls, content: bytes) -> "Prompt":
        chat, *others = json.loads(content)
        return cls(Chat(*chat), *others)

    @property
    def prompt_digest(self) -> bytes:
        return hashlib.sha256(self.chat._replace(variables=None).to_bytes()).digest()

    @property
    def task(self) -> bytes:
        """Returns its `Task` as JSON."""
        asked = {"messages": self.chat.messages, "tools": self.chat.tools}
        return json_bytes(asked | {"expected": self.expected, "columns": self.columns})


def text_of(reply: Message) -> str | None:
    """Returns a reply's words, and then each of its tool calls as a line of JSON."""
    calls = (json.dumps(one["function"], ensure_ascii=False) for one in reply.get("tool_calls", ()))
    return "\n".join(filter(None, [reply["content"], *calls])) or None


def columns_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row for its graders. The space around a header's cell is no part of its name."""
    return {name.strip(): as_json(value) for name, value in row.items()}


def as_json(value: Any) -> Any:
    """Returns a value of any file format as JSON has it. What is missing becomes null."""
    match value:
        case str() | int() | None:
            return value
        case float():
            return float(value) if math.isfinite(value) else None
        case Mapping():
            return {str(key): as_json(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(as_json, value))
        case BadRowError():  # a spreadsheet's #N/A
            return None
        case bytes():
            return _bytes_as_text(value)
        case date() | time() | Decimal():
            return as_text(value, "")
    return str(value)


def _bytes_as_text(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return base64.b64encode(content).decode()
