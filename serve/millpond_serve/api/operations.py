"""Health and metrics."""

import time

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from sqlalchemy import func, select
from sqlalchemy.orm import Session
from starlette.responses import PlainTextResponse, Response

from millpond_platform.common.errors import ServiceError
from millpond_platform.common.units import dollars
from millpond_platform.results.job import State
from millpond_platform.scheduler.queue import read_queue
from millpond_platform.scheduler.service import Service, read_inventory
from millpond_platform.store.lease import read_lease
from millpond_platform.store.tables import JobRow
from millpond_serve.web.routing import Calling

router = APIRouter(tags=["Operations"])


@router.get("/healthz")
def health(request: Request) -> dict[str, str]:
    """Answers 200 while the database answers and a reconciler is at work."""
    service: Service = request.app.state.service
    with service.database.reading() as session:
        if not _is_reconciling(session):
            raise ServiceError("No reconciler is at work, so jobs wait. Try again in a moment.")
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(call: Calling) -> Response:
    """Returns Prometheus metrics for the key's team, or for all with an operator's key."""
    registry = CollectorRegistry()

    def gauge(name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"millpond_{name}", text, labels, registry=registry)

    jobs = gauge("jobs", "Jobs that have not been deleted, by state.", "team", "state")
    spend = gauge("spend_usd", "What all jobs have been billed.", "team")
    steps = gauge("steps", "Optimizer steps made by all jobs.", "team")
    waited = gauge("longest_wait_seconds", "The age of the oldest queued job.", "team")
    kept = func.count() - func.count(JobRow.deleted_at)
    sums = (kept, func.sum(JobRow.spent), func.sum(JobRow.steps_done))
    query = select(JobRow.team, JobRow.state, *sums, func.min(JobRow.created_at))
    if not call.caller.is_operator:
        query = query.filter_by(team=call.team)
    with call.service.database.reading() as session:
        groups = session.execute(query.group_by(JobRow.team, JobRow.state)).all()
        gauge("gpus", "GPUs that jobs can have.").set(read_inventory(session).gpus)
        gauge("gpus_in_use", "GPUs that jobs hold.").set(read_queue(session).gpus_in_use)
        gauge("reconciler_up", "Whether a reconciler is at work.").set(_is_reconciling(session))
    for team in {call.team, *(group.team for group in groups)}:
        for each in State:  # so that a series goes to zero, and does not vanish
            jobs.labels(team, each)
        for series in (spend, steps, waited):
            series.labels(team)
    for team, state, count, spent, steps_done, oldest in groups:
        jobs.labels(team, state).set(count)
        spend.labels(team).inc(dollars(int(spent)))
        steps.labels(team).inc(steps_done)
        if state == State.QUEUED:
            waited.labels(team).set(time.time() - oldest)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def _is_reconciling(session: Session) -> bool:
    lease = read_lease(session)
    return bool(lease and lease.stock and lease.expires_at > time.time())
