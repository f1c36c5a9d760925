"""What a command and the process that talks to a tracker tell each other, as lines of JSON."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from millpond_platform.common.errors import RunInterruptedError
from millpond_platform.results.result import Result
from millpond_platform.results.tracking import Point

Ending = Literal["succeeded", "failed", "cancelled"]


class TrackedRun(NamedTuple):
    id: str  # the same in every command that sends this run
    name: str
    settings: dict[str, Any]


class Update(BaseModel):
    """News of a run. Its points may be ones that the tracker already has."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    run: TrackedRun
    points: list[Point] = []
    ending: Ending | None = None
    facts: dict[str, Any] = {}  # of the ending, which a resumed run changes


class Report(BaseModel):
    kind: Literal["ready", "refused", "opened", "failed", "done"]
    text: str = ""  # the cause of a failure, or where the tracker keeps a run that it has opened
    run_name: str = ""


def ending_of(result: Result) -> Ending:
    is_paused = result.error and result.error.code == RunInterruptedError.code
    return "cancelled" if is_paused else result.status


def facts_of(result: Result) -> dict[str, Any]:
    facts = result.model_dump(
        include={"plan_sha256", "adapter_sha256", "published_step"}, exclude_none=True
    )
    if grading := result.grading:
        facts |= {"graders": ", ".join(grading.graders), "gradersSha256": grading.graders_sha256}
    return facts
