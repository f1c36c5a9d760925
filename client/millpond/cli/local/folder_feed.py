"""Reads a local run's metrics for the trackers: those in its folder, and then each new one."""

import shlex
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal, Self

from pydantic import Field, ValidationError

from millpond.cli.local.folders import compared_folder
from millpond.sources.arguments import shown
from millpond.tracking.updates import TrackedRun, Update, ending_of, facts_of
from millpond_platform.common.documents import Document
from millpond_platform.common.errors import FolderError
from millpond_platform.results.events import Event
from millpond_platform.results.tracking import Point, point_of, points_of
from millpond_platform.runs.folder import RunFolder

_IDENTITY_FILE = "attempts/1/tracking.json"


class _Identity(Document):
    """Ties a run's attempts to one run of a tracker. Two runs may have the same plan and path."""

    format: Literal["millpond.tracking.v1"] = "millpond.tracking.v1"
    id: str = Field(pattern="^run_[0-9a-f]{32}$")


class FolderFeed:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.target = folder, shlex.quote(str(folder))
        self._run: TrackedRun | None = None
        self._new: deque[Event] = deque()
        self._is_training_here = False

    @classmethod
    def at(cls, location: str) -> Self:
        (folder := RunFolder(location)).run()  # which refuses a folder that holds no run
        return cls(folder)

    def add(self, event: Event) -> None:
        self._is_training_here = True
        self._new.append(event)

    def updates(self, *, is_last: bool) -> Iterator[Update]:
        folder = self._folder
        if not self._run:
            history = folder.history()
            earlier = _points_in(history.until(max(history.steps, default=0)))
            settings = compared_folder(str(folder)).settings
            settings["model"] = shown(settings["model"])  # which may be a parent in a bucket
            self._run = TrackedRun(self._identity(), shown(str(folder)), settings)
            yield Update(run=self._run, points=earlier)
        if points := _points_in(self._new.popleft() for _ in range(len(self._new))):
            yield Update(run=self._run, points=points)
        if is_last and (result := folder.result()):
            every = points_of(folder.metrics(), result, time.time())
            yield Update(
                run=self._run, points=every, ending=ending_of(result), facts=facts_of(result)
            )
        elif is_last and self._is_training_here:
            yield Update(run=self._run, ending="failed")

    def _identity(self) -> str:
        storage = self._folder.storage
        if not storage.exists(_IDENTITY_FILE):
            storage.write(_IDENTITY_FILE, _Identity(id=f"run_{uuid.uuid4().hex}").to_json())
        try:
            return _Identity.model_validate_json(storage.read(_IDENTITY_FILE)).id
        except ValidationError:
            raise FolderError(f"{self._folder}/{_IDENTITY_FILE} is damaged. Remove it.") from None


def _points_in(events: Iterable[Event]) -> list[Point]:
    return [point for event in events if (point := point_of(event))]
