"""The operator's list of every team's jobs."""

from fastapi import APIRouter
from starlette.responses import Response

from millpond_platform.scheduler import all_teams
from millpond_serve.console.rendering import redirect, render
from millpond_serve.console.routes.job_list import PAGE_SIZE
from millpond_serve.web.routing import HOME, OperatorCalling

_PAGE = f"{HOME}/all-jobs"

router = APIRouter(prefix=_PAGE)


@router.get("")
def list_jobs(
    call: OperatorCalling, unfinished: bool = False, after: str | None = None
) -> Response:
    with call.service.database.reading() as session:
        jobs, older = all_teams.page_of_jobs(
            session, None, PAGE_SIZE, after, only_unfinished=unfinished
        )
    return render(call.request, "all_jobs.html", jobs=jobs, older=older, unfinished=unfinished)


@router.post("/{job_id}/cancel")
def cancel_job(call: OperatorCalling, job_id: str) -> Response:
    all_teams.cancel(call.service, call.caller, job_id)
    return redirect(_PAGE)


@router.get("/{job_id}/cancel")
def return_to_list() -> Response:  # after signing in again
    return redirect(_PAGE)
