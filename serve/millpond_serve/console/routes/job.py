"""One job: its page, its files, and what can be done to it."""

from collections.abc import Mapping

from fastapi import APIRouter
from starlette.responses import PlainTextResponse, Response

from millpond_platform.admission import recovery
from millpond_platform.common.errors import ConflictError, InputError
from millpond_platform.results.job import State
from millpond_platform.results.scoreboard import Entry, scoreboard
from millpond_platform.scheduler import retention, transitions
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.spec.recovery import MAX_SECONDS
from millpond_platform.store import owned
from millpond_platform.store.owned import shown_job
from millpond_platform.store.tables import JobRow
from millpond_serve.api.native import detail_view, download_listed_file, download_output
from millpond_serve.api.openpond.jobs import list_logs, output_rows
from millpond_serve.console import reading, recovery_form, rerun
from millpond_serve.console.forms import Posted, texts
from millpond_serve.console.outcome import outcome_of
from millpond_serve.console.prompts import split_prompts
from millpond_serve.console.rendering import Refusal, redirect, render
from millpond_serve.console.rollouts import ShownRollout, read_step
from millpond_serve.web.routing import HOME, Call, Calling

router = APIRouter(prefix=HOME + "/jobs/{job_id}")
router.add_api_route("/outputs/{name}", download_output)
router.add_api_route("/outputs/{name}/{file}", download_listed_file)

_MAX_REPLIES = 100


def redirect_to_job(job_id: str) -> Response:
    return redirect(f"{HOME}/jobs/{job_id}")


@router.get("")
@router.get("/recover")
def show_job(call: Calling, job_id: str) -> Response:
    """Shows the job. A form that was sent after its sign-in ended is refilled from the query."""
    return _page(call, job_id, None, call.request.query_params)


@router.get("/cancel")
@router.get("/stop")
def return_to_job(call: Calling, job_id: str) -> Response:
    return redirect_to_job(shown_job(call.service.database, call.team, job_id).id)


@router.get("/log")
def show_whole_log(call: Calling, job_id: str) -> Response:
    page = list_logs(call, job_id)
    return PlainTextResponse("".join(f"{one.created_at}  {one.message}\n" for one in page.logs))


@router.post("/cancel")
def cancel_job(call: Calling, job_id: str) -> Response:
    return _request_state(call, job_id, State.CANCELLING)


@router.post("/stop")
def stop_job(call: Calling, job_id: str) -> Response:
    return _request_state(call, job_id, State.STOPPING)


@router.post("/recover")
async def recover_job(call: Calling, job_id: str, form: Posted) -> Response:
    return await call.slowly(_recover, call, job_id, texts(form))


def _request_state(call: Call, job_id: str, state: State) -> Response:
    try:
        transitions.request_state(call.service, call.caller, job_id, state)
    except ConflictError as error:
        return _page(call, job_id, Refusal.of(error), {})
    return redirect_to_job(job_id)


def _recover(call: Call, job_id: str, typed: Mapping[str, str]) -> Response:
    try:
        return redirect_to_job(recovery_form.recover(call, job_id, typed).id)
    except InputError as error:
        return _page(call, job_id, Refusal.of_form(error, typed), typed)


def _page(call: Call, job_id: str, refusal: Refusal | None, typed: Mapping[str, str]) -> Response:
    with call.service.database.reading() as session:
        job = owned.find(session, JobRow, call.team, job_id)
        run, data = reading.read_run(session, job), reading.read_data(session, job)
        lines = reading.read_last_lines(session, job)
        detail = detail_view(session, job)
        stored = reading.read_stored(call.service, job, output_rows(session, job))
        recoveries = recovery.recoveries_of(session, job) if run.has_ended else []
        can_run_again = rerun.can_run_again(job, JobDocuments.read(session, job.id).spec)
        qualification = stored.result.qualification if stored.result else None
        again = rerun.form_of(session, job) if qualification and can_run_again else None
    choices = None
    if run.has_ended and stored.checkpoints and not recovery.why_nothing_to_train(job):
        choices = recovery_form.price_choices(call, job, stored.checkpoints)
    outcome = outcome_of(run, detail.remarks, stored)
    if again and qualification and qualification.can_learn:
        again = again.changed(replyTokens=str(qualification.reply_tokens))
    has_rollouts = run.plan.samples and not job.rows_to_score
    chosen = read_step(call.service, job, typed.get("step", "")) if has_rollouts else None
    scoring = stored.result and stored.result.scoring
    pinned = f"?step={chosen.step}" if chosen and chosen.is_pinned else ""
    samples = stored.result.samples[:_MAX_REPLIES] if stored.result else ()
    opening, prompts = split_prompts([sample.prompt for sample in samples])
    return render(
        call.request,
        "job.html",
        refusal,
        address=f"{HOME}/jobs/{job.id}{pinned}",
        chosen=chosen,
        board=scoring and scoreboard([Entry(scoring.subject, scoring)]),
        qualified=qualification and ShownRollout.of(qualification.rollout, job.method),
        job=job,
        run=run,
        data=data,
        detail=detail,
        stored=stored,
        lines=lines,
        outcome=outcome,
        again=again,
        can_run_again=can_run_again,
        samples=samples,
        opening=opening,
        prompts=prompts,
        deletion_time=retention.deletion_time(job),
        recoveries=[one for one in recoveries if one.deleted_at is None],
        recoveries_made=len(recoveries),
        choices=choices,
        max_recovery_seconds=MAX_SECONDS,
        typed=typed,
    )
