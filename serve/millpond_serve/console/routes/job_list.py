"""The team's jobs, and several of them on one chart."""

from fastapi import APIRouter
from starlette.responses import Response

from millpond_platform.contracts.job import State
from millpond_platform.errors import RequestError
from millpond_platform.store import owned
from millpond_platform.store.tables import JobRow
from millpond_serve.console.chart import MOST_RUNS
from millpond_serve.console.reading import Charts, read_run
from millpond_serve.console.rendering import render
from millpond_serve.console.session import HOME
from millpond_serve.routing import Calling

router = APIRouter(prefix=HOME)

PAGE_SIZE = 25


@router.get("")
def list_jobs(call: Calling, after: str | None = None) -> Response:
    with call.service.database.reading() as session:
        paging = owned.Paging(PAGE_SIZE, after, "after")
        jobs, older = owned.page(session, JobRow, call.team, paging)
    is_busy = not all(State(job.state).is_terminal for job in jobs)
    shown = {"jobs": jobs, "after": after, "older": older, "is_busy": is_busy}
    return render(call.request, "job_list.html", None, most_runs=MOST_RUNS, **shown)


@router.get("/compare")
def compare_jobs(call: Calling) -> Response:
    names = dict.fromkeys(call.request.query_params.getlist("job"))
    if not 1 <= len(names) <= MOST_RUNS:
        message = f"A chart takes 1 to {MOST_RUNS} jobs. Go back to the list, and tick them there."
        raise RequestError("invalid_request", message, "job")
    with call.service.database.reading() as session:
        runs = [read_run(session, owned.find(session, JobRow, call.team, name)) for name in names]
    is_fair = len({run.plan.held_out.sha256 for run in runs}) == 1
    return render(call.request, "compare.html", runs=runs, charts=Charts.of(runs), is_fair=is_fair)
