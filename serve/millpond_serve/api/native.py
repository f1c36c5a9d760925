"""/v1/millpond: Millpond's own routes, for what the other APIs have no room for."""

from typing import Annotated, cast

from fastapi import Query
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.responses import Response

from millpond_platform.common.errors import NotFoundError
from millpond_platform.common.hashes import canonical_json
from millpond_platform.common.units import cost, dollars
from millpond_platform.planning.work import Work
from millpond_platform.pricing.caps import JobCaps
from millpond_platform.pricing.forecast import Forecast, seconds_by_phase
from millpond_platform.pricing.records import OTHER
from millpond_platform.pricing.time_left import Progress
from millpond_platform.pricing.timing import TimingRecord
from millpond_platform.results.data_report import DataCheck
from millpond_platform.results.job import State
from millpond_platform.scheduler import retention
from millpond_platform.scheduler.finishing import NOT_CHARGED, TIME_SPENT, TOO_LATE
from millpond_platform.scheduler.lifecycle import billed_seconds
from millpond_platform.scheduler.outputs import RECEIPT_PATH, listed_file
from millpond_platform.scheduler.redaction import without_graders
from millpond_platform.scheduler.summaries import read_summaries
from millpond_platform.spec.methods import MethodName
from millpond_platform.spec.recipe import Parameterization
from millpond_platform.store import owned
from millpond_platform.store.job_names import named_job
from millpond_platform.store.owned import shown_page
from millpond_platform.store.tables import (
    AttemptRow,
    EventRow,
    JobDocumentsRow,
    JobRow,
    OutputRow,
    TimingRow,
)
from millpond_platform.wire.native import (
    Draft,
    Identity,
    JobDetail,
    NamedJob,
    NamedJobPage,
    PhaseSeconds,
    Quote,
    QuoteRequest,
    SubmittedJob,
)
from millpond_platform.wire.openpond.submission import Submission
from millpond_serve.api import drafts
from millpond_serve.api.fields import draft_fields
from millpond_serve.api.openpond import estimates
from millpond_serve.api.openpond.jobs import DEFAULT_PAGE, PageSize, job_view, output_rows
from millpond_serve.web.routing import BYTES, Calling, Router, download, slow

router = Router(prefix="/v1/millpond", tags=["Millpond's own"])

_Shown = Annotated[int, Query(ge=0, le=1_000, description="How many rows to show as tokenized.")]
_MIN_SECONDS_SHOWN = 0.001


@router.post("/jobs")
@slow
def submit_job(call: Calling, body: Draft) -> SubmittedJob:
    """Checks the uploads, and queues the job. The same key and request give the same job."""
    with draft_fields(body):
        job = drafts.submit_draft(call.service, call.caller, body)
    query = select(EventRow.message).filter_by(
        job_id=job.id, type="note", created_at=job.created_at
    )
    with call.service.database.reading() as session:
        notes = filter(None, session.scalars(query.order_by(EventRow.sequence)))
        return SubmittedJob(job=job_view(job), notes=list(notes))


@router.post("/quotes")
@slow
def quote(call: Calling, body: QuoteRequest) -> Quote:
    """Returns the estimate, with token counts and every offering's time and cost."""
    if not isinstance(request := body.root, Draft):
        return estimates.quote(call.service, call.caller, request)
    with draft_fields(request):
        return drafts.quote_draft(call.service, call.caller, request)


@router.post("/checks")
@slow
def check_data(call: Calling, body: Draft, show: _Shown = 0) -> DataCheck:
    """Reports on the uploads as `millpond check` does. Bad rows are listed, not refused."""
    with draft_fields(body):
        return drafts.check_draft(call.service, call.team, body, show)


@router.post("/submissions")
@slow
def build_submission(call: Calling, body: Draft) -> Submission:
    """Checks the uploads, and returns a submission that POST /v1/training/jobs takes as it is."""
    with draft_fields(body):
        return drafts.validate_draft(call.service, call.team, body)[1]


@router.get("/identity")
def get_identity(call: Calling) -> Identity:
    return Identity(team_id=call.team, user_id=call.caller.user)


@router.get("/jobs")
def list_named_jobs(
    call: Calling, cursor: str | None = None, limit: PageSize = DEFAULT_PAGE
) -> NamedJobPage:
    """Lists the team's jobs with their names and owners, newest first."""
    rows, after = shown_page(call.service.database, call.team, limit, cursor)
    with call.service.database.reading() as session:
        return NamedJobPage(jobs=summarized(session, rows), next_cursor=after)


@router.get("/job-lookup")
def look_up_job(call: Calling, name: str) -> NamedJob:
    """Returns the team's only job with this name, or whose id starts so. Several are refused."""
    with call.service.database.reading() as session:
        return named_view(named_job(session, call.team, name, "name"))


@router.get("/jobs/{job_id}")
def get_job_detail(call: Calling, job_id: str) -> JobDetail:
    """Returns a job with its name, owner and submission, and its estimated and actual times."""
    with call.service.database.reading() as session:
        return detail_view(session, owned.find(session, JobRow, call.team, job_id))


@router.get("/jobs/{job_id}/outputs/{name}", **BYTES)
def download_output(call: Calling, job_id: str, name: str) -> Response:
    """Sends the output that an `artifactRef` names. The bytes hash to its `contentHash`."""
    with call.service.database.reading() as session:
        job, row = _permitted_output(session, call.team, job_id, name)
        documents = session.get_one(JobDocumentsRow, job.id)
    if row.path == RECEIPT_PATH:
        return Response(canonical_json(documents.receipt), media_type="application/octet-stream")
    filename = row.output["metadata"]["filename"]
    return download(call.service.run_folder(job).storage, row.path, filename)


@router.get("/jobs/{job_id}/outputs/{name}/{file}", **BYTES)
def download_listed_file(call: Calling, job_id: str, name: str, file: str) -> Response:
    """Sends a file of a whole model or a sharded checkpoint. The output itself has its hash."""
    with call.service.database.reading() as session:
        job, row = _permitted_output(session, call.team, job_id, name)
    storage = call.service.run_folder(job).storage
    return download(storage, listed_file(storage, row, file), file)


def _permitted_output(
    session: Session, team: str, job_id: str, name: str
) -> tuple[JobRow, OutputRow]:
    job = owned.find(session, JobRow, team, job_id)
    rows = output_rows(session, job)
    row = next((row for row in rows if row.output["artifactRef"].endswith(f"/{name}")), None)
    if row is None:
        raise NotFoundError.of("output", f"{job_id}:{name}")
    if row.path != RECEIPT_PATH and not job.is_exportable:
        raise retention.not_exportable(job.id)
    return job, row


def named_view(job: JobRow) -> NamedJob:
    return NamedJob(
        name=job.name,
        user_id=job.user,
        job=job_view(job),
        method=cast(MethodName, job.method),
        parameterization=cast(Parameterization, job.parameterization),
        is_evaluation=bool(job.rows_to_score),
    )


def summarized(session: Session, jobs: list[JobRow]) -> list[NamedJob]:
    """Returns the jobs with their names, models and losses."""
    summaries = read_summaries(session, jobs)
    return [named_view(job).model_copy(update=summaries[job.id]._asdict()) for job in jobs]


def detail_view(session: Session, job: JobRow) -> JobDetail:
    documents = session.get_one(JobDocumentsRow, job.id)
    attempts = list(session.scalars(select(AttemptRow).filter_by(job_id=job.id)))
    expected, billed = job.expected_seconds, billed_seconds(attempts)
    has_ended = State(job.state).is_terminal
    final = _final_events(session, job) if has_ended else {}
    actual = _actual_seconds(session, job, final, billed) if has_ended else {}
    forecast = Forecast.model_validate(documents.forecast)
    estimated: dict[str, float | None] = {
        one.phase: one.seconds.expected if one.seconds else None for one in forecast.phases
    }
    recipe = documents.planned["recipe"]
    if not job.is_exportable:  # a bundle's graders hold the rows that their fixtures name
        recipe = without_graders(recipe, "millpond")
    return JobDetail(
        **dict(summarized(session, [job])[0]),
        submission=documents.submission,
        recipe=recipe,
        training_rows=documents.planned["plan"]["train"]["rows"],
        sources=documents.planned["plan"].get("sources", ()),
        estimated_seconds=expected,
        estimated_usd=None if expected is None else dollars(cost(job.hourly_rate, expected)),
        billed_seconds=billed,
        cap_usd=dollars(job.spend_cap),
        sweep_id=job.sweep_id,
        seconds_left=_seconds_left(job, documents, forecast, attempts),
        phases=[
            PhaseSeconds(
                phase=phase,
                estimated=estimated.get(phase, 0),
                actual=actual.get(phase, 0) if actual else None,
            )
            for phase in estimated | actual
        ],
        waived_usd=final[NOT_CHARGED].data["waivedUsd"] if NOT_CHARGED in final else 0,
        remarks=[final[kind].message or "" for kind in (TOO_LATE, NOT_CHARGED) if kind in final],
        is_model_deleted=job.model_deleted_at is not None,
    )


def _seconds_left(
    job: JobRow, documents: JobDocumentsRow, forecast: Forecast, attempts: list[AttemptRow]
) -> float | None:
    """Returns the time that a running job still needs, or that its caps allow if that is less."""
    if job.state != State.RUNNING or not attempts:
        return None
    progress = Progress.model_validate(max(attempts, key=lambda one: one.number).progress or {})
    work = Work.model_validate(documents.planned["work"][job.offering_id])
    if (needed := progress.seconds_left(work, forecast, job.steps_planned)) is None:
        return None
    allowed = JobCaps(job.spend_cap, job.wall_seconds, job.hourly_rate).seconds
    return min(needed, max(allowed - billed_seconds(attempts), 0))


def _final_events(session: Session, job: JobRow) -> dict[str, EventRow]:
    """Returns the events that were written when the job ended, by kind."""
    kinds = EventRow.type.in_([TOO_LATE, NOT_CHARGED, TIME_SPENT])
    rows = session.scalars(select(EventRow).where(EventRow.job_id == job.id, kinds))
    return {row.type: row for row in rows}


def _actual_seconds(
    session: Session, job: JobRow, final: dict[str, EventRow], billed: float
) -> dict[str, float]:
    seconds: dict[str, float] = {}
    if TIME_SPENT in final:
        seconds.update(final[TIME_SPENT].data)
    elif timing := session.get(TimingRow, job.id):  # stored before there was such an event
        seconds.update(seconds_by_phase(TimingRecord.model_validate(timing.record)).items())
    rest = billed - sum(seconds.values())
    return seconds | {OTHER: rest} if rest > _MIN_SECONDS_SHOWN else seconds
