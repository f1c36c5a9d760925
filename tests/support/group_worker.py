"""Runs worker groups as Ray Train would, and notes what each attempt leaves in the process."""

import gc
import json
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from peft.tuners.lora import LoraLayer
from transformers import Gemma2Model

from millpond_platform.data.tokens import Tokens
from millpond_platform.runs.worker_group import Assignment, GroupFolder
from millpond_platform.system.storage import Storage
from millpond_train.engine import engine
from millpond_train.model import loaded_model
from millpond_train.worker import entry, memory

BALLAST_BYTES = 256 << 20
OF_A_JOB = (LoraLayer, torch.optim.Optimizer, Tokens, Gemma2Model)  # which is a teacher


def load_base(*arguments, _load_base=loaded_model.load_base, **options):
    found["loads"] += 1
    return _load_base(*arguments, **options)


def drop_wrong_paths(*arguments, _probe=engine.drop_wrong_paths, **options):
    found["probes"] += 1
    return _probe(*arguments, **options)


def give_back(device, _give_back=memory.give_back):
    np.ones(BALLAST_BYTES, np.uint8)  # as if the attempt had been a large one
    before = memory.peak_bytes(device)
    _give_back(device)
    found["peakDrops"].append(before - memory.peak_bytes(device))
    left = {type(one).__name__ for one in gc.get_objects() if issubclass(type(one), OF_A_JOB)}
    found["left"].append(sorted(left))
    if len(found["left"]) == len(folders):
        group.dismiss()


loaded_model.load_base, memory.give_back = load_base, give_back
engine.drop_wrong_paths = drop_wrong_paths
dist.init_process_group("gloo", timeout=timedelta(seconds=120))
outcomes = []
for folders, attempt in json.loads(sys.argv[1]):
    group = GroupFolder(Storage.at(f"{folders[0]}-group"))
    found = {"loads": 0, "probes": 0, "left": [], "peakDrops": []}
    for turn, folder in enumerate(folders[1:], 2):
        group.assign(turn, Assignment(job=Path(folder).name, attempt=attempt))
    dist.barrier()
    config = {"folder": folders[0], "attempt": attempt, "group": group.storage.location}
    entry.train(config, lambda metrics: None)
    outcomes.append(found)
if dist.get_rank() == 0:
    Path(sys.argv[2]).write_text(json.dumps(outcomes))
dist.destroy_process_group()
