"""An attempt's turn on a worker group: its deadline, its heartbeats and its result."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from millpond_platform.common.errors import MillpondError
from millpond_platform.runs.folder import Cap, RunFolder
from millpond_platform.runs.output_manifest import write_output_manifest
from millpond_platform.system.settings import Settings
from millpond_train.cluster.watchdog import exit_at

_SECONDS_FOR_RAY_TO_NOTICE = 3.5
_BEATS_PER_HANG = 6
_SECONDS_BETWEEN_POLLS = 2


def _exit_before(cap: Cap) -> threading.Timer:
    return exit_at(cap.deadline - _SECONDS_FOR_RAY_TO_NOTICE)


class Turn:
    def __init__(self, location: str, attempt: int, settings: Settings) -> None:
        """From now until `release`, this process ends at the attempt's deadline."""
        self.folder, self.attempt = RunFolder(location), attempt
        self.run = self.folder.run(attempt)
        self._cap, self._next_poll = self.run.cap, 0.0
        self._exit = _exit_before(self._cap) if self._cap else None
        self._is_over = threading.Event()
        pause = settings.hang_seconds / _BEATS_PER_HANG
        self._heart = threading.Thread(target=self._beat, args=(pause,), daemon=True)
        self._heart.start()

    def _beat(self, pause: float) -> None:
        """Writes heartbeats, so that the reconciler notices a frozen driver."""
        while not self._is_over.is_set():
            with suppress(OSError):
                self.folder.write_heartbeat(self.attempt)
            self._is_over.wait(pause)

    def follow_cap(self, extend: Callable[[Cap], None]) -> None:
        """Moves the deadline if the cap was raised: here, by `extend`, and then for the workers."""
        if not (self._cap and self._exit) or time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + _SECONDS_BETWEEN_POLLS
        if cap := self.folder.raised_cap(self.attempt, "offered", self._cap):
            self._exit.cancel()
            self._exit = _exit_before(cap)
            extend(cap)
            with suppress(OSError):  # the next poll tries again
                self.folder.write_raised_cap(self.attempt, "accepted", cap)
                self._cap = cap

    def end(self, error: MillpondError | None) -> bool:
        """Writes the result unless the attempt was given up, and returns whether it succeeded."""
        folder, plan = self.folder, self.run.plan
        try:
            if folder.is_superseded(self.attempt):
                return False
            result = folder.end_attempt(plan, error)
            if result.adapter_sha256:  # any other may be retried, so its outputs are not final
                write_output_manifest(folder, plan, self.attempt)
        finally:
            self._is_over.set()
            self._heart.join()
        print(error or f"Trained to step {result.steps:,}.")
        return not error

    def release(self) -> None:
        self.folder.write_release(self.attempt)
        if self._exit:
            self._exit.cancel()
