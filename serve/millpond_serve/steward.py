"""Carries out `next_action` for one job. It may be killed between any two lines.

So whatever touches Ray or the run folder can be done twice, and each change to the job is one
transaction, which fails if the job or the lease has changed hands meanwhile.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.contracts.job import State
from millpond_platform.errors import FolderError
from millpond_platform.jobs import ledger, progress
from millpond_platform.jobs.closing import Documents, close_books
from millpond_platform.jobs.folders import Harvest, JobFolder
from millpond_platform.jobs.lifecycle import (
    STUCK,
    SUCCEEDED,
    CloseAttempt,
    Finish,
    Observation,
    RayJob,
    Step,
    allowance,
    billed_seconds,
    next_action,
)
from millpond_platform.jobs.service import Service
from millpond_platform.pricing.money import dollars
from millpond_platform.pricing.offerings import Offering, Stock
from millpond_platform.runs.events import EventReader, Stepped, Timed
from millpond_platform.store.journal import Journal, StaleJobError, shortened
from millpond_platform.store.lease import Lease, LeaseLostError
from millpond_platform.store.tables import AttemptRow, JobDocumentsRow, JobRow

_log = logging.getLogger("ray.serve")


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
        self._trouble: str | None = None
        self._is_out_of_patience = False
        self._folder = JobFolder(service, job)
        with service.database.reading() as session:
            self._attempts = self._read_attempts(session)

    def advance(self, offering: Offering | None, *, has_turn: bool) -> None:
        """One job's trouble holds up no other, and itself only for so long."""
        self._trouble = None if offering else f"Waiting for the offering {self._job.offering_id}"
        self._try(offering, has_turn)
        since, patience = self._job.troubled_since, self._service.settings.worker_wait_seconds
        # Only a trouble that is still there counts, however long the service has been down.
        if self._trouble and since is not None and self._clock() - since > patience:
            self._is_out_of_patience = True
            self._try(offering, has_turn)
        if (self._trouble is None) != (self._job.troubled_since is None):
            self._note_trouble()

    def _try(self, offering: Offering | None, has_turn: bool) -> None:
        if State(self._job.state).is_terminal:
            return
        try:
            self._act(offering, has_turn)
        except (StaleJobError, LeaseLostError):
            raise
        except Exception:
            self._log_trouble()

    def _act(self, offering: Offering | None, has_turn: bool) -> None:
        """Goes as far as it can without waiting for Ray."""
        while True:
            seen = replace(
                self._observe(),
                has_turn=has_turn,
                has_offering=offering is not None,
                is_out_of_patience=self._is_out_of_patience,
            )
            match next_action(self._job, self._attempts, seen, self._clock()):
                case Step.ADMIT if offering:
                    self._admit(offering)
                case Step.LAUNCH if offering:
                    self._launch(offering, seen.ray_session)
                case CloseAttempt() as closing:
                    self._close(closing, seen)
                case Step.SUBMIT:
                    folder, number = str(self._folder.run), self._attempts[-1].number
                    return self._cluster.submit(self._attempt_id, self._job, folder, number)
                case Step.ASK_TO_STOP:
                    return self._folder.run.tell_to_stop()
                case Step.END_RAY_JOB:
                    return self._cluster.end(self._attempt_id)
                case Finish() as finish:
                    return self._finish(finish, offering)
                case _:
                    return None

    @property
    def _attempt_id(self) -> str:
        return f"{self._job.id}-{self._attempts[-1].number}"

    def _log_trouble(self) -> None:
        if self._job.troubled_since is None:
            _log.exception("Could not advance %s. It will be tried again.", self._job.id)
        self._trouble = "Waiting for the service to get over a fault"

    def _note_trouble(self) -> None:
        with self._changing() as journal:
            job = journal.job
            if not State(job.state).is_terminal:
                job.troubled_since = journal.now if self._trouble else None
                journal.tell("note", f"{self._trouble or 'The wait is over'}.", level="warning")

    def _observe(self) -> Observation:
        """Ray is asked first: once it says that the attempt has ended, all its events are there."""
        if not self._attempts or self._attempts[-1].outcome:
            return self._cluster.observe(None)
        attempt, seen = self._attempts[-1], self._cluster.observe(self._attempt_id)
        if attempt.ray_session != seen.ray_session:
            seen = Observation(seen.ray_session)
        reader = EventReader(self._folder.run.storage, attempt.number, attempt.event_files_read)
        try:
            events = list(reader.read_new())
            if seen.ray_job is not RayJob.ACTIVE:
                seen = replace(seen, result=self._folder.result())
        except (OSError, ValueError, FolderError):  # Ray can still be told to end it
            self._log_trouble()
            events, seen = [], replace(seen, is_readable=False)
            reader.files_read = attempt.event_files_read
        with self._changing() as journal:
            attempt = self._attempts[-1]
            attempt.event_files_read = reader.files_read
            for event in events:
                progress.record(journal, attempt, event, self._folder.scrubbed)
            # What the trainer reports counts too, for the time when nobody was looking.
            alive_at = [one.ended_at or 0 for one in events if isinstance(one, Stepped | Timed)]
            held_until = min(max(alive_at, default=0), journal.now)
            if seen.ray_job is not RayJob.UNKNOWN:
                attempt.was_seen = True
                held_until = seen.ended_at if seen.is_clean and seen.ended_at else journal.now
            attempt.heartbeat_at = max(attempt.heartbeat_at, held_until)
            ledger.bill(journal.job, billed_seconds(self._attempts))
        return seen

    def _admit(self, offering: Offering) -> None:
        with self._changing() as journal:
            journal.job.admitted_at = journal.now
            hardware = f"{offering.gpu_count} x {offering.gpu_type}"
            rate = dollars(journal.job.hourly_rate)
            journal.move(
                State.ADMITTING, "Admitted", f"Admitted to {hardware} at ${rate:g} an hour."
            )
            journal.event(
                "gpu_allocation_state",
                offering.model_dump(include={"provider", "gpu_type", "gpu_count"})
                | {"availabilityId": offering.id, "hourlyCostUsd": rate},
            )

    def _launch(self, offering: Offering, ray_session: str) -> None:
        number, documents = len(self._attempts) + 1, self._documents()
        allowed = allowance(self._job)
        started_at = self._clock()
        deadline = started_at + allowed.seconds - billed_seconds(self._attempts)
        cap = documents.forecast.cap(deadline, allowed.failure())
        with self._changing():  # only while the lease and the job are still ours
            pass
        self._folder.begin_attempt(documents.planned, offering, number, cap)
        with self._changing() as journal:
            attempt = AttemptRow(
                job_id=self._job.id,
                number=number,
                ray_session=ray_session,
                started_at=started_at,
                heartbeat_at=started_at,
            )
            journal.session.add(attempt)
            self._attempts.append(attempt)
            message = f"Attempt {number} is the Ray job {self._attempt_id}."
            if journal.job.state in (State.ADMITTING, State.RUNNING):
                journal.move(State.PROVISIONING, "Starting the workers", message)
            else:
                journal.log(message)

    def _close(self, closing: CloseAttempt, seen: Observation) -> None:
        if seen.ray_job is RayJob.UNKNOWN and seen.is_readable:  # it may live on, on another Ray
            self._folder.run.interrupt(self._attempts[-1].number)
        with self._changing() as journal:
            attempt, failure = self._attempts[-1], closing.failure
            attempt.outcome = failure.code if failure else SUCCEEDED
            attempt.message = shortened(failure.message) if failure else None
            attempt.is_clean = closing.is_clean
            if failure and journal.job.state != State.CANCELLING:
                data = {"attempt": attempt.number, "code": failure.code}
                message = f"Attempt {attempt.number} ended early. {failure.message}"
                journal.tell("attempt_ended", message, data, "warning")

    def _finish(self, finish: Finish, offering: Offering | None) -> None:
        documents, job = self._documents(), self._job
        try:
            harvest = self._folder.harvest(job, documents.planned, self._attempts, finish.failure)
        except Exception:
            if not self._is_out_of_patience:
                raise
            harvest = Harvest(job.steps_done, [], None)
            finish = finish if finish.failure else Finish(State.FAILED, STUCK)
        with self._changing() as journal:
            close_books(journal, finish, documents, self._attempts, harvest, offering)

    @contextmanager
    def _changing(self) -> Iterator[Journal]:
        before = self._job, self._attempts
        try:
            with self._lease.writing() as session:
                journal = Journal.if_unchanged(session, self._job, self._clock())
                self._job, self._attempts = journal.job, self._read_attempts(session)
                yield journal
        except BaseException:
            self._job, self._attempts = before  # the rollback has voided the others
            raise

    def _read_attempts(self, session: Session) -> list[AttemptRow]:
        query = select(AttemptRow).filter_by(job_id=self._job.id).order_by(AttemptRow.number)
        return list(session.scalars(query))

    def _documents(self) -> Documents:
        with self._service.database.reading() as session:
            return Documents.of(session.get_one(JobDocumentsRow, self._job.id))
