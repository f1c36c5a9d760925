"""Makes the prompt of a model that teaches itself: the student's, with help in its last turn."""

from collections.abc import Callable

from millpond_platform.common.errors import BadRowError
from millpond_platform.common.tasks import Lesson
from millpond_platform.data.prompts.prompt import Prompt

_WORDING = {
    "opsd": "\n\nThis is a reference solution:\n\n{}\n\nNow solve it in your own way.",
    "sdft": "\n\nThis is an example of a good reply:\n\n{}\n\nNow give a reply of your own.",
}
_PLACE_OF_ADVICE = "\ue000advice\ue000"


def lesson_of(
    prompt: Prompt,
    method: str,
    render: Callable[[Prompt], str],
    encode: Callable[[str], list[int]],
    stop: int,
) -> Lesson:
    def rendered_with(addition: str) -> str:
        *earlier, last = prompt.chat.messages
        messages = [*earlier, last | {"content": last["content"] + addition}]
        return render(prompt._replace(chat=prompt.chat._replace(messages=messages)))

    if method == "sdpo":
        before, _, after = rendered_with(_PLACE_OF_ADVICE).rpartition(_PLACE_OF_ADVICE)
        start = encode(before)
        return Lesson(prompt=(*start, *encode(after)), advice_at=len(start))
    if not prompt.expected:
        raise BadRowError(None, "has no reply to show the teacher.", "Add one, or remove the row.")
    shown = encode(rendered_with(_WORDING[method].format(prompt.expected)))
    return Lesson(prompt=tuple(shown), answer=(*encode(prompt.expected), stop))
