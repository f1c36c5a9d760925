"""Reads a `policy_optimize` job: its recipe, its graders, its rows and its parent."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.admission import inputs
from millpond_platform.common.errors import RequestError
from millpond_platform.common.units import usd
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.job import DataFile
from millpond_platform.spec.protocol_recipes import Json, Notify
from millpond_platform.spec.rft_parts import Continuation
from millpond_platform.spec.rft_recipe import RftRecipe
from millpond_platform.spec.translation import rollout_recipe
from millpond_platform.store.tables import OutputRow
from millpond_platform.wire.openpond.submission import LearnedReward, PolicyRequest, Submission
from millpond_serve.api.openpond import recipes
from millpond_serve.api.openpond.job_data import Rows, policy_rows, staged_contents
from millpond_serve.api.openpond.reward_sources import graders_of

COST_FIELD = "recipe.policyOptimization.budgets.maximumCostUsd"
_CONTINUATION = "job.recipe.continuation"


def policy_job(
    service: Service, team: str, submission: Submission, job: PolicyRequest, notify: Notify
) -> tuple[Rows, float]:
    """Returns the job's rows, and its cap, which the recipe may set below the budget."""
    asked = rollout_recipe(job.recipe.wire(), recipes.AT)
    with service.database.reading() as session:
        contents = staged_contents(session, team, submission.source)
        graders = graders_of(session, team, job, contents.grading if contents else None, notify)
        if asked and asked.value(asked.preference_at):
            _require_learned_reward(job, f"{recipes.AT}.{asked.preference_at}")
        recipe = recipes.policy_recipe(job, graders, service.settings, notify)
        rows = policy_rows(session, team, submission, job, recipe, contents)
        if asked and not contents:
            asked.require_no_tools(recipes.AT)
        continuation = asked.continuation if isinstance(asked, RftRecipe) else None
        if parent := _parent(session, team, submission, job, continuation):
            rows = rows._replace(data=rows.data.model_copy(update={"parent": parent}))
    if continuation and continuation.optimizer_mode == "continue":
        notify("continuation.optimizerMode is continue, but a new stage resets the optimizer.")
    cap = submission.budget.maximum_spend_usd
    if asked and asked.most_usd is not None and asked.most_usd < cap:
        cap = asked.most_usd
        notify(f"The cap is {usd(cap)}, as {COST_FIELD} asks.")
    return rows, cap


def _require_learned_reward(job: PolicyRequest, field: str) -> None:
    if not isinstance(job.reward_source, LearnedReward):
        message = f"{field} needs a job.rewardSource of the kind learned_reward. Change either."
        raise RequestError("invalid_request", message, field)


def _parent(
    session: Session,
    team: str,
    submission: Submission,
    job: PolicyRequest,
    continuation: Continuation | None,
) -> DataFile | None:
    if continuation and continuation.parent_artifact != job.resume_from:
        message = f"job.resumeFrom must equal {_CONTINUATION}.parentArtifact. Make them the same."
        raise RequestError("invalid_request", message, "job.resumeFrom")
    if not job.resume_from:
        return None
    # In a continuation, the parent's id is the client's own name for it.
    name = continuation.source_artifact.job_id if continuation else job.resume_from.id
    parent = inputs.find_parent(session, team, name, submission.approval.export_approved)
    inputs.require_hash(job.resume_from, parent.sha256, "job.resumeFrom")
    if continuation:
        _verify_source(session, continuation, parent)
    return parent


def _verify_source(session: Session, continuation: Continuation, parent: DataFile) -> None:
    source = continuation.source_artifact
    outputs = session.scalars(select(OutputRow.output).filter_by(job_id=source.job_id))
    metadata: Json = next((one["metadata"] for one in outputs if one["id"] == parent.id), {})
    due = {
        "jobId": metadata and source.job_id,
        "artifactId": parent.id,
        "contentHash": parent.sha256,
        "checkpointId": metadata.get("checkpointId"),
    }
    for key, given in source.wire().items():
        if given != due[key]:
            field = f"{_CONTINUATION}.sourceArtifact.{key}"
            right = due[key] or "the id of a job"
            message = f"{field} should be {right}, as in the parent's adapter output."
            raise RequestError("invalid_parent", message, field)
