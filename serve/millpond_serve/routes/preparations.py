"""/v1/training/preparations"""

from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import Response

from millpond_platform.contracts.preparation import (
    Preparation,
    PreparationControl,
    PreparationPage,
    PreparationRequest,
    PreparationState,
)
from millpond_platform.jobs import preparation
from millpond_platform.jobs.preparation import preparation_view
from millpond_platform.store import owned
from millpond_platform.store.tables import PreparationRow
from millpond_serve.routing import Calling, reply, takes

router = APIRouter(prefix="/v1/training/preparations", tags=["Preparations"])


@router.post("", **takes(PreparationRequest, Preparation))
async def prepare_run(call: Calling) -> Response:
    """Builds and checks a submission from a project and an upload. It spends nothing."""
    request = await call.body(PreparationRequest)
    return reply(preparation_view(await call.slowly(preparation.prepare, call.caller, request)))


@router.get("", response_model=PreparationPage)
def list_preparations(
    call: Calling,
    project: Annotated[str | None, Query(alias="projectId")] = None,
    state: PreparationState | None = None,
    after: Annotated[str | None, Query(alias="afterId")] = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 25,
) -> Response:
    """Newest first."""
    filters = owned.matching({PreparationRow.project_id: project, PreparationRow.state: state})
    paging = owned.Paging(limit, after, "afterId")
    with call.service.database.reading() as session:
        rows, cursor = owned.page(session, PreparationRow, call.team, paging, *filters)
    items = list(map(preparation_view, rows))
    return reply(PreparationPage(team_id=call.team, items=items, next_cursor=cursor))


@router.get("/{preparation_id}", response_model=Preparation)
def get_preparation(call: Calling, preparation_id: str) -> Response:
    with call.service.database.reading() as session:
        row = owned.find(session, PreparationRow, call.team, preparation_id)
    return reply(preparation_view(row))


@router.post("/{preparation_id}/start", **takes(PreparationControl, Preparation))
async def start_preparation(call: Calling, preparation_id: str) -> Response:
    control = await call.body(PreparationControl)
    row = await call.slowly(preparation.start, call.caller, preparation_id, control)
    return reply(preparation_view(row))


@router.post("/{preparation_id}/cancel", **takes(PreparationControl, Preparation))
async def cancel_preparation(call: Calling, preparation_id: str) -> Response:
    control = await call.body(PreparationControl)
    row = await call.quickly(preparation.cancel, call.caller, preparation_id, control)
    return reply(preparation_view(row))
