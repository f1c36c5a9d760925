"""/v1/fine_tuning/jobs: shows and cancels jobs, whichever API made them, in OpenAI's shape."""

import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import Depends, Query
from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.common.errors import NotFoundError
from millpond_platform.common.units import dollars
from millpond_platform.results.job import State
from millpond_platform.runs.checkpoints import names_by_step
from millpond_platform.scheduler import transitions
from millpond_platform.scheduler.metric_events import CHART_POINT, TRAJECTORY
from millpond_platform.spec.methods import METHODS, MethodOptions
from millpond_platform.store import owned
from millpond_platform.store.tables import EventRow, FineTuningRow, JobDocumentsRow, JobRow
from millpond_platform.wire.openai.common import Page
from millpond_platform.wire.openai.fine_tuning import (
    Dpo,
    DpoHyperparameters,
    FineTuningCheckpoint,
    FineTuningEvent,
    FineTuningJob,
    Hyperparameters,
    JobError,
    Method,
    Status,
    Supervised,
)
from millpond_serve.api.openai.metrics import has_result_file, metrics_of, result_file_id
from millpond_serve.api.openai.reinforcement import reinforcement_of
from millpond_serve.chat.models import DescribedJob, describe
from millpond_serve.web.routing import Calling, Router

router = Router(prefix="/v1/fine_tuning/jobs", tags=["OpenAI's"])

_METADATA = re.compile(r"metadata\[(.*)]", re.DOTALL)
_STATUSES: dict[str, Status] = {
    **dict.fromkeys([State.QUEUED, State.ADMITTING], "queued"),
    **dict.fromkeys([State.PROVISIONING, State.RUNNING, State.STOPPING], "running"),
    # OpenAI has no state in between, and scripts expect this in the reply to their cancel.
    **dict.fromkeys([State.CANCELLING, State.CANCELLED], "cancelled"),
    State.SUCCEEDED: "succeeded",
    State.FAILED: "failed",
}
_LEVELS: dict[str, Literal["warn", "error"]] = {
    "failure": "error",
    **dict.fromkeys(["attempt_ended", "gpu_fallback", "save_passed_over"], "warn"),
}


async def _paging(
    after: Annotated[str | None, Query(description="The last id of the page before.")] = None,
    limit: Annotated[int, Query(ge=1, le=1_000)] = 20,
) -> owned.Paging:
    return owned.Paging(limit, after, "after")


_Paged = Annotated[owned.Paging, Depends(_paging)]


@router.get("")
def list_fine_tuning_jobs(call: Calling, paging: _Paged) -> Page[FineTuningJob]:
    """Lists the team's jobs, newest first. `metadata[KEY]=VALUE` filters them."""
    query = call.request.query_params
    metadata = {found[1]: query[name] for name in query if (found := _METADATA.fullmatch(name))}
    with call.service.database.reading() as session:
        filters = [JobRow.qualify_groups == 0, JobRow.rows_to_score == 0]  # they tune no model
        if metadata:
            asked = session.scalars(select(FineTuningRow).filter_by(team=call.team))
            keys = [one.idempotency_key for one in asked if metadata.items() <= one.labels.items()]
            filters.append(JobRow.idempotency_key.in_(keys))
        rows, cursor = owned.page(session, JobRow, call.team, paging, *filters)
        described = describe(session, JobRow.id.in_([row.id for row in rows]))
        jobs = [_job(session, one) for one in described]
    return Page[FineTuningJob](data=jobs, has_more=cursor is not None)


@router.get("/{job_id}")
def get_fine_tuning_job(call: Calling, job_id: str) -> FineTuningJob:
    with call.service.database.reading() as session:
        return _job(session, _find(session, call.team, job_id))


@router.post("/{job_id}/cancel")
def cancel_fine_tuning_job(call: Calling, job_id: str) -> FineTuningJob:
    transitions.request_state(call.service, call.caller, job_id, State.CANCELLING)
    return get_fine_tuning_job(call, job_id)


@router.get("/{job_id}/events")
def list_fine_tuning_events(call: Calling, job_id: str, paging: _Paged) -> Page[FineTuningEvent]:
    """Lists the job's events, newest first."""
    with call.service.database.reading() as session:
        job = owned.find(session, JobRow, call.team, job_id)
        query = select(EventRow).filter_by(job_id=job.id).order_by(EventRow.sequence.desc())
        query = query.where(EventRow.type.not_in([TRAJECTORY, CHART_POINT]))
        if paging.after is not None:
            query = query.where(EventRow.sequence < _number_in(paging.after, f"ftevent-{job.id}"))
        rows = list(session.scalars(query.limit(paging.limit + 1)))
    events = list(map(_event, rows[: paging.limit]))
    return Page[FineTuningEvent](data=events, has_more=len(rows) > paging.limit)


@router.get("/{job_id}/checkpoints")
def list_fine_tuning_checkpoints(
    call: Calling, job_id: str, paging: _Paged
) -> Page[FineTuningCheckpoint]:
    """Lists the checkpoints that are still kept, newest first. Each can be used as a chat model."""
    with call.service.database.reading() as session:
        described = _find(session, call.team, job_id)
        job, prefix = described.job, f"ftckpt-{described.job.id}"
        kept = names_by_step(call.service.run_folder(job).storage) if described.is_kept else {}
        steps = sorted(kept, reverse=True)
        if paging.after is not None:
            before = _number_in(paging.after, prefix)
            steps = [step for step in steps if step < before]
        query = select(EventRow).filter_by(job_id=job.id, type="metric").order_by(EventRow.sequence)
        rows = [row for row in session.scalars(query) if row.data.get("step") in steps]

    def checkpoint(step: int) -> FineTuningCheckpoint:
        own = [row for row in rows if row.data["step"] == step]
        metrics = {key: value for row in own for key, value in metrics_of(row.data).items()}
        metrics.pop("total_steps", None)
        return FineTuningCheckpoint(
            id=f"{prefix}-{step}",
            created_at=int(own[0].created_at if own else job.updated_at),
            fine_tuning_job_id=job.id,
            fine_tuned_model_checkpoint=described.checkpoint_name(step),
            step_number=step,
            metrics={"step": step} | metrics,
        )

    checkpoints = list(map(checkpoint, steps[: paging.limit]))
    return Page[FineTuningCheckpoint](data=checkpoints, has_more=len(steps) > paging.limit)


def _find(session: Session, team: str, name: str) -> DescribedJob:
    for described in describe(session, JobRow.team == team, JobRow.id == name):
        return described
    raise NotFoundError.of("job", name)


def _number_in(cursor: str, prefix: str) -> int:
    start, _, number = cursor.rpartition("-")
    if start != prefix or not number.isdecimal() or len(number) > 9:
        raise owned.invalid_cursor("after")
    return int(number)


def _job(session: Session, described: DescribedJob) -> FineTuningJob:
    job, asked, plan = described.job, described.asked, described.planned["plan"]
    data = session.scalars(select(JobDocumentsRow.spec).filter_by(job_id=job.id)).one()["data"]
    optimizer = plan["optimizer"]
    usual = METHODS[plan.get("method", "sft")].learning_rate(is_full=described.is_full)
    multiplier = min(optimizer["learningRate"] / usual, sys.float_info.max)
    hyperparameters = Hyperparameters(
        n_epochs=optimizer["epochs"],
        batch_size=optimizer["batchSize"] * optimizer["gradientAccumulationSteps"],
        learning_rate_multiplier=float(f"{multiplier:.12g}"),
    )
    code, _, message = (job.terminal_reason or "").partition(": ")
    status = _STATUSES[job.state]
    tokens = max(work["tokens"] for work in described.planned["work"].values())  # all agree
    trained = tokens * job.steps_done // max(job.steps_planned, 1)
    ends_at = job.admitted_at and job.expected_seconds and job.admitted_at + job.expected_seconds
    return FineTuningJob(
        id=job.id,
        organization_id=job.team,
        created_at=int(job.created_at),
        finished_at=int(job.completed_at) if job.completed_at else None,
        estimated_finish=int(ends_at) if ends_at and status == "running" else None,
        status=status,
        error=JobError(code=code, message=message) if status == "failed" else None,
        model=described.base_model,
        fine_tuned_model=described.model_name if described.has_adapter else None,
        training_file=data["train"][0]["id"],
        validation_file=data["heldOut"][0]["id"] if data["heldOut"] else None,
        hyperparameters=hyperparameters,
        method=_method(job.method, described.planned, hyperparameters),
        result_files=(result_file_id(job),) if has_result_file(job) else (),
        seed=optimizer["seed"],
        trained_tokens=trained if job.completed_at else None,
        user_provided_suffix=(asked and asked.suffix) or None,
        metadata=(asked and asked.labels) or None,
        millpond={
            "method": job.method,
            "parameterization": job.parameterization,
            "state": job.state,
            "phase": job.phase,
            "gpu": job.offering_id,
            "spendUsd": dollars(job.spent),
            "maximumSpendUsd": dollars(job.spend_cap),
        },
    )


def _method(
    name: str, planned: Mapping[str, Any], hyperparameters: Hyperparameters
) -> Method | None:
    if name == "sft":
        return Method(type="supervised", supervised=Supervised(hyperparameters=hyperparameters))
    if name == "grpo":
        found = reinforcement_of(planned["recipe"]["millpond"], hyperparameters)
        return Method(type="reinforcement", reinforcement=found) if found else None
    if name != "dpo":
        return None
    beta = MethodOptions.model_validate(planned["plan"].get("methodOptions", {})).beta
    own = DpoHyperparameters(**dict(hyperparameters), beta=beta)
    return Method(type="dpo", dpo=Dpo(hyperparameters=own))


def _event(row: EventRow) -> FineTuningEvent:
    metrics = metrics_of(row.data) if row.type == "metric" else {}
    message = row.message or row.phase
    if "train_reward_mean" in metrics:
        message = "Step {step}/{total_steps}: mean reward={train_reward_mean:.4f}".format(**metrics)
    elif "train_loss" in metrics:
        message = "Step {step}/{total_steps}: training loss={train_loss:.4f}".format(**metrics)
    return FineTuningEvent(
        id=f"ftevent-{row.job_id}-{row.sequence}",
        created_at=int(row.created_at),
        level=_LEVELS.get(row.type, "info"),
        type="metrics" if metrics else "message",
        message=message,
        data=metrics or row.data,
    )
