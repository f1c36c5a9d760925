"""One job: its page, its files, and what can be done to it."""

import time
import uuid
from collections.abc import Mapping

from fastapi import APIRouter
from starlette.responses import PlainTextResponse, Response

from millpond_platform.contracts.job import State
from millpond_platform.contracts.recovery import MOST_SECONDS, RecoveryRequest
from millpond_platform.contracts.wire import parse
from millpond_platform.errors import ConflictError, InputError
from millpond_platform.jobs import control, recovery, views
from millpond_platform.store import owned
from millpond_platform.store.jobs import shown_job
from millpond_platform.store.tables import JobRow
from millpond_serve.console.forms import Posted, cap, texts
from millpond_serve.console.reading import Charts, read_last_lines, read_run, read_stored
from millpond_serve.console.rendering import Refusal, render, see
from millpond_serve.console.session import HOME
from millpond_serve.routes.own import download_output
from millpond_serve.routing import Call, Calling

router = APIRouter(prefix=HOME + "/jobs/{job_id}")
router.add_api_route("/outputs/{name}", download_output)


def see_job(job_id: str) -> Response:
    return see(f"{HOME}/jobs/{job_id}")


@router.get("")
def show_job(call: Calling, job_id: str) -> Response:
    return _page(call, job_id, None, {})


@router.get("/log")
def show_whole_log(call: Calling, job_id: str) -> Response:
    with call.service.database.reading() as session:
        page = views.log_page(session, owned.find(session, JobRow, call.team, job_id), 0, None)
    return PlainTextResponse("".join(f"{one.created_at}  {one.message}\n" for one in page.logs))


@router.post("/cancel")
def cancel_job(call: Calling, job_id: str) -> Response:
    return _ask(call, job_id, State.CANCELLING)


@router.post("/stop")
def stop_job(call: Calling, job_id: str) -> Response:
    return _ask(call, job_id, State.STOPPING)


@router.post("/recover")
async def recover_job(call: Calling, job_id: str, form: Posted) -> Response:
    return await call.slowly(lambda _: _recover(call, job_id, texts(form)))


def _ask(call: Call, job_id: str, wish: State) -> Response:
    while True:  # a job changes its state only so many times
        version = shown_job(call.service.database, call.team, job_id).version
        try:
            return see_job(control.ask(call.service, call.caller, job_id, wish, version).id)
        except ConflictError as error:
            if error.code != "stale_version":
                return _page(call, job_id, Refusal.of(error), {})


def _recover(call: Call, job_id: str, typed: Mapping[str, str]) -> Response:
    try:
        asked = {
            "expectedVersion": shown_job(call.service.database, call.team, job_id).version,
            "checkpointId": typed.get("checkpointId"),
            "idempotencyKey": typed.get("once"),
            "maximumSpendUsd": cap(typed),
            "maximumWallSeconds": MOST_SECONDS,
        }
        heir = recovery.recover(call.service, call.caller, job_id, parse(RecoveryRequest, asked))
    except InputError as error:
        return _page(call, job_id, Refusal.of(error), typed)
    return see_job(heir.id)


def _page(call: Call, job_id: str, refusal: Refusal | None, typed: Mapping[str, str]) -> Response:
    with call.service.database.reading() as session:
        job = owned.find(session, JobRow, call.team, job_id)
        run, lines = read_run(session, job), read_last_lines(session, job)
        detail = views.detail_view(session, job, time.time())
        stored = read_stored(call.service, job, views.output_rows(session, job))
    return render(
        call.request,
        "job.html",
        refusal,
        job=job,
        run=run,
        detail=detail,
        stored=stored,
        lines=lines,
        charts=Charts.of([run]),
        can_train_on=run.has_ended and not recovery.why_nothing_to_train(job),
        most_recovery_seconds=MOST_SECONDS,
        once=uuid.uuid4(),  # the idempotency key, so that a form sent twice makes one job
        typed=typed,
    )
