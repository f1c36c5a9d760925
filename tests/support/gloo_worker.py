"""Does for the train function what Ray Train would: joins a process group, and calls it."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from millpond_platform.errors import MillpondError
from millpond_train import worker

dist.init_process_group("gloo", timeout=timedelta(seconds=120))
outcomes = []
for folder, attempt in json.loads(sys.argv[1]):
    try:
        worker.train({"folder": folder, "attempt": attempt})
        outcomes.append(None)
    except MillpondError as error:
        outcomes.append([type(error).__name__, str(error)])
    dist.barrier()
if dist.get_rank() == 0:
    Path(sys.argv[2]).write_text(json.dumps(outcomes))
dist.destroy_process_group()
