"""Validates a job, finds the offerings that it may run on, and queues it, whatever its API."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from millpond_platform.admission.estimator import Estimator, caps_of
from millpond_platform.admission.graders import with_checked_graders
from millpond_platform.admission.lineage import with_tuned_base
from millpond_platform.admission.planner import plan_job
from millpond_platform.common.errors import CapacityError, ModelError, RequestError, ServiceError
from millpond_platform.common.messages import Message, Slot
from millpond_platform.common.text import counted
from millpond_platform.common.units import microdollars
from millpond_platform.planning.work import PlannedJob
from millpond_platform.pricing.caps import SECONDS_FIELD, SPEND_FIELD
from millpond_platform.pricing.offerings import Inventory, Node, Offering
from millpond_platform.pricing.options import Option
from millpond_platform.results.job import State
from millpond_platform.scheduler import deletion, ledger, quota, retention, reuse, teams
from millpond_platform.scheduler.documents import Choice
from millpond_platform.scheduler.queue import read_queue
from millpond_platform.scheduler.service import Service, read_inventory
from millpond_platform.spec.job import (
    MAX_SPEND_USD,
    MAX_WALL_SECONDS,
    MODEL_FIELD,
    Caps,
    HardwareChoice,
    JobSpec,
    ManualSelection,
)
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recovery import Recovery
from millpond_platform.spec.teacher import TEACHER_FIELD
from millpond_platform.store.journal import Journal
from millpond_platform.store.keys import Caller
from millpond_platform.store.lease import read_lease
from millpond_platform.store.owned import find_by_idempotency_key
from millpond_platform.store.tables import InputRow, JobDocumentsRow, JobRow, Json, new_id


class HashedRequest(Protocol):
    """A job in its API's format. It is stored as it is, and its key and hash identify a retry."""

    @property
    def idempotency_key(self) -> str: ...
    @property
    def content_hash(self) -> str: ...
    def wire(self) -> Json: ...


@dataclass(frozen=True)
class ValidatedJob:
    """A job that is planned and can run, if its caps and the team's balance allow."""

    spec: JobSpec
    planned: PlannedJob
    offerings: list[Offering]  # that the job allows, and that it fits on
    inputs: list[str]  # paths in the team's storage
    node: Node | None = None  # that the job is pinned to
    recovery: Recovery | None = None
    steps_skipped: int = 0  # among those that a recovery inherits

    @property
    def notes(self) -> list[str]:
        return [*self.spec.notes, *self.planned.notes]

    def estimator(self, service: Service, caller: Caller) -> Estimator:
        return Estimator(service, caller, self.planned, self.node)

    def options(self, service: Service, caller: Caller) -> list[Option]:
        return self.estimator(service, caller).ranked(self.offerings, self.spec)


def validate(service: Service, team: str, spec: JobSpec) -> ValidatedJob:
    """Plans the job. The checks that need no plan come first, because planning is slow."""
    require_within_limits(spec.caps)
    spec, asked = with_checked_graders(service, team, spec), spec.hardware.reuse
    with service.database.reading() as session:
        spec, inventory = with_tuned_base(session, team, spec), read_inventory(session)
        node = reuse.verified_node(session, inventory, team, asked, time.time()) if asked else None
        spec = teams.with_default_retention(session, team, spec)
        if spec.recipe.millpond.evaluate and spec.is_exportable:  # its result holds every row
            for path in spec.data.stored_paths():
                retention.require_exportable(session, team, path)
    quota.free_bytes(service, team)  # which measures the jobs that have ended
    offerings = eligible_offerings(inventory, spec.hardware, spec.recipe.millpond.workers, node)
    planned = plan_job(service, team, spec)
    if asked:
        reuse.require_same_model(asked, planned.plan)
    if not (fitting := [offering for offering in offerings if offering.id in planned.work]):
        largest = max(offerings, key=lambda offering: offering.hardware.memory_bytes)
        raise CapacityError(planned.misfits[largest.id]).at("recipe")
    return ValidatedJob(spec, planned, fitting, spec.data.stored_paths(), node)


def require_within_limits(caps: Caps) -> None:
    for field, given, most in [
        (SPEND_FIELD, caps.max_usd, MAX_SPEND_USD),
        (SECONDS_FIELD, caps.max_seconds, MAX_WALL_SECONDS),
    ]:
        if given > most:
            message = Message(Slot("field", field), f" may be at most {most:,}. Lower it.")
            raise RequestError("limit_exceeded", message, field)


def require_team(team: str, claimed: str, field: str) -> None:
    if claimed != team:
        message = f"{field} is {claimed!r:.200}, but this key is of the team {team}. Correct it."
        raise RequestError("team_mismatch", message, field)


def eligible_offerings(
    inventory: Inventory, hardware: HardwareChoice, workers: int = 1, node: Node | None = None
) -> list[Offering]:
    """Returns the offerings that the job allows, or refuses it by the demand that none meets."""
    selection, region = hardware.requested, hardware.region
    count = selection.gpu_count or 1
    if workers > count:
        message = "Two workers need two GPUs. Select a GPU count of 2."
        raise RequestError("invalid_request", message, "hardware.selection.gpuCount")
    left = offered = [one for one in inventory.offerings if not node or one.pool == node.pool]
    manual = selection if isinstance(selection, ManualSelection) else None
    for field, name, attribute, wanted in [
        ("selection.availabilityId", "the id", "id", manual and manual.availability_id),
        ("selection.gpuType", "the GPU type", "gpu_type", manual and manual.gpu_type),
        ("selection.gpuCount", "a GPU count of", "gpu_count", count),
        ("region", "the region", "region", region),
        ("needsH100", "the GPU type", "is_h100_hbm3", hardware.needs_h100),
    ]:
        if wanted and not (left := [one for one in left if getattr(one, attribute) == wanted]):
            demand = f"{name} {'H100 HBM3' if wanted is True else repr(wanted)}"
            listed, field = "; ".join(map(str, offered)) or "none", f"hardware.{field}"
            if node:
                message = f"The worker to reuse does not have {demand}. It offers: {listed}."
                raise RequestError("placement_selection_mismatch", message, field)
            message = f"No matching offering has {demand}. Choose from: {listed}."
            raise RequestError("no_matching_offering", message, field)
    return left


def earlier_job(service: Service, caller: Caller, request: HashedRequest) -> JobRow | None:
    """Returns the job that this request has already made, and refuses a reused key."""
    with service.database.reading() as session:
        key, content = request.idempotency_key, request.content_hash
        return find_by_idempotency_key(session, JobRow, caller.team, key, content)


def admit(
    service: Service,
    caller: Caller,
    validated: ValidatedJob,
    request: HashedRequest,
    options: list[Option] | None = None,
    job_id: str | None = None,
) -> JobRow:
    """Queues the job, or returns the one that an equal request has made, even a concurrent one."""
    if job := earlier_job(service, caller, request):
        return job
    options = options or validated.options(service, caller)
    with suppress(IntegrityError), service.database.writing() as session:  # the key is unique
        enqueue(service, session, caller, validated, request, options, job_id)
    job = earlier_job(service, caller, request)
    assert job
    return job


def enqueue(
    service: Service,
    session: Session,
    caller: Caller,
    validated: ValidatedJob,
    request: HashedRequest,
    options: list[Option],
    job_id: str | None = None,
) -> JobRow:
    """Adds the job on its first option. It moves to another if that one goes out of stock."""
    spec, planned, option = validated.spec, validated.planned, options[0]
    read_lease(session, lock=True)  # so that retention cannot delete the tokens after this check
    deletion.require_uploads(session, caller.team, validated.inputs)
    retention.require_models(session, caller.team, planned.stored_paths())
    if not planned.has_tokens_in(service.storage(caller.team)):
        raise ServiceError("The job's inputs were deleted during its check. Submit it again.")
    if not (planned.is_on_hub or planned.plan.base_job or planned.has_weights()):
        message = f"{planned.recipe.base_model.id} has no safetensors weights. Tell the operator."
        raise ModelError(message).at(MODEL_FIELD)
    teacher = planned.plan.teacher
    if teacher and not (teacher.is_on_hub or teacher.base_job or planned.teacher_has_weights()):
        message = f"{teacher.name} has no safetensors weights. Tell the operator."
        raise ModelError(message).at(TEACHER_FIELD)
    warning = caps_of(spec, planned, option).validate(option.forecast)
    job = _new_job(caller, validated, request, option, job_id or new_id("job"))
    job.reserved_bytes = quota.bytes_to_write(planned, service.storage(caller.team))
    quota.require_room(session, caller.team, job.reserved_bytes, quota.JOB_NEEDS)
    choices = list(map(Choice.of, options))
    documents = JobDocumentsRow(
        job_id=job.id,
        spec=spec.model_copy(update={"recipe": planned.recipe}).model_dump(mode="json"),
        submission=request.wire(),
        planned=planned.model_dump(mode="json"),
        forecast={},
        choices={"ranked": [choice.model_dump(mode="json") for choice in choices]},
    )
    choices[0].apply(job, documents)
    session.add(job)
    session.flush()
    ledger.require_funds(session, job)
    paths = {*validated.inputs, *planned.stored_paths()}
    session.add_all(InputRow(job_id=job.id, path=path, team=job.team) for path in paths)
    session.add(documents)
    job.queue_position = [entry.id for entry in read_queue(session).order].index(job.id) + 1
    _add_first_events(Journal(session, job, job.created_at), validated, warning)
    return job


def _new_job(
    caller: Caller, validated: ValidatedJob, request: HashedRequest, option: Option, job_id: str
) -> JobRow:
    spec, recovery, now = validated.spec, validated.recovery, time.time()
    options, plan = spec.recipe.millpond, validated.planned.plan
    return JobRow(
        id=job_id,
        team=caller.team,
        user=caller.user,
        created_at=now,
        updated_at=now,
        name=spec.name,
        method=plan.method,
        parameterization=spec.recipe.parameterization,
        kind="reward_model_train" if spec.recipe.millpond.scorer else "policy_optimize",
        idempotency_key=request.idempotency_key,
        content_hash=request.content_hash,
        project_id=spec.provenance.project_id,
        portable_project_id=spec.provenance.portable_project_id,
        project_revision=spec.provenance.project_revision,
        offering_id=option.offering.id,
        gpu_count=option.offering.gpu_count,
        qualify_groups=options.qualify_groups or 0,
        rows_to_score=plan.held_out.rows if options.evaluate else 0,
        steps_planned=plan.schedule.steps if options.trains else 0,
        steps_skipped=validated.steps_skipped,
        steps_done=recovery.completed_groups if recovery else 0,
        recovery=recovery.model_dump() if recovery else None,
        spend_cap=microdollars(spec.caps.max_usd),
        wall_seconds=caps_of(spec, validated.planned, option).wall_seconds,
        pinned_node_id=validated.node.id if validated.node else None,
        deadline_at=reuse.deadline_of(spec.hardware.reuse) if spec.hardware.reuse else None,
        retention_days=spec.retention_days,
        is_exportable=spec.is_exportable,
        state=State.QUEUED,
        phase="Waiting for resources",
    )


def _add_first_events(journal: Journal, validated: ValidatedJob, warning: str | None) -> None:
    job, plan = journal.job, validated.planned.plan
    rows = counted(plan.train.rows, METHODS[plan.method].row)
    work = counted(job.steps_planned, "step")
    if job.qualify_groups:
        work = f"{counted(job.qualify_groups, 'group')} to sample and grade"
    work = " to score" if job.rows_to_score else f", {plan.held_out.rows:,} held out, {work}"
    journal.add_event(
        "queued",
        f"{validated.planned.recipe.base_model.id}: {rows}{work}.",
        {"name": job.name, "userId": job.user, "planSha256": plan.sha256},
    )
    if recovery := validated.recovery:
        what = "Evaluates" if recovery.mode else "Resumes from"
        message = f"{what} step {recovery.completed_groups:,} of {recovery.source_job_id}."
        journal.add_event("recovery", message, recovery.model_dump(exclude={"resource_approval"}))
    for note in filter(None, [*validated.notes, warning]):
        journal.add_event("note", note, level="warning")
