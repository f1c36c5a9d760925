"""What every kind of grader takes and gives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from millpond_platform.common.tasks import Task

MAX_FEEDBACK = 4_000  # characters


class Completion(NamedTuple):
    """A reply to grade."""

    task: Task
    text: str  # as generated, with any reasoning and tool calls, and without the stop token
    token_ids: Sequence[int] = ()
    is_cut: bool = False
    starts_in_thought: bool = False  # the prompt ends by opening one, so the text has no opener


class Grade(NamedTuple):
    reward: float | None  # finite. None leaves the reply out, which a reward of 0 would not
    parts: Mapping[str, float] = {}  # by grader, before any weight
    error: str | None = None  # why a grader failed. Its contract may still give a reward
    passed: bool | None = None  # where the graders have a notion of passing
    feedback: str | None = None  # on what is wrong with the reply, which SDPO shows its teacher


def joined_feedback(texts: Iterable[str | None]) -> str | None:
    """Joins feedback, and cuts the middle out of what is too long. An error's cause comes last."""
    text = "\n\n".join(dict.fromkeys(filter(None, (one and one.strip() for one in texts))))
    if len(text) > MAX_FEEDBACK:
        half = (MAX_FEEDBACK - len(" ... ")) // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return text.encode(errors="replace").decode() or None


class Grader(Protocol):
    """One kind of grader, in the process that runs it."""

    def __call__(self, completions: Sequence[Completion]) -> list[Grade]: ...


class Progress(NamedTuple):
    """How far a run has come, for functions whose reward follows a schedule."""

    steps_done: int = 0
    steps: int = 1
