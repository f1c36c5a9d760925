"""One pass of the reconciler over the unfinished jobs. It runs only while it holds the lease."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from sqlalchemy import or_, select, update

from millpond_platform.pricing.offerings import Inventory
from millpond_platform.results.job import State
from millpond_platform.runs.output_manifest import ManifestWriter
from millpond_platform.scheduler import deletion, retention, uncovered
from millpond_platform.scheduler.erasure import Eraser
from millpond_platform.scheduler.queue import UNFINISHED, Queue, read_queue
from millpond_platform.scheduler.service import Service
from millpond_platform.store.journal import StaleJobError
from millpond_platform.store.lease import Lease, LeaseLostError
from millpond_platform.store.tables import JobRow
from millpond_platform.system.bucket import impatiently
from millpond_serve.reconciler.idle_groups import IdleGroups
from millpond_serve.reconciler.job_reconciler import JobReconciler
from millpond_serve.reconciler.snapshot import ClusterSnapshot

if TYPE_CHECKING:  # it imports Ray, which tests replace
    from millpond_serve.reconciler.ray_cluster import RayCluster


@contextmanager
def _logging_errors(action: str) -> Iterator[None]:
    try:
        yield
    except StaleJobError:
        pass
    except LeaseLostError:
        raise
    except Exception:
        logging.getLogger("ray.serve").exception("Could not %s.", action)


class Reconciler:
    def __init__(
        self,
        service: Service,
        cluster: "RayCluster",
        clock: Callable[[], float] = time.time,
        executor: Executor | None = None,
    ) -> None:
        """`executor` does the work that is too slow for a tick."""
        self._service, self._cluster, self._clock = service, cluster, clock
        # One thread, since each write holds a checkpoint in memory.
        manifests = ManifestWriter(executor or ThreadPoolExecutor(1))
        self.lease = Lease(service.database)
        self._groups = IdleGroups(service, self.lease, cluster, clock)
        self._for_job = partial(JobReconciler, service, self.lease, clock, manifests)
        self._eraser = Eraser(service, cluster.forget)
        self._waiting_since: dict[str, float] = {}

    def tick(self) -> None:
        waited_since, self._waiting_since = self._waiting_since, {}
        try:
            # An unreachable bucket delays a tick once, and by less than the lease has left.
            with suppress(LeaseLostError), impatiently():
                if self.lease.take(self._clock()):
                    self._reconcile_all(waited_since)
        finally:  # an abandoned claim would keep a node running
            self._cluster.claims.keep_only(self._waiting_since)

    def _reconcile_all(self, waited_since: dict[str, float]) -> None:
        inventory = self._cluster.inventory()
        self.lease.publish(inventory.model_dump(mode="json"))
        for group in self._groups.read():
            with _logging_errors(f"advance the worker group {group.id}"):
                self._groups.advance(group, inventory.live_node_ids)
        with _logging_errors("record the idle time"):
            self._record_idle_time(inventory)
        with self._service.database.reading() as session:
            queue = read_queue(session)
            snapshot = ClusterSnapshot(self._cluster, self._groups, inventory, queue, waited_since)
            may_change = or_(  # the rest of the queue may be long, and only waits
                JobRow.state != State.QUEUED,
                JobRow.id.in_(snapshot.startable),
                JobRow.troubled_since.is_not(None),
                JobRow.pinned_node_id.is_not(None),
                JobRow.offering_id.not_in(snapshot.in_stock()),
            )
            query = select(JobRow).where(JobRow.state.in_(UNFINISHED), may_change)
            jobs = list(session.scalars(query.order_by(JobRow.number)))
            places = select(JobRow.id, JobRow.queue_position).filter_by(state=State.QUEUED)
            shown = dict(session.execute(places).all())
        self._renumber(shown, queue)
        self._waiting_since = snapshot.waiting_since
        for job in jobs:
            if not self.lease.take(self._clock()):  # the job before may have taken a while
                return
            with _logging_errors(f"advance {job.id}"):
                self._for_job(snapshot, job).advance()
        if self.lease.take(self._clock()):
            with _logging_errors("delete expired data"):
                deletion.sweep(self._service, self._clock())
                retention.sweep(self._service, self.lease, self._clock())
        if self.lease.take(self._clock()):
            with _logging_errors("finish a deletion"):
                self._eraser.sweep(self._clock())

    def _record_idle_time(self, inventory: Inventory) -> None:
        with self._service.database.reading() as session:
            has_news = uncovered.has_news(session, inventory)
        if has_news:
            with self.lease.writing() as session:
                uncovered.observe(session, inventory, self._clock())

    def _renumber(self, shown: dict[str, int | None], queue: Queue) -> None:
        moved = [
            {"number": entry.number, "queue_position": position}
            for position, entry in enumerate(queue.order, 1)
            if shown.get(entry.id) != position
        ]
        if moved:
            with self.lease.writing() as session:
                session.execute(update(JobRow), moved)
