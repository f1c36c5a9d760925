"""Model projects, which the protocol also calls configurations."""

from typing import Annotated, Literal

from pydantic import Field, StrictStr

from millpond_platform.common.documents import (
    Absent,
    Amount,
    Count,
    Document,
    Hash,
    Id,
    Integer,
    Label,
    NullOrAbsent,
    Number,
    Positive,
    Ref,
    Timestamp,
    VersionedRef,
    Wire,
    WireWithGaps,
    between,
    trimmed,
)
from millpond_platform.spec.job import GpuSelection, Objective
from millpond_platform.spec.run_options import AdapterMode
from millpond_platform.wire.openpond.submission import BaseModelPreference, Method, RecipeDocument


class ProfileSource(Wire):
    profile_project_id: Id
    source_revision: Annotated[StrictStr, Field(pattern="^[a-f0-9]{40,64}$")]
    harness_release: Ref


class ProfileEvaluation(ProfileSource):
    catalog_hash: Hash
    definition_id: Id
    taskset_release: Ref


class TrainingSetup(WireWithGaps):
    taskset_ref: VersionedRef | None = None
    evaluation_taskset_ref: Annotated[VersionedRef | None, NullOrAbsent] = None
    profile_source: Annotated[ProfileSource | None, NullOrAbsent] = None
    profile_evaluation: Annotated[ProfileEvaluation | None, NullOrAbsent] = None
    reward_binding_ref: Annotated[VersionedRef | None, NullOrAbsent] = None
    taskset_release: Ref | None = None
    harness_release: Ref | None = None
    base_model: BaseModelPreference | None = None
    method: Method | None = None
    destination_id: Id | None = None
    managed_rollout_placement: Literal["local", "remote"] = "remote"
    managed_gpu_placement_objective: Objective = "balanced"
    managed_gpu_selection: Absent[GpuSelection] = None
    continuation_adapter_mode: Absent[AdapterMode] = None
    managed_gpu_requirement: Literal["any", "h100_hbm3"] = "any"
    run_preset: Literal["small", "standard", "custom", "small_experiment"] | None = None
    recipe: RecipeDocument | None = None
    preferred_maximum_spend_usd: Amount | None = None
    preferred_retention_days: Count | None = None


class ProjectContent(Wire):
    name: Label
    objective: Annotated[str, trimmed(5_000, least=0)] | None
    default_base_model: BaseModelPreference | None
    default_destination_id: Id | None
    training_setup: TrainingSetup

    @property
    def base_model(self) -> BaseModelPreference | None:
        return self.training_setup.base_model or self.default_base_model


class AuthoredProject(ProjectContent):
    portable_project_id: Id
    source_revision: Positive
    source_updated_at: Timestamp


class ProjectSync(AuthoredProject):
    schema_version: Literal["openpond.hostedModelProjectSync.v2"]
    expected_etag: Hash | None = None


class ProjectSummary(AuthoredProject):
    id: Id
    team_id: Id
    revision: Positive
    etag: Hash
    created_at: Timestamp
    updated_at: Timestamp


class ProjectList(Document):
    projects: list[ProjectSummary]


class ProjectResource(Document):
    kind: str
    ref: Ref
    role: str | None
    updated_at: str


class ProjectDetail(Document):
    project: ProjectSummary
    resources: list[ProjectResource]
    job_count: int
    latest_job_ids: list[str]


class EditableProject(ProjectContent):
    id: Id
    profile_id: Id


class InitialLearning(Wire):
    local_time: Annotated[StrictStr, Field(pattern="^([01][0-9]|2[0-3]):[0-5][0-9]$")]
    time_zone: Annotated[StrictStr, between(1, 200)]
    mode: Literal["nightly", "approved_count"]
    minimum_tasks: Annotated[Integer, Field(ge=1, le=10_000)]
    maximum_spend_usd: Annotated[Number, Field(gt=0, le=100_000)]
    maximum_daily_spend_usd: Annotated[Number, Field(gt=0, le=1_000_000)]


class SaveRequest(Wire):
    schema_version: Literal["openpond.modelProjectSave.v1"]
    operation_id: Id
    expected_revision: Count
    project: EditableProject
    learning: Absent[InitialLearning] = None


class Finding(Document):
    code: str
    severity: Literal["error"] = "error"
    message: str
    field: str | None


class ConfigurationCheck(Document):
    schema_version: Literal["openpond.modelProjectConfigurationCheck.v1"] = (
        "openpond.modelProjectConfigurationCheck.v1"
    )
    configuration_hash: str
    project_id: str
    expected_revision: int
    checked_at: str
    can_save: bool
    deferred: list[str]  # which of base_model and taskset are still to be chosen
    findings: list[Finding]


class Candidate(Document):
    id: str
    name: str
    available: bool
    preference: BaseModelPreference


class CandidateList(Document):
    candidates: list[Candidate]
