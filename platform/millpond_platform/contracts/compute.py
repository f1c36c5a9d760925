"""Choosing hardware: the selection, reuse-only placement, the catalog and the capabilities."""

from typing import Annotated, Any, Literal

from pydantic import Field

from millpond_platform.contracts.common import Document, Integer
from millpond_platform.contracts.wire import (
    Absent,
    Hash,
    ImageDigest,
    Label,
    ShortId,
    Timestamp,
    Wire,
    trimmed,
)

Objective = Literal["fast", "balanced", "economical"]
GpuCount = Annotated[Integer, Field(ge=1, le=2)]


class AutomaticSelection(Wire):
    mode: Literal["automatic"]
    objective: Objective
    gpu_count: Absent[GpuCount] = None


class ManualSelection(Wire):
    mode: Literal["manual"]
    availability_id: ShortId
    gpu_type: Annotated[str, trimmed(256)]
    gpu_count: Absent[GpuCount] = None


GpuSelection = Annotated[AutomaticSelection | ManualSelection, Field(discriminator="mode")]


class PhysicalPlacement(Wire):
    mode: Literal["reuse_only"]
    physical_worker_id: ShortId
    provider_pod_id: ShortId
    worker_image_digest: ImageDigest
    base_profile_sha256: Hash
    gpu_type: Label
    source_job_id: ShortId
    source_input_manifest_sha256: Hash
    owner_team_id: ShortId
    deadline_at: Timestamp


class CatalogOffering(Document):
    availability_id: str
    gpu_type: str
    provider: str
    region: str
    data_center_id: str | None
    gpu_count: int
    gpu_memory_gb: float
    stock_status: Literal["High", "Medium", "Low"]
    compute_hourly_usd: float
    disk_hourly_usd: float
    total_hourly_usd: float


class Catalog(Document):
    schema_version: Literal["openpond.trainingGpuCatalog.v1"] = "openpond.trainingGpuCatalog.v1"
    observed_at: str
    expires_at: str
    worker_image_digest: str
    supported_lora_ranks: list[int]
    pricing_basis: str = "accepted_compute_and_disk_hourly_before_credits"
    offerings: list[CatalogOffering]


class Controls(Document):
    cancel: bool
    stop_after_group: bool
    resume_from_checkpoint: bool


class Limits(Document):
    maximum_spend_usd: float
    maximum_wall_seconds: int
    maximum_artifact_bytes: int


class Capabilities(Document):
    schema_version: Literal["openpond.trainingCapabilities.v2"] = "openpond.trainingCapabilities.v2"
    capability_hash: str
    job_kinds: list[str]
    methods: list[str]
    execution_modes: list[str]
    policy_lora: dict[str, Any]
    placements: list[str]
    controls: Controls
    estimates: dict[str, str]
    limits: Limits
    checked_at: str
    expires_at: str
