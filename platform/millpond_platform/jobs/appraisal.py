"""What a plan would take on each offering: by the team's history, and the queue as it stands."""

import sys
import time
from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.contracts.compute import AutomaticSelection
from millpond_platform.contracts.submission import Submission
from millpond_platform.jobs.lifecycle import allowance
from millpond_platform.jobs.planning import Planned
from millpond_platform.jobs.queue import UNFINISHED, Ticket, read_queue
from millpond_platform.jobs.service import Service, read_stock
from millpond_platform.pricing.calibration import Record
from millpond_platform.pricing.forecast import Span, forecast
from millpond_platform.pricing.offerings import Offering
from millpond_platform.pricing.ranking import Option, ranked, wait_for
from millpond_platform.store.keys import Caller
from millpond_platform.store.lease import read_lease
from millpond_platform.store.tables import JobRow, TimingRow

_LATEST_RUNS = 20
_LEAST_SHARE_LEFT = 0.05  # of a job that is running late


class Appraiser:
    def __init__(self, service: Service, caller: Caller, planned: Planned) -> None:
        self._service, self._caller, self._planned = service, caller, planned
        self.must_download = planned.is_on_hub and not planned.has_weights()
        self.records: dict[str, list[Record]] = {}
        self._options: dict[str, Option] = {}

    def ranked(self, offerings: Iterable[Offering], submission: Submission) -> list[Option]:
        selection = submission.selection
        objective = selection.objective if isinstance(selection, AutomaticSelection) else "balanced"
        return ranked(map(self.option, offerings), objective)

    def option(self, offering: Offering) -> Option:
        if offering.id not in self._options:
            with self._service.database.reading() as session:
                records = self.records[offering.id] = self._history(session, offering)
                wait = self._wait(session, offering)
            rate = self._service.settings.download_bytes_a_second if self.must_download else None
            work = self._planned.work[offering.id]
            foreseen = forecast(work, offering.hardware.rates, records, rate)
            self._options[offering.id] = Option(offering, work, foreseen, wait)
        return self._options[offering.id]

    def _history(self, session: Session, offering: Offering) -> list[Record]:
        query = select(TimingRow.record).filter_by(cohort=offering.cohort)
        if not self._service.settings.shared_calibration:
            query = query.filter_by(team=self._caller.team)
        latest = query.order_by(TimingRow.created_at.desc()).limit(_LATEST_RUNS)
        return list(map(Record.model_validate, session.scalars(latest)))

    def _wait(self, session: Session, offering: Offering) -> Span | None:
        lease, now = read_lease(session), time.time()
        if not lease or lease.expires_at < now:
            return None
        unfinished = select(JobRow).where(JobRow.state.in_(UNFINISHED))
        if not (jobs := {job.id: job for job in session.scalars(unfinished)}):
            return Span()
        mine = Ticket(sys.maxsize, "", self._caller.team, self._caller.user, offering.gpu_count)
        order = read_queue(session, joining=mine).order
        ahead = [job for job in jobs.values() if job.admitted_at is not None]
        ahead += [jobs[ticket.id] for ticket in order[: order.index(mine)] if ticket.id in jobs]
        left = [(job.gpu_count, _seconds_left(job, now)) for job in ahead]
        return wait_for(offering.gpu_count, read_stock(session).gpus, left)


def _seconds_left(job: JobRow, now: float) -> Span:
    allowed, used = allowance(job).seconds, now - (job.admitted_at or now)
    whole = Span(1, 1 / job.expected_spread, job.expected_spread).times(
        job.expected_seconds or allowed
    )
    capped = (min(seconds, allowed) for seconds in whole)
    return Span(*(max(seconds - used, seconds * _LEAST_SHARE_LEFT) for seconds in capped))
