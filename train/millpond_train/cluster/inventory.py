"""Reads what a Ray cluster can offer: by its cluster file, else its labels, else its GPUs."""

import logging
import os
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.exceptions import RayError

from millpond_platform.common.errors import ClusterError
from millpond_platform.pricing.cluster_file import (
    ClusterFile,
    Labels,
    read_cluster_file,
    read_labels,
)
from millpond_platform.pricing.offerings import (
    OFFERING_LABEL,
    UNLABELLED,
    Inventory,
    Node,
    Offering,
    Pool,
    gpu_type_of,
    image_digest,
    local_inventory,
    shares_of,
)
from millpond_platform.runs.folder import NODE_LABEL
from millpond_platform.spec.execution import Hardware
from millpond_platform.system.settings import Settings
from millpond_train.cluster.gpu_driver import UnusableGpuError, gpu_fault
from millpond_train.cluster.stock import Stock

_SECONDS_TO_PROBE = 300
_SECONDS_TO_ANSWER = 5
_SECONDS_TO_ANSWER_AT_FIRST = 60
# For a task that takes no GPU, since jobs may hold them all, and yet must see them.
_SEEING_GPUS = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
_RayNode = dict[str, Any]


class InventoryReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._file = read_cluster_file(settings.cluster) if settings.cluster else None
        self._stock = Stock(self._file, settings.stock_out_seconds) if self._file else None
        self._hardware: dict[str, Hardware] = {}
        self._asked: dict[str, Any] = {}
        self._nodes: dict[str, Node] = {}
        self._fixed: dict[str, tuple[Offering, ...]] = {}
        self._logged: set[str] = set()
        self._gpu_faults: dict[str, UnusableGpuError] = {}
        self._timeout = _SECONDS_TO_ANSWER_AT_FIRST

    def read(self) -> Inventory:
        known = ray.nodes()
        alive = [node for node in known if node["Alive"]]
        alive.sort(key=lambda node: (_gpus(node), node["Resources"].get("CPU", 0)), reverse=True)
        names = {node["NodeID"] for node in alive}
        self._nodes = {name: node for name, node in self._nodes.items() if name in names}
        self._gpu_faults = {name: one for name, one in self._gpu_faults.items() if name in names}
        silent = tuple(sorted(names - self._nodes.keys()))
        inventory = self._offered(known, alive)
        for fault in self._gpu_faults.values():
            self._log_once(fault)
        return inventory.model_copy(update={"silent_node_ids": silent})

    def require_a_usable_gpu(self) -> None:
        """Refuses a fixed cluster with no GPU that torch can use. Workers check launched nodes."""
        with_gpus = [node for node in ray.nodes() if node["Alive"] and _gpus(node)]
        if with_gpus and not self._file:
            self._described(with_gpus, timeout=_SECONDS_TO_ANSWER_AT_FIRST)
            if all(node["NodeID"] in self._gpu_faults for node in with_gpus):
                raise self._gpu_faults[with_gpus[0]["NodeID"]]

    def _offered(self, known: Sequence[_RayNode], alive: Sequence[_RayNode]) -> Inventory:
        labelled = [node for node in alive if _pool(node) and _gpus(node)]
        if self._file and self._stock:
            return self._autoscaled(self._file, self._stock, labelled)
        if self._fixed or any(map(_pool, known)):  # never the head, even with all GPUs down
            return self._of_fixed_machines(labelled)
        usable = [node for node in alive if _gpus(node)] or alive[:1]
        if not (nodes := self._described(usable, timeout=_SECONDS_TO_PROBE)):
            return Inventory(offerings=(), pools={}, nodes=())  # no error: jobs must still end
        hardware = self._probed(nodes[0].id, nodes[0].id)
        return local_inventory(hardware, nodes, self._settings.hourly_usd)

    def _autoscaled(self, file: ClusterFile, stock: Stock, alive: Sequence[_RayNode]) -> Inventory:
        here = ray.get_runtime_context()
        machine = self._probed(here.get_node_id(), UNLABELLED) if file.is_simulated else None
        pools = {kind.labels.offering for kind in file.node_types}
        offered = [node for node in alive if _pool(node) in pools]
        nodes = self._described(offered)
        joining = {_pool(node) for node in offered if node["NodeID"] not in self._nodes}
        failed = stock.out_of_stock(
            get_cluster_status(here.gcs_address), nodes, joining, time.time()
        )
        return Inventory(
            offerings=tuple(file.offering(kind, machine) for kind in file.node_types),
            pools={
                kind.labels.offering: Pool(
                    most_gpus=kind.most_nodes * kind.gpus,
                    is_autoscaled=True,
                    cannot_grow=not kind.most_nodes or kind.labels.offering in failed,
                )
                for kind in file.node_types
            },
            nodes=nodes,
            most_autoscaled_nodes=file.most_nodes,
        )

    def _of_fixed_machines(self, alive: Sequence[_RayNode]) -> Inventory:
        valid = [(node, labels) for node in alive if (labels := self._labels_of(node))]
        nodes = self._described([node for node, _ in valid], timeout=self._timeout)
        self._timeout = _SECONDS_TO_ANSWER
        for node, labels in reversed(valid):  # so that a pool's largest node defines it
            if node["NodeID"] not in self._nodes:
                continue
            gpus, hardware = _gpus(node), self._probed(node["NodeID"], labels.offering)
            whole = Offering(
                id=labels.offering,
                gpu_type=gpu_type_of(hardware),
                gpu_count=gpus,
                provider="fixed",
                region=labels.region or "local",
                hourly_rate=0,
                hardware=hardware,
                pool=labels.offering,
            )
            self._fixed[whole.pool] = shares_of(whole, labels.rate_per_gpu(gpus), numbered=gpus > 1)
        sizes = {pool: sum(n.gpus for n in nodes if n.pool == pool) for pool in self._fixed}
        return Inventory(
            offerings=tuple(one for shares in self._fixed.values() for one in shares),
            pools={
                pool: Pool(most_gpus=size, cannot_grow=not size) for pool, size in sizes.items()
            },
            nodes=nodes,
        )

    def _labels_of(self, node: _RayNode) -> Labels | None:
        """Returns a node's labels, or logs their fault, so that other nodes stay in service."""
        ours = {key: value for key, value in node["Labels"].items() if key.startswith("millpond")}
        try:
            return read_labels(ours, f"The node {node['NodeManagerHostname']}")
        except ClusterError as error:
            self._log_once(error)
            return None

    def _log_once(self, error: Exception) -> None:
        if str(error) not in self._logged:
            self._logged.add(str(error))
            logging.getLogger("ray.serve").error("%s It is not offered.", error)

    def _described(self, alive: Iterable[_RayNode], timeout: float = 0) -> tuple[Node, ...]:
        """Returns the nodes that have reported their image, which shows that they can run tasks."""
        wanted = {node["NodeID"]: node for node in alive}
        self._asked = {
            name: self._asked.get(name) or self._ask(wanted[name])
            for name in wanted.keys() - self._nodes.keys() - self._gpu_faults.keys()
        }
        for name, answer in list(self._asked.items()):
            if ray.wait([answer], timeout=timeout)[0]:
                del self._asked[name]
                with suppress(RayError):  # it is asked again
                    self._add(wanted[name], *ray.get(answer))
        return tuple(self._nodes[name] for name in wanted if name in self._nodes)

    def _ask(self, node: _RayNode) -> Any:
        # A launched node is being billed, and its worker is about to check its GPUs anyway.
        if self._file or not _gpus(node):
            return _on(node["NodeID"], _identify)
        return _on(node["NodeID"], _identify, True, runtime_env=_SEEING_GPUS)

    def _add(
        self, node: _RayNode, instance: str, digest: str, fault: UnusableGpuError | None
    ) -> None:
        if fault:
            self._gpu_faults[node["NodeID"]] = fault
            return
        now = time.time() if self._file else 0  # a machine that is always up bills no boot
        self._nodes[node["NodeID"]] = Node(
            id=node["NodeID"],
            instance_id=instance,
            image_digest=(self._file and self._file.image_digest) or digest,
            pool=_pool(node),
            gpus=_gpus(node),
            launched_at=self._stock.launched_at(_pool(node), now) if self._stock else now,
            arrived_at=now,
        )

    def _probed(self, node: str, key: str) -> Hardware:
        if key not in self._hardware:
            task = _on(node, _probe, runtime_env=_SEEING_GPUS)
            self._hardware[key] = ray.get(task, timeout=_SECONDS_TO_PROBE)
        return self._hardware[key]


def _pool(node: _RayNode) -> str:
    return str(node["Labels"].get(OFFERING_LABEL, UNLABELLED))


def _gpus(node: _RayNode) -> int:
    return int(node["Resources"].get("GPU", 0))


def _on(node: str, work: Any, *arguments: object, **options: Any) -> Any:
    remote = ray.remote(num_cpus=0, max_calls=1, label_selector={NODE_LABEL: node}, **options)
    return remote(work).remote(*arguments)


def _identify(check_gpus: bool = False) -> tuple[str, str, UnusableGpuError | None]:
    instance = os.environ.get("RAY_CLOUD_INSTANCE_ID") or socket.gethostname()
    return instance, image_digest(Settings.read()), gpu_fault() if check_gpus else None


def _probe() -> Hardware:
    from millpond_train.cluster.hardware import probe  # torch stays out of the caller

    return probe()
