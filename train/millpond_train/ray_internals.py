"""Every private Ray name that Millpond uses. A test fails when one of them moves."""

import os
from contextlib import suppress
from typing import Any

import ray
from ray._common.utils import get_system_memory
from ray._private.utils import get_num_cpus
from ray.exceptions import RayError
from ray.train._internal.utils import get_address_and_port as get_address_and_port
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

_ABORT_SECONDS = 2


def usable_cores() -> int:
    """Within a container's quota and this process's affinity."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(int(get_num_cpus(override_docker_cpu_warning=True)), affinity or 1))


def usable_memory_bytes() -> int:
    return int(get_system_memory())


def join_process_group(backend: str) -> None:
    from ray.train.torch.config import _set_torch_distributed_env_vars, _setup_torch_process_group

    _set_torch_distributed_env_vars()
    rank, workers = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
    _setup_torch_process_group(backend, rank, workers, "env://")


def leave_process_group(workers: int) -> None:
    from ray.train.torch.config import _shutdown_torch

    _shutdown_torch(destroy_process_group=workers > 1)


class _PlacementGroupOnly(FixedScalingPolicy):
    """Train also asks the autoscaler for nodes directly, and that request outlives a killed run."""

    def _send_resource_request(self) -> None: ...

    def _maybe_send_resource_request(self) -> None: ...

    def _cancel_resource_request(self) -> None: ...


class AbortableTrainer(DataParallelTrainer):
    """Leaves signals to its caller, and lets another thread end the run."""

    _controller: Any = None

    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner is detached, and stays for ever if its controller dies while it starts. Ray
        # removes the placement group anyway, once the driver has gone too. The datasets' callback
        # starts a process for Ray Data, which no worker asks anything of.
        return [
            callback
            for callback in super()._create_default_callbacks()
            if not isinstance(callback, PlacementGroupCleanerCallback | DatasetsCallback)
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        arguments["scaling_policy"] = _PlacementGroupOnly(
            arguments["scaling_policy"].scaling_config
        )
        return super()._initialize_and_run_controller(**arguments)

    def _register_sigint_handler(self, controller: Any) -> None:
        self._controller = controller

    def abort(self) -> None:
        """Does nothing before `fit` has made its controller, so call it until `fit` returns."""
        if self._controller is not None:
            with suppress(RayError):
                ray.get(self._controller.abort.remote(), timeout=_ABORT_SECONDS)
            ray.kill(self._controller)
