"""Train's own set-up for torch, done wholly on the workers.

Its `TorchConfig` would have the driver and then the controller import torch, seconds each, before
a worker could start.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError
from ray.train.backend import Backend, BackendConfig

from millpond_train import ray_internals

_SECONDS_TO_LEAVE = 30


@dataclass
class ProcessGroup(BackendConfig):
    """Names no `framework`: the controller would import torch to read its version."""

    backend: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _Workers

    @property
    def train_func_context(self) -> Any:
        return _on_own_device

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class _Workers(Backend):
    share_cuda_visible_devices = True  # NCCL must see the other worker's GPU

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        address, port = worker_group.execute_single(0, ray_internals.get_address_and_port)
        worker_group.execute(_join, backend_config.backend, address, port)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        leaving = worker_group.execute_async(ray_internals.leave_process_group, len(worker_group))
        with suppress(GetTimeoutError):
            ray.get(leaving, timeout=_SECONDS_TO_LEAVE)


def _join(backend: str, address: str, port: int) -> None:
    gc.disable()  # until the worker has imported all that it needs
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    ray_internals.join_process_group(backend)


@contextmanager
def _on_own_device() -> Iterator[None]:
    from ray.train.torch import TorchConfig

    with TorchConfig().train_func_context():
        yield
