"""Makes and prices a job that resumes from another's checkpoint, in a run folder of its own."""

import math

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.admission.admit import (
    HashedRequest,
    ValidatedJob,
    admit,
    earlier_job,
    eligible_offerings,
    require_within_limits,
)
from millpond_platform.admission.estimator import Estimator
from millpond_platform.common.errors import (
    ConflictError,
    MillpondError,
    NoSignalError,
    NotFoundError,
    RequestError,
)
from millpond_platform.common.messages import say
from millpond_platform.common.units import cap_for, cost, dollars
from millpond_platform.grading.runner import require_runnable
from millpond_platform.planning.load import Load
from millpond_platform.planning.work import PlannedJob
from millpond_platform.pricing.offerings import Offering
from millpond_platform.pricing.options import ranked
from millpond_platform.results.events import Stepped
from millpond_platform.results.job import RecoveryPrice, State
from millpond_platform.results.result import EARLY_STOP
from millpond_platform.runs.checkpoints import Checkpoint, Checkpoints, names_by_step
from millpond_platform.runs.output_manifest import StoredCheckpoint
from millpond_platform.scheduler import deletion, quota, teams
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.scheduler.job_folder import JobFolder
from millpond_platform.scheduler.metric_events import is_skipped
from millpond_platform.scheduler.outputs import checkpoint_metadata
from millpond_platform.scheduler.service import Service, read_inventory
from millpond_platform.scheduler.transitions import require_version
from millpond_platform.spec.job import Caps, JobSpec
from millpond_platform.spec.recovery import MAX_SECONDS, Recovery, RecoveryRequest, ResourceApproval
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import AttemptRow, InputRow, JobRow, Json, new_id

_APPROVAL_CODES = {
    "ownerUserId": "approval_owner_mismatch",
    "teamId": "team_mismatch",
    "sourceJobId": "approval_job_mismatch",
    "sourceInputManifestSha256": "approval_manifest_mismatch",
    "adapterSha256": "approval_adapter_mismatch",
    "resumeSha256": "approval_resume_mismatch",
}


def recover(
    service: Service, caller: Caller, job_id: str, request: RecoveryRequest, wire: HashedRequest
) -> JobRow:
    """Queues the recovery. `wire` is the new job as its API will show it."""
    with service.database.reading() as session:
        source = owned.find(session, JobRow, caller.team, job_id)
        spec, planned, _ = JobDocuments.read(session, source.id)
        inputs = list(session.scalars(select(InputRow.path).filter_by(job_id=source.id)))
        spec = teams.with_default_retention(session, caller.team, _under_new_caps(spec, request))
    if source.user != caller.user:
        message = f"Only {source.user}, who submitted {source.id}, may recover it. Ask them."
        raise RequestError("not_job_owner", message)
    require_within_limits(spec.caps)
    if job := earlier_job(service, caller, wire):
        return job
    _check_state(source, request)
    require_runnable(spec.recipe.graders, is_sandboxed=True)
    plan, folder = planned.plan, JobFolder(service, source)
    checkpoint = _checkpoint(folder.run.checkpoints(plan).by_sizes(), request.checkpoint_id)
    if approval := request.resource_approval:
        stored = StoredCheckpoint.of(folder.run, plan, checkpoint)
        _verify(approval, source, checkpoint_metadata(stored, plan, source.user))

    wanted = request.evaluation_gpu_type
    offerings, is_same_gpu = _offerings(service, source, spec, planned, checkpoint.name, wanted)
    seconds: float = request.maximum_wall_seconds
    if approval:
        seconds = min(seconds, approval.maximum_gpu_seconds / offerings[0].gpu_count)
    planned = _with_wall_time(planned, seconds)
    step = checkpoint.manifest.step
    recovery = Recovery(
        resource_approval=approval,
        mode=request.mode,
        training_workload_complete=step == plan.schedule.steps,
        source_job_id=source.id,
        checkpoint_id=checkpoint.name,
        policy_version=step,
        completed_groups=step,
    )
    inherited = folder.run.history().until(step) if plan.samples else []
    skipped = sum(isinstance(one, Stepped) and is_skipped(one) for one in inherited)
    validated = ValidatedJob(
        spec, planned, offerings, inputs, recovery=recovery, steps_skipped=skipped
    )
    left = _work_left(planned, 0 if request.mode else plan.schedule.steps - step)
    options = Estimator(service, caller, left).ranked(offerings, spec)

    name, storage = new_id("job"), service.storage(caller.team)
    if not planned.has_tokens_in(storage):
        message = (
            f"A model that {source.id} trains on or learns from has been deleted. Submit anew."
        )
        raise ConflictError("data_deleted", message)
    quota.check_room_for(service, caller.team, planned)
    path, target = f"jobs/{name}", service.run_folder_of(caller.team, name)
    deletion.delete_if_orphaned(service, caller.team, path)
    try:
        folder.copy_for_recovery(target, planned, options[0].offering, checkpoint, is_same_gpu)
        job = admit(service, caller, validated, wire, options, name)
    except (MillpondError, OSError):  # after a database error, the job may exist all the same
        storage.remove_folder(path)
        raise
    if job.id != name:  # an equal request was first
        storage.remove_folder(path)
    return job


def price_recovery(
    service: Service, caller: Caller, job_id: str, checkpoint_id: str | None = None
) -> RecoveryPrice:
    """Prices resuming from a checkpoint, by default the last, without reading its weights."""
    with service.database.reading() as session:
        source = owned.find(session, JobRow, caller.team, job_id)
        spec, planned, _ = JobDocuments.read(session, source.id)
    _require_data(source)
    saved = names_by_step(service.run_folder(source).storage)
    steps = [step for step, name in saved.items() if checkpoint_id in (None, name)]
    if not steps:
        message = f"{source.id} has no such checkpoint to resume from. Submit the job again."
        raise NotFoundError("checkpoint_not_found", message, "checkpointId")
    name, left = saved[max(steps)], planned.plan.schedule.steps - max(steps)
    offerings, _ = _offerings(service, source, spec, planned, name)
    estimator = Estimator(service, caller, _work_left(planned, left))
    option = ranked(map(estimator.option, offerings), spec.hardware.ranked_by)[0]
    forecast, rate = option.forecast, option.offering.hourly_rate
    expected = forecast.total.expected if forecast.total else None
    enough = forecast.recommended_seconds
    seconds = min(math.ceil(enough or MAX_SECONDS), MAX_SECONDS)
    return RecoveryPrice(
        checkpoint_id=name,
        steps_left=left,
        availability_id=option.offering.id,
        hourly_usd=dollars(rate),
        expected_seconds=expected,
        expected_usd=None if expected is None else dollars(cost(rate, expected)),
        least_usd=dollars(cap_for(rate, forecast.least_seconds)),
        recommended_usd=None if enough is None else dollars(cap_for(rate, seconds)),
        recommended_seconds=seconds,
        can_finish=(expected or 0) <= seconds,
    )


def recoveries_of(session: Session, source: JobRow) -> list[JobRow]:
    """Returns the jobs that resumed from this one's checkpoints, oldest first, even if deleted."""
    later = select(JobRow).where(
        JobRow.team == source.team, JobRow.number > source.number, JobRow.recovery.is_not(None)
    )
    jobs = session.scalars(later.order_by(JobRow.number))
    return [job for job in jobs if job.recovery and job.recovery["sourceJobId"] == source.id]


def _under_new_caps(spec: JobSpec, request: RecoveryRequest) -> JobSpec:
    """Returns the source's spec for its recovery, which is free to run on another worker."""
    selection = None if request.evaluation_gpu_type else spec.hardware.selection
    caps = Caps(max_usd=request.maximum_spend_usd, max_seconds=request.maximum_wall_seconds)
    hardware = spec.hardware.model_copy(update={"selection": selection, "reuse": None})
    changes = {"idempotency_key": request.idempotency_key, "caps": caps, "hardware": hardware}
    return spec.model_copy(update=changes | {"notes": ()})


def _check_state(source: JobRow, request: RecoveryRequest) -> None:
    require_version(source, request.expected_version)
    if not State(source.state).is_terminal:
        message = f"The job is still {source.state}. Wait for it to end, or cancel it."
        raise ConflictError("job_not_finished", message)
    _require_data(source)
    if not request.mode and (reason := why_nothing_to_train(source)):
        raise ConflictError("nothing_to_recover", reason)


def _require_data(source: JobRow) -> None:
    if reason := deletion.why_not_recoverable(source):
        raise ConflictError("data_deleted", reason)


def why_nothing_to_train(job: JobRow) -> str | None:
    if job.recovery and job.recovery.get("mode"):
        return f"It only evaluated. To train further, recover {job.recovery['sourceJobId']}."
    if job.rows_to_score:
        return "It is an evaluation, which trains nothing. Run `millpond eval` again."
    if job.qualify_groups:
        return "It is a qualification, which trains nothing. Submit a job to train."
    if (job.terminal_reason or "").startswith(f"{NoSignalError.code}:"):
        return "Its rewards gave no signal, and would give none again. Submit a job with changes."
    if (job.terminal_reason or "").startswith(f"{EARLY_STOP}:"):
        return say("Early stopping would end it again. To train it further, submit with {--from}.")
    if job.state == State.SUCCEEDED and job.steps_done == job.steps_planned:
        return say("The job has run all its steps. To train it further, submit with {--from}.")
    return None


def _checkpoint(checkpoints: Checkpoints, name: str) -> Checkpoint:
    if checkpoint := checkpoints.find(name):
        return checkpoint
    latest = checkpoints.latest(lambda _: None)
    fix = f"The last whole one is {latest.name}" if latest else "None is left; submit the job again"
    if name in checkpoints.names():
        raise ConflictError("checkpoint_damaged", f"{name} is damaged. {fix}.", "checkpointId")
    message = f"The job has no checkpoint {name!r}. {fix}."
    raise NotFoundError("checkpoint_not_found", message, "checkpointId")


def _verify(approval: ResourceApproval, source: JobRow, facts: Json) -> None:
    """Checks the approval against the checkpoint. Its other fields equal the request's."""
    given, actual = approval.wire(), facts | {"teamId": source.team, "sourceJobId": source.id}
    for key, code in _APPROVAL_CODES.items():
        if given[key] != actual[key]:
            field = f"resourceApproval.{key}"
            raise RequestError(code, f"{field} should be {actual[key]}. Approve it again.", field)


def _offerings(
    service: Service,
    source: JobRow,
    spec: JobSpec,
    planned: PlannedJob,
    checkpoint: str,
    wanted_gpu: str | None = None,
) -> tuple[list[Offering], bool]:
    """Returns the recovery's offerings, and whether their GPU type made the checkpoint."""
    with service.database.reading() as session:
        inventory = read_inventory(session)
        attempt = session.get(AttemptRow, (source.id, int(checkpoint.rpartition("-")[2])))
    last = inventory.find(source.offering_id)
    trained_on = attempt.worker["gpuType"] if attempt and attempt.worker else last and last.gpu_type
    if wanted_gpu:
        allowed = [o for o in inventory.offerings if spec.hardware.region in (None, o.region)]
    else:
        allowed = eligible_offerings(inventory, spec.hardware)
    gpu_type = wanted_gpu or trained_on
    if fitting := [o for o in allowed if o.gpu_type == gpu_type and o.id in planned.work]:
        fewest = min(offering.gpu_count for offering in fitting)
        return [o for o in fitting if o.gpu_count == fewest], gpu_type == trained_on
    message = (
        f"The job fits no offering of {gpu_type or 'its GPU'}. There are: {inventory.listing()}."
    )
    raise RequestError("no_matching_offering", message, wanted_gpu and "evaluationGpuType")


def _with_wall_time(planned: PlannedJob, seconds: float) -> PlannedJob:
    changes = {"wall_time_ms": int(seconds * 1000), "max_gpu_seconds": None}
    limits = planned.recipe.resource_limits.model_copy(update=changes)
    recipe = planned.recipe.model_copy(update={"resource_limits": limits})
    return planned.model_copy(update={"recipe": recipe, "notes": ()})


def _work_left(planned: PlannedJob, steps: int) -> PlannedJob:
    share = steps / planned.plan.schedule.steps
    left = {
        name: work.model_copy(
            update={
                "steps": steps,
                "training": work.training * share,
                "validations": round(work.validations * share),
                "reference": Load(),  # which it inherits
                "is_resumed": True,
            }
        )
        for name, work in planned.work.items()
    }
    return planned.model_copy(update={"work": left})
