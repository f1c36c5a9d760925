"""/v1/millpond/usage: what was spent in a period, as JSON or for a spreadsheet."""

from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from millpond_platform.results.usage import Period, Usage
from millpond_platform.scheduler.usage import usage
from millpond_serve.web.routing import Calling, Router

router = Router(prefix="/v1/millpond", tags=["Millpond's own"])

_Moment = Annotated[str | None, Query(description="ISO 8601, and in UTC unless it has a zone.")]
_CSV = "text/csv"


@router.get("/usage")
def get_usage(call: Calling, since: _Moment = None, until: _Moment = None) -> Usage:
    """Returns the team's spend by user and job, from `since` to just before `until`.

    An operator's key gets every team's, and the time that no cap covers.
    """
    team, period = None if call.caller.is_operator else call.team, Period.of(since, until)
    with call.service.database.reading() as session:
        return usage(session, team, period)


@router.get("/usage.csv", response_class=Response, responses={200: {"content": {_CSV: {}}}})
def get_usage_as_csv(call: Calling, since: _Moment = None, until: _Moment = None) -> Response:
    """Returns the same, with a row for each job and for each uncovered cost."""
    headers = {
        "Content-Disposition": "attachment; filename=usage.csv",
        "X-Content-Type-Options": "nosniff",
    }
    return Response(get_usage(call, since, until).to_csv(), headers=headers, media_type=_CSV)
