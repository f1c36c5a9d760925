"""A request for an estimate, and the estimate."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, StrictStr

from millpond_platform.common.display import Readable
from millpond_platform.common.documents import (
    Absent,
    Amount,
    Count,
    Hash,
    Positive,
    ShortId,
    Timestamp,
    VersionedRef,
    Wire,
    between,
    trimmed,
)
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.common.units import duration, price
from millpond_platform.results.job import Phase
from millpond_platform.spec.job import GpuCount, GpuSelection
from millpond_platform.spec.run_options import AdapterMode
from millpond_platform.wire.openpond.submission import Submission

_Sentence = Annotated[str, trimmed(1_000)]
_Sentences = Annotated[list[_Sentence], between(0, 50)]


class PreparationSource(Wire):
    kind: Literal["preparation"]
    id: ShortId
    plan_hash: Hash
    expected_revision: Positive


class ExpectedConfiguration(Wire):
    id: ShortId
    expected_revision: Positive
    expected_etag: Hash


class ConfigurationSource(ExpectedConfiguration):
    kind: Literal["configuration"]
    batch: VersionedRef | None = None


class SubmissionSource(Wire):
    kind: Literal["submission"]
    submission: Submission


class SourceIdentity(Wire):
    kind: Literal["preparation", "configuration", "submission"]
    id: ShortId
    content_hash: Hash
    revision: Positive | None


class EstimateRequest(Wire):
    schema_version: Literal["openpond.trainingEstimateRequest.v1"]
    team_id: ShortId
    source: Annotated[
        PreparationSource | ConfigurationSource | SubmissionSource, Field(discriminator="kind")
    ]
    gpu_selection: Absent[GpuSelection] = None

    @classmethod
    def of(cls, team: str, submission: Submission) -> Self:
        source = {"kind": "submission", "submission": submission}
        version = "openpond.trainingEstimateRequest.v1"
        return cls.model_validate({"schemaVersion": version, "teamId": team, "source": source})

    @property
    def request_hash(self) -> str:
        return canonical_hash(self.wire())

    def source_identity(self) -> SourceIdentity:
        source = self.source
        revision: int | None = None
        if isinstance(source, SubmissionSource):
            # A key may have 500 characters, and this id only 191.
            name, content = source.submission.idempotency_key[:191], source.submission.content_hash
        else:
            name, revision = source.id, source.expected_revision
            is_plan = isinstance(source, PreparationSource)
            content = source.wire()["planHash" if is_plan else "expectedEtag"]
        return SourceIdentity.model_validate(
            {"kind": source.kind, "id": name, "contentHash": content, "revision": revision}
        )


class Range(Wire):
    low: Amount
    high: Amount


class Component(Wire):
    phase: Phase
    resource: Literal["gpu", "cpu", "judge", "storage", "network"]
    expected_usd: Amount | None
    expected_seconds: Amount | None
    planning_range_usd: Range | None
    evidence: Literal["measured", "configured_rate", "unavailable"]
    reason: _Sentence | None


class Pricing(Wire):
    version: ShortId
    quote_expires_at: Timestamp | None


class ResolvedGpu(Wire):
    availability_id: ShortId
    gpu_type: Annotated[StrictStr, between(1, 256)]
    gpu_count: GpuCount


class EstimatedGpu(Wire):
    requested: GpuSelection
    resolved: ResolvedGpu | None
    customer_hourly_usd: Amount | None
    availability: Literal["available", "limited", "unavailable", "unknown"]


class EstimatedConfiguration(Wire):
    model_id: ShortId
    model_revision: Annotated[StrictStr, between(1, 256)]
    method: ShortId
    lora_rank: Positive | None
    adapter_mode: AdapterMode | None
    groups: Count | None
    rollout_concurrency: Positive | None
    max_output_tokens: Positive | None
    training_rows: Count | None
    evaluation_rows: Count | None
    retention_days: Positive | None
    approved_maximum_usd: Amount | None


class Cost(Wire):
    expected_usd: Amount | None
    planning_range_usd: Range | None
    known_minimum_usd: Amount
    recommended_maximum_usd: Amount | None
    minimum_cleanup_reserve_usd: Amount | None
    components: Annotated[list[Component], between(0, 50)]


class Duration(Wire):
    expected: Amount | None
    planning_range: Range | None


class QueueWait(Wire):
    expected: Amount
    planning_range: Range | None


class Calibration(Wire):
    version: ShortId
    cohort_hash: Hash
    completed_samples: Count
    partial_samples: Count
    scope: Literal["workspace", "authorized_aggregate"]


class Review(Wire):
    estimate_id: ShortId
    input_hash: Hash
    request_hash: Hash
    pricing_version: ShortId
    expires_at: Timestamp
    token: Annotated[StrictStr, between(1, 8_192)]


class Estimate(Readable, Wire):
    schema_version: Literal["openpond.trainingEstimate.v1"]
    id: ShortId
    team_id: ShortId
    request_hash: Hash
    input_hash: Hash
    source: SourceIdentity
    status: Literal["available", "partial", "insufficient_evidence"]
    currency: Literal["USD"]
    created_at: Timestamp
    expires_at: Timestamp
    estimator_version: ShortId
    runtime_version: ShortId
    pricing: Pricing
    gpu: EstimatedGpu
    configuration: EstimatedConfiguration
    cost: Cost
    execution_seconds: Duration
    queue_wait_seconds: QueueWait | None
    calibration: Calibration
    assumptions: _Sentences
    unknowns: _Sentences
    review: Review

    def _facts(self) -> dict[str, object]:
        gpu, cost, time = self.gpu.resolved, self.cost, self.execution_seconds
        return {
            "Model": self.configuration.model_id,
            "GPU type": gpu and gpu.availability_id,
            "Steps": self.configuration.groups,
            "Time": _with_range(duration, time.expected, time.planning_range),
            "Cost": _with_range(price, cost.expected_usd, cost.planning_range_usd),
            "Recommended cap": price(cost.recommended_maximum_usd),
        }


def _with_range(
    words: Callable[[float | None], str], expected: float | None, ends: Range | None
) -> str:
    return words(expected) + (f" ({words(ends.low)} to {words(ends.high)})" if ends else "")
