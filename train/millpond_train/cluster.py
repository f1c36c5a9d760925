"""Where a command trains: the cluster that it was submitted to, or else a private Ray."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal

from millpond_platform.errors import CapacityError, WorkersUnavailableError
from millpond_platform.observer import Observer
from millpond_platform.runs.execution import Hardware
from millpond_platform.runs.folder import Placement
from millpond_train import local

_SET_BY_RAY_JOBS = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_SECONDS_BEFORE_SAYING_SO = 15


@dataclass(frozen=True)
class PrivateRay:
    cores: int

    def running(self) -> AbstractContextManager[dict[str, str]]:
        """Gives the environment variables for the workers."""
        return local.private_ray(self.cores)


class SharedRay:
    @contextmanager
    def running(self) -> Iterator[dict[str, str]]:
        """Ray prints what it has held back as it disconnects, so that is part of the attempt."""
        import ray

        try:
            yield {}
        finally:
            ray.shutdown()


@dataclass(frozen=True)
class Cluster:
    hardware: Hardware
    placement: Placement
    ray: PrivateRay | SharedRay

    @property
    def is_private(self) -> bool:
        return isinstance(self.ray, PrivateRay)


@contextmanager
def find_cluster(workers: int, wait_seconds: float, observer: Observer) -> Iterator[Cluster]:
    """Starts nothing yet. Ray must not have been imported: it reads its settings only then."""
    if _SET_BY_RAY_JOBS in os.environ:
        with joined(wait_seconds):
            yield _submitted_to(workers, wait_seconds, observer)
        return
    _set_train_timeouts(wait_seconds)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(local.closed_environment())
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
    yield _this_machine(workers)


@contextmanager
def joined(wait_seconds: float) -> Iterator[None]:
    """Connects a Ray job to its cluster."""
    _set_train_timeouts(wait_seconds)
    os.environ["RAY_TRAIN_ENABLE_STATE_TRACKING"] = "1"  # so that the dashboard can show the run
    import ray

    ray.init(logging_level=logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


def _set_train_timeouts(wait_seconds: float) -> None:
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "1")
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(wait_seconds * 2)


def workers_unavailable(workers: int, resource: str, seconds: float) -> WorkersUnavailableError:
    return WorkersUnavailableError(
        f"The cluster did not give {workers} free {resource} within {seconds:g} seconds. Try again "
        "when it is less busy, or raise MILLPOND_WORKER_WAIT_SECONDS."
    )


def _this_machine(workers: int) -> Cluster:
    import torch

    from millpond_train.hardware import probe_apart

    hardware = probe_apart()
    gpus = torch.cuda.device_count() if hardware.device == "cuda" else 0
    placement = _placement("This machine", workers, gpus, hardware.cores)
    return Cluster(hardware, placement, PrivateRay(hardware.cores))


def _submitted_to(workers: int, wait_seconds: float, observer: Observer) -> Cluster:
    import ray

    from millpond_train.hardware import probe

    totals = ray.cluster_resources()
    placement = _placement("The cluster", workers, totals.get("GPU", 0), totals.get("CPU", 0))
    on_gpu = placement.resource == "GPU"
    task = ray.remote(num_cpus=int(not on_gpu), num_gpus=int(on_gpu), max_calls=1)(probe).remote()
    patience = min(wait_seconds, _SECONDS_BEFORE_SAYING_SO)
    if not ray.wait([task], timeout=patience)[0]:
        observer.note(f"Waiting up to {wait_seconds:g} seconds for a free {placement.resource}.")
        if not ray.wait([task], timeout=wait_seconds - patience)[0]:
            raise workers_unavailable(1, placement.resource, wait_seconds)
    return Cluster(ray.get(task), placement, SharedRay())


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
