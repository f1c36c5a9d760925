"""The words around what only a teacher reads. They follow the user's own, in the same turn."""

from millpond_platform.chat.messages import Message, reasoning_of, split_think_block
from millpond_platform.data.prompts.prompt import Prompt, text_of

SOLUTION = "\n\nThis reply to it is correct:\n\n"
FEEDBACK = "\n\nAn earlier reply to it got this feedback:\n\n"
CLOSING = "\n\nNow give a correct reply of your own."

_AROUND_A_REPLY = {
    "opsd": "\n\nThis is a reference solution{}:\n\n{}\n\nNow solve it in your own way.",
    "sdft": "\n\nThis is an example of a good reply{}:\n\n{}\n\nNow give a reply of your own.",
}
_AFTER_TOOLS = ", for after the tool results that follow"
_LEAST_ADVICE = 256  # tokens: where replies are single words, feedback is not
# Cached lessons are made again if any of this changes.
WORDING = (SOLUTION, FEEDBACK, CLOSING, *_AROUND_A_REPLY.values(), _AFTER_TOOLS, _LEAST_ADVICE)


def advice_limit(reply_room: int) -> int:
    """Returns the most tokens of a reply or of feedback that SDPO's teacher is shown."""
    return max(reply_room, _LEAST_ADVICE)


def help_of(prompt: Prompt, reply: Message, method: str) -> str:
    """Words a solution or a demonstration as plain text. A row's own context stands as it is."""
    if prompt.context:
        return f"\n\n{prompt.context}"
    parts = [words := split_think_block(reply["content"])[1].strip()]
    if reasoning := reasoning_of(reply).strip():
        parts = [f"Reasoning:\n{reasoning}", words and f"Reply:\n{words}"]
    if calls := text_of(reply | {"content": ""}):
        parts.append(f"Tool calls:\n{calls}")
    answer = (prompt.expected or "").strip()
    if "\n" not in answer and answer not in (text_of(reply) or ""):
        parts.append(f"The final answer is: {answer}")
    when = _AFTER_TOOLS * (prompt.chat.messages[-1]["role"] == "tool")
    return _AROUND_A_REPLY[method].format(when, "\n\n".join(filter(None, parts)))
