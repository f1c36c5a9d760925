"""Reads a job's metrics from the service, as they come."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import cast

from millpond.job_client import JobClient
from millpond.tracking.updates import Ending, TrackedRun, Update, facts_of
from millpond_platform.common.errors import InputError
from millpond_platform.results.job import State
from millpond_platform.results.tracking import (
    HELD_OUT_ACCURACY,
    HELD_OUT_LOSS,
    HELD_OUT_REWARD,
    Point,
    points_of,
    step_values,
)
from millpond_platform.spec.settings import settings_in
from millpond_platform.wire.openpond.job import Job, JobEvent

_HELD_OUT = {
    "held_out_loss": HELD_OUT_LOSS,
    "held_out_accuracy": HELD_OUT_ACCURACY,
    "held_out_reward": HELD_OUT_REWARD,
}


class JobFeed:
    """Yields a job's events, of which a long job has only some, and at its end every step."""

    def __init__(self, client: JobClient, job_id: str) -> None:
        self._client, self.target = client, job_id
        self._run: TrackedRun | None = None
        self._events_read, self._has_ended = 0, False

    def updates(self, *, is_last: bool) -> Iterator[Update]:
        if self._has_ended or (job := self._client.job(self.target)).state is State.QUEUED:
            return
        if not self._run:
            detail = self._client.describe(job.id)
            self._run = TrackedRun(job.id, f"{detail.name} ({job.id})", settings_in(detail.recipe))
        events = self._client.events(job.id, self._events_read)
        points = [point for event in events if (point := _point_in(event))]
        if job.state.is_terminal:
            yield self._ending(job, self._run, points)
        elif points:
            yield Update(run=self._run, points=points)
        self._events_read, self._has_ended = self._events_read + len(events), job.state.is_terminal

    def _ending(self, job: Job, run: TrackedRun, points: list[Point]) -> Update:
        update = Update(run=run, points=points, ending=cast(Ending, job.state.value))
        with suppress(InputError):  # it never ran, or its files are gone or may not be exported
            result = self._client.result(job.id)
            ended_at = _seconds(job.completed_at) if job.completed_at else time.time()
            every = points_of(self._client.metrics(job.id), result, ended_at)
            update.points = sorted(points + every, key=lambda point: point.step)
            update.facts = facts_of(result)
        return update


def _point_in(event: JobEvent) -> Point | None:
    data, at = event.data, _seconds(event.created_at)
    if event.type != "metric":
        return None
    if "gradientNorm" in data:
        return Point(data["step"], at, step_values(data))
    name = _HELD_OUT.get(data.get("metricId", ""))
    return Point(data["step"], at, {name: data["value"]}) if name else None


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
