"""What a grader may know of a row. Of this, the policy sees only the messages and the tools."""

from typing import Any

from pydantic import Field

from millpond_platform.common.documents import Document

CONTEXT_COLUMN = "privilegedcontext"  # TRL's, for what only a teacher sees, as a plain key


class Task(Document):
    messages: list[dict[str, Any]]  # the prompt, without a last reply
    tools: list[dict[str, Any]] | None = None
    expected: str | None = None  # the row's last reply, or its answer
    columns: dict[str, Any] = Field(default_factory=dict)  # the whole row, under its own names
