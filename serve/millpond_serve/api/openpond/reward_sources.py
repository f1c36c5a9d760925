"""Turns a submission's `rewardSource` into graders.

The protocol requires one of every job. Where rewards train, one that cannot be used refuses the
job. Elsewhere graders only score held-out replies, so the job goes on without it, and says so.
"""

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.admission.graders import GRADERS_FIELD, pinned, require_usable
from millpond_platform.admission.inputs import require_hash
from millpond_platform.common.errors import InputError, RecipeError, RequestError
from millpond_platform.common.text import counted
from millpond_platform.spec.graders import Grader, OpenPondGraders, RewardModelGrader
from millpond_platform.spec.job import JOB_ID, JobSpec
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.protocol_recipes import Json, Notify
from millpond_platform.store import owned
from millpond_platform.store.tables import JobRow, OutputRow
from millpond_platform.wire.openpond.submission import (
    DeterministicReward,
    LearnedReward,
    PolicyRequest,
)
from millpond_serve.api.openpond.bundled_graders import (
    BINDING_FILE,
    GRADERS_FILE,
    SET_NAME,
    BundledGraders,
)

NONE = "none"  # the id of a ref that the protocol requires, and that a job does not have
_MODEL_NAME = "learned_reward"
_FIELD = "job.rewardSource"
_NO_REWARD = f"{_FIELD} gives the held-out replies no reward."
_ONE_LEFT_OUT = "The held-out replies are scored without one of the graders."
_MAX_GRADERS_NAMED = 10


def graders_of(
    session: Session, team: str, job: PolicyRequest, bundled: BundledGraders | None, notify: Notify
) -> list[Grader]:
    source, will_train = job.reward_source, METHODS[job.recipe.method].is_graded
    if job.recipe.method == "reward_model":  # which writes no replies
        return []
    try:
        if isinstance(source, LearnedReward):
            if bundled:
                notify(f"The bundle's graders are not used, since {_FIELD} is a learned_reward.")
            return [_reward_model(session, team, source)]
        if not bundled:
            if source.grader.id != NONE:
                notify(f"{_FIELD}.grader is not run, since no bundle's {GRADERS_FILE} defines it.")
            return []
        graders = _verified(bundled, source)
        graders = graders if will_train else _those_that_run(graders, notify)
        require_usable([graders])
        return [graders]
    except InputError as error:
        if will_train:
            raise error if (error.field or "").startswith(_FIELD) else error.at(_FIELD) from None
        notify(f"{_NO_REWARD} {error}")
        return []


def after_failed_trial(
    spec: JobSpec, job: PolicyRequest, error: RecipeError, *, keeps_others: bool
) -> JobSpec:
    """Returns the job without the source's grader that failed on its rows, or raises the error."""
    own = spec.recipe.millpond
    last = own.graders[-1] if own.graders else None
    is_of_source = last and last.name in (SET_NAME, _MODEL_NAME)
    if not is_of_source or error.field != f"{GRADERS_FIELD}.{len(own.graders) - 1}":
        raise error
    if (method := METHODS[job.recipe.method]).is_graded:
        raise error.at(_FIELD)
    graders, note = own.graders[:-1], _NO_REWARD
    if keeps_others and isinstance(last, OpenPondGraders):
        kept = [one for one in _listed(last) if not _is_named_in(str(error), one)]
        if len(kept) < len(_listed(last)) and not _why_unusable(rest := _with_only(last, kept)):
            graders, note = (*graders, rest), _ONE_LEFT_OUT
    asked = (job.recipe.wire().get("millpond") or {}).get("samples")
    samples = own.samples if graders or asked or method.samples else 0
    options = own.model_copy(update={"graders": graders, "samples": samples})
    recipe = spec.recipe.model_copy(update={"millpond": options})
    return spec.model_copy(update={"recipe": recipe, "notes": (*spec.notes, f"{note} {error}")})


def _is_named_in(message: str, grader: Json) -> bool:
    name = grader.get("graderId") or grader.get("id")
    return repr(name) in message or f" {name}: " in message


def _listed(graders: OpenPondGraders) -> list[Json]:
    if graders.binding:
        return list(graders.binding["binding"]["sources"])
    return list(graders.definition["graders"])


def _verified(bundled: BundledGraders, source: DeterministicReward) -> OpenPondGraders:
    if not bundled.graders:
        raise RequestError("invalid_bundle", bundled.fault or "")
    if source.composer != bundled.composer:
        due = (
            f"the binding in {BINDING_FILE}" if bundled.composer else "null, as there is no binding"
        )
        message = f"{_FIELD}.composer should be {due}. Build both from the same run."
        raise RequestError("bundle_mismatch", message, f"{_FIELD}.composer")
    # A set that was compiled from a binding is pinned by that binding.
    if not bundled.composer and source.grader.content_hash not in bundled.hashes:
        field = f"{_FIELD}.grader.contentHash"
        message = f"{field} should be {bundled.hashes[0]}, the hash of the bundle's graders."
        raise RequestError("content_hash_mismatch", message, field)
    return bundled.graders


def _those_that_run(graders: OpenPondGraders, notify: Notify) -> OpenPondGraders:
    if not _why_unusable(graders):
        return graders
    listed = _listed(graders)
    faults = [_why_unusable(_with_only(graders, [one | {"weight": 1}])) for one in listed]
    if all(faults) or not any(faults):  # the whole set's fault is then reported
        return graders
    left_out = list(filter(None, faults))
    for fault in left_out[:_MAX_GRADERS_NAMED]:
        notify(f"{_ONE_LEFT_OUT} {fault}")
    if (more := len(left_out) - _MAX_GRADERS_NAMED) > 0:
        notify(f"Left out {counted(more, 'more grader')} that cannot run here.")
    return _with_only(
        graders, [one for one, fault in zip(listed, faults, strict=True) if not fault]
    )


def _why_unusable(graders: OpenPondGraders) -> str | None:
    try:
        require_usable([graders])
    except RecipeError as error:
        return str(error)
    return None


def _with_only(graders: OpenPondGraders, kept: list[Json]) -> OpenPondGraders:
    """Returns a part of the set. The fixtures were written for the whole, so it has none."""
    if not (file := graders.binding):
        return graders.model_copy(update={"definition": {"graders": kept}})
    binding = file | {"binding": file["binding"] | {"sources": kept}}
    return graders.model_copy(update={"definition": {}, "binding": binding})


def _reward_model(session: Session, team: str, source: LearnedReward) -> RewardModelGrader:
    scorer, at = source.scorer_artifact, f"{_FIELD}.scorerArtifact"
    field, outputs = f"{at}.artifactRef", {}
    if named := JOB_ID.search(scorer.artifact_ref):
        job = owned.find(session, JobRow, team, named[0], field=field)
        stored = session.scalars(select(OutputRow.output).filter_by(job_id=job.id))
        outputs = {output["kind"]: output for output in stored}
    output = outputs.get("scorer")
    if not output or scorer.artifact_ref not in (output["artifactRef"], output["id"]):
        message = f"{field} is no scorer. Give the artifactRef of a reward_model_train job's."
        raise RequestError("invalid_request", message, field)
    if scorer.content_hash != output["contentHash"]:
        message = f"{at}.contentHash should be {output['contentHash']}."
        raise RequestError("content_hash_mismatch", message, f"{at}.contentHash")
    require_hash(
        scorer.execution_receipt, outputs["receipt"]["contentHash"], f"{at}.executionReceipt"
    )
    grader = RewardModelGrader(name=_MODEL_NAME, location=output["jobId"])
    return pinned(session, team, grader, field)
