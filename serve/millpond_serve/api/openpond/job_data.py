"""Finds a submission's data, in uploads or staged, and checks that the two agree."""

from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.admission import inputs
from millpond_platform.common.documents import Ref
from millpond_platform.common.errors import NotFoundError, RecipeError, RequestError
from millpond_platform.common.text import counted
from millpond_platform.spec.job import DataFile, JobData
from millpond_platform.spec.methods import METHODS, SAMPLING
from millpond_platform.spec.ppo_recipe import PPO_RECIPE
from millpond_platform.spec.protocol_recipes import DPO_RECIPE, MAX_EPOCHS, RewardRecipe
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.scorer import ScorerRequest
from millpond_platform.store import owned
from millpond_platform.store.tables import BundleRow, FileRow
from millpond_platform.wire.openpond.submission import (
    PolicyRequest,
    RewardModelRequest,
    Source,
    Submission,
)
from millpond_serve.api.openpond.bundle import (
    EVALUATION_FILE,
    ON_PAIRS,
    QUALIFICATION_FILE,
    TRAIN_FILE,
    Contents,
    require_as_staged,
    split_path,
    verify_submission,
)
from millpond_serve.api.openpond.reward_dataset import GROUPS, RewardContents
from millpond_serve.api.openpond.signals import SIGNALS


class Rows(NamedTuple):
    """A submission's data, with the recipe and the notes that it gives the job."""

    data: JobData
    recipe: Recipe
    notes: tuple[str, ...] = ()


def staged_contents(session: Session, team: str, source: Source) -> Contents | None:
    """Returns the bundle that a submission's data is in, unless that data is an upload."""
    if owned.first(session, FileRow, team, FileRow.id == source.dataset.id):
        return None
    bundle = _staged(session, team, source.harness_run_manifest, is_for_rewards=False)
    return Contents.model_validate(bundle.contents) if bundle else None


def policy_rows(
    session: Session,
    team: str,
    submission: Submission,
    job: PolicyRequest,
    recipe: Recipe,
    contents: Contents | None,
) -> Rows:
    source = submission.source
    if owned.first(session, FileRow, team, FileRow.id == source.dataset.id):
        train = inputs.find_upload(session, team, source.dataset, "source.dataset")
        refs = [source.evaluation.dataset] if source.evaluation else []
        at = "source.evaluation.dataset"
        held_out = [inputs.find_upload(session, team, ref, at) for ref in refs]
        return Rows(inputs.uploaded_data(session, team, train, held_out, recipe), recipe)

    if not contents:
        raise NotFoundError(
            "dataset_not_found",
            "source.dataset is none of your team's uploads, and no bundle was staged for "
            "source.harnessRunManifest. Upload the data to /v1/files, or stage the bundle first.",
            "source.dataset",
        )
    verify_submission(contents, submission, job)
    _require_no_uploads(recipe)
    due = (recipe.method in SAMPLING, recipe.method in ON_PAIRS)
    if (contents.has_prompts, contents.has_pairs) != due:
        message = "The bundle was staged before this method was offered. Stage it with a new key."
        raise RequestError("bundle_mismatch", message, "source.harnessRunManifest")
    needs_frozen = job.recipe.schema_version in (DPO_RECIPE, PPO_RECIPE) and not job.execution_mode
    if needs_frozen and not contents.frozen_tasks:
        message = (
            f"{METHODS[recipe.method].title} needs a frozen_eval split, and {EVALUATION_FILE} has "
            "no such task. Add one."
        )
        raise RequestError("invalid_bundle", message, "source.evaluation")
    return _bundled_rows(recipe, contents)


def reward_rows(
    session: Session, team: str, submission: Submission, asked: RewardRecipe, recipe: Recipe
) -> Rows:
    source = submission.source
    staged = _staged(session, team, source.harness_run_manifest, is_for_rewards=True)
    if not staged:
        field = "source.harnessRunManifest"
        message = f"No reward_model_dataset was staged with {field} as its sourceManifest."
        raise NotFoundError("dataset_not_found", f"{message} Stage it first.", field)
    contents = RewardContents.model_validate(staged.contents)
    assert isinstance(submission.job, RewardModelRequest)
    _verify_reward_job(contents, submission.job, asked)
    _require_no_uploads(recipe)

    def file(split: str) -> DataFile:
        return DataFile(
            id=contents.release.id,
            path=split_path(staged.manifest_hash, split, staged.content_hash),
            name=f"{split}.jsonl",
            sha256=staged.content_hash,
            bundled_as=GROUPS,
            unit="group",
        )

    manifest = {
        "resolvedBundleHash": staged.content_hash,
        "harnessRelease": source.harness_release.wire(),
    }
    scorer = ScorerRequest(
        has_buckets=asked.heads.bucket != "none",
        invalid_candidates=contents.invalid_candidates,
        metadata=contents.model_dump(include={"base_model", "processor"})
        | {"harnessRunManifest": source.harness_run_manifest.wire() | manifest},
    )
    options = recipe.millpond.model_copy(update={"scorer": scorer})
    dataset_hash = contents.release.content_hash
    data = JobData(
        train=(file("train"),), held_out=(file("validation"),), dataset_hash=dataset_hash
    )
    notes = _reward_notes(contents, recipe)
    return Rows(data, recipe.model_copy(update={"millpond": options}), notes)


def _staged(session: Session, team: str, manifest: Ref, is_for_rewards: bool) -> BundleRow | None:
    """Returns the last artifact of that kind for the manifest, since a correction comes later."""
    query = select(BundleRow).filter_by(team=team, manifest_hash=manifest.content_hash)
    key = "sourceManifest" if is_for_rewards else "manifest"
    rows = session.scalars(query.order_by(BundleRow.number.desc()))
    return next((row for row in rows if row.contents.get(key, {}).get("id") == manifest.id), None)


def _require_no_uploads(recipe: Recipe) -> None:
    if recipe.millpond.more_uploads:
        message = "moreUploads adds to uploads, but the data is a bundle. Put the rows in it."
        raise RecipeError(message).at("recipe.millpond.moreUploads")


def _bundled_rows(recipe: Recipe, contents: Contents) -> Rows:
    digest, dataset = contents.manifest.content_hash, contents.manifest.dataset_release
    wanted, notes = recipe.dataset.validation_split, [*contents.notes]
    other = "frozen_eval" if wanted == "validation" else "validation"
    split = next((split for split in (wanted, other) if contents.rows[split]), None)
    if split == other:
        notes.append(f"No row is {wanted}, so the {other} rows are scored, before and after only.")
        frozen = recipe.dataset.model_copy(update={"validation_split": "frozen_eval"})
        recipe = recipe.model_copy(update={"dataset": frozen})
    elif count := contents.rows[other]:
        notes.append(f"The {count:,} {other} rows are not scored, as the recipe asks.")
    elif contents.has_pairs and not split:
        notes.append("No held-out task has a preference signal, so some pairs are split off.")
    if count := contents.held_out_without_target:
        notes.append(f"{count:,} of the held-out rows have no expected output, and are not scored.")

    def file(split: str) -> tuple[DataFile]:
        ref, source = dataset, QUALIFICATION_FILE if contents.is_qualification else TRAIN_FILE
        if split != "train" and contents.evaluation:
            ref, source = contents.evaluation.dataset, EVALUATION_FILE
        source, unit = (SIGNALS, "file") if contents.has_pairs else (source, "task")
        path, name = split_path(digest, split), f"{split}.jsonl"
        found = DataFile(
            id=ref.id, path=path, name=name, sha256=digest, bundled_as=source, unit=unit
        )
        return (found,)

    data = JobData(
        train=file("train"),
        held_out=file(split) if split else (),
        kept_out=file(other) if split == wanted and contents.rows[other] else (),
        dataset_hash=dataset.content_hash,
    )
    return Rows(data, recipe, tuple(notes))


def _verify_reward_job(
    contents: RewardContents, job: RewardModelRequest, asked: RewardRecipe
) -> None:
    for key, given, own in [
        (
            "preferenceDatasetRelease",
            job.preference_dataset_release,
            asked.preference_dataset_release,
        ),
        ("processorRelease", job.processor_release, asked.processor_release),
    ]:
        if given.wire() != own.wire():
            message = f"job.{key} must equal job.recipe.{key}. Make them the same."
            raise RequestError("invalid_request", message, f"job.{key}")
    model, staged, processor = job.base_model, contents.base_model, contents.processor
    require_as_staged(
        ("job.preferenceDatasetRelease", job.preference_dataset_release, contents.release),
        ("job.baseModel.modelId", model.model_id, staged.repo_id),
        ("job.baseModel.modelId", model.model_id, processor.repository),
        ("job.baseModel.revision", model.revision, staged.revision),
        ("job.baseModel.tokenizerRevision", model.tokenizer_revision, processor.revision),
        ("job.baseModel.chatTemplateHash", model.chat_template_hash, staged.tokenizer_hash),
    )
    for key, most in [
        ("input.maxCharacters", asked.input.max_characters),
        ("resourceLimits.maxInputCharacters", asked.resource_limits.max_input_characters),
    ]:
        if contents.longest_text > most:
            raise RecipeError(
                f"{contents.longest_at} has {contents.longest_text:,} characters, and the recipe's "
                f"{key} is {most:,}. Raise that, or shorten the text."
            ).at(f"recipe.{key}")


def _reward_notes(contents: RewardContents, recipe: Recipe) -> tuple[str, ...]:
    notes, optimizer = [], recipe.optimizer
    if count := len(contents.invalid_candidates):
        candidates = counted(count, "empty or malformed candidate")
        notes.append(f"Left out {candidates}, the first at {contents.first_invalid_at}.")
    if count := contents.groups_left_out:
        notes.append(f"Left out {counted(count, 'group')} with fewer than two valid candidates.")
    groups = min(contents.training_groups, recipe.dataset.max_examples)
    if optimizer.max_steps * optimizer.rows_per_step > MAX_EPOCHS * groups:
        notes.append(f"The job ends before maxSteps, after {MAX_EPOCHS} passes over the groups.")
    return tuple(notes)
