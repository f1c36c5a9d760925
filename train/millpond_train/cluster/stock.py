"""Follows the autoscaler's launches: when each pool's began, and which pools are out of stock."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from millpond_platform.pricing.cluster_file import ClusterFile
from millpond_platform.pricing.offerings import Node

if TYPE_CHECKING:
    from ray.autoscaler.v2.schema import ClusterStatus

_BOOTS_UNTIL_OVERDUE = 2


class Stock:
    def __init__(self, file: ClusterFile, stock_out_seconds: float) -> None:
        self._pools = {kind.name: kind.labels.offering for kind in file.node_types}
        self._boots = {kind.labels.offering: kind.labels.boot_seconds for kind in file.node_types}
        self._is_kubernetes, self._stock_out_seconds = file.is_kubernetes, stock_out_seconds
        self._launching_since: dict[str, float] = {}
        self._failed_at: dict[str, float] = {}

    def launched_at(self, pool: str, now: float) -> float:
        """Returns the time from which a node that has just arrived is billed."""
        since = self._launching_since.get(pool, now)
        # Ray cannot tell a pod that boots from one that waits for a machine, which costs nothing.
        return max(since, now - self._boots[pool]) if self._is_kubernetes else since

    def out_of_stock(
        self, status: "ClusterStatus", nodes: Sequence[Node], joining: set[str], now: float
    ) -> set[str]:
        """Takes in the autoscaler's status. `joining` are the pools with a node that is new."""
        # On Kubernetes, a launch fails whenever another pod happens to be on its way out.
        for launch in [] if self._is_kubernetes else status.failed_launches:
            pool, at = self._pools.get(launch.ray_node_type_name), launch.failed_ts_s or 0
            if pool and at > self._failed_at.get(pool, 0):
                self._failed_at[pool] = at
                self._launching_since.pop(pool, None)
        # Only an instance that the cloud has granted shows that the stock is back.
        granted = {
            self._pools.get(one.ray_node_type_name) for one in status.pending_nodes
        } | joining
        asked = {self._pools.get(one.ray_node_type_name) for one in status.pending_launches}
        self._launching_since = {
            pool: self._launching_since.get(pool, now) for pool in granted | asked if pool
        }
        if self._is_kubernetes:  # which grants every pod, and lets it wait for ever
            self._fail_overdue_pods(nodes, joining, now)
        return {
            pool
            for pool, at in self._failed_at.items()
            if now - at < self._stock_out_seconds
            and pool not in (joining if self._is_kubernetes else granted)
            and not any(node.pool == pool and self._proven_at(node) > at for node in nodes)
        }

    def _fail_overdue_pods(self, nodes: Sequence[Node], joining: set[str], now: float) -> None:
        for pool, since in self._launching_since.items():
            waited = now - max([since, *(node.arrived_at for node in nodes if node.pool == pool)])
            if pool not in joining and waited > _BOOTS_UNTIL_OVERDUE * self._boots[pool]:
                self._failed_at[pool] = now

    def _proven_at(self, node: Node) -> float:
        """Returns the last time at which the node shows that its pool had stock."""
        return node.arrived_at if self._is_kubernetes else node.launched_at
