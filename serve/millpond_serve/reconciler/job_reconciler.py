"""Carries out `next_action` for one job. It may be killed between any two lines.

So whatever touches Ray or the run folder is safe to repeat, and each change to the job is one
transaction, which fails if the job has changed or the lease was lost meanwhile.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

from millpond_platform.common.errors import FolderError
from millpond_platform.pricing.offerings import Offering, runtime_hash
from millpond_platform.results.events import Event, Stepped, Timed
from millpond_platform.results.job import State
from millpond_platform.runs.event_log import EventReader
from millpond_platform.runs.folder import Cap
from millpond_platform.runs.output_manifest import ManifestWriter
from millpond_platform.runs.worker_group import Assignment, GroupFolder, group_kind
from millpond_platform.scheduler import ledger, reuse, transitions, uncovered
from millpond_platform.scheduler.documents import Choice, JobDocuments, read_attempts, read_choices
from millpond_platform.scheduler.finishing import finish_job
from millpond_platform.scheduler.job_folder import JobFolder, JobOutputs
from millpond_platform.scheduler.lifecycle import (
    STUCK,
    SUCCEEDED,
    WARM_WORKERS_GONE,
    CloseAttempt,
    Finish,
    Limit,
    Observation,
    RayJob,
    Step,
    first_limit,
    next_action,
)
from millpond_platform.scheduler.metric_events import Sampling
from millpond_platform.scheduler.queue import queue_entry_of
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.methods import METHODS, MethodName
from millpond_platform.store.journal import Journal, StaleJobError, shortened
from millpond_platform.store.lease import Lease, LeaseLostError
from millpond_platform.store.tables import AttemptRow, JobRow
from millpond_platform.wire.openpond.catalog import capabilities
from millpond_serve.reconciler.snapshot import ClusterSnapshot, Place

_log = logging.getLogger("ray.serve")


class JobReconciler:
    def __init__(
        self,
        service: Service,
        lease: Lease,
        clock: Callable[[], float],
        manifests: ManifestWriter,
        snapshot: ClusterSnapshot,
        job: JobRow,
    ) -> None:
        self._service, self._lease, self._clock, self._manifests = service, lease, clock, manifests
        self._snapshot, self._cluster, self._job = snapshot, snapshot.cluster, job
        self._wait_limit = min(job.wall_seconds, service.settings.worker_wait_seconds)
        self._trouble: str | None = None  # what holds the job up, as its log will say
        self._awaits_manifest = False
        self._folder = JobFolder(service, job)
        with service.database.reading() as session:
            self._attempts = read_attempts(session, job.id)
            if job.sweep_id:  # a job that ended earlier in this tick may have raised its cap
                self._job = session.get_one(JobRow, job.number)

    def advance(self) -> None:
        """Takes the next actions for the job, and gives up on a fault that has lasted too long."""
        self._try(is_stuck=False)
        if not self._offering and not self._job.node_id:
            self._trouble = self._trouble or f"Waiting for the offering {self._job.offering_id}"
        # Only a trouble that is still there counts, however long the service has been down.
        if self._trouble and self._has_been_troubled_too_long():
            self._try(is_stuck=True)
        if self._awaits_manifest and not self._trouble:  # it may yet fail as the last write did
            return
        if (self._trouble is None) != (self._job.troubled_since is None):
            self._note_trouble()

    def _has_been_troubled_too_long(self) -> bool:
        since, limit = self._job.troubled_since, self._service.settings.worker_wait_seconds
        return since is not None and self._clock() - since > limit

    def _try(self, *, is_stuck: bool) -> None:
        if State(self._job.state).is_terminal:
            return
        try:
            self._act(is_stuck)
        except (StaleJobError, LeaseLostError):
            raise
        except Exception:
            self._log_trouble()

    def _act(self, is_stuck: bool) -> None:
        """Carries out actions until one has to wait for Ray."""
        snapshot, can_start = self._snapshot, self._job.id in self._snapshot.startable
        while True:
            seen = self._observe()
            offering, fallback = self._offering, self._fallback()
            seen = replace(
                seen,
                can_start=can_start,
                has_offering=offering is not None,
                is_stuck=is_stuck,
                has_lost_node=snapshot.has_lost_node(self._job),
                can_fall_back=fallback is not None,
                timed_out_after=self._wait_limit if self._has_timed_out() else None,
            )
            match next_action(self._job, self._attempts, seen, self._clock()):
                case Step.ADMIT if offering:
                    with self._changing() as journal:
                        transitions.mark_admitted(journal, offering)
                case Step.FALL_BACK if fallback:
                    with self._changing() as journal:
                        transitions.fall_back(journal, fallback)
                    can_start = False  # its turn was for other nodes
                case Step.LAUNCH if offering:
                    kind = partial(self._group_kind, offering)
                    if place := snapshot.find_place(self._job, offering, kind, self._clock()):
                        self._launch(offering, place, seen.ray_session)
                    elif not self._has_timed_out():
                        return self._show_waiting()
                case CloseAttempt() as closing:
                    self._close(closing, seen)
                case Step.SUBMIT:
                    return self._submit(self._attempts[-1])
                case Step.ASK_TO_STOP:
                    if not self._folder.run.is_stop_requested():  # GCS allows a rewrite a second
                        self._folder.run.request_stop()
                    return None
                case Step.END_RAY_JOB:
                    return self._cluster.end(self._attempts[-1].group_id)
                case Finish() as finish:
                    return self._finish(finish, offering)
                case _:
                    return self._offer_raised_cap(seen)

    @property
    def _offering(self) -> Offering | None:
        return self._snapshot.inventory.find(self._job.offering_id)

    def _group_kind(self, offering: Offering) -> str | None:
        planned = self._documents().planned
        return group_kind(self._folder.next_run(planned, offering, self._attempts))

    def _group_folder(self, attempt: AttemptRow) -> GroupFolder:
        return self._service.group_folder(self._job.team, attempt.group_id)

    def _log_trouble(self) -> None:
        if self._job.troubled_since is None:
            _log.exception("Could not advance %s. It will be tried again.", self._job.id)
        self._trouble = "Waiting for the service to recover from a fault"

    def _note_trouble(self) -> None:
        message = f"{self._trouble or 'The wait is over'}."
        with self._changing() as journal:
            if not State(journal.job.state).is_terminal:
                journal.job.troubled_since = journal.now if self._trouble else None
                journal.add_event("note", message, level="warning")

    def _observe(self) -> Observation:
        """Records the attempt's new events and its bill, and returns what Ray shows of it.

        Ray is asked first: once it says that the attempt has ended, all its events are there.
        """
        if not self._attempts or self._attempts[-1].outcome:
            return self._cluster.observe(None)
        attempt = self._attempts[-1]
        seen = self._cluster.observe(attempt.group_id)
        if attempt.ray_session != seen.ray_session:
            seen = Observation(seen.ray_session)
        reader = EventReader(self._folder.run.storage, attempt.number, attempt.event_files_read)
        is_unsent = attempt.warm_group_id is not None and not attempt.was_seen
        try:
            if released_at := self._folder.run.released_at(attempt.number):
                seen = Observation(
                    seen.ray_session, ray_job=RayJob.ENDED, ended_at=released_at, is_released=True
                )
            is_unsent = is_unsent and not self._group_folder(attempt).assignment(attempt.turn)
            if is_unsent and seen.ray_job is RayJob.ACTIVE:
                seen = Observation(seen.ray_session)
            events = list(reader.read_new())
            sampling = self._sampling(events)
            if seen.ray_job is not RayJob.ACTIVE:
                seen = replace(seen, result=self._folder.result())
            elif beat := self._last_heartbeat(attempt):
                is_frozen = self._clock() - beat > 2 * self._service.settings.hang_seconds
                seen = replace(seen, is_driver_frozen=is_frozen)
        except (OSError, ValueError, FolderError):  # Ray can still be told to end it
            self._log_trouble()
            events, sampling, seen = [], None, replace(seen, is_readable=False)
            reader.files_read = attempt.event_files_read
            if is_unsent:
                seen = Observation(seen.ray_session, is_readable=False)
        with self._changing() as journal:
            attempt = self._attempts[-1]
            attempt.event_files_read = reader.files_read
            for event in events:
                transitions.record_event(
                    journal, attempt, event, self._folder.without_paths, sampling
                )
            transitions.record_progress(attempt, events)
            # The trainer's own reports cover any time when no reconciler was running.
            alive_at = [one.ended_at or 0 for one in events if isinstance(one, Stepped | Timed)]
            held_until = min(max(alive_at, default=0), journal.now)
            attempt.was_seen |= seen.ray_job is not RayJob.UNKNOWN
            if seen.ray_job is not RayJob.UNKNOWN and not self._snapshot.has_lost_node(journal.job):
                held_until = seen.ended_at if seen.is_clean and seen.ended_at else journal.now
            attempt.heartbeat_at = max(attempt.heartbeat_at, held_until)
            if seen.is_released:  # which may be news, after the storage was away
                attempt.heartbeat_at = max(seen.ended_at or 0, attempt.started_at)
            ledger.bill(journal.job, self._attempts)
        return seen

    def _last_heartbeat(self, attempt: AttemptRow) -> float | None:
        """A warm group's driver is already running, so its first heartbeat is due at once."""
        beat = self._folder.run.last_heartbeat(attempt.number)
        return beat or (attempt.started_at if attempt.warm_group_id else None)

    def _sampling(self, events: list[Event]) -> Sampling | None:
        if not METHODS[cast(MethodName, self._job.method)].samples or not events:
            return None
        return Sampling(self._documents().planned.plan, self._folder.run.rollouts(), events)

    def _has_timed_out(self) -> bool:
        now = self._clock()
        return now - self._snapshot.waiting_since.get(self._job.id, now) > self._wait_limit

    def _fallback(self) -> Choice | None:
        """Returns the best choice that is in stock and within the caps, if the job needs one."""
        if not self._snapshot.is_out_of_stock(self._job):
            return None
        with self._service.database.reading() as session:
            choices = read_choices(session, self._job.id)
        in_stock = self._snapshot.in_stock()
        for choice in choices:
            limit = first_limit(choice.hourly_rate, self._job, self._attempts, self._clock())
            if choice.offering_id in in_stock and limit.seconds >= choice.forecast.least_seconds:
                return choice
        return None

    def _show_waiting(self) -> None:
        phase = f"Waiting for a node of {self._job.offering_id}"
        if self._snapshot.is_out_of_stock(self._job):
            phase = f"Waiting for {self._job.offering_id}, which is out of stock"
        if self._job.phase != phase:
            with self._changing() as journal:
                transitions.wait_for_node(journal, phase, self._wait_limit)

    def _launch(self, offering: Offering, place: Place, ray_session: str) -> None:
        node, group = place
        job, documents, now = self._job, self._documents(), self._clock()
        limit = first_limit(job.hourly_rate, job, self._attempts, now)
        asked_at = self._snapshot.asked_at(job, now)
        is_new = not group and node.arrived_at >= asked_at
        boot = now - max(node.launched_at, asked_at) if is_new else 0
        # A slow boot may not use up the cap: the operator pays for the rest of it.
        boot = max(0, min(boot, limit.seconds - job.least_seconds))
        attempt = AttemptRow(
            job_id=job.id,
            number=len(self._attempts) + 1,
            ray_session=ray_session,
            started_at=now - boot,
            heartbeat_at=now,
            boot_seconds=boot,
            hourly_rate=job.hourly_rate,
            worker=reuse.describe_worker(job, documents.planned.plan, offering, node),
            warm_group_id=group.id if group else None,
            turn=group.turns + 1 if group else 1,
            spend_cap=job.spend_cap,
        )
        cap = self._cap_of(attempt, limit, documents)
        with self._changing():  # raises if the lease or the job has changed meanwhile
            pass
        self._folder.begin_attempt(documents.planned, offering, node, self._attempts, cap)
        with self._changing() as journal:
            transitions.record_attempt(journal, attempt, offering)
            self._attempts.append(attempt)
        self._snapshot.release_claim(job)  # the database now reserves the node

    def _cap_of(self, attempt: AttemptRow, limit: Limit, documents: JobDocuments) -> Cap:
        cap = documents.forecast.cap(attempt.started_at + limit.seconds, limit.failure)
        return cap.model_copy(update={"may_rise": self._job.sweep_id is not None})

    def _offer_raised_cap(self, seen: Observation) -> None:
        """Tells a running attempt its later deadline, once the money for it is the job's."""
        if not self._job.sweep_id or seen.ray_job is not RayJob.ACTIVE:
            return
        job, (*earlier, attempt) = self._job, self._attempts
        if attempt.spend_cap != job.spend_cap:
            limit = first_limit(attempt.hourly_rate, job, earlier, attempt.started_at)
            cap = self._cap_of(attempt, limit, self._documents())
            self._folder.run.write_raised_cap(attempt.number, "offered", cap)
            with self._changing():
                self._attempts[-1].spend_cap = job.spend_cap

    def _submit(self, attempt: AttemptRow) -> None:
        job, group = self._job, self._group_folder(attempt)
        if attempt.warm_group_id:
            group.assign(attempt.turn, Assignment(job=job.id, attempt=attempt.number))
            with self._changing():
                self._attempts[-1].was_seen = True
            return
        folder, kernels = str(self._folder.run), self._service.kernel_cache(job.team)
        self._cluster.submit(attempt.group_id, job, folder, attempt.number, kernels, group)

    def _close(self, closing: CloseAttempt, seen: Observation) -> None:
        if seen.ray_job is RayJob.UNKNOWN and seen.is_readable:  # it may live on, on another Ray
            self._folder.run.interrupt(self._attempts[-1].number)
        kind = None
        if seen.is_released and not closing.failure:
            kind = group_kind(self._folder.run.run(self._attempts[-1].number))
        with self._changing() as journal:
            attempt, failure = self._attempts[-1], closing.failure
            if seen.is_released or attempt.warm_group_id:
                transitions.record_idle_group(journal, attempt, kind)
            if failure == WARM_WORKERS_GONE:
                attempt.heartbeat_at = attempt.started_at
                ledger.bill(journal.job, self._attempts)
            uncovered.attempt_ended(journal.session, journal.job, attempt)
            attempt.outcome = failure.code if failure else SUCCEEDED
            attempt.message = shortened(failure.message) if failure else None
            attempt.is_clean, journal.job.node_id = closing.is_clean, None
            if failure and journal.job.state != State.CANCELLING:
                data = {"attempt": attempt.number, "code": failure.code}
                message = f"Attempt {attempt.number} ended early. {failure.message}"
                journal.add_event("attempt_ended", message, data, "warning")

    def _finish(self, finish: Finish, offering: Offering | None) -> None:
        documents, job, attempts = self._documents(), self._job, self._attempts
        planned, folder = documents.planned, self._folder
        try:
            if not attempts and not job.recovery:  # it has no run folder
                job_outputs = JobOutputs(steps=0)
            elif self._manifests.poll(folder.run, planned.plan, len(attempts)):
                job_outputs = folder.job_outputs(job, planned, attempts, finish.failure)
            else:
                self._awaits_manifest = True
                return
        except Exception:
            if not self._has_been_troubled_too_long():
                raise
            job_outputs = JobOutputs(job.steps_done)
            finish = finish if finish.failure else Finish(State.FAILED, STUCK)
        self._snapshot.waiting_since.pop(job.id, None)
        capability_hash = capabilities(runtime_hash(), self._clock()).capability_hash
        with self._changing() as journal:
            finish_job(
                journal, finish, documents, self._attempts, job_outputs, offering, capability_hash
            )

    @contextmanager
    def _changing(self) -> Iterator[Journal]:
        """Opens a transaction on the job, and then records what it holds in the snapshot."""
        before = self._job, self._attempts
        try:
            with self._lease.writing() as session:
                journal = Journal.if_unchanged(session, self._job, self._clock())
                self._job, self._attempts = journal.job, read_attempts(session, self._job.id)
                yield journal
        except BaseException:
            self._job, self._attempts = before  # the rollback has expired the new rows
            raise
        if self._job.admitted_at is not None:
            self._snapshot.occupancy.add(queue_entry_of(self._job))

    def _documents(self) -> JobDocuments:
        with self._service.database.reading() as session:
            return JobDocuments.read(session, self._job.id)
