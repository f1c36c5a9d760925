"""Lets the workers agree on when to stop and when to save, so that none ever waits alone.

Under a cap the steps come first. Optional work gets only the time that the remaining steps will not
need, so a higher cap never buys fewer of them.
"""

import time
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from statistics import fmean
from typing import NamedTuple

import torch
import torch.distributed as dist

from millpond_platform.common.errors import RunInterruptedError
from millpond_platform.pricing.forecast import BUSY_SLOWDOWN, MIN_PUBLICATION_SECONDS
from millpond_platform.runs.checkpoints import seconds_between_checkpoints
from millpond_platform.runs.evaluation import validation_steps
from millpond_platform.runs.folder import Cap, Run, RunFolder
from millpond_train.worker.memory import host_bytes, peak_bytes

_SECONDS_BETWEEN_POLLS = 1  # for the markers, which may be in a bucket
_SECONDS_OF_SLACK = 1  # so that a little jitter does not cost the last evaluation
_MARGIN = 1.25
_STEPS_REMEMBERED = 50  # so that one which had to compile is forgotten
# Kept back for the held-out loss of the base model and of the last step, which may be slow.
_EVALUATIONS_RESERVED, _MAX_SHARE_RESERVED = 3, 0.1


class StopReason(IntEnum):
    """Why the workers stop. Where they differ, the highest wins."""

    NONE = 0
    STOP = 1
    OUT_OF_TIME = 2
    INTERRUPTED = 3
    OVER_MEMORY = 4


class NoTimeError(Exception):
    """Raised to abandon optional work or a rollout, for lack of time."""


class Agreement(NamedTuple):
    stop_reason: StopReason
    checkpoint_is_due: bool
    host_bytes: int  # over all workers
    device_bytes: int  # of the worker that has used most


class _Step(NamedTuple):
    seconds: float
    tokens: int


class StopPolicy:
    def __init__(
        self,
        folder: RunFolder,
        attempt: int,
        run: Run,
        placed_at: float,
        device: torch.device,
        first_step_tokens: int,
        heartbeat: Callable[[], None],
    ) -> None:
        self._folder, self._attempt, self._run, self._device = folder, attempt, run, device
        self._heartbeat = heartbeat
        self._deadline = self._time_limit = placed_at + run.limits.wall_time_ms / 1000
        self._cap = run.cap
        self._publication_seconds = MIN_PUBLICATION_SECONDS
        self._next_poll = -float("inf")
        self._checkpointed_at = time.monotonic()
        self._requested = StopReason.NONE
        self._longest_step = 0.0
        self._recent_steps: deque[_Step] = deque(maxlen=_STEPS_REMEMBERED)
        self._recent_updates: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._next_step = self.evaluation_seconds = self.checkpoint_seconds = 0.0
        if cap := run.cap:
            self._deadline = min(self._deadline, time.monotonic() + cap.seconds_to_work())
            self._publication_seconds = max(MIN_PUBLICATION_SECONDS, cap.publication_seconds)
            self._next_step, self.checkpoint_seconds = cap.step_seconds, cap.checkpoint_seconds
            self.evaluation_seconds = cap.evaluation_seconds
        self._estimated_step = _Step(BUSY_SLOWDOWN * self._next_step, first_step_tokens)
        plan, schedule = run.plan, run.plan.schedule
        self._usual_tokens = plan.train.tokens * schedule.epochs_at(schedule.steps) / schedule.steps
        self._step, self._last_step = 0, 0 if run.evaluation_only else schedule.steps
        is_choosing = run.settings.needs_validations
        self._needed_validations = validation_steps(plan, run.settings) if is_choosing else set()
        # Fixed now, and never more than a share, so that more time always leaves more for steps.
        self._reserve = min(
            _EVALUATIONS_RESERVED * self.evaluation_seconds,
            _MAX_SHARE_RESERVED * max(self._deadline - time.monotonic(), 0),
        )

    def note_step(self, seconds: float, tokens: int, next_tokens: int) -> None:
        if self._run.plan.samples:  # its replies set its time, whatever the prompts' length
            tokens = next_tokens = round(self._usual_tokens)
        self._recent_steps.append(_Step(seconds, tokens))
        self._longest_step = max(step.seconds for step in self._recent_steps)
        self._next_step = max(self._longest_step, seconds * next_tokens / tokens)

    def guard(
        self,
        *,
        before_steps: bool,
        expected: float = 0,
        is_needed: bool = False,
    ) -> Callable[[], None]:
        """Returns a collective to call between pieces of work, which raises NoTimeError when late.

        It always keeps time to publish. With `before_steps` it keeps time for all the steps left,
        or for one if the work `is_needed`.
        """
        kept = self._seconds_to_swap_weights
        if before_steps:
            kept += self._seconds_to_go_on(is_saving=True)
            kept += 0 if is_needed else self._seconds_of_steps_left()
        return self._guard(kept, expected)

    def guard_of_reference(self) -> Callable[[], None]:
        """Returns such a collective, which keeps only what the smallest accepted cap provides."""
        return self._guard(self._seconds_of_one_step, 0)

    def guard_of_rollout(self) -> Callable[[], None]:
        """Returns such a collective, which keeps the time to finish the step and to save it.

        It also raises once the run is asked to stop, since a rollout may take many minutes.
        """
        cap = self._run.cap
        update = max(self._recent_updates, default=cap.update_seconds if cap else 0)
        kept = (update + self.checkpoint_seconds) / _MARGIN
        kept += self._reserve if self._recent_steps else 0
        return self._guard(kept, 0, heeds_requests=True)

    def note_update(self, seconds: float, trained_share: float) -> None:
        """Notes what a step took after its grading. The next may have a signal in every group."""
        if trained_share:
            # Part of the time is fixed, so it is scaled up no further than the estimate.
            estimated = self._run.cap.update_seconds if self._run.cap else 0
            self._recent_updates.append(max(seconds, min(seconds / trained_share, estimated)))

    def _guard(
        self, kept: float, expected: float, *, heeds_requests: bool = False
    ) -> Callable[[], None]:
        called_at = time.monotonic()
        longest_piece = min(self._longest_step / 2, self.evaluation_seconds or float("inf"))
        longest_piece *= not self._run.plan.samples  # whose pieces are single tokens

        def check(ahead: float = 0) -> None:
            nonlocal called_at, longest_piece
            self._heartbeat()  # long work has no events of its own, and must not look like a hang
            now = time.monotonic()
            called_at, longest_piece = now, max(longest_piece, now - called_at)
            is_late = not self._has_time_for(kept + max(ahead, longest_piece))
            if self.anyone(is_late or (heeds_requests and bool(self._request()))):
                raise NoTimeError

        check(expected)
        return check

    def require_uninterrupted(self) -> None:
        """Raises on every worker once the attempt has been interrupted. This is a collective."""
        if self.anyone(self._request() is StopReason.INTERRUPTED):
            raise RunInterruptedError

    def anyone(self, condition: bool) -> bool:
        """Returns whether the condition holds on any worker. This is a collective."""
        if dist.get_world_size() == 1:  # which spares a wait for the GPU
            return condition
        count = torch.tensor(float(condition), device=self._device)
        dist.all_reduce(count)
        return bool(count)

    def agree(self, step: int) -> Agreement:
        """Decides whether to stop and whether to save after a step. This is a collective."""
        self._step, every = step, self._run.settings.checkpoint_every
        waited = time.monotonic() - self._checkpointed_at
        interval = seconds_between_checkpoints(self.checkpoint_seconds)
        is_due = step % every == 0 if every else waited > interval
        mine = [
            self._own_stop_reason(step, is_due),
            is_due,
            host_bytes(self._device),
            peak_bytes(self._device),
        ]
        row = torch.tensor(mine, dtype=torch.float64, device=self._device)
        rows = [torch.empty_like(row) for _ in range(dist.get_world_size())]
        dist.all_gather(rows, row)
        stop_reasons, due, host, device = torch.stack(rows).T.tolist()
        over_memory = sum(host) > self._run.limits.memory_bytes
        stop_reason = StopReason.OVER_MEMORY if over_memory else StopReason(int(max(stop_reasons)))
        if any(due):
            self._checkpointed_at = time.monotonic()
        return Agreement(stop_reason, any(due), int(sum(host)), int(max(device)))

    def agree_to_stop(self, step: int) -> Agreement:
        """Says why a guard has raised. This is a collective."""
        agreed = self.agree(step)
        return agreed._replace(stop_reason=agreed.stop_reason or StopReason.OUT_OF_TIME)

    def _request(self) -> StopReason:
        """Returns what the run has been asked to do, by a marker in its folder."""
        now, folder = time.monotonic(), self._folder
        if now > self._next_poll:
            if folder.is_interrupted(self._attempt) or folder.is_superseded(self._attempt):
                self._requested = StopReason.INTERRUPTED
            elif folder.is_stop_requested():
                self._requested = StopReason.STOP
            took = time.monotonic() - now
            self._next_poll = now + folder.storage.pause_after(took, _SECONDS_BETWEEN_POLLS)
        return self._requested

    def _own_stop_reason(self, step: int, is_saving: bool) -> StopReason:
        requested = self._request()
        if self._recent_steps:
            ahead = self._seconds_to_go_on(is_saving=is_saving)
        elif step:  # a resumed attempt makes a step under the smallest cap that is accepted
            ahead = self._seconds_of_one_step
        else:  # a first step is always worth trying: without it there is nothing to keep
            ahead = 0
        if self._has_time_for(ahead):
            return requested
        return max(requested, StopReason.OUT_OF_TIME)

    @property
    def _seconds_of_one_step(self) -> float:
        """Returns the time for a step and its checkpoint, to which no margin is to be added."""
        return (self._next_step + self.checkpoint_seconds) / _MARGIN

    @property
    def _seconds_to_swap_weights(self) -> float:
        """Returns the time to put an adapter back, after measuring the base model late."""
        return 0 if self._run.plan.is_full else self.checkpoint_seconds

    def _seconds_to_go_on(self, *, is_saving: bool) -> float:
        """Returns the time for a checkpoint, a step, the last checkpoint and the evaluations."""
        # A whole model's takes minutes, so time is kept for two only if one is about to be saved.
        saves = 1 + (is_saving or not self._run.plan.is_full)
        return self._next_step + saves * self.checkpoint_seconds + self._reserve + _SECONDS_OF_SLACK

    def _seconds_of_steps_left(self) -> float:
        """Returns the time for the steps left and their saves, assuming a busy machine at first."""
        left, recent = max(self._last_step - self._step, 0), list(self._recent_steps)
        timed = recent[1:] or recent or [self._estimated_step]  # the first may have had to compile
        growth = max(1, self._usual_tokens / fmean(step.tokens for step in timed))
        training = left * growth * fmean(step.seconds for step in timed)
        every = self._run.settings.checkpoint_every
        interval = seconds_between_checkpoints(self.checkpoint_seconds)
        validations = sum(step > self._step for step in self._needed_validations)
        saves = validations + (left / every if every else training / interval)
        return training + saves * self.checkpoint_seconds + validations * self.evaluation_seconds

    def _has_time_for(self, seconds: float) -> bool:
        # What is published is smaller than a checkpoint, and goes to the same place.
        publication = max(self._publication_seconds, self.checkpoint_seconds)
        needed = _MARGIN * seconds + publication
        if self._cap and time.monotonic() + needed >= self._deadline:
            self._look_for_more_time(self._cap)
        return time.monotonic() + needed < self._deadline

    def _look_for_more_time(self, known: Cap) -> None:
        if cap := self._folder.raised_cap(self._attempt, "accepted", known):
            self._cap = cap
            self._deadline = min(self._time_limit, time.monotonic() + cap.seconds_to_work())
