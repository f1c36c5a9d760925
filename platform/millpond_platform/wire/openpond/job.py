"""What the protocol shows of a job: its status, events, logs, outputs and evaluation tasks."""

from typing import Annotated, Any, Literal

from millpond_platform.common.display import Readable
from millpond_platform.common.documents import UNLESS_USED, Count, Document, Ref, VersionedRef, Wire
from millpond_platform.common.units import usd
from millpond_platform.results.job import Level, Output, Receipt, State
from millpond_platform.results.result import EvaluationKind
from millpond_platform.spec.recovery import Recovery


class JobControl(Wire):
    expected_version: Count


class QueueStatus(Document):
    ticket_id: str
    ticket_number: int
    label: str = "Waiting for resources"
    position: int | None
    position_scope: str = "compatible_fair_queue"
    enqueued_at: str
    as_of: str
    estimate: None = None


class StepProgress(Document):
    """A job's progress in optimizer steps, which the protocol calls "groups"."""

    groups_completed: int
    groups_target: int
    optimizer_updates_applied: int
    optimizer_updates_skipped: int = 0


class Job(Readable, Document):
    schema_version: Literal["openpond.trainingJob.v2"] = "openpond.trainingJob.v2"
    id: str
    team_id: str
    kind: str
    execution_mode: Annotated[Literal["qualification"] | None, UNLESS_USED] = None
    model_project_id: str
    portable_project_id: str
    source_project_revision: int
    submission_hash: str
    state: State
    queue: Annotated[QueueStatus | None, UNLESS_USED] = None
    recovery: Annotated[Recovery | None, UNLESS_USED] = None
    phase: str
    version: int
    progress: float
    rollout_progress: StepProgress
    accrued_spend_usd: float
    terminal_reason: str | None
    created_at: str
    updated_at: str
    completed_at: str | None

    def _facts(self) -> dict[str, object]:
        steps = self.rollout_progress
        return {
            "Id": self.id,
            "State": self.state if self.state.is_terminal else f"{self.state} ({self.phase})",
            "Steps": f"{steps.groups_completed:,} of {steps.groups_target:,}",
            "Spend": usd(self.accrued_spend_usd),
            "Reason": self.terminal_reason,
        }


class JobPage(Document):
    schema_version: Literal["openpond.trainingJobPage.v2"] = "openpond.trainingJobPage.v2"
    jobs: list[Job]
    next_cursor: str | None


class JobEvent(Document):
    schema_version: Literal["openpond.trainingJobEvent.v2"] = "openpond.trainingJobEvent.v2"
    id: str
    job_id: str
    sequence: int
    type: str
    phase: str
    message: str | None
    data: dict[str, Any]
    created_at: str


class EventPage(Document):
    events: list[JobEvent]
    next_offset: int | None


class JobLog(Document):
    schema_version: Literal["openpond.trainingJobLog.v2"] = "openpond.trainingJobLog.v2"
    job_id: str
    sequence: int
    level: Level
    message: str
    created_at: str


class LogPage(Document):
    logs: list[JobLog]
    next_offset: int | None


class Outputs(Document):
    schema_version: Literal["openpond.trainingJobOutputs.v2"] = "openpond.trainingJobOutputs.v2"
    outputs: list[Output]
    receipt: Receipt | None


class ApiError(Document):
    schema_version: str
    code: str
    message: str
    retryable: bool
    request_id: str | None
    details: dict[str, Any]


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
