"""Builds the request that recovers a job."""

from typing import Any

from millpond_platform.common.errors import ConflictError
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.spec.recovery import MAX_APPROVED_USD
from millpond_platform.wire.openpond.job import Job, Outputs

_HASHES = ("ownerUserId", "sourceInputManifestSha256", "adapterSha256", "resumeSha256")


def recovery_request(
    job: Job, listed: Outputs, asked: dict[str, Any], checkpoint: str | None
) -> dict[str, Any]:
    """Completes the request with the checkpoint, and an approval where the protocol allows one."""
    if not job.state.is_terminal:
        message = f"{job.id} is still {job.state}. Wait for it to end, or cancel it."
        raise ConflictError("job_not_finished", message)
    last = next((one.metadata for one in listed.outputs if one.kind == "checkpoint"), {})
    if not (name := checkpoint or last.get("checkpointId")):
        message = f"{job.id} has no checkpoint, so it cannot be resumed. Submit it again."
        raise ConflictError("no_checkpoint", message)
    shared = {
        key: asked[key] for key in ("idempotencyKey", "maximumSpendUsd", "maximumWallSeconds")
    }
    request = asked | {"expectedVersion": job.version, "checkpointId": name}
    usd = asked["maximumSpendUsd"]
    is_published = name == last.get("checkpointId") and last.keys() >= set(_HASHES)
    # An approval's GPU-seconds may not pass its wall seconds, which would halve two GPUs' time.
    if not is_published or usd > MAX_APPROVED_USD or round(usd, 6) != usd or last["gpuCount"] > 1:
        return request
    approval = {
        "schemaVersion": "openpond.checkpointRecoveryResourceApproval.v1",
        **shared,
        **{key: last[key] for key in _HASHES},
        "teamId": job.team_id,
        "sourceJobId": job.id,
        "sourceJobVersion": job.version,
        "checkpointId": name,
        "approvedAt": job.completed_at,  # not the present, so that a repeat is the same request
        "maximumGpuSeconds": asked["maximumWallSeconds"],
    }
    return request | {"resourceApproval": approval | {"approvalHash": canonical_hash(approval)}}
