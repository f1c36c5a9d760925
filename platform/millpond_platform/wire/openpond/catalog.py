"""The GPU catalog, and the capabilities that the service publishes."""

from typing import Any, Literal

from millpond_platform.common.documents import Document, timestamp
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.spec.job import MAX_SPEND_USD, MAX_WALL_SECONDS
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recipe import MAX_RANK
from millpond_platform.wire.openpond.bundle import LARGEST_ARTIFACT_BYTES

_VALID_SECONDS = 3600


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
    cancel: bool = True
    stop_after_group: bool = True
    resume_from_checkpoint: bool = True


class Limits(Document):
    maximum_spend_usd: float = MAX_SPEND_USD
    maximum_wall_seconds: int = MAX_WALL_SECONDS
    maximum_artifact_bytes: int = LARGEST_ARTIFACT_BYTES


class Capabilities(Document):
    schema_version: Literal["openpond.trainingCapabilities.v2"] = "openpond.trainingCapabilities.v2"
    capability_hash: str = ""
    job_kinds: tuple[str, ...] = ("policy_optimize", "reward_model_train")
    methods: tuple[str, ...] = tuple(METHODS)
    execution_modes: tuple[str, ...] = ("training", "qualification")
    policy_lora: dict[str, Any]
    placements: tuple[str, ...] = ("local", "remote")  # a method that samples takes only remote
    controls: Controls = Controls()
    estimates: dict[str, str]
    limits: Limits = Limits()
    checked_at: str
    expires_at: str


def capabilities(runtime_hash: str, now: float) -> Capabilities:
    unhashed = Capabilities(
        policy_lora={
            "workerImageDigest": f"sha256:{runtime_hash}",
            "envelopeRank": MAX_RANK,
            "supportedRanks": [],  # the protocol lists only ranks that were qualified for GRPO
            "qualification": None,
            "continuation": {
                "sharedRequiresSameRank": True,
                "mergedRequiresSameRank": True,
                "residualAppendRequiresFreeCapacity": True,
                "stageOptimizer": "reset",
                "interruptedRecoveryOptimizer": "restore",
            },
        },
        estimates={"schemaVersion": "openpond.trainingEstimate.v1"},
        checked_at=timestamp(now),
        expires_at=timestamp(now + _VALID_SECONDS),
    )
    lasting = unhashed.model_dump(exclude={"capability_hash", "checked_at", "expires_at"})
    return unhashed.model_copy(update={"capability_hash": canonical_hash(lasting)})
