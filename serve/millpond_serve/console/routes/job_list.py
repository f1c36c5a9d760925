"""The team's jobs, and the page that ranks several of them and draws them on one chart."""

from fastapi import APIRouter
from starlette.responses import Response

from millpond_platform.common.errors import InputError, RequestError
from millpond_platform.results.comparability import how_to_get_same_rows
from millpond_platform.results.comparison import (
    RANKED_BY,
    ComparedRun,
    compare,
    epochs_trained,
    has_figures,
    unranked,
)
from millpond_platform.results.job import State
from millpond_platform.results.scoreboard import entries_of, scoreboard
from millpond_platform.results.scores import METRICS
from millpond_platform.spec.settings import settings_in
from millpond_platform.store import owned
from millpond_platform.store.tables import JobRow
from millpond_platform.wire.sweeps import SweepDetail
from millpond_serve.api.native import summarized
from millpond_serve.console.chart import MAX_RUNS
from millpond_serve.console.reading import Run, read_result, read_run
from millpond_serve.console.rendering import render
from millpond_serve.web.routing import HOME, Call, Calling

router = APIRouter(prefix=HOME)

PAGE_SIZE = 25


@router.get("")
def list_jobs(call: Calling, after: str | None = None) -> Response:
    with call.service.database.reading() as session:
        paging = owned.Paging(PAGE_SIZE, after, "after")
        jobs, older = owned.page(session, JobRow, call.team, paging)
        named = summarized(session, jobs)
    is_busy = not all(State(job.state).is_terminal for job in jobs)
    shown = {"jobs": jobs, "after": after, "older": older, "is_busy": is_busy, "named": named}
    return render(call.request, "job_list.html", None, max_runs=MAX_RUNS, **shown)


@router.get("/compare")
def compare_jobs(call: Calling, by: str = "") -> Response:
    names = dict.fromkeys(call.request.query_params.getlist("job"))
    if not 1 <= len(names) <= MAX_RUNS:
        message = f"Compare 1 to {MAX_RUNS} jobs. Go back to the list, and tick them there."
        raise RequestError("invalid_request", message, "job")
    return ranking_page(call, list(names), by)


def ranking_page(
    call: Call, names: list[str], by: str, sweep: SweepDetail | None = None
) -> Response:
    metric = next((one for one in RANKED_BY if one == by), None)
    if by and not metric:
        message = f"Jobs cannot be ranked by {by!r:.80}. Choose from: {', '.join(RANKED_BY)}."
        raise RequestError("invalid_request", message, "by")
    with call.service.database.reading() as session:
        runs = [read_run(session, owned.find(session, JobRow, call.team, name)) for name in names]
    compared = [_compared(call, run) for run in runs]
    if all(run.job.rows_to_score for run in runs):
        board = scoreboard(entries_of(compared))
        return render(call.request, "evaluations.html", runs=runs, sweep=sweep, board=board)
    comparison = why_unranked = None
    if any(one.result and has_figures(one.result) for one in compared):
        try:
            comparison = compare(compared, metric)
        except InputError as error:
            why_unranked = error.message
    standings = comparison.runs if comparison else unranked(compared)
    by_id = {run.job.id: run for run in runs}
    has_loss = not all(run.plan.is_graded for run in runs)
    return render(
        call.request,
        "compare.html",
        names=names,
        sweep=sweep,
        max_runs=MAX_RUNS,
        asked=metric,
        by=comparison.by if comparison else metric or ("loss" if has_loss else "reward"),
        runs=[by_id[one.name] for one in standings],  # the best first
        standings=standings,
        comparison=comparison,
        why_unranked=why_unranked,
        settings=list(dict.fromkeys(key for one in standings for key in one.settings)),
        metrics=[name for name in METRICS if any(name in one.scores for one in standings)],
        has_loss=has_loss,
        has_accuracy=any(run.has_accuracy for run in runs),
        has_reward=any(run.is_graded for run in runs),
        is_one_method=bool(comparison and comparison.by == "reward")
        or len({run.plan.method for run in runs}) == 1,
        how_to_be_fair=how_to_get_same_rows(sweep.jobs[0].point) if sweep else None,
        is_fair=len({run.plan.held_out.rows_sha256 for run in runs}) == 1,
    )


def _compared(call: Call, run: Run) -> ComparedRun:
    result = read_result(call.service, run.job)
    settings = settings_in(run.planned.recipe.model_dump(mode="json"))
    epochs = epochs_trained(run.plan.schedule, result, run.job.steps_done)
    return ComparedRun(run.job.id, run.job.state, result, settings, epochs=epochs)
