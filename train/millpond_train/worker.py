"""What Ray Train runs on each worker. The controller imports this too, so it stays light."""

import gc
import os
import time
from typing import Any

import torch
import torch.distributed as dist

from millpond_platform.errors import OutOfMemoryError, StorageError


def train(config: dict[str, Any]) -> None:
    placed_at = time.monotonic()
    # Collecting garbage in the middle of these imports only slows them down.
    gc.disable()
    from millpond_platform.runs.events import EventWriter, Placed
    from millpond_platform.runs.folder import RunFolder

    folder = RunFolder(config["folder"])
    execution = folder.run().execution
    writer = EventWriter(folder.storage, config["attempt"], silent=dist.get_rank() != 0)
    writer.emit(Placed())
    os.environ["DS_ACCELERATOR"] = execution.device
    from millpond_train.loop import Attempt

    gc.freeze()
    gc.enable()
    try:
        try:
            Attempt(folder, config["attempt"], writer, placed_at).train()
        finally:
            writer.flush()
    except (torch.OutOfMemoryError, MemoryError):
        raise OutOfMemoryError.of(execution.token_budget) from None
    except OSError as error:
        raise StorageError.of(error, folder) from None
