"""A job's metrics under OpenAI's names, for its events, its checkpoints and its result file."""

import csv
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic.alias_generators import to_snake
from sqlalchemy import select

from millpond_platform.common.errors import NotFoundError
from millpond_platform.common.hashes import sha256
from millpond_platform.results.job import State
from millpond_platform.results.result import METHOD_METRICS
from millpond_platform.store import owned
from millpond_platform.store.tables import EventRow, JobRow
from millpond_platform.wire.openai.files import File
from millpond_serve.web.routing import Call

_RESULTS_OF = "file-results-"
_NO_COLUMNS = {"total_steps", "full_valid_loss", "full_valid_mean_reward"}


class ResultFile(NamedTuple):
    file: File
    content: bytes


def metrics_of(data: Mapping[str, Any]) -> dict[str, Any]:
    """Translates the data of an event of the type `metric`."""
    step = {"step": data["step"]}
    if "metricKind" in data:
        own = {f"train_{_named(key)}": data[key] for key in METHOD_METRICS if key in data}
        if data.get("method") != "ppo":  # where it only repeats the loss
            own.pop("train_policy_loss", None)
        return step | {"total_steps": data["maxSteps"], "train_loss": data["loss"]} | own
    if data["metricId"] == "held_out_accuracy":
        return step | {"valid_preference_accuracy": data["value"]}
    if data["metricId"] == "held_out_reward":
        return step | {"valid_reward_mean": data["value"], "full_valid_mean_reward": data["value"]}
    return step | {"valid_loss": data["value"], "full_valid_loss": data["value"]}


def _named(key: str) -> str:
    return "reward_mean" if key == "meanReward" else to_snake(key)


def has_result_file(job: JobRow) -> bool:
    return State(job.state).is_terminal and job.steps_done > 0


def result_file_id(job: JobRow) -> str:
    return _RESULTS_OF + job.id


def read_result_file(call: Call, file_id: str) -> ResultFile | None:
    """Makes `step_metrics.csv` from a job's events, or returns None if the id is an upload's."""
    if not file_id.startswith(_RESULTS_OF):
        return None
    rows: dict[int, dict[str, Any]] = {}
    with call.service.database.reading() as session:
        job = owned.first(session, JobRow, call.team, JobRow.id == file_id[len(_RESULTS_OF) :])
        if not job or not has_result_file(job):
            raise NotFoundError.of("file", file_id)
        query = select(EventRow.data).filter_by(job_id=job.id, type="metric")
        for data in session.scalars(query.order_by(EventRow.sequence)):
            rows.setdefault(data["step"], {}).update(metrics_of(data))
    names = {name for row in rows.values() for name in row} - _NO_COLUMNS
    first = ["train_reward_mean"] if "train_reward_mean" in names else ["train_loss", "valid_loss"]
    columns = list(dict.fromkeys(["step", *first, *sorted(names)]))
    writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows[step] for step in sorted(rows))
    content = text.getvalue().encode()
    file = File(
        id=file_id,
        bytes=len(content),
        created_at=int(job.completed_at or job.created_at),
        filename="step_metrics.csv",
        purpose="fine-tune-results",
        sha256=sha256(content),
    )
    return ResultFile(file, content)
