"""What Ray Train runs on each worker. The driver imports this too, so it stays light."""

import gc
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from millpond_platform.errors import OutOfMemoryError, StorageError


def train(config: dict[str, Any]) -> None:
    placed_at = time.monotonic()
    # Collecting garbage in the middle of these imports only slows them down.
    gc.disable()
    import torch
    import torch.distributed as dist

    from millpond_platform.runs.events import EventWriter, Placed
    from millpond_platform.runs.folder import RunFolder

    folder = RunFolder(config["folder"])
    execution = folder.run().execution
    writer = EventWriter(folder.storage, config["attempt"], silent=dist.get_rank() != 0)
    writer.emit(Placed())
    os.environ["DS_ACCELERATOR"] = execution.device
    with hidden("mlflow"):  # DeepSpeed's autotuner would import it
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


@contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """As if not installed, for libraries that spend seconds importing whatever they find."""
    names = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
