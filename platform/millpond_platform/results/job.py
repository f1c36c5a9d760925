"""A job's states and phases, its outputs and receipt, and what it costs."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from millpond_platform.common.documents import UNLESS_USED, Document, Ref

Phase = Literal[
    "startup",
    "backbone_materialization",
    "baseline_evaluation",
    "rollouts",
    "optimization",
    "checkpointing",
    "final_evaluation",
    "publication",
    "cleanup",
    "retention",
]

Level = Literal["debug", "info", "warning", "error"]
OutputKind = Literal["checkpoint", "adapter", "scorer", "metrics", "evaluation", "trace", "receipt"]


class State(StrEnum):
    QUEUED = "queued"
    ADMITTING = "admitting"
    PROVISIONING = "provisioning"
    RUNNING = "running"
    STOPPING = "stopping"
    CANCELLING = "cancelling"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_terminal(self) -> bool:
        return self in (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class Output(Document):
    schema_version: Literal["openpond.trainingJobOutput.v2"] = "openpond.trainingJobOutput.v2"
    id: str
    job_id: str
    kind: OutputKind
    artifact_ref: str
    content_hash: str
    size_bytes: int
    metadata: dict[str, Any]
    created_at: str


class QualificationEvidence(Document):
    schema_version: Literal["openpond.trainingQualificationEvidence.v1"] = (
        "openpond.trainingQualificationEvidence.v1"
    )
    base_model: dict[str, str | None]
    group: Ref
    rollout_receipts: list[Ref]
    reward_evidence_hash: str
    groups_completed: Literal[1] = 1
    optimizer_updates_applied: Literal[0] = 0
    optimizer_updates_skipped: Literal[0] = 0
    training_steps_created: Literal[0] = 0
    checkpoints_created: Literal[0] = 0
    artifacts_created: Literal[0] = 0


class Receipt(Document):
    schema_version: Literal["openpond.trainingExecutionReceipt.v2"] = (
        "openpond.trainingExecutionReceipt.v2"
    )
    id: str
    team_id: str
    job_id: str
    submission_hash: str
    manifest_hash: str
    recipe_hash: str
    capability_hash: str
    runtime_release: Ref
    inputs: list[Ref]
    outputs: list[Ref]
    spend_usd: float
    duration_seconds: float
    cleanup_complete: bool
    qualification: Annotated[QualificationEvidence | None, UNLESS_USED] = None
    issuer: str = "millpond"
    issued_at: str
    signature: str | None = None


class RecoveryPrice(Document):
    """The price of the steps after a checkpoint. A figure is None if it cannot be estimated."""

    checkpoint_id: str
    steps_left: int
    availability_id: str
    hourly_usd: float
    expected_seconds: float | None
    expected_usd: float | None
    least_usd: float  # that is accepted
    recommended_usd: float | None
    recommended_seconds: int  # no more than a recovery may have
    can_finish: bool  # in those seconds, as expected
