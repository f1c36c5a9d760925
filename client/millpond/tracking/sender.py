"""The process that talks to a tracker. It reads updates, and holds them through any outage."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from millpond.tracking.mlflow_runs import MlflowRuns
from millpond.tracking.updates import Report, TrackedRun, Update
from millpond.tracking.wandb_runs import WandbRuns
from millpond_platform.common.errors import InputError

_SECONDS_BETWEEN_SENDS, _SECONDS_BETWEEN_RETRIES = 1.0, 5.0
_SECONDS_AS_AN_ORPHAN = 90  # longer than any command waits
_PASSWORD = re.compile(r"(?<=://)[^/\s]+@")


class Runs(Protocol):
    """A tracker's runs. Any call may fail halfway, and is then made again."""

    def open(self, run: TrackedRun) -> str:
        """Finds or creates the run, and returns where it is."""

    def add(self, update: Update) -> None:
        """Logs the points that the run lacks, and any ending."""

    def close(self) -> None: ...


class Backlog:
    """The updates that the tracker has not yet taken, with one for each run."""

    def __init__(self, runs: Runs, report: Callable[[Report], None]) -> None:
        self._runs, self._report = runs, report
        self._lock = threading.Lock()
        self._waiting: dict[str, Update] = {}
        self._opened: set[str] = set()
        self._is_down = False

    def add(self, update: Update) -> None:
        with self._lock:
            if earlier := self._waiting.get(update.run.id):
                update = update.model_copy(update={"points": earlier.points + update.points})
            self._waiting[update.run.id] = update

    def send(self) -> bool:
        """Returns whether the tracker took everything. An outage is reported once."""
        with self._lock:
            updates = list(self._waiting.values())
        has_sent_all = all([*map(self._send, updates)])
        self._is_down = not has_sent_all
        return has_sent_all

    def _send(self, update: Update) -> bool:
        run = update.run
        try:
            if run.id not in self._opened:
                place = _PASSWORD.sub("", self._runs.open(run))
                self._report(Report(kind="opened", text=place, run_name=run.name))
                self._opened.add(run.id)
            self._runs.add(update)
        except Exception as error:  # each library, and each of MLflow's stores, has its own kinds
            if not self._is_down:
                self._report(Report(kind="failed", text=_cause_of(error)))
            self._is_down = True
            return False
        with self._lock:
            if (latest := self._waiting.pop(run.id)) is not update:
                rest = latest.points[len(update.points) :]
                self._waiting[run.id] = latest.model_copy(update={"points": rest})
        return True


def _cause_of(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return _PASSWORD.sub("", cause)[:300].rstrip(".")


def serve(runs: Runs, lines: Iterable[bytes], report: Callable[[Report], None]) -> None:
    """Sends updates as they come. Once they have ended, it tries only once more."""
    backlog, has_ended = Backlog(runs, report), threading.Event()

    def read() -> None:
        try:
            for line in lines:
                backlog.add(Update.model_validate_json(line))
        finally:
            has_ended.set()
            threading.Timer(_SECONDS_AS_AN_ORPHAN, os._exit, [1]).start()

    threading.Thread(target=read, daemon=True).start()
    pause = _SECONDS_BETWEEN_SENDS
    while not has_ended.wait(pause):
        pause = _SECONDS_BETWEEN_SENDS if backlog.send() else _SECONDS_BETWEEN_RETRIES
    has_sent_all = backlog.send()
    runs.close()
    if has_sent_all:
        report(Report(kind="done"))


def main(kind: str) -> None:
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # since the libraries print

    def report(one: Report) -> None:
        with suppress(OSError):  # the command was killed, and the rest is still worth sending
            reports.write(one.model_dump_json().encode() + b"\n")

    try:
        runs = MlflowRuns() if kind == "mlflow" else WandbRuns()
        report(Report(kind="ready"))
        serve(runs, sys.stdin.buffer, report)
    except InputError as error:
        report(Report(kind="refused", text=str(error)))
    except Exception as error:
        report(Report(kind="failed", text=_cause_of(error)))
    finally:
        os._exit(0)  # without waiting for the libraries' threads


if __name__ == "__main__":
    main(sys.argv[1])
