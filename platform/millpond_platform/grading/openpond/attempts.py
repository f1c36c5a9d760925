"""What OpenPond's graders see of a row and a reply, and what each of them gives."""

from typing import Any, NamedTuple

from millpond_platform.common.tasks import Task
from millpond_platform.grading.grades import Completion
from millpond_platform.grading.replies import answer_in, json_or_none

# A fixture's output is an object and not a text, so it travels in this column of its task.
FIXTURE_OUTPUT = "millpond.fixtureOutput"
ENVIRONMENT_FIELDS = ("testsPassed", "diffAccepted")  # which no reply may claim for itself


class Attempt(NamedTuple):
    task: dict[str, Any]  # as openpond.taskData.v1
    output: dict[str, Any]
    is_fixture: bool = False

    @property
    def expected(self) -> dict[str, Any]:
        expected = self.task.get("expectedOutput")
        return expected if isinstance(expected, dict) else {}


class Outcome(NamedTuple):
    score: float | None  # None is unscorable
    passed: bool = False
    error: str | None = None
    feedback: str | None = None


def attempt_of(completion: Completion) -> Attempt:
    task = task_of(completion.task)
    if FIXTURE_OUTPUT in completion.task.columns:
        return Attempt(task, completion.task.columns[FIXTURE_OUTPUT], is_fixture=True)
    output = _with_fields(answer_in(completion.text, completion.starts_in_thought))
    return Attempt(task, {key: output[key] for key in output if key not in ENVIRONMENT_FIELDS})


def task_of(task: Task) -> dict[str, Any]:
    """Returns a task row as it is, and makes one of any other row."""
    row = {name: value for name, value in task.columns.items() if name != FIXTURE_OUTPUT}
    is_task = str(row.get("schemaVersion")).startswith("openpond.taskData")
    if is_task or (isinstance(row.get("input"), dict) and "expectedOutput" in row):
        return row
    prompts = [one.get("content") for one in task.messages if one.get("role") == "user"]
    expected = None if task.expected is None else _with_fields(answer_in(task.expected))
    return {
        "id": str(row.get("id", "")),
        "input": {"prompt": prompts[-1] if prompts else "", "messages": task.messages},
        "expectedOutput": expected,
        "policyVisibleContext": {},
        "privilegedContextRef": None,
        "tags": [],
        "metadata": row,
    }


def _with_fields(text: str) -> dict[str, Any]:
    fields = json_or_none(text)
    return (fields if isinstance(fields, dict) else {}) | {"text": text}
