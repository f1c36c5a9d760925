"""One sweep: the ranking of its jobs, and what can be done to all of them."""

from fastapi import APIRouter
from starlette.responses import Response

from millpond_serve.api.sweeps import cancel_sweep, get_sweep, stop_sweep
from millpond_serve.console.rendering import redirect
from millpond_serve.console.routes.job_list import ranking_page
from millpond_serve.web.routing import HOME, Calling

router = APIRouter(prefix=HOME + "/sweeps/{sweep_id}")


@router.get("")
def show_sweep(call: Calling, sweep_id: str, by: str = "") -> Response:
    sweep = get_sweep(call, sweep_id)
    return ranking_page(call, [one.job.id for one in sweep.jobs], by, sweep)


@router.get("/cancel")
@router.get("/stop")
def return_to_sweep(call: Calling, sweep_id: str) -> Response:
    return redirect(f"{HOME}/sweeps/{get_sweep(call, sweep_id).id}")


@router.post("/cancel")
def cancel(call: Calling, sweep_id: str) -> Response:
    return return_to_sweep(call, cancel_sweep(call, sweep_id).id)


@router.post("/stop")
def stop(call: Calling, sweep_id: str) -> Response:
    return return_to_sweep(call, stop_sweep(call, sweep_id).id)
