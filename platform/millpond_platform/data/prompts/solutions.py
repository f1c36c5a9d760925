"""Finds in a row what only a teacher is shown: a solution, a demonstration, or TRL's context."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from millpond_platform.chat.messages import Chat, Message
from millpond_platform.common.tasks import CONTEXT_COLUMN
from millpond_platform.common.text import plain_key
from millpond_platform.data.prompts.parts import answer_in
from millpond_platform.data.prompts.prompt import Prompt, text_of

_WORKED = ("solution", "workedsolution", "referencesolution")


class Found(NamedTuple):
    name: str  # of its column
    reply: Message

    @property
    def text(self) -> str:
        return text_of(self.reply) or ""


def context_in(row: Mapping[str, Any]) -> Found | None:
    """Returns a row's `privileged_context`. Of a list of messages it joins all the texts."""
    name = next((name for name in row if plain_key(name) == CONTEXT_COLUMN), None)
    if name is None:
        return None
    value = row[name]
    if isinstance(value, list) and value and all(map(_is_a_text_message, value)):
        value = "\n".join(one["content"] for one in value)
    reply = answer_in(value, name)
    return Found(name, reply) if reply and text_of(reply) else None


def solution_in(row: Mapping[str, Any]) -> Found | None:
    spelling = {plain_key(name): name for name in row}
    names = (spelling[key] for key in _WORKED if key in spelling)
    return next((Found(name, one) for name in names if (one := answer_in(row[name], name))), None)


def for_teacher(prompt: Prompt, solution: Found | None, context: Found | None) -> Prompt:
    """Sets the reply that the teacher is shown, and on which the held-out loss is measured."""
    reply = solution.reply if solution else prompt.reply if prompt.expected else None
    reply = reply or (context.reply if context else None)
    thinks = Chat([reply], [0]).has_reasoning if reply else False
    return prompt._replace(reply=reply, has_reasoning=thinks)


def _is_a_text_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and isinstance(value.get("content"), str)
