"""Carries out `next_action` for one job. It may be killed between any two lines.

So whatever touches Ray or the run folder can be done twice, and each change to the job is one
transaction, which fails if the job or the lease has changed hands meanwhile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.contracts.job import Level, State
from millpond_platform.contracts.submission import Submission
from millpond_platform.jobs import outputs, progress
from millpond_platform.jobs.folders import JobFolder
from millpond_platform.jobs.lifecycle import (
    SUCCEEDED,
    CloseAttempt,
    Finish,
    Observation,
    RayJob,
    Step,
    billed_seconds,
    next_action,
)
from millpond_platform.jobs.planning import Planned
from millpond_platform.jobs.service import Service
from millpond_platform.pricing.money import cost, dollars
from millpond_platform.pricing.offerings import Offering, Stock
from millpond_platform.runs.events import EventReader
from millpond_platform.store.journal import Journal, shortened
from millpond_platform.store.lease import Lease
from millpond_platform.store.tables import AttemptRow, JobDocumentsRow, JobRow


class Cluster(Protocol):
    def stock(self) -> Stock: ...

    def observe(self, attempt_id: str | None) -> Observation: ...

    def submit(self, attempt_id: str, job: JobRow, folder: str, attempt: int) -> None: ...

    def end(self, attempt_id: str) -> None: ...


class Steward:
    def __init__(
        self,
        service: Service,
        cluster: Cluster,
        lease: Lease,
        clock: Callable[[], float],
        job: JobRow,
    ) -> None:
        self._service, self._cluster, self._lease, self._clock = service, cluster, lease, clock
        self._job = job
        self._folder = JobFolder(service, job)
        with service.database.reading() as session:
            self._attempts = self._read_attempts(session)

    def advance(self, offering: Offering | None, *, has_turn: bool) -> None:
        """Goes as far as it can without waiting for Ray."""
        while True:
            seen = replace(self._observe(), has_turn=has_turn, has_offering=offering is not None)
            match next_action(self._job, self._attempts, seen, self._clock()):
                case Step.ADMIT if offering:
                    self._admit(offering)
                case Step.LAUNCH if offering:
                    self._launch(offering, seen.ray_session)
                case CloseAttempt() as closing:
                    self._close(closing)
                case Step.SUBMIT:
                    folder, number = str(self._folder.run), self._attempts[-1].number
                    return self._cluster.submit(self._attempt_id, self._job, folder, number)
                case Step.ASK_TO_STOP:
                    return self._folder.run.tell_to_stop()
                case Step.END_RAY_JOB:
                    return self._cluster.end(self._attempt_id)
                case Finish() as finish:
                    return self._finish(finish)
                case _:
                    return None

    @property
    def _attempt_id(self) -> str:
        return f"{self._job.id}-{self._attempts[-1].number}"

    def _observe(self) -> Observation:
        """Ray is asked first: once it says that the attempt has ended, all its events are there."""
        if not self._attempts or self._attempts[-1].outcome:
            return self._cluster.observe(None)
        attempt, seen = self._attempts[-1], self._cluster.observe(self._attempt_id)
        if attempt.ray_session != seen.ray_session:
            seen = Observation(seen.ray_session)
        reader = EventReader(self._folder.run.storage, attempt.number, attempt.event_files_read)
        events = list(reader.read_new())
        with self._changing() as journal:
            attempt = self._attempts[-1]
            attempt.event_files_read = reader.files_read
            for event in events:
                progress.record(journal, attempt, event)
            if seen.ray_job is not RayJob.UNKNOWN:
                attempt.was_seen = True
                held_until = seen.ended_at if seen.is_clean and seen.ended_at else journal.now
                attempt.heartbeat_at = max(attempt.heartbeat_at, held_until)
                journal.job.spent = cost(journal.job.hourly_rate, billed_seconds(self._attempts))
        return (
            seen if seen.ray_job is RayJob.ACTIVE else replace(seen, result=self._folder.result())
        )

    def _admit(self, offering: Offering) -> None:
        with self._changing() as journal:
            journal.job.admitted_at, journal.job.hourly_rate = journal.now, offering.hourly_rate
            hardware = f"{offering.gpu_count} x {offering.gpu_type}"
            rate = dollars(offering.hourly_rate)
            journal.move(
                State.ADMITTING, "Admitted", f"Admitted to {hardware} at ${rate:g} an hour."
            )
            journal.event(
                "gpu_allocation_state",
                offering.model_dump(include={"provider", "gpu_type", "gpu_count"})
                | {"availabilityId": offering.id, "hourlyCostUsd": rate},
            )

    def _launch(self, offering: Offering, ray_session: str) -> None:
        number = len(self._attempts) + 1
        seconds_left = self._job.seconds_allowed - billed_seconds(self._attempts)
        self._folder.begin_attempt(self._documents()[1], offering, number, seconds_left)
        with self._changing() as journal:
            attempt = AttemptRow(
                job_id=self._job.id,
                number=number,
                ray_session=ray_session,
                started_at=journal.now,
                heartbeat_at=journal.now,
            )
            journal.session.add(attempt)
            self._attempts.append(attempt)
            message = f"Attempt {number} is the Ray job {self._attempt_id}."
            if journal.job.state in (State.ADMITTING, State.RUNNING):
                journal.move(State.PROVISIONING, "Starting the workers", message)
            else:
                journal.log(message)

    def _close(self, closing: CloseAttempt) -> None:
        with self._changing() as journal:
            attempt, failure = self._attempts[-1], closing.failure
            attempt.outcome = failure.code if failure else SUCCEEDED
            attempt.message = shortened(failure.message) if failure else None
            attempt.is_clean = closing.is_clean
            if failure and journal.job.state != State.CANCELLING:
                data = {"attempt": attempt.number, "code": failure.code}
                message = f"Attempt {attempt.number} ended early. {failure.message}"
                journal.tell("attempt_ended", message, data, "warning")

    def _finish(self, finish: Finish) -> None:
        (submission, planned), failure = self._documents(), finish.failure
        result = self._folder.close(planned, failure) if self._attempts else None
        owner = self._job.user
        artifacts = (
            list(outputs.collect(self._folder.run, planned, result, owner)) if result else []
        )
        with self._changing() as journal:
            job = journal.job
            job.steps_done = result.steps if result else 0
            if failure:
                job.terminal_reason = shortened(f"{failure.code}: {failure.message}")
            message = failure.message if failure else f"Finished after {job.steps_done:,} steps."
            level: Level = "error" if finish.state is State.FAILED else "info"
            journal.move(finish.state, finish.state.capitalize(), message, level)
            receipt, rows = outputs.seal(
                job, submission, planned, self._attempts, artifacts, journal.now
            )
            journal.session.get_one(JobDocumentsRow, job.id).receipt = receipt.model_dump()
            journal.session.add_all(rows)

    @contextmanager
    def _changing(self) -> Iterator[Journal]:
        with self._lease.writing() as session:
            journal = Journal.if_unchanged(session, self._job, self._clock())
            self._job, self._attempts = journal.job, self._read_attempts(session)
            yield journal

    def _read_attempts(self, session: Session) -> list[AttemptRow]:
        query = select(AttemptRow).filter_by(job_id=self._job.id).order_by(AttemptRow.number)
        return list(session.scalars(query))

    def _documents(self) -> tuple[Submission, Planned]:
        with self._service.database.reading() as session:
            row = session.get_one(JobDocumentsRow, self._job.id)
        return Submission.model_validate(row.submission), Planned.model_validate(row.planned)
