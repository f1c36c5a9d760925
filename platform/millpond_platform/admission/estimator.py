"""Estimates a plan on each offering, from the team's past jobs and the queue as it stands."""

import sys
import time
from collections.abc import Iterable

from sqlalchemy import Text, select, type_coerce
from sqlalchemy.orm import Session

from millpond_platform.common.units import microdollars
from millpond_platform.planning.work import PlannedJob
from millpond_platform.pricing.caps import SECONDS_FIELD, WALL_TIME_FIELD, JobCaps
from millpond_platform.pricing.forecast import forecast
from millpond_platform.pricing.offerings import Node, Offering
from millpond_platform.pricing.options import Option, ranked, wait_for
from millpond_platform.pricing.replies import reply_length
from millpond_platform.pricing.span import Span
from millpond_platform.pricing.timing import TimingRecord, is_same_kind
from millpond_platform.scheduler.queue import UNFINISHED, Occupancy, QueueEntry, read_queue
from millpond_platform.scheduler.service import Service, read_inventory
from millpond_platform.spec.job import JobSpec
from millpond_platform.store.keys import Caller
from millpond_platform.store.lease import read_lease
from millpond_platform.store.tables import JobRow, TimingRow

_LATEST_RUNS = 20  # of the job's own kind, and as many of others
_RUNS_SEARCHED = 100
_MIN_SHARE_LEFT = 0.05  # of a job that is running late


class Estimator:
    def __init__(
        self, service: Service, caller: Caller, planned: PlannedJob, node: Node | None = None
    ) -> None:
        """Takes the `node` that the job is pinned to, if any. That node already has the model."""
        self._service, self._team, self._planned, self._node = service, caller.team, planned, node
        is_remote = planned.is_on_hub or bool(planned.plan.base_job)
        self._at_hand = {
            "student": not is_remote or bool(node) or planned.has_weights(),
            "teacher": planned.teacher_has_weights(),  # which no node keeps loaded
        }
        self.must_download = not all(self._at_hand.values())
        self.records: dict[str, list[TimingRecord]] = {}
        self.needs_launch: dict[str, bool] = {}
        self._options: dict[str, Option] = {}
        mine = QueueEntry(sys.maxsize, "", caller.team, caller.user, 1, "")
        with service.database.reading() as session:
            queue = read_queue(session, joining=mine)
            self._occupancy = Occupancy(read_inventory(session), queue.running)
            self._seconds_left = _seconds_left(session)
            self._past_replies = _past_replies(session, caller.team, planned)
        self._ahead = queue.running + queue.order[: queue.order.index(mine)]

    def ranked(self, offerings: Iterable[Offering], spec: JobSpec) -> list[Option]:
        """Ranks the options that do best under the caps, preferring those that are in stock."""
        options = ranked(map(self.option, offerings), spec.hardware.ranked_by)

        def shortfall(option: Option) -> int:
            return caps_of(spec, self._planned, option).shortfall(option.forecast)

        def sort_key(option: Option) -> tuple[bool, float]:
            """Ranks by steps bought, so that a higher cap never buys fewer on a dearer GPU."""
            seconds = caps_of(spec, self._planned, option).seconds
            share = option.forecast.share_of_steps_in(seconds) if shortfall(option) else 1
            return not option.is_in_stock, -share

        can_start_now = [one for one in options if one.is_in_stock and shortfall(one) < 2]
        least = min(map(shortfall, can_start_now or options))
        return sorted((option for option in options if shortfall(option) <= least), key=sort_key)

    def option(self, offering: Offering) -> Option:
        if offering.id not in self._options:
            records = self.records[offering.id] = self._history(offering)
            is_cold = not self._node and not self._occupancy.has_warm_node(offering)
            self.needs_launch[offering.id] = is_cold and offering.boot_seconds > 0
            rate = self._service.settings.download_bytes_a_second if self.must_download else None
            work, boot = self._planned.work[offering.id], offering.boot_seconds * is_cold
            if work.teacher_parameters:
                work = work.with_at_hand(**self._at_hand)
            if replies := reply_length(work, self._past_replies):
                work = work.with_replies_of(replies.tokens)
            expected = forecast(work, offering.hardware.rates, records, rate, boot, replies)
            is_in_stock = bool(self._node) or not self._occupancy.is_out_of_stock(offering)
            wait = self._wait(offering) if is_in_stock else None
            self._options[offering.id] = Option(offering, work, expected, wait, is_in_stock)
        return self._options[offering.id]

    def _history(self, offering: Offering) -> list[TimingRecord]:
        query = select(TimingRow.record).filter_by(cohort=offering.cohort)
        if not self._service.settings.shared_calibration:
            query = query.filter_by(team=self._team)
        latest = query.order_by(TimingRow.created_at.desc()).limit(_RUNS_SEARCHED)
        with self._service.database.reading() as session:
            records = list(map(TimingRecord.model_validate, session.scalars(latest)))
        work = self._planned.work[offering.id]
        alike = [one for one in records if is_same_kind(work, one.work)]
        others = [one for one in records if not is_same_kind(work, one.work)]
        return alike[:_LATEST_RUNS] + others[:_LATEST_RUNS]

    def _wait(self, offering: Offering) -> Span | None:
        occupancy, node, left = self._occupancy, self._node, self._seconds_left
        if left is None:
            return None
        ahead = [
            (entry.gpus, left[entry.id])
            for entry in self._ahead
            if entry.id in left
            and (entry.node == node.id if node else occupancy.pool_of(entry) == offering.pool)
        ]
        gpus = node.gpus if node else occupancy.inventory.pools[offering.pool].most_gpus
        return wait_for(offering.gpu_count, gpus, ahead)


def caps_of(spec: JobSpec, planned: PlannedJob, option: Option) -> JobCaps:
    """Returns the job's caps on an option. The recipe's time limit counts if it is the shorter."""
    limits = planned.recipe.resource_limits.on(option.offering.gpu_count)
    seconds = min(spec.caps.max_seconds, limits.wall_time_ms / 1000)
    field = WALL_TIME_FIELD if seconds < spec.caps.max_seconds else SECONDS_FIELD
    return JobCaps(microdollars(spec.caps.max_usd), seconds, option.offering.hourly_rate, field)


def _past_replies(session: Session, team: str, planned: PlannedJob) -> list[TimingRecord]:
    """Returns the last job on this model and data, on any hardware, and never another team's."""
    rollouts = next((work.rollouts for work in planned.work.values()), None)
    if not rollouts:
        return []
    is_alike = type_coerce(TimingRow.record, Text).contains(rollouts.subject)
    query = select(TimingRow.record).filter_by(team=team).where(is_alike)
    latest = query.order_by(TimingRow.created_at.desc()).limit(1)
    return [*map(TimingRecord.model_validate, session.scalars(latest))]


def _seconds_left(session: Session) -> dict[str, Span] | None:
    """Returns the time left for each unfinished job, or None if no reconciler is running."""
    lease, now = read_lease(session), time.time()
    if not lease or lease.expires_at < now:
        return None
    columns = (JobRow.id, JobRow.admitted_at, JobRow.expected_seconds, JobRow.expected_spread)
    query = select(*columns, JobRow.spend_cap, JobRow.wall_seconds, JobRow.hourly_rate)
    left = {}
    for job in session.execute(query.where(JobRow.state.in_(UNFINISHED))):
        allowed = JobCaps(job.spend_cap, job.wall_seconds, job.hourly_rate).seconds
        used, spread = now - (job.admitted_at or now), job.expected_spread
        whole = Span(1, 1 / spread, spread).times(job.expected_seconds or allowed)
        capped = (min(seconds, allowed) for seconds in whole)
        left[job.id] = Span(*(max(seconds - used, seconds * _MIN_SHARE_LEFT) for seconds in capped))
    return left
