"""What a grader may know of a row. Of this, the policy sees only the messages and the tools."""

from typing import Annotated, Any

from pydantic import Field

from millpond_platform.common.documents import UNLESS_USED, Document


class Lesson(Document):
    """What a model that teaches itself is shown of a row, in token ids."""

    prompt: tuple[int, ...]  # the teacher's, which the student never sees
    advice_at: int | None = None  # where in it SDPO's advice goes, at the end of the user's turn
    answer: tuple[int, ...] = ()  # the expected reply with its stop token, for the held-out loss


class Task(Document):
    messages: list[dict[str, Any]]  # the prompt, without a last reply
    tools: list[dict[str, Any]] | None = None
    expected: str | None = None  # the row's last reply, or its answer
    columns: dict[str, Any] = Field(default_factory=dict)  # the whole row, under its own names
    lesson: Annotated[Lesson | None, UNLESS_USED] = None
