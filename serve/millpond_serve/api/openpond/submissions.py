"""Translates an OpenPond submission into a `JobSpec`, and refuses what is not supported."""

from millpond_platform.admission import recovery
from millpond_platform.admission.admit import (
    ValidatedJob,
    admit,
    earlier_job,
    require_team,
    validate,
)
from millpond_platform.common.documents import Ref, parse
from millpond_platform.common.errors import RecipeError, RequestError
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.common.units import usd
from millpond_platform.pricing.caps import SPEND_FIELD
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.job import Caps, HardwareChoice, JobSpec, Provenance
from millpond_platform.spec.methods import SAMPLING
from millpond_platform.spec.ppo_recipe import PPO_RECIPE
from millpond_platform.spec.protocol_recipes import Notify, RewardRecipe, read_recipe
from millpond_platform.spec.recovery import RecoveryRequest
from millpond_platform.spec.rft_recipe import RFT_RECIPE
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import JobDocumentsRow, JobRow
from millpond_platform.wire.openpond.submission import (
    DeterministicReward,
    PolicyRequest,
    Submission,
    UnsealedSubmission,
)
from millpond_serve.api.fields import fields_named, in_submission
from millpond_serve.api.openpond import recipes
from millpond_serve.api.openpond.environment import NO_LOCAL_ROLLOUTS
from millpond_serve.api.openpond.job_data import Rows, reward_rows
from millpond_serve.api.openpond.policy_jobs import COST_FIELD, policy_job
from millpond_serve.api.openpond.qualification import QUALIFICATION, require_qualifiable
from millpond_serve.api.openpond.reward_sources import after_failed_trial

SFT, H100_ONLY = "managed_training.sft", "managed_rl.gpu.h100_hbm3"
GRPO = "managed_rl.policy.grpo"
_MAX_TRIALS = 3  # of a set of graders, since each plans the job again
_KNOWN = (
    SFT,
    *(f"managed_rl.policy.{method}" for method in SAMPLING),
    QUALIFICATION,
    "managed_rl.reward_model",
    "managed_rl.rollouts.*",
    "managed_rl.policy.data_parallel",
    H100_ONLY,
)


@fields_named(in_submission)
def submit(service: Service, caller: Caller, submission: Submission) -> JobRow:
    # A repeated request finds its job even if the data has since been deleted.
    if job := earlier_job(service, caller, submission):
        return job
    validated = validate_submission(service, caller.team, submission)
    is_capped_by_recipe = validated.spec.caps.max_usd < submission.budget.maximum_spend_usd
    try:
        return admit(service, caller, validated, submission)
    except RequestError as error:
        if is_capped_by_recipe and error.field == SPEND_FIELD:  # a larger budget would not help
            is_policy = isinstance(submission.job, PolicyRequest)
            error.field = COST_FIELD if is_policy else "recipe.resourceLimits.maximumSpendUsd"
        raise


def recover(service: Service, caller: Caller, job_id: str, request: RecoveryRequest) -> JobRow:
    """Recovers a job under its own submission with new caps. Equal requests get equal hashes."""
    with service.database.reading() as session:
        source = owned.find(session, JobRow, caller.team, job_id)
        document = session.get_one(JobDocumentsRow, source.id).submission
    cap, seconds = request.maximum_spend_usd, request.maximum_wall_seconds
    for key in ("contentHash", "physicalPlacement"):
        document.pop(key, None)
    if request.evaluation_gpu_type:
        document.pop("gpuSelection", None)
    document["idempotencyKey"] = request.idempotency_key
    document["budget"] = {"maximumSpendUsd": cap, "maximumWallSeconds": seconds}
    recipe = document["job"]["recipe"]
    recipe["resourceLimits"] = (recipe.get("resourceLimits") or {}) | {"wallTimeMs": seconds * 1000}
    if document["job"]["kind"] == "reward_model_train":
        recipe["resourceLimits"]["maximumSpendUsd"] = cap
    if recipe["schemaVersion"] in (RFT_RECIPE, PPO_RECIPE):  # the new caps replace the recipe's
        recipe["resourceLimits"].pop("maxGpuSeconds", None)
        if shared := recipe.get("policyOptimization"):
            shared["budgets"] |= {"wallTimeMs": seconds * 1000, "maximumCostUsd": cap}
    document["approval"] |= {
        "approvalHash": canonical_hash([source.id, request.wire()]),
        "maximumSpendUsd": cap,
    }
    submission = parse(UnsealedSubmission, document).sealed()
    return recovery.recover(service, caller, job_id, request, submission)


def validate_submission(service: Service, team: str, submission: Submission) -> ValidatedJob:
    spec, job, tries = _spec_of(service, team, submission), submission.job, 0
    while True:
        try:
            return validate(service, team, spec)
        except RecipeError as error:
            if not isinstance(job, PolicyRequest):
                raise
            tries += 1
            spec = after_failed_trial(spec, job, error, keeps_others=tries < _MAX_TRIALS)


def _spec_of(service: Service, team: str, submission: Submission) -> JobSpec:
    job, budget, approval = submission.job, submission.budget, submission.approval
    _require_supported(submission)
    if origin := submission.source.origin:
        require_team(team, origin.team_id, "source.origin.teamId")
    notes: list[str] = []
    if isinstance(job, PolicyRequest):
        rows, cap = policy_job(service, team, submission, job, notes.append)
    else:
        rows, cap = _reward_job(service, team, submission, notes.append)
    required = {asked.id for asked in submission.requested_capabilities if asked.required}
    return JobSpec(
        name=submission.name,
        idempotency_key=submission.idempotency_key,
        recipe=rows.recipe,
        data=rows.data,
        registered_model=job.base_model.registered_name,
        caps=Caps(max_usd=cap, max_seconds=budget.maximum_wall_seconds),
        hardware=HardwareChoice(
            selection=submission.gpu_selection,
            objective=submission.placement_objective,
            reuse=submission.physical_placement,
            region=approval.region,
            needs_h100=H100_ONLY in required,
        ),
        retention_days=approval.retention_days,
        is_exportable=approval.export_approved,
        provenance=provenance_of(submission),
        notes=(*notes, *rows.notes),
    )


def provenance_of(submission: Submission) -> Provenance:
    source, job = submission.source, submission.job
    refs: list[Ref | None] = [source.harness_run_manifest, source.harness_release]
    refs += [source.taskset_release, source.dataset, *source.evidence_sets]
    if isinstance(job, PolicyRequest):
        if isinstance(reward := job.reward_source, DeterministicReward):
            refs += [reward.grader, reward.composer]
        else:
            refs += [reward.reward_model_version, reward.reward_composer_release]
            refs.append(reward.scorer_artifact.execution_receipt)
        refs.append(job.resume_from)
    else:
        refs += [job.preference_dataset_release, job.processor_release]
    if source.evaluation:
        refs += [source.evaluation.taskset, source.evaluation.dataset]
    is_qualification = isinstance(job, PolicyRequest) and job.execution_mode
    return Provenance(
        project_id=source.model_project.id,
        portable_project_id=source.model_project.portable_project_id,
        project_revision=source.model_project.revision,
        manifest_hash=source.harness_run_manifest.content_hash,
        inputs=tuple(dict.fromkeys(Ref.of(ref.id, ref.content_hash) for ref in refs if ref)),
        qualified_model=job.base_model.wire() if is_qualification else None,
    )


def _require_supported(submission: Submission) -> None:
    if isinstance(job := submission.job, PolicyRequest):
        recipes.require_supported(job.recipe, recipes.AT)
        if job.execution_mode:
            require_qualifiable(submission, job)
        if job.recipe.wire().get("continuation") and job.recipe.schema_version != RFT_RECIPE:
            message = (
                f"continuation is for {RFT_RECIPE}. Give job.resumeFrom and millpond.adapterMode."
            )
            raise RequestError("unsupported_feature", message, "job.recipe.continuation")
    for index, asked in enumerate(submission.requested_capabilities):
        if (
            asked.required
            and asked.id == "managed_rl.rollouts.local"
            and job.recipe.method in SAMPLING
        ):
            field = f"requestedCapabilities.{index}"
            raise RequestError("unsupported_capability", f"{field} {NO_LOCAL_ROLLOUTS}", field)
        name = "managed_rl.rollouts.*" if asked.id.startswith("managed_rl.rollouts.") else asked.id
        if asked.required and (name not in _KNOWN or asked.version not in (None, "1")):
            raise RequestError(
                "unsupported_capability",
                f"The required capability {asked.id} (version {asked.version or 'any'}) is not "
                f"offered. This service has version 1 of {', '.join(_KNOWN)}.",
                f"requestedCapabilities.{index}",
            )


def _reward_job(
    service: Service, team: str, submission: Submission, notify: Notify
) -> tuple[Rows, float]:
    """Returns the job's rows, and its cap, which the recipe may set below the budget."""
    job, budget = submission.job, submission.budget.maximum_spend_usd
    asked = read_recipe(RewardRecipe, job.recipe.wire(), recipes.AT)
    recipe = recipes.reward_recipe(asked, job.base_model, notify)
    if (most := asked.resource_limits.maximum_spend_usd) < budget:
        notify(f"The cap is {usd(most)}, as the recipe's resourceLimits.maximumSpendUsd asks.")
    with service.database.reading() as session:
        return reward_rows(session, team, submission, asked, recipe), min(budget, most)
