"""Translates the short request into a `JobSpec`, to submit it, price it or check its data.

The console and OpenAI's routes make the same request, and rename the errors' fields themselves.
"""

import uuid

from sqlalchemy.orm import Session

from millpond_platform.admission import inputs, planner
from millpond_platform.admission.admit import ValidatedJob, admit
from millpond_platform.common.documents import parse, timestamp
from millpond_platform.common.errors import RequestError
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.common.sources import MAX_UPLOADED_FILES, SIDES, Side, UploadedSource
from millpond_platform.results.data_report import DataCheck
from millpond_platform.scheduler import reuse
from millpond_platform.scheduler.service import Service, read_inventory
from millpond_platform.spec.job import (
    MAX_WALL_SECONDS,
    Caps,
    HardwareChoice,
    JobSpec,
    ManualSelection,
    PhysicalPlacement,
)
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.recipe_input import complete_recipe, require_room_to_start
from millpond_platform.spec.run_options import MoreUploads
from millpond_platform.spec.settings import SETTINGS
from millpond_platform.spec.translation import in_own_layout
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import FileRow, JobDocumentsRow, JobRow, Json
from millpond_platform.wire.native import Draft, Quote
from millpond_platform.wire.openpond.estimate import EstimateRequest
from millpond_platform.wire.openpond.submission import Submission
from millpond_serve.api.openpond import estimates, sealing

_SETTINGS = {setting.key: name for name, setting in SETTINGS.items() if name != "model"}
_SETTINGS["graders"] = "graders"
_NO_DEADLINE_SECONDS = 100 * MAX_WALL_SECONDS

_Entries = list[str | UploadedSource]  # what a request names for one side


def validate_draft(service: Service, team: str, draft: Draft) -> tuple[ValidatedJob, Submission]:
    return sealing.validate_and_seal(service, team, spec_of(service, team, draft))


def submit_draft(service: Service, caller: Caller, draft: Draft) -> JobRow:
    """Queues the job. A repeat finds its job, even if its data or its model has changed."""
    with service.database.reading() as session:
        has_key = JobRow.idempotency_key == draft.idempotency_key
        job = owned.first(session, JobRow, caller.team, has_key)
        if job and session.get_one(JobDocumentsRow, job.id).spec.get("draftHash") == _hash(draft):
            return job
    return admit(service, caller, *validate_draft(service, caller.team, draft))


def quote_draft(service: Service, caller: Caller, draft: Draft) -> Quote:
    validated, submission = validate_draft(service, caller.team, draft)
    return estimates.quote_job(
        service, caller, EstimateRequest.of(caller.team, submission), validated
    )


def check_draft(service: Service, team: str, draft: Draft, show: int) -> DataCheck:
    return planner.check_data(service, team, spec_of(service, team, draft, is_check=True), show)


def spec_of(service: Service, team: str, draft: Draft, *, is_check: bool = False) -> JobSpec:
    notes: list[str] = []
    recipe = _recipe_of(draft, in_own_layout(draft.recipe or {}, "recipe", notes.append), is_check)
    named = (draft.training_file, draft.validation_file, draft.kept_out_file)
    sides: dict[Side, _Entries] = {
        side: [files] if isinstance(files, str) else files or []
        for side, files in zip(SIDES, named, strict=True)
    }
    recipe = _with_sources(recipe, sides)
    with service.database.reading() as session:
        train, held_out, kept_out = (_uploads(session, team, *side) for side in sides.items())
        recipe = _with_more_uploads(recipe, train=train[1:], heldOut=held_out[1:], keptOut=kept_out)
        data = inputs.uploaded_data(session, team, train[0], held_out[:1], recipe)
        if draft.resume_from:
            parent = inputs.find_parent(session, team, draft.resume_from, draft.export_approved)
            data = data.model_copy(update={"parent": parent})
        selection = _chosen_by_hand(session, draft.gpu) if draft.gpu else draft.gpu_selection
        placement = _reusing(session, team, draft.reuse, train[0]) if draft.reuse else None
        if placement and _takes_two_workers(session, placement):
            recipe = _with_options(recipe, workers=2)
    hardware, model = HardwareChoice(selection=selection, reuse=placement), recipe.base_model.id
    return JobSpec(
        name=draft.name or train[0].filename[:200],
        idempotency_key=draft.idempotency_key or str(uuid.uuid4()),
        draft_hash=_hash(draft) if draft.idempotency_key else None,
        recipe=recipe,
        data=data,
        registered_model=model if model in service.settings.local_models else None,
        caps=Caps.of(recipe, draft.maximum_spend_usd, draft.maximum_wall_seconds),
        hardware=hardware.for_workers(recipe.millpond.workers),
        retention_days=draft.retention_days,
        is_exportable=draft.export_approved,
        notes=tuple(notes),
    )


def _hash(draft: Draft) -> str:
    return canonical_hash(draft.model_dump(exclude_defaults=True))


def _recipe_of(draft: Draft, given: Json, is_check: bool) -> Recipe:
    for key in sorted(draft.settings.keys() - _SETTINGS.keys()):
        message = f"There is no setting {key!r:.80}. Choose from: {', '.join(_SETTINGS)}."
        raise RequestError("invalid_request", message, f"settings.{key:.80}")
    if not draft.model and "baseModel" not in given:
        message = "No model was named. Give model a name on the Hub, or a registered one."
        raise RequestError("invalid_request", message, "model")
    flags = {_SETTINGS[key]: value for key, value in draft.settings.items()}
    recipe = complete_recipe(
        given, "recipe", flags | {"model": draft.model}, lambda _: None, is_check=is_check
    )
    require_room_to_start(recipe)
    return recipe


def _uploads(session: Session, team: str, side: Side, entries: _Entries) -> list[FileRow]:
    names = [name for one in entries for name in ([one] if isinstance(one, str) else one.files)]
    field = f"data.{side}"
    if len(names) > MAX_UPLOADED_FILES:
        message = f"A job takes at most {MAX_UPLOADED_FILES:,} files on each side. Join them."
        raise RequestError("invalid_request", message, field)
    return [owned.find(session, FileRow, team, name, field=field) for name in names]


def _with_sources(recipe: Recipe, sides: dict[Side, _Entries]) -> Recipe:
    """Puts the request's sources in the recipe, so that the submission's hash covers them."""
    sources = {
        side: found
        for side, entries in sides.items()
        if (found := tuple(one for one in entries if not isinstance(one, str)))
    }
    return _with_options(recipe, sources=sources) if sources else recipe


def _with_more_uploads(recipe: Recipe, **sides: list[FileRow]) -> Recipe:
    """Lists further files in the recipe, because a submission has room for only one a side."""
    if not any(sides.values()):
        return recipe
    if recipe.millpond.more_uploads:
        message = "Several files are named, so the recipe may name no more. List them together."
        raise RequestError("invalid_recipe", message, "recipe.millpond.moreUploads")
    refs = {side: [inputs.data_file(row).ref for row in rows] for side, rows in sides.items()}
    return _with_options(recipe, more_uploads=MoreUploads.model_validate(refs))


def _with_options(recipe: Recipe, **options: object) -> Recipe:
    return recipe.model_copy(update={"millpond": recipe.millpond.model_copy(update=options)})


def _chosen_by_hand(session: Session, name: str) -> ManualSelection:
    inventory = read_inventory(session)
    if not (offering := inventory.find(name)):
        message = f"There is no offering {name!r}. Choose from: {inventory.listing()}."
        raise RequestError("no_matching_offering", message, "gpu")
    # ponder-sdk refuses any record that holds a count, so only a 2 is written.
    count = {"gpuCount": 2} if offering.gpu_count == 2 else {}
    chosen = {"mode": "manual", "availabilityId": name, "gpuType": offering.gpu_type}
    return parse(ManualSelection, chosen | count)


def _reusing(session: Session, team: str, job_id: str, upload: FileRow) -> PhysicalPlacement:
    worker = reuse.workers_of(session, team, job_id, "reuse")[0]
    deadline = timestamp(upload.created_at + _NO_DEADLINE_SECONDS)
    return parse(PhysicalPlacement, worker | {"mode": "reuse_only", "deadlineAt": deadline})


def _takes_two_workers(session: Session, placement: PhysicalPlacement) -> bool:
    inventory = read_inventory(session)
    node = inventory.node(placement.physical_worker_id)
    return {one.gpu_count for one in inventory.offerings if node and one.pool == node.pool} == {2}
