"""A job's evaluation outputs, and the protocol's pages of their tasks."""

from typing import Any, Literal

from millpond_platform.contracts.common import Document
from millpond_platform.contracts.wire import Ref, VersionedRef
from millpond_platform.scoring.intervals import Interval
from millpond_platform.scoring.scores import Metric

EvaluationKind = Literal["baseline", "candidate"]


class ScoredReply(Document):
    prompt: str
    expected: str
    output: str
    passed: dict[Metric, bool]
    score: int


class Evaluation(Document):
    """What an output of the kind `evaluation` holds."""

    format: Literal["millpond.evaluation.v1"] = "millpond.evaluation.v1"
    kind: EvaluationKind
    policy_version: int
    loss: float | None
    score: float | None
    scores: dict[Metric, Interval]
    replies: tuple[ScoredReply, ...]


class TaskInput(Document):
    instruction: str
    context: dict[str, Any]


class Evidence(Document):
    kind: Literal["worker_command"] = "worker_command"
    id: str


class TaskResult(Document):
    task_id: str
    task_sha256: str
    result_sha256: str
    input: TaskInput
    output: str
    output_sha256: str
    score: float
    evidence: Evidence


class TaskPage(Document):
    schema_version: str = "openpond.trainingEvaluationTaskPage.v1"
    job_id: str
    team_id: str
    evaluation: Ref
    kind: EvaluationKind
    policy_version: int
    taskset: VersionedRef
    panel_sha256: str
    offset: int
    total: int
    tasks: list[TaskResult]
    next_cursor: str | None
    content_hash: str = ""
