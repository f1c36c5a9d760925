"""The part of `Client` that finds, follows and ends jobs, and fetches what they made."""

import re
import time
import uuid
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Self

from millpond.connection import Connection
from millpond.downloads import download_outputs
from millpond.job_requests import recovery_request
from millpond.json_values import as_json
from millpond_platform.common.errors import ConflictError, NotFoundError, ServiceError
from millpond_platform.results.result import Result
from millpond_platform.spec.job import JOB_ID
from millpond_platform.spec.recovery import MAX_SECONDS
from millpond_platform.wire.native import JobDetail, NamedJob, NamedJobPage
from millpond_platform.wire.openpond.job import EventPage, Job, JobEvent, JobLog, LogPage, Outputs

JobRef = str | Job | NamedJob  # a string is an id, the start of one, or a name

JOBS = "/v1/millpond/jobs"
_ALL_TEAMS = "/v1/millpond/operator/jobs"
_POLL_SECONDS = 1.0
_MAX_OUTAGE_SECONDS = 300  # `watch` waits this long for the service, since jobs outlive a restart
_MAX_NAME_CHARACTERS = 1_000  # more than any name has, and few enough for a URL


class JobClient:
    """Reads and controls the jobs of a team. Each method takes a job as `resolve` does."""

    def __init__(self, url: str | None, api_key: str | None, team: str | None) -> None:
        self._connection = Connection(url, api_key, team, self._reword)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def resolve(self, job_id: JobRef) -> str:
        """Returns the id of a job, given the job, its id, the start of its id, or its name.

        If several of the team's jobs match, a ConflictError lists them.
        """
        if isinstance(job_id, Job | NamedJob):
            return job_id.id if isinstance(job_id, Job) else job_id.job.id
        if not isinstance(job_id, str):
            raise TypeError(f"{job_id!r:.80} is not a job. Give a Job, or a job's id or name.")
        if JOB_ID.fullmatch(name := job_id.strip()):
            return name
        name = name[:_MAX_NAME_CHARACTERS].encode(errors="replace").decode()
        return self._connection.get(NamedJob, "/v1/millpond/job-lookup", name=name).job.id

    def job(self, job_id: JobRef) -> Job:
        return self._connection.get(Job, self._route(job_id))

    def describe(self, job_id: JobRef) -> JobDetail:
        """Returns the job with its name, owner, submission, estimate and actual times."""
        return self._connection.get(JobDetail, self._route(job_id, family="millpond"))

    def jobs(self, *, all_teams: bool = False) -> Iterator[NamedJob]:
        """Yields the team's jobs, newest first. With an operator's key, it can yield all teams'."""
        route = _ALL_TEAMS if all_teams else JOBS
        page = self._connection.get(NamedJobPage, route)
        yield from page.jobs
        while page.next_cursor:
            page = self._connection.get(NamedJobPage, route, cursor=page.next_cursor)
            yield from page.jobs

    def events(self, job_id: JobRef, after: int = 0) -> list[JobEvent]:
        return self._connection.get(EventPage, self._route(job_id, "/events"), after=after).events

    def logs(self, job_id: JobRef, after: int = 0) -> list[JobLog]:
        return self._connection.get(LogPage, self._route(job_id, "/logs"), after=after).logs

    def outputs(self, job_id: JobRef) -> Outputs:
        return self._connection.get(Outputs, self._route(job_id, "/outputs"))

    def result(self, job_id: JobRef) -> Result:
        """Returns the `result.json` of a job that has ended, with its losses and replies."""
        return self._connection.get(Result, self._route(job_id, "/outputs/result", "millpond"))

    def metrics(self, job_id: JobRef) -> bytes:
        """Returns the `metrics.jsonl` of a job that has ended."""
        route = self._route(job_id, "/outputs/metrics", "millpond")
        with self._connection.stream("GET", route) as reply:
            return reply.read()

    def watch(self, job_id: JobRef) -> Iterator[tuple[Job, list[JobLog]]]:
        """Yields the job and its new log lines, every second, until it has ended."""
        job_id = self.resolve(job_id)
        lines_seen, answered_at = 0, None
        while True:
            try:
                job = self.job(job_id)
                lines = self.logs(job_id, lines_seen)
            except ServiceError:
                if answered_at is None or time.monotonic() - answered_at > _MAX_OUTAGE_SECONDS:
                    raise
            else:
                yield job, lines
                if job.state.is_terminal:
                    return
                lines_seen, answered_at = lines_seen + len(lines), time.monotonic()
            time.sleep(_POLL_SECONDS)

    def wait(self, job_id: JobRef, timeout: float | None = None) -> Job:
        """Returns the job once it has ended, in any state. A TimeoutError leaves it running."""
        began = time.monotonic()
        for job, _ in self.watch(job_id):
            overdue = timeout is not None and time.monotonic() - began > timeout
            if overdue and not job.state.is_terminal:
                raise TimeoutError(f"{job.id} is still {job.state} after {timeout:g} seconds.")
        return job

    def cancel(self, job_id: JobRef, *, all_teams: bool = False) -> Job:
        """Ends the job now. With `all_teams`, an operator's key takes any team's job by its id."""
        if not all_teams:
            return self._control(job_id, "/cancel")
        name = job_id.strip() if isinstance(job_id, str) else self.resolve(job_id)
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise NotFoundError.of("job", name)
        return self._connection.post(NamedJob, f"{_ALL_TEAMS}/{name}/cancel").job

    def stop(self, job_id: JobRef) -> Job:
        """Ends the job after its current step, with an adapter or a model."""
        return self._control(job_id, "/stop-after-group")

    def recover(
        self,
        job_id: JobRef,
        *,
        max_usd: float,
        max_seconds: int = MAX_SECONDS,
        checkpoint: str | None = None,
        evaluation_only: bool = False,
        evaluation_gpu: str | None = None,
        idempotency_key: str | None = None,
    ) -> Job:
        """Queues a new job that resumes one that has ended.

        `checkpoint` is a checkpoint's id or "best", and by default the last one.
        """
        job_id = self.resolve(job_id)
        if checkpoint == "best" and not (checkpoint := self.result(job_id).best_checkpoint):
            message = f"{job_id} has no best checkpoint. Name none, to use the last one."
            raise ConflictError("no_checkpoint", message)
        asked: dict[str, Any] = {
            "idempotencyKey": idempotency_key or str(uuid.uuid4()),
            "maximumSpendUsd": max_usd,
            "maximumWallSeconds": max_seconds,
            **({"mode": "evaluation_only"} if evaluation_only else {}),
            **({"evaluationGpuType": evaluation_gpu} if evaluation_gpu else {}),
        }
        request = recovery_request(
            self.job(job_id), self.outputs(job_id), as_json(asked), checkpoint
        )
        return self._connection.post(Job, self._route(job_id, "/recover"), json=request)

    def download(
        self, job_id: JobRef, out: str | PathLike[str], *, weights_only: bool = False
    ) -> list[Path]:
        """Writes `adapter/` or `model/`, `metrics.jsonl` and `result.json`, and verifies them."""
        job_id = self.resolve(job_id)
        listed = self.outputs(job_id)
        if not listed.receipt:
            message = f"{job_id} has not ended. Wait for it, or end it with `millpond stop`."
            raise ConflictError("job_not_finished", message)
        if not listed.receipt.outputs:
            raise ConflictError("no_outputs", f"{job_id} ended before it ran, so it has no files.")
        return download_outputs(self._connection, listed, Path(out).expanduser(), weights_only)

    def _reword(self, message: str) -> str:
        """Returns a refusal or a note with the names that this client's user has for settings."""
        return message

    def _control(self, job_id: JobRef, action: str) -> Job:
        job_id = self.resolve(job_id)
        while True:  # a job changes its state only so many times
            body = {"expectedVersion": self.job(job_id).version}
            try:
                return self._connection.post(Job, self._route(job_id, action), json=body)
            except ConflictError as error:
                if error.code != "stale_version":
                    raise

    def _route(self, job_id: JobRef, rest: str = "", family: str = "training") -> str:
        return f"/v1/{family}/jobs/{self.resolve(job_id)}{rest}"
