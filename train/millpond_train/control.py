"""What the workers must agree on after each step, so that none ever waits alone."""

import time
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from millpond_platform.runs.folder import Run, RunFolder
from millpond_train import hardware

_SECONDS_BETWEEN_CHECKPOINTS = 300
_SECONDS_BETWEEN_LOOKS = 1  # for the markers, which may be in a bucket
_SECONDS_TO_PUBLISH = 2


class Verdict(IntEnum):
    """Where workers differ, the highest wins."""

    GO_ON = 0
    STOP = 1
    OUT_OF_TIME = 2
    INTERRUPTED = 3
    OVER_MEMORY = 4


class Agreement(NamedTuple):
    loss: float
    verdict: Verdict
    checkpoint_is_due: bool
    host_bytes: int  # over all workers
    device_bytes: int  # of the worker that has used most


class Control:
    def __init__(self, folder: RunFolder, attempt: int, run: Run, placed_at: float) -> None:
        self._folder, self._attempt, self._run = folder, attempt, run
        self._deadline = placed_at + run.limits.wall_time_ms / 1000
        self._looked_at = -float("inf")
        self._checkpointed_at = time.monotonic()
        self._told = Verdict.GO_ON
        self._longest_step = 0.0
        self.evaluation_seconds = 0.0
        self.checkpoint_seconds = 0.0

    def agree(self, step: int, loss_share: Tensor, step_seconds: float) -> Agreement:
        self._longest_step = max(self._longest_step, step_seconds)
        every = self._run.settings.checkpoint_every
        waited = time.monotonic() - self._checkpointed_at
        mine = [
            self._my_verdict(),
            step % every == 0 if every else waited > _SECONDS_BETWEEN_CHECKPOINTS,
            hardware.peak_host_bytes(),
            hardware.peak_device_bytes(loss_share.device),
        ]
        row = torch.cat([loss_share[None], loss_share.new_tensor(mine)])
        rows = [torch.empty_like(row) for _ in range(dist.get_world_size())]
        dist.all_gather(rows, row)
        losses, verdicts, due, host, device = torch.stack(rows).T.tolist()
        over_memory = sum(host) > self._run.limits.memory_bytes
        verdict = Verdict.OVER_MEMORY if over_memory else Verdict(int(max(verdicts)))
        if any(due):
            self._checkpointed_at = time.monotonic()
        return Agreement(sum(losses), verdict, any(due), int(sum(host)), int(max(device)))

    def _my_verdict(self) -> Verdict:
        now = time.monotonic()
        if now - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            self._looked_at = now
            if self._folder.is_interrupted(self._attempt):
                self._told = Verdict.INTERRUPTED
            elif self._folder.is_told_to_stop():
                self._told = Verdict.STOP
        # Before the next chance to stop come at most a checkpoint, a validation and a step.
        ahead = self._longest_step + 2 * (self.evaluation_seconds + self.checkpoint_seconds)
        in_time = now + 1.25 * ahead + _SECONDS_TO_PUBLISH < self._deadline
        return max(self._told, Verdict.GO_ON if in_time else Verdict.OUT_OF_TIME)
