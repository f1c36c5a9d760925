"""The rules of `executionMode: qualification`, which samples and grades one group."""

import re

from millpond_platform.common.errors import RequestError
from millpond_platform.spec.methods import METHODS
from millpond_platform.wire.openpond.submission import (
    DeterministicReward,
    PolicyRequest,
    Submission,
)

QUALIFICATION = "managed_rl.policy.qualification"
_REVISION, _HASH = re.compile("[0-9a-f]{40,64}"), re.compile("[0-9a-f]{64}")


def require_qualifiable(submission: Submission, job: PolicyRequest) -> None:
    if not METHODS[job.recipe.method].is_graded:
        message = "job.executionMode is for GRPO, PPO and SDPO. Remove it, or change the recipe."
        raise RequestError("unsupported_execution_mode", message, "job.executionMode")
    model, exact = job.base_model, "40 to 64 hex digits"
    required = {asked.id for asked in submission.requested_capabilities if asked.required}
    is_deterministic = isinstance(job.reward_source, DeterministicReward)
    for field, is_met, due in [
        ("job.rewardSource.kind", is_deterministic, "deterministic"),
        ("job.resumeFrom", not job.resume_from, "null"),
        ("job.recipe.continuation", not job.recipe.wire().get("continuation"), "left out"),
        ("physicalPlacement", not submission.physical_placement, "left out"),
        ("job.baseModel.revision", _REVISION.fullmatch(model.revision or ""), exact),
        (
            "job.baseModel.tokenizerRevision",
            _REVISION.fullmatch(model.tokenizer_revision or ""),
            exact,
        ),
        (
            "job.baseModel.chatTemplateHash",
            _HASH.fullmatch(model.chat_template_hash or ""),
            "64 hex digits",
        ),
        (
            "requestedCapabilities",
            QUALIFICATION in required,
            f"a list that requires {QUALIFICATION}",
        ),
    ]:
        if not is_met:
            raise RequestError(
                "invalid_request", f"In a qualification, {field} must be {due}.", field
            )
