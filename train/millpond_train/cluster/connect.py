"""Where a command trains: the cluster that it was submitted to, or else a private Ray."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from millpond_platform.common.errors import CapacityError, WorkersUnavailableError
from millpond_platform.common.progress import Observer
from millpond_platform.pricing.offerings import (
    UNLABELLED,
    Inventory,
    Node,
    Offering,
    local_inventory,
)
from millpond_platform.runs.folder import Placement
from millpond_platform.spec.execution import Hardware
from millpond_platform.system.settings import Settings
from millpond_train.cluster.gpu_driver import UnusableGpuError, gpu_fault, refuse_unseen_gpu
from millpond_train.cluster.private_ray import closed_environment

_SET_BY_RAY_JOBS = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_SECONDS_BEFORE_WAIT_NOTE = 15


@dataclass(frozen=True)
class Cluster:
    hardware: Hardware
    placement: Placement
    workers: int
    offering: Offering | None = None
    is_private: bool = False  # the attempt starts a Ray of its own


def find_cluster(workers: int, gpu: str | None, settings: Settings, observer: Observer) -> Cluster:
    """Finds the hardware to train on, and starts nothing yet.

    Ray must not have been imported, since it reads its settings on import.
    """
    if is_submitted():
        join_cluster(settings)
        settings = settings.model_copy(update={"cluster": settings.cluster or _launched_by()})
        if gpu or settings.cluster:
            return _offered(workers, gpu, settings)
        return _submitted_to(workers, settings.worker_wait_seconds, observer)
    _set_train_timeouts(settings)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(closed_environment())
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
    return _this_machine(workers, gpu, settings)


def _launched_by() -> Path | None:
    """Returns the cluster file that `ray up` left here, if its GPU nodes are all scaled down."""
    import ray

    file = Path.home() / "ray_bootstrap_config.yaml"
    has_gpus = file.exists() and '"GPU"' in file.read_text()
    return file if has_gpus and not ray.cluster_resources().get("GPU") else None


def is_submitted() -> bool:
    return _SET_BY_RAY_JOBS in os.environ


def join_cluster(settings: Settings) -> None:
    """Connects a Ray job to its cluster, until its attempt or its process ends."""
    _set_train_timeouts(settings)
    os.environ["RAY_TRAIN_ENABLE_STATE_TRACKING"] = "1"  # so that the dashboard can show the run
    import ray

    ray.init(logging_level=logging.ERROR, ignore_reinit_error=True)


def _set_train_timeouts(settings: Settings) -> None:
    # A run ends at the second check after its last report.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(settings.worker_wait_seconds * 2)
    os.environ["RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"] = str(settings.hang_seconds)


def workers_unavailable(
    workers: int, placement: Placement, seconds: float
) -> WorkersUnavailableError:
    wanted = f"{workers} free {placement.resource}"
    if placement.offering:
        wanted = f"a node of {placement.offering}"
    return WorkersUnavailableError(
        f"The cluster did not give {wanted} within {seconds:g} seconds. Try again when it is less "
        "busy, or raise MILLPOND_WORKER_WAIT_SECONDS."
    )


def _this_machine(workers: int, gpu: str | None, settings: Settings) -> Cluster:
    import torch

    from millpond_train.cluster.hardware import probe_in_subprocess

    if not torch.cuda.is_available():
        refuse_unseen_gpu()
    hardware = probe_in_subprocess()
    gpus = torch.cuda.device_count() if hardware.device == "cuda" else 0
    if gpu:
        node = Node(id="", instance_id="", image_digest="", pool=UNLABELLED, gpus=gpus)
        inventory = local_inventory(hardware, [node], settings.hourly_usd)
        offering = _chosen(inventory, gpu, workers, " To use a cluster, run `ray job submit`.")
        workers = offering.gpu_count
    placement = _placement("This machine", workers, gpus, hardware.cores)
    return Cluster(hardware, placement, workers, is_private=True)


def _offered(workers: int, gpu: str | None, settings: Settings) -> Cluster:
    from millpond_train.cluster.inventory import InventoryReader

    reader = InventoryReader(settings)
    reader.require_a_usable_gpu()
    offering = _chosen(reader.read(), gpu, workers)
    return Cluster(offering.hardware, offering.placement, offering.gpu_count, offering)


def _chosen(inventory: Inventory, gpu: str | None, workers: int, hint: str = "") -> Offering:
    offering = inventory.find(gpu or "")
    if offering and offering.gpu_count >= workers:
        return offering
    fault = f"There is no offering {gpu!r}" if gpu else "This cluster's GPUs scale from zero"
    if offering:
        fault = f"{gpu} has one GPU, and --workers 2 needs two"
    raise CapacityError(f"{fault}. Give --gpu one of: {inventory.listing()}.{hint}")


def _submitted_to(workers: int, wait_seconds: float, observer: Observer) -> Cluster:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    # Two workers share a node.
    gpus, cpus = (max(node.get(kind, 0) for node in nodes) for kind in ("GPU", "CPU"))
    where = "The cluster's largest node" if len(nodes) > 1 else "The cluster"
    placement = _placement(where, workers, gpus, cpus)
    on_gpu = placement.resource == "GPU"
    as_a_worker = ray.remote(num_cpus=int(not on_gpu), num_gpus=int(on_gpu), max_calls=1)
    task = as_a_worker(_probe_for_a_worker).remote(on_gpu)
    patience = min(wait_seconds, _SECONDS_BEFORE_WAIT_NOTE)
    if not ray.wait([task], timeout=patience)[0]:
        observer.note(f"Waiting up to {wait_seconds:g} seconds for a free {placement.resource}.")
        if not ray.wait([task], timeout=wait_seconds - patience)[0]:
            raise workers_unavailable(1, placement, wait_seconds)
    if isinstance(found := ray.get(task), UnusableGpuError):
        raise found
    return Cluster(found, placement, workers)


def _probe_for_a_worker(on_gpu: bool) -> Hardware | UnusableGpuError:
    from millpond_train.cluster.hardware import probe

    return (on_gpu and gpu_fault()) or probe()


def _placement(where: str, workers: int, gpus: float, cpus: float) -> Placement:
    resource: Literal["CPU", "GPU"] = "GPU" if gpus else "CPU"
    available = int(gpus or cpus)
    if workers > available:
        fix = f"Use --workers {available}, or add" if available else "Add"
        raise CapacityError(
            f"{where} has {available} {resource} to train on, and --workers {workers} needs "
            f"{workers}. {fix} a node with more."
        )
    return Placement(resource=resource)
