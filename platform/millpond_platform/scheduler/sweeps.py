"""Keeps the jobs of a sweep under its cap, and stops or cancels them together.

The bills of a sweep's finished jobs and the caps of the others never add up to more than its cap.
Money moves only in the transaction that ends a job, from that job to those that go on. So no cap
ever falls, and the team's balance holds what the sweep may still spend without knowing of sweeps.
"""

import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.common.errors import ConflictError, NotFoundError
from millpond_platform.common.units import dollars, usd
from millpond_platform.pricing.forecast import Forecast
from millpond_platform.pricing.shares import Need, shared_out
from millpond_platform.results.job import State
from millpond_platform.scheduler import transitions
from millpond_platform.scheduler.queue import UNFINISHED
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.sweep import SWEEP_ID_START
from millpond_platform.store.journal import Journal
from millpond_platform.store.keys import Caller
from millpond_platform.store.lease import read_lease
from millpond_platform.store.tables import JobDocumentsRow, JobRow, SweepRow

CAP_RAISED = "cap_raised"  # a kind of event


def find_sweep(session: Session, team: str, name: str) -> SweepRow:
    """Returns the team's sweep whose id is `name`, or starts with it."""
    query = select(SweepRow).where(SweepRow.team == team, SweepRow.id.startswith(name))
    found = list(session.scalars(query.limit(5))) if SWEEP_ID_START.fullmatch(name) else []
    if len(found) > 1:
        message = f"{name} may be {' or '.join(one.id for one in found)}. Give more of the id."
        raise ConflictError("ambiguous_sweep", message)
    if not found:
        raise NotFoundError.of("sweep", name)
    return found[0]


def jobs_of(session: Session, sweep_id: str) -> list[JobRow]:
    query = select(JobRow).filter_by(sweep_id=sweep_id).order_by(JobRow.number)
    return list(session.scalars(query))


def pass_on_leftover(journal: Journal) -> None:
    """Gives what a finished job has left of its cap to the others in its sweep."""
    session, job = journal.session, journal.job
    if not job.sweep_id or not (left := job.spend_cap - job.spent):
        return
    if not (others := _going_on(session, job.sweep_id)):
        return
    held = [other.spend_cap for other in others]
    caps = shared_out(left, [_need_of(session, other) for other in others], held)
    for other, cap in zip(others, caps, strict=True):
        if more := cap - other.spend_cap:
            other.spend_cap = cap
            message = f"{job.id} left it {usd(dollars(more))}, so its cap is {usd(dollars(cap))}."
            data = {"fromJobId": job.id, "capUsd": dollars(cap)}
            Journal(session, other, journal.now).add_event(CAP_RAISED, message, data)


def request_state(service: Service, caller: Caller, sweep_id: str, wanted: State) -> None:
    """Asks every job to stop or to cancel. A stop cancels those that have not started."""
    with service.database.writing() as session:
        read_lease(session, lock=True)  # as the reconciler does before it locks several jobs
        for job in _going_on(session, sweep_id):
            can_stop = (job.node_id or job.steps_done) and not job.rows_to_score
            own = wanted if can_stop else State.CANCELLING
            if job.state != own:
                transitions.ask(Journal(session, job, time.time()), caller, own)


def _going_on(session: Session, sweep_id: str) -> list[JobRow]:
    """Locks the jobs that have neither ended nor been cancelled."""
    states = [state for state in UNFINISHED if state is not State.CANCELLING]
    query = select(JobRow).where(JobRow.sweep_id == sweep_id, JobRow.state.in_(states))
    return list(session.scalars(query.order_by(JobRow.number).with_for_update()))


def _need_of(session: Session, job: JobRow) -> Need:
    stored = session.scalar(select(JobDocumentsRow.forecast).filter_by(job_id=job.id))
    return Need.of(job.hourly_rate, Forecast.model_validate(stored))
