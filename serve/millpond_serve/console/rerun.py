"""Fills the form for a new job from an earlier one, so that unchanged it gives the same plan."""

from typing import Any

from sqlalchemy.orm import Session

from millpond_platform.common.errors import ConflictError
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.spec.job import Caps, JobSpec, ManualSelection
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.recipe_input import complete_recipe
from millpond_platform.spec.settings import SETTINGS
from millpond_platform.store import owned
from millpond_platform.store.tables import JobRow, Json
from millpond_serve.console import recipe_form
from millpond_serve.console.job_fields import (
    JOB_FIELD,
    PARENT_FIELD,
    RECIPE_FIELD,
    SIDE_FIELDS,
    TEMPLATE_FIELD,
    UNGRADED_SAMPLES,
)
from millpond_serve.console.job_form import JobForm
from millpond_serve.console.reading import read_run

_ANY_GRADER = {"kind": "pattern", "name": "any", "pattern": "."}
# The form names the job for these, or leaves them to the step that submits it.
_NOT_COPIED = ("graders", "chatTemplate", "moreUploads", "sources", "qualifyGroups")


def can_run_again(job: JobRow, spec: JobSpec) -> bool:
    """Whether the form can describe the job. It takes no bundle, and lets every job be exported."""
    has_uploads = all(file.path.startswith("files/") for side in spec.data.sides for file in side)
    trains = bool(job.steps_planned or job.qualify_groups)
    return job.is_exportable and has_uploads and trains and not spec.recipe.millpond.scorer


def form_of(session: Session, job: JobRow) -> JobForm:
    while job.recovery and (  # a recovery has limits of its own, and no settings
        source := owned.first(session, JobRow, job.team, JobRow.id == job.recovery["sourceJobId"])
    ):
        job = source
    spec, planned, _ = JobDocuments.read(session, job.id)
    if not can_run_again(job, spec):
        message = f"The form cannot describe {job.id}. Submit it again in the way that it came."
        raise ConflictError("cannot_run_again", message)
    recipe = _as_asked(spec.recipe, planned.fitted)
    own = recipe.millpond
    typed, rest = recipe_form.spread(_beyond_defaults(recipe, bool(spec.data.parent)), {})
    typed |= {"name": job.name, RECIPE_FIELD: recipe_form.as_text(rest)}
    for field, files in zip(SIDE_FIELDS, spec.data.sides, strict=True):
        typed[field] = job.id if files else ""
    if own.chat_template:
        typed[TEMPLATE_FIELD] = job.id
    if own.graders or _had_graders(session, job, recipe):
        typed[JOB_FIELD] = job.id
    if parent := spec.data.parent:
        typed[PARENT_FIELD] = parent.id.partition(":")[0]
    if isinstance(chosen := spec.hardware.selection, ManualSelection):
        typed["gpu"] = chosen.availability_id
    if spec.caps.max_seconds != Caps.of(recipe, 0).max_seconds:
        typed["maximumWallSeconds"] = str(spec.caps.max_seconds)
    if job.retention_days is not None:
        typed["retentionDays"] = str(job.retention_days)
    return JobForm(typed)


def _had_graders(session: Session, job: JobRow, recipe: Recipe) -> bool:
    """Whether there is a sign of graders that have been deleted with the job's data."""
    return not recipe.graders and read_run(session, job).is_graded


def _as_asked(recipe: Recipe, fitted: tuple[str, ...]) -> Recipe:
    """Resets what was fitted to the model, so that another model gets values of its own."""
    document = recipe.model_dump()
    for name in fitted:
        SETTINGS[name].put_in(document, SETTINGS[name].default)
    return Recipe.model_validate(document)


def _beyond_defaults(recipe: Recipe, has_parent: bool) -> Json:
    """Returns the part of a recipe that an empty form would not give."""
    flags: dict[str, Any] = {"model": "any", "method": recipe.method, "full": recipe.is_full}
    flags["rank"] = None if recipe.is_full else recipe.lora.rank  # which alpha's default goes by
    # Some methods are refused without a teacher or graders, whichever they are.
    flags["teacher"] = recipe.millpond.teacher and "any"
    is_graded = recipe.millpond.graders or METHODS[recipe.method].is_graded
    flags["graders"] = [_ANY_GRADER] if is_graded else None
    usual = complete_recipe(None, "recipe", flags, lambda _: None).model_dump(mode="json")
    if SETTINGS["samples"].applies_to(usual):
        usual["millpond"]["samples"] = usual["millpond"]["samples"] or UNGRADED_SAMPLES
    usual["millpond"].pop("teacher", None)
    if not recipe.is_full:  # a parent's settings would take the place of any that are left out
        usual["lora"] = {} if has_parent else usual["lora"] | {"rank": None}
    given = recipe.model_dump(mode="json")
    # The hash would refuse another template, and the revision already pins the model's own.
    del given["baseModel"]["chatTemplateHash"]
    for key in _NOT_COPIED:
        given["millpond"].pop(key, None)
    differing = {
        name: {key: one for key, one in section.items() if one != usual[name].get(key)}
        for name, section in given.items()
        if isinstance(section, dict)
    }
    differing["baseModel"]["id"] = recipe.base_model.id
    return differing | {"method": recipe.method, "parameterization": recipe.parameterization}
