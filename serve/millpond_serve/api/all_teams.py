"""/v1/millpond/operator/jobs: every team's jobs, without their data, logs or outputs."""

from typing import Annotated

from fastapi import Query

from millpond_platform.scheduler import all_teams
from millpond_platform.wire.native import NamedJob, NamedJobPage
from millpond_serve.api.native import named_view, summarized
from millpond_serve.api.openpond.jobs import DEFAULT_PAGE, PageSize
from millpond_serve.web.routing import OperatorCalling, Router

router = Router(prefix="/v1/millpond/operator/jobs", tags=["For the operator"])


@router.get("")
def list_jobs_of_all_teams(
    call: OperatorCalling,
    team: Annotated[str | None, Query(description="Without it, every team's.")] = None,
    unfinished: Annotated[bool, Query(description="Leave out the jobs that have ended.")] = False,
    cursor: str | None = None,
    limit: PageSize = DEFAULT_PAGE,
) -> NamedJobPage:
    """Lists the jobs of every team, newest first."""
    with call.service.database.reading() as session:
        rows, after = all_teams.page_of_jobs(
            session, team, limit, cursor, only_unfinished=unfinished
        )
        jobs = [_without_data(one, call.team) for one in summarized(session, rows)]
    return NamedJobPage(jobs=jobs, next_cursor=after)


@router.post("/{job_id}/cancel")
def cancel_job_of_any_team(call: OperatorCalling, job_id: str) -> NamedJob:
    """Cancels the job. Its log tells its team which operator did so."""
    return _without_data(named_view(all_teams.cancel(call.service, call.caller, job_id)), call.team)


def _without_data(named: NamedJob, own_team: str) -> NamedJob:
    """Cuts why another team's job ended down to its code, since the message may quote a row."""
    if named.job.team_id == own_team or not (reason := named.job.terminal_reason):
        return named
    job = named.job.model_copy(update={"terminal_reason": reason.partition(":")[0]})
    return named.model_copy(update={"job": job})
