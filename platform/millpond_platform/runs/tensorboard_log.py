"""Writes a run's metrics as TensorBoard event files, each one whole, as a bucket requires."""

import io
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from millpond_platform.results import events
from millpond_platform.results.tracking import HELD_OUT_REWARD, Point, point_of
from millpond_platform.system.storage import Storage

FOLDER = "tensorboard"
_SECONDS_BETWEEN_FILES = 20


def event_file(points: Iterable[Point]) -> bytes:
    # Not at the top, where they would delay the start of every run.
    from tensorboard.compat.proto.event_pb2 import Event as BoardEvent
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer = RecordWriter(file := io.BytesIO())
    writer.write(BoardEvent(file_version="brain.Event:2").SerializeToString())
    for step, at, values in points:
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        event = BoardEvent(step=step, wall_time=at, summary={"value": scalars})
        writer.write(event.SerializeToString())
    return file.getvalue()


def file_name(attempt: int, number: int) -> str:
    """Returns a name that sorts by time, since TensorBoard reads files in name order."""
    return f"{FOLDER}/events.out.tfevents.{attempt:04}.{number:06}.millpond"


class TensorBoardWriter:
    """Writes one attempt's events. A failed write is retried later, and never fails the run."""

    def __init__(self, storage: Storage, attempt: int) -> None:
        self._storage, self._attempt = storage, attempt
        self._waiting: list[Point] = []
        self._rewarded_steps: set[int] = set()
        self._files, self._written_at = 0, -float("inf")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()

    def add(self, event: events.Event) -> None:
        if (point := point_of(event)) and HELD_OUT_REWARD not in point.values:
            self._waiting.append(point)
        elif point and point.step not in self._rewarded_steps:  # a method that samples sends two
            self._rewarded_steps.add(point.step)
            self._waiting.append(point)
        is_due = time.monotonic() - self._written_at > _SECONDS_BETWEEN_FILES
        # No later attempt would make the steps before a checkpoint again.
        if is_due or isinstance(event, events.Checkpointed):
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._written_at = time.monotonic()
            with suppress(OSError):
                name = file_name(self._attempt, self._files + 1)
                self._storage.write(name, event_file(self._waiting))
                self._files, self._waiting = self._files + 1, []
