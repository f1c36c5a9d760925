"""Runs one attempt on Ray Train, and watches over it until it has ended one way or another."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import ray
from ray.exceptions import RayTaskError
from ray.train.v2.api.exceptions import ControllerError, WorkerGroupError

from millpond_platform.common.errors import (
    CapError,
    HungError,
    MillpondError,
    OutOfMemoryError,
    RunInterruptedError,
    TrainingError,
    WallTimeError,
    WorkerLostError,
)
from millpond_platform.results.events import (
    Event,
    Note,
    Placed,
    Published,
    Qualified,
    Released,
    Scored,
    Started,
)
from millpond_platform.runs.event_log import EventReader
from millpond_platform.runs.folder import Cap, Run, RunFolder
from millpond_platform.runs.tensorboard_log import TensorBoardWriter
from millpond_platform.system.settings import Settings
from millpond_train.cluster.connect import workers_unavailable
from millpond_train.cluster.private_ray import private_ray
from millpond_train.cluster.trainer import fit
from millpond_train.cluster.watchdog import HangDetector, Signals, output_to_log
from millpond_train.engine.faults import first_line
from millpond_train.worker import entry

_SECONDS_TO_CHECKPOINT = 30  # after an interruption
_SECONDS_BEFORE_WAIT_NOTE = 60
# Ray's own error comes wrapped in Train's. Of any other death it only guesses at memory.
_KILLED_FOR_MEMORY = "running low on memory"


def run_attempt(
    folder: RunFolder,
    attempt: int,
    run: Run,
    settings: Settings,
    on_event: Callable[[Event], None] = lambda event: None,
    private_cores: int | None = None,
) -> MillpondError | None:
    """Runs the attempt, and returns its error if it has one. Call it from the main thread.

    With `private_cores` it starts a Ray of its own. Otherwise it uses the cluster already joined.
    """
    cluster = private_ray(private_cores) if private_cores else nullcontext(dict[str, str]())
    with (
        Signals() as signals,
        watching(folder, attempt, run, settings, signals, on_event) as watchdog,
    ):
        with watchdog.catching(), cluster as environment:
            signals.install()  # Ray has put its own handler on SIGTERM
            fit(folder, attempt, run, environment, watchdog.must_abort)
        ray.shutdown()  # it prints what it has held back, which belongs in the log
    return watchdog.error()


@contextmanager
def watching(
    folder: RunFolder,
    attempt: int,
    run: Run,
    settings: Settings,
    signals: Signals,
    on_event: Callable[[Event], None] = lambda event: None,
) -> Iterator["Watchdog"]:
    """Gives an attempt its watchdog, and writes its log and its TensorBoard file."""
    with (
        TensorBoardWriter(folder.storage, attempt) as board,
        output_to_log(folder.storage, entry.log_name(attempt)),
    ):
        watchdog = Watchdog(folder, attempt, run, settings, signals, [board.add, on_event])
        yield watchdog
        with watchdog.catching():
            watchdog.read_events()


def failure_of(crash: Exception | None, log: str, token_budget: int) -> MillpondError:
    """Returns the error to report for whatever Ray Train raised."""
    causes: list[BaseException | None] = [crash]
    if isinstance(crash, WorkerGroupError):
        causes = list(crash.worker_failures.values())
    elif isinstance(crash, ControllerError) and isinstance(crash.controller_failure, RayTaskError):
        causes = [crash.controller_failure.cause]  # of a worker, before it began to train
    unnamed = [cause for cause in causes if not isinstance(cause, MillpondError)]
    for cause in causes:
        # Where one worker is lost, the other's error may only follow from that.
        if isinstance(cause, MillpondError) and not (unnamed and isinstance(cause, TrainingError)):
            return cause
    if any(_KILLED_FOR_MEMORY in str(cause) for cause in [*unnamed, crash]):
        return OutOfMemoryError.of(token_budget)
    first = next(iter(unnamed), crash)
    summary = first_line(first).rstrip(".")
    if "health check" in str(first) or "died" in str(first):
        summary = "a process died or froze, perhaps for lack of memory"
    return WorkerLostError(f"Training failed: {summary}. The details are in {log}.")


class Watchdog:
    """Passes events on, and ends a run that is late, hung, interrupted or without workers."""

    def __init__(
        self,
        folder: RunFolder,
        attempt: int,
        run: Run,
        settings: Settings,
        signals: Signals,
        listeners: list[Callable[[Event], None]],
    ) -> None:
        self._folder, self._attempt, self._run = folder, attempt, run
        self._signals, self._listeners = signals, listeners
        self._wait_seconds = settings.worker_wait_seconds
        self._hang_detector = HangDetector(settings.hang_seconds)
        self._reader = EventReader(folder.storage, attempt)
        self._submitted_at = 0.0  # until its first round
        self._placed_at: float | None = None
        self._interrupted_at: float | None = None
        self._is_training = False
        self._has_said_waiting = False
        self._token_budget = run.execution.token_budget
        self._published: Published | None = None
        self._has_reported = False  # as a run that trains nothing does, in place of publishing
        self._abort_error: MillpondError | None = None
        self._crash: Exception | None = None
        self.is_released = False

    def extend(self, cap: Cap) -> None:
        self._run = self._run.model_copy(update={"cap": cap})

    def _out_of_time(self) -> MillpondError:
        """Returns the error for whichever comes first, the cap or the recipe's time limit."""
        cap = self._run.cap
        if cap and cap.seconds_to_work() < self._own_seconds_left():
            return CapError(cap.failure.code, cap.failure.message)
        return WallTimeError.of(self._run.limits.wall_time_ms)

    def _own_seconds_left(self) -> float:
        used = 0 if self._placed_at is None else time.monotonic() - self._placed_at
        return self._run.limits.wall_time_ms / 1000 - used

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note_crash(error)

    def note_crash(self, error: Exception) -> None:
        traceback.print_exception(error)
        self._crash = self._crash or error

    def must_abort(self) -> bool:
        """Does the watchdog's rounds, and returns whether the attempt has to be ended."""
        self._submitted_at = self._submitted_at or time.monotonic()
        # A storage fault or a closed terminal must not switch the limits off.
        for duty in (self.read_events, self._pass_on_interruption, self._say_if_waiting):
            try:
                duty()
            except Exception:
                traceback.print_exc()
        self._abort_error = self._abort_error or self._reason_to_abort()
        return self._abort_error is not None

    def error(self) -> MillpondError | None:
        """Returns the error of an attempt that has ended, if it has one."""
        if self._published:
            return self._out_of_time() if self._published.out_of_time else None
        if self._has_reported:
            return None
        if self._abort_error:
            return self._abort_error
        if self._signals.count:
            return RunInterruptedError()
        log = f"{self._folder}/{entry.log_name(self._attempt)}"
        failure = failure_of(self._crash, log, self._token_budget)
        return self._out_of_time() if isinstance(failure, WallTimeError) else failure

    def read_events(self) -> None:
        for event in self._reader.read_new():
            self._hang_detector.observe(event, time.monotonic())
            match event:
                case Placed():
                    self._placed_at = time.monotonic()
                case Started():
                    self._is_training, self._token_budget = True, event.execution.token_budget
                case Published():
                    self._published = event
                case Qualified():
                    self._has_reported = True
                case Scored():
                    self._has_reported = event.done == event.total
                case Released():
                    self.is_released = True
            self._tell(event)

    def _tell(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def _pass_on_interruption(self) -> None:
        if self._signals.count and self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._folder.interrupt(self._attempt)
            if self._is_training and self._run.settings.trains:
                self._tell(Note(text="Stopping after a checkpoint. Ctrl-C again stops at once."))

    def _say_if_waiting(self) -> None:
        overdue = time.monotonic() - self._submitted_at > _SECONDS_BEFORE_WAIT_NOTE
        if overdue and self._placed_at is None and not self._has_said_waiting:
            self._has_said_waiting = True
            self._tell(Note(text=f"Waiting up to {self._wait_seconds:g} seconds for workers."))

    def _reason_to_abort(self) -> MillpondError | None:
        now, run = time.monotonic(), self._run
        if self._interrupted_at is not None:
            in_time = now - self._interrupted_at < _SECONDS_TO_CHECKPOINT
            if not (self._is_training and in_time and self._signals.count == 1):
                return RunInterruptedError()
        if self._own_seconds_left() < 0 or (run.cap and run.cap.seconds_to_work() < 0):
            return self._out_of_time()
        if self._hang_detector.is_hung(now):
            seconds = self._hang_detector.allowed
            return HungError(f"Training did nothing for {seconds:,.0f} seconds.")
        if self._placed_at is None and now - self._submitted_at > self._wait_seconds:
            return workers_unavailable(run.execution.workers, run.placement, self._wait_seconds)
        return None
