"""Runs a chat template on one request. It needs no tokenizer, so a sandbox for it starts fast."""

from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from millpond_platform.data.chat import Chat
from millpond_platform.data.rows import BadRowError
from millpond_platform.data.template import ChatTemplate


class Rendering(NamedTuple):
    source: str
    variables: dict[str, Any]
    today: date | None


class Texts(NamedTuple):
    prompt: str
    lead: str
    sample: str


Rendered = Texts | BadRowError | None  # None for a prompt that is too long


def render(rendering: Rendering, chat: Chat, most_characters: int, _scratch: Path) -> Rendered:
    template = ChatTemplate(*rendering)
    try:
        prompt, lead = template.opening(chat.messages, chat.tools)
    except BadRowError as fault:
        return fault
    texts = Texts(prompt, lead, "".join(template.sample()))
    return texts if max(map(len, texts)) <= most_characters else None
