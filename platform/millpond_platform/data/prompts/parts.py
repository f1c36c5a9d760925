"""Makes the messages that the policy sees of a row's columns, and reads its answer."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from millpond_platform.chat.messages import Chat, Message
from millpond_platform.chat.parsing.builder import (
    ChatBuilder,
    holds_messages,
    system_text,
    with_system_prompt,
)
from millpond_platform.chat.parsing.values import (
    Fields,
    as_fields,
    as_structure,
    as_text,
    is_empty,
)
from millpond_platform.common.errors import BadRowError
from millpond_platform.common.text import plain_key
from millpond_platform.data.prompts.layouts import VERL_ANSWER, PromptLayout
from millpond_platform.data.prompts.prompt import Prompt, as_json, text_of
from millpond_platform.data.shapes import CHAT_KEYS, add_history, add_prompt
from millpond_platform.data.tasks import task_question


def chat_of(row: Mapping[str, Any], fields: Fields, layout: PromptLayout) -> tuple[Chat, set[str]]:
    """Returns the prompt as a chat, and the plain keys of the columns that were joined to it."""
    taken = set(map(plain_key, (*layout.prompts, *layout.answers)))
    settings = {key: value for key, value in fields.items() if key not in taken}
    builder, first, joined = ChatBuilder(), layout.prompts[0], set()
    is_chat = plain_key(first) in (*CHAT_KEYS, "contents") and len(layout.prompts) == 1
    if is_chat or (len(layout.prompts) == 1 and holds_messages(row[first])):
        builder.add_messages(row[first], first)
    else:
        add_history(builder, settings.get("history"))
        add_prompt(builder, {name: row[name] for name in layout.prompts})
        joined.add("history")
    chat = builder.finish(settings, needs_reply=False)
    # Elsewhere than in the Responses API's shapes, instructions may be the grader's.
    has_instructions = plain_key(first) == "input" or (is_chat and not builder.ends_with_a_prompt)
    if has_instructions and not is_empty(instructions := settings.get("instructions")):
        chat = with_system_prompt(chat, system_text(instructions, "instructions"))
        joined.add("instructions")
    return chat, joined


def without_last_reply(chat: Chat, columns: dict[str, Any]) -> Prompt:
    """Takes off the replies that end a chat. The first is expected, unless it is masked."""
    end = len(chat.messages)
    while end and chat.messages[end - 1]["role"] == "assistant":
        end -= 1
    if not end:
        raise BadRowError(None, "has a reply with no prompt before it. Add a user turn.")
    if end == len(chat.messages):
        return Prompt(chat._replace(replies=[], masked=None), None, columns)
    prompt = Prompt.before(chat, end, columns)
    return prompt if end in chat.replies else prompt._replace(expected=None)


def answer_in(value: Any, name: str) -> Message | None:
    """Returns an answer as a reply, or None if there is none. What is not text becomes JSON."""
    if name == VERL_ANSWER:
        truth = None
        with suppress(BadRowError):  # elsewhere, it may be a model's name
            truth = as_fields(as_structure(value, name), name).get("groundtruth")
        value = truth
    if is_empty(value):
        return None
    if not isinstance(value, str) or value.lstrip().startswith("["):
        with suppress(BadRowError):
            if holds_messages(value):
                builder = ChatBuilder()
                builder.add_messages(value, name)
                if not builder.ends_with_a_prompt:
                    return builder.build_prompt().messages[-1]
    if isinstance(value, bool | list | dict):
        value = json.dumps(as_json(value), ensure_ascii=False)
    text = as_json(value) if isinstance(value, bytes) else as_text(value, name)
    return {"role": "assistant", "content": text}


def prompt_of_task(fields: Fields, columns: dict[str, Any]) -> Prompt:
    chat, target = task_question(fields)
    prompt = without_last_reply(chat, columns)
    answer = answer_in(target, "expectedOutput")
    return prompt._replace(expected=text_of(answer), reply=answer) if answer else prompt
