"""What the workers must agree on after each step, so that none ever waits alone."""

import time
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from millpond_platform.runs.checkpoints import seconds_between_checkpoints
from millpond_platform.runs.folder import Run, RunFolder
from millpond_train import hardware

_SECONDS_BETWEEN_LOOKS = 1  # for the markers, which may be in a bucket
_SECONDS_TO_PUBLISH = 1.5
_SECONDS_OF_SLACK = 1  # so that a little jitter does not cost the last evaluation
_MARGIN = 1.25
_STEPS_REMEMBERED = 50  # so that one which had to compile is forgotten


class Verdict(IntEnum):
    """Where workers differ, the highest wins."""

    GO_ON = 0
    STOP = 1
    OUT_OF_TIME = 2
    INTERRUPTED = 3
    OVER_MEMORY = 4


class NoTimeError(Exception):
    """Raised to leave work that the run can do without."""


class Agreement(NamedTuple):
    loss: float
    verdict: Verdict
    checkpoint_is_due: bool
    host_bytes: int  # over all workers
    device_bytes: int  # of the worker that has used most


class Control:
    def __init__(
        self, folder: RunFolder, attempt: int, run: Run, placed_at: float, device: torch.device
    ) -> None:
        self._folder, self._attempt, self._run, self._device = folder, attempt, run, device
        self._deadline = placed_at + run.limits.wall_time_ms / 1000
        self._publication_seconds = _SECONDS_TO_PUBLISH
        self._next_look = -float("inf")
        self._checkpointed_at = time.monotonic()
        self._told = Verdict.GO_ON
        self._longest_step = 0.0
        self._recent_steps: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._next_step = self.evaluation_seconds = self.checkpoint_seconds = 0.0
        if cap := run.cap:
            self._deadline = min(self._deadline, time.monotonic() + cap.seconds_to_work())
            self._publication_seconds = max(_SECONDS_TO_PUBLISH, cap.publication_seconds)
            self._next_step, self.checkpoint_seconds = cap.step_seconds, cap.checkpoint_seconds
            self.evaluation_seconds = cap.evaluation_seconds

    def note_step(self, seconds: float, growth: float) -> None:
        """`growth` is the next step's tokens over this one's."""
        self._recent_steps.append(seconds)
        self._longest_step = max(self._recent_steps)
        self._next_step = max(self._longest_step, seconds * growth)

    def guard(
        self, *, before_steps: bool, expected: float = 0, alone: bool = False
    ) -> Callable[[], None]:
        """Gives a collective to call between pieces of work. It raises while there is still time
        to publish, and if the steps are yet to come, to make and save one. `alone` is for work in
        which the workers need not keep in step: each then decides for itself."""
        kept = self._next_step + 2 * self.checkpoint_seconds if before_steps else 0
        called_at = time.monotonic()
        longest_piece = min(self._longest_step / 2, self.evaluation_seconds or float("inf"))

        def check(ahead: float = 0) -> None:
            nonlocal called_at, longest_piece
            now = time.monotonic()
            called_at, longest_piece = now, max(longest_piece, now - called_at)
            is_late = not self._has_time_for(kept + max(ahead, longest_piece))
            anyone = torch.tensor(float(is_late), device=self._device)
            if not alone:
                dist.all_reduce(anyone)
            if anyone:
                raise NoTimeError

        check(expected)
        return check

    def agree(self, step: int, loss_share: Tensor) -> Agreement:
        every = self._run.settings.checkpoint_every
        waited = time.monotonic() - self._checkpointed_at
        interval = seconds_between_checkpoints(self.checkpoint_seconds)
        mine = [
            self._my_verdict(step),
            step % every == 0 if every else waited > interval,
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

    def _my_verdict(self, step: int) -> Verdict:
        now = time.monotonic()
        if now > self._next_look:
            if self._folder.is_interrupted(self._attempt) or self._folder.is_superseded(
                self._attempt
            ):
                self._told = Verdict.INTERRUPTED
            elif self._folder.is_told_to_stop():
                self._told = Verdict.STOP
            took = time.monotonic() - now
            self._next_look = now + self._folder.storage.pause_after(took, _SECONDS_BETWEEN_LOOKS)
        # Going on means a checkpoint that is due, a step, the last checkpoint and an evaluation.
        # A first step is always worth trying: without it there is nothing to keep.
        ahead = self._next_step + 2 * self.checkpoint_seconds + self.evaluation_seconds
        ahead += _SECONDS_OF_SLACK
        in_time = self._has_time_for(ahead if step else 0)
        return max(self._told, Verdict.GO_ON if in_time else Verdict.OUT_OF_TIME)

    def _has_time_for(self, seconds: float) -> bool:
        # An adapter is a third of a checkpoint, and goes to the same place.
        publication = max(self._publication_seconds, self.checkpoint_seconds)
        return time.monotonic() + _MARGIN * seconds + publication < self._deadline
