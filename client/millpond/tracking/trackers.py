"""Passes runs' metrics to the trackers, in such a way that none can hold up or fail a command.

Each tracker's library runs in a process of its own, which is killed if it takes too long.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Protocol

from millpond.tracking.updates import Report, Update
from millpond_platform.common.errors import InputError, ServiceError
from millpond_platform.common.progress import Notify

SECONDS_TO_CLOSE = 10.0
_SECONDS_TO_CATCH_UP = 60.0  # where sending is all that was asked for
_SECONDS_TO_START = 15
_SECONDS_BETWEEN_POLLS = 1.0
_TITLES = {"mlflow": "MLflow", "wandb": "W&B"}


class Feed(Protocol):
    """The source of one run's metrics."""

    target: str  # the run, as `millpond track` takes it

    def updates(self, *, is_last: bool) -> Iterator[Update]:
        """Yields what is new. After an error it can be called again."""


class _Sender:
    """The process that talks to one tracker."""

    def __init__(self, kind: str, notify: Notify) -> None:
        self.kind, self.title, self._notify = kind, _TITLES[kind], notify
        self.places: dict[str, str] = {}
        self.is_done = False
        self._refusal: str | None = None
        self._has_started = threading.Event()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "millpond.tracking.sender", kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: one for name, one in os.environ.items() if name != "MILLPOND_API_KEY"},
            start_new_session=True,  # so that it outlives Ctrl-C, and sends the last steps
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def require_usable(self) -> None:
        self._has_started.wait(_SECONDS_TO_START)
        if self._refusal:
            raise InputError(self._refusal)

    def write(self, update: Update) -> None:
        assert self._process.stdin
        with suppress(OSError):  # it has died, and so is never done
            self._process.stdin.write(update.model_dump_json().encode() + b"\n")
            self._process.stdin.flush()

    def end_input(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def wait(self, deadline: float) -> None:
        self._listener.join(max(deadline - time.monotonic(), 0))

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for report in map(Report.model_validate_json, lines):
                match report.kind:
                    case "refused":
                        self._refusal = report.text
                    case "opened":
                        self.places[report.run_name] = report.text
                        self._notify(f"{report.run_name} is in {self.title}: {report.text}")
                    case "failed":
                        self._notify(f"{self.title} is not taking metrics ({report.text}).")
                    case "done":
                        self.is_done = True
                        break
                self._has_started.set()
        self._has_started.set()


class Trackers:
    """Sends what its feeds yield, until it is closed.

    A tracker that is not installed or not set up is refused at once. One that is down is not.
    """

    def __init__(self, notify: Notify, *, mlflow: bool, wandb: bool) -> None:
        self._notify = notify
        self._feeds: list[Feed] = []
        self._is_closing = threading.Event()
        self._has_read_all, self._unread = False, ""
        with ExitStack() as undo:
            wanted = {"mlflow": mlflow, "wandb": wandb}
            self._senders = [_Sender(kind, notify) for kind in wanted if wanted[kind]]
            for sender in self._senders:
                undo.callback(sender.end_input)
                undo.callback(sender.kill)
            for sender in self._senders:
                sender.require_usable()
            undo.pop_all()
        if self._senders:
            threading.Thread(target=self._pass_on, daemon=True).start()

    def follow(self, feed: Feed) -> None:
        if feed not in self._feeds:
            self._feeds.append(feed)

    def close(self, seconds: float = SECONDS_TO_CLOSE) -> str | None:
        """Sends what is left, for at most that long. Returns what to do if that was not all."""
        deadline = time.monotonic() + seconds
        self._is_closing.set()
        try:
            for sender in self._senders if self._feeds else ():
                sender.wait(deadline)
        finally:
            for sender in self._senders:
                sender.kill()
        behind = [one for one in self._senders if not (one.is_done and self._has_read_all)]
        if not behind or not self._feeds:
            return None
        words = [*(feed.target for feed in self._feeds), *(f"--{one.kind}" for one in behind)]
        return (
            f"Some metrics did not reach {' or '.join(one.title for one in behind)}. "
            + f"{self._unread} " * bool(self._unread)
            + f"`millpond track {' '.join(words)}` sends the rest."
        )

    def close_quietly(self, seconds: float = SECONDS_TO_CLOSE) -> None:
        """Closes, with only a note if a tracker is behind."""
        if advice := self.close(seconds):
            self._notify(advice)

    def send_all(self, feeds: list[Feed], wait: Callable[[], object]) -> dict[str, dict[str, str]]:
        """Follows the feeds during `wait`, and closes. Returns where each tracker has each run."""
        self._feeds += feeds
        try:
            wait()
        except BaseException:
            self.close_quietly()
            raise
        if advice := self.close(_SECONDS_TO_CATCH_UP):
            raise ServiceError(advice)
        return {sender.kind: sender.places for sender in self._senders}

    def _pass_on(self) -> None:
        try:
            while not self._is_closing.wait(_SECONDS_BETWEEN_POLLS):
                self._poll(is_last=False)
            self._has_read_all = self._poll(is_last=True)
        finally:
            for sender in self._senders:
                sender.end_input()

    def _poll(self, *, is_last: bool) -> bool:
        """Returns whether every feed could be read."""
        has_read_all = True
        for feed in list(self._feeds):
            try:
                for update in feed.updates(is_last=is_last):
                    for sender in self._senders:
                        sender.write(update)
            except Exception as error:  # which must not reach the run, or end the other feeds
                has_read_all, self._unread = False, str(error) * is_last
        return has_read_all
