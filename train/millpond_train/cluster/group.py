"""The driver of a worker group, which watches over one attempt after another."""

import sys
import time
import traceback
from contextlib import ExitStack, suppress

import ray

from millpond_platform.common.errors import FolderError
from millpond_platform.runs.worker_group import GroupFolder, group_kind
from millpond_platform.system.settings import Settings
from millpond_platform.system.storage import Storage
from millpond_train.cluster.driver import Watchdog, watching
from millpond_train.cluster.trainer import fit
from millpond_train.cluster.turn import Turn
from millpond_train.cluster.watchdog import Signals

# The service ends an idle group. If the service is away, the group ends itself this much later.
_SECONDS_OF_GRACE = 30


class Group:
    def __init__(self, first: Turn, location: str, settings: Settings, signals: Signals) -> None:
        self._first, self._location = first, location
        self._settings, self._signals = settings, signals
        self._turns, self._idle_since = 0, 0.0
        self._has_failed = False
        self._files = ExitStack()
        self._current: tuple[Turn, Watchdog] | None = None
        self._begin(first)

    def run(self) -> bool:
        """Runs until the workers end, and returns whether the last attempt succeeded."""
        first, may_stay = self._first, self._settings.warm_seconds and sys.platform == "linux"
        group = self._location if may_stay and group_kind(first.run) else None
        try:
            fit(first.folder, first.attempt, first.run, {}, self._must_abort, group)
        except Exception as error:
            if self._current:
                self._current[1].note_crash(error)
            else:
                traceback.print_exc()
        ray.shutdown()  # it prints what it has held back, which belongs in the log
        if self._current:
            self._end(*self._current)
        return not self._has_failed

    def _must_abort(self) -> bool:
        if not self._has_failed:
            try:
                return self._watch(*self._current) if self._current else self._wait()
            except Exception:  # the service sees the Ray job end, and goes by the run folder
                traceback.print_exc()
                self._has_failed = True
        return True

    def _watch(self, turn: Turn, watchdog: Watchdog) -> bool:
        turn.follow_cap(watchdog.extend)
        if watchdog.must_abort():
            return True
        if watchdog.is_released:
            self._end(turn, watchdog)
            if not self._has_failed:
                turn.release()
            self._idle_since = time.monotonic()
        return self._has_failed

    def _wait(self) -> bool:
        patience = self._settings.warm_seconds + _SECONDS_OF_GRACE
        if self._signals.count or time.monotonic() - self._idle_since > patience:
            return True
        assignment = None
        with suppress(OSError):
            assignment = GroupFolder(Storage.at(self._location)).assignment(self._turns + 1)
        if assignment:
            location = assignment.location_beside(str(self._first.folder))
            turn = Turn(location, assignment.attempt, self._settings)
            if group_kind(turn.run) != group_kind(self._first.run):
                raise FolderError(f"{location} is not for the model that these workers hold.")
            self._begin(turn)
        return False

    def _begin(self, turn: Turn) -> None:
        watched = watching(turn.folder, turn.attempt, turn.run, self._settings, self._signals)
        self._current = turn, self._files.enter_context(watched)
        self._turns += 1

    def _end(self, turn: Turn, watchdog: Watchdog) -> None:
        self._current = None
        self._files.close()
        self._has_failed |= not turn.end(watchdog.error())
