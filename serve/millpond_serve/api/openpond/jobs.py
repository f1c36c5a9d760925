"""/v1/training/jobs: submits, lists, stops and recovers jobs, and shows what they made."""

import time
from itertools import accumulate
from typing import Annotated, TypeVar, cast

from fastapi import Query
from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.common.documents import Ref, timestamp
from millpond_platform.common.errors import NotFoundError, RequestError
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.common.messages import say
from millpond_platform.common.units import dollars
from millpond_platform.results.job import Level, Output, Receipt, State
from millpond_platform.results.result import Evaluation, ScoredReply
from millpond_platform.scheduler import retention, transitions
from millpond_platform.scheduler.metric_events import CHART_POINT, TRAJECTORY
from millpond_platform.spec.recovery import Recovery, RecoveryRequest
from millpond_platform.store import owned
from millpond_platform.store.owned import shown_job, shown_page
from millpond_platform.store.tables import EventRow, JobDocumentsRow, JobRow, LogRow, OutputRow
from millpond_platform.wire.openpond.job import (
    EventPage,
    Evidence,
    Job,
    JobControl,
    JobEvent,
    JobLog,
    JobPage,
    LogPage,
    Outputs,
    QueueStatus,
    StepProgress,
    TaskInput,
    TaskPage,
    TaskResult,
)
from millpond_platform.wire.openpond.submission import Submission
from millpond_serve.api.fields import fields_named, in_recovery
from millpond_serve.api.openpond import submissions
from millpond_serve.web.routing import Call, Calling, Router, look_up, slow

router = Router(prefix="/v1/training/jobs", tags=["Jobs"])

PageSize = Annotated[int, Query(ge=1, le=1_000)]
_After = Annotated[int, Query(ge=0, lt=2**31, description="The first sequence number to give.")]
_Limit = Annotated[int | None, Query(ge=1, le=1_000, description="Without it, all of them.")]
DEFAULT_PAGE = 50
_MAX_BYTES_PER_PAGE = 4 << 20  # the protocol's replies may have 8 MiB
_Line = TypeVar("_Line", EventRow, LogRow)


@router.post("")
@slow
def create_job(call: Calling, body: Submission) -> Job:
    """Checks the data, and queues the job. The same key and content give the same job."""
    return job_view(submissions.submit(call.service, call.caller, body))


@router.get("")
async def list_jobs(
    call: Calling,
    project: Annotated[str | None, Query(alias="modelProjectId")] = None,
    cursor: str | None = None,
    limit: PageSize = DEFAULT_PAGE,
) -> JobPage:
    """Lists the team's jobs, newest first."""
    rows, after = await look_up(call.service, shown_page, call.team, limit, cursor, project)
    return JobPage(jobs=list(map(job_view, rows)), next_cursor=after)


@router.get("/{job_id}")
async def get_job(call: Calling, job_id: str) -> Job:
    return job_view(await look_up(call.service, shown_job, call.team, job_id))


@router.post("/{job_id}/cancel")
def cancel_job(call: Calling, job_id: str, body: JobControl) -> Job:
    """Cancels the job. A running job saves a checkpoint first."""
    wanted, version = State.CANCELLING, body.expected_version
    return job_view(transitions.request_state(call.service, call.caller, job_id, wanted, version))


@router.post("/{job_id}/stop-after-group")
def stop_after_group(call: Calling, job_id: str, body: JobControl) -> Job:
    """Ends the step, evaluates, publishes the adapter and succeeds."""
    wanted, version = State.STOPPING, body.expected_version
    return job_view(transitions.request_state(call.service, call.caller, job_id, wanted, version))


@router.post("/{job_id}/recover")
@slow
def recover_job(call: Calling, job_id: str, body: RecoveryRequest) -> Job:
    """Makes a new job, which resumes from a checkpoint of this one under new caps."""
    with fields_named(in_recovery):
        return job_view(submissions.recover(call.service, call.caller, job_id, body))


@router.get("/{job_id}/events")
def list_events(call: Calling, job_id: str, after: _After = 0, limit: _Limit = None) -> EventPage:
    rows, next_offset = _lines(call, EventRow, job_id, after, limit)
    events = [
        JobEvent(
            id=f"{job_id}:{row.sequence}",
            job_id=job_id,
            sequence=row.sequence,
            type="metric" if row.type in (TRAJECTORY, CHART_POINT) else row.type,
            phase=row.phase,
            message=row.message,
            data=row.data,
            created_at=timestamp(row.created_at),
        )
        for row in rows
    ]
    return EventPage(events=events, next_offset=next_offset)


@router.get("/{job_id}/logs")
def list_logs(call: Calling, job_id: str, after: _After = 0, limit: _Limit = None) -> LogPage:
    rows, next_offset = _lines(call, LogRow, job_id, after, limit)
    logs = [
        JobLog(
            job_id=job_id,
            sequence=row.sequence,
            level=cast(Level, row.level),
            message=row.message,
            created_at=timestamp(row.created_at),
        )
        for row in rows
    ]
    return LogPage(logs=logs, next_offset=next_offset)


@router.get("/{job_id}/outputs")
def list_outputs(call: Calling, job_id: str) -> Outputs:
    """Lists the outputs and the receipt, which appear when the job ends."""
    with call.service.database.reading() as session:
        job = owned.find(session, JobRow, call.team, job_id)
        # The two are written together. In this order, no output that the receipt lists is missed.
        receipt = session.scalar(select(JobDocumentsRow.receipt).filter_by(job_id=job.id))
        outputs = [Output.model_validate(row.output) for row in output_rows(session, job)]
    return Outputs(outputs=outputs, receipt=Receipt.model_validate(receipt) if receipt else None)


@router.get("/{job_id}/evaluations/{evaluation_id}/tasks")
def list_evaluation_tasks(
    call: Calling,
    job_id: str,
    evaluation_id: str,
    cursor: Annotated[int, Query(ge=0, lt=2**31, description="How many to skip.")] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = DEFAULT_PAGE,
) -> TaskPage:
    """Lists the generated replies of an output of the kind `evaluation`, each with its score."""
    with call.service.database.reading() as session:
        job = owned.find(session, JobRow, call.team, job_id)
        rows = output_rows(session, job)
        source = session.get_one(JobDocumentsRow, job.id).submission["source"]
    row = next((one for one in rows if one.output["id"] == evaluation_id), None)
    if not row or row.output["kind"] != "evaluation":
        raise NotFoundError.of("evaluation", evaluation_id)
    if not job.is_exportable:
        raise retention.not_exportable(job.id)
    storage = call.service.run_folder(job).storage
    try:
        evaluation = Evaluation.model_validate_json(storage.read(row.path))
    except FileNotFoundError:
        raise NotFoundError("content_deleted", "The replies are no longer stored.") from None
    if not (replies := evaluation.replies):
        fix = say("This evaluation has only a loss. Submit with {--samples} to score replies.")
        raise NotFoundError("tasks_not_found", fix)
    if cursor >= len(replies):
        message = f"cursor is {cursor:,}, past the {len(replies):,} tasks. Give a nextCursor."
        raise RequestError("invalid_request", message, "cursor")

    wanted = replies[cursor : cursor + limit]
    sizes = accumulate(len(one.model_dump_json().encode()) for one in wanted)
    end = cursor + max(1, sum(size <= _MAX_BYTES_PER_PAGE for size in sizes))
    page = TaskPage(
        job_id=job.id,
        team_id=job.team,
        evaluation=Ref.model_validate({key: row.output[key] for key in ("id", "contentHash")}),
        kind=evaluation.kind,
        policy_version=evaluation.policy_version,
        taskset=(source.get("evaluation") or source)["taskset"],
        panel_sha256=canonical_hash(list(map(_task_hash, replies))),
        offset=cursor,
        total=len(replies),
        tasks=[_task(number, replies[number], job) for number in range(cursor, end)],
        next_cursor=str(end) if end < len(replies) else None,
    )
    content = page.model_dump(exclude={"content_hash"})
    return page.model_copy(update={"content_hash": canonical_hash(content)})


def job_view(job: JobRow) -> Job:
    created_at = timestamp(job.created_at)
    queue = None
    if job.state == State.QUEUED:
        queue = QueueStatus(
            ticket_id=job.id,
            ticket_number=job.number,
            position=job.queue_position,
            enqueued_at=created_at,
            as_of=timestamp(time.time()),
        )
    done = (job.steps_done + job.rows_scored) / max(job.steps_planned + job.rows_to_score, 1)
    return Job(
        id=job.id,
        team_id=job.team,
        kind=job.kind,
        execution_mode="qualification" if job.qualify_groups else None,
        model_project_id=job.project_id,
        portable_project_id=job.portable_project_id,
        source_project_revision=job.project_revision,
        submission_hash=job.content_hash,
        state=State(job.state),
        queue=queue,
        recovery=Recovery.model_validate(job.recovery) if job.recovery else None,
        phase=job.phase,
        version=job.version,
        progress=1 if job.state == State.SUCCEEDED else done,
        rollout_progress=_progress(job),
        accrued_spend_usd=dollars(job.spent),
        terminal_reason=job.terminal_reason,
        created_at=created_at,
        updated_at=timestamp(job.updated_at),
        completed_at=None if job.completed_at is None else timestamp(job.completed_at),
    )


def _progress(job: JobRow) -> StepProgress:
    skipped = min(job.steps_skipped, job.steps_done)  # a retry may have gone back
    qualified = job.qualify_groups * (job.state == State.SUCCEEDED)
    return StepProgress(
        groups_completed=job.steps_done or job.rows_scored or qualified,
        groups_target=job.qualify_groups or job.rows_to_score or job.steps_planned,
        optimizer_updates_applied=job.steps_done - skipped,
        optimizer_updates_skipped=skipped,
    )


def output_rows(session: Session, job: JobRow) -> list[OutputRow]:
    query = select(OutputRow).filter_by(job_id=job.id).order_by(OutputRow.position)
    return list(session.scalars(query))


def _lines(
    call: Call, table: type[_Line], job_id: str, after: int, limit: int | None
) -> tuple[list[_Line], int | None]:
    """Returns a page of the job's events or log lines, and the next page's offset."""
    with call.service.database.reading() as session:
        job = owned.find(session, JobRow, call.team, job_id)
        query = select(table).where(table.job_id == job.id, table.sequence >= after)
        rows = list(session.scalars(query.order_by(table.sequence).limit(limit)))
    return rows, after + len(rows) if len(rows) == limit else None


def _task(number: int, reply: ScoredReply, job: JobRow) -> TaskResult:
    context = {"expected": reply.expected, "passed": reply.passed}
    context |= reply.model_dump(include={"reward"})
    return TaskResult(
        task_id=f"held-out-{number + 1}",
        task_sha256=_task_hash(reply),
        result_sha256=canonical_hash(reply.model_dump()),
        input=TaskInput(instruction=reply.prompt, context=context),
        output=reply.output,
        output_sha256=canonical_hash(reply.output),
        score=reply.score,
        evidence=Evidence(id=job.id),
    )


def _task_hash(reply: ScoredReply) -> str:
    return canonical_hash([reply.prompt, reply.expected])
