"""Runs the evaluations of `millpond eval` on this machine, one subject after another."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from millpond.cli.local import tuned_models
from millpond.cli.local.run_view import LocalCaps, RunView
from millpond.cli.terminal import Terminal
from millpond.subjects import Subject
from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.errors import (
    InputError,
    MillpondError,
    RunInterruptedError,
    WallTimeError,
    naming_subject,
)
from millpond_platform.common.progress import Observer
from millpond_platform.planning.prepare import RunInputs, TokenisedData
from millpond_platform.pricing.caps import CAP_BELOW_MINIMUM, SPEND_CAP_REACHED
from millpond_platform.results.result import Failure
from millpond_platform.results.scoreboard import Entry
from millpond_platform.runs.folder import RunFolder
from millpond_platform.spec.evaluation_request import EvaluationRequest
from millpond_platform.spec.recipe_input import complete_recipe
from millpond_platform.system.settings import Settings
from millpond_train.cluster import launch
from millpond_train.cluster.connect import Cluster, find_cluster, is_submitted

_Inputs = tuple[TokenisedData, RunInputs]
_ENDING_ALL = (RunInterruptedError.code, WallTimeError.code, SPEND_CAP_REACHED, CAP_BELOW_MINIMUM)


class _NotingOnce(Observer):
    """Passes on each note once, since most are about the data that the subjects share."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal, self._noted = terminal, set[str]()
        self.status, self.progress = terminal.status, terminal.progress  # type: ignore[method-assign]

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._terminal.note(text)


class LocalEvaluation:
    """One cap covers all its subjects, since it counts from the command's start."""

    def __init__(
        self,
        terminal: Terminal,
        gpu: str | None,
        max_usd: float | None,
        max_seconds: int | None,
        hourly_usd: float | None,
    ) -> None:
        self._terminal, self._observer, self._gpu = terminal, _NotingOnce(terminal), gpu
        self._settings = Settings.read(hourly_usd=hourly_usd)
        self._cluster: Cluster | None = None
        self._caps = LocalCaps(terminal, self._settings, max_usd, max_seconds)

    def score(
        self,
        subjects: Sequence[Subject],
        data: DataPaths,
        shared: Mapping[str, Any],
        request: EvaluationRequest,
        out: Path | None,
    ) -> list[Entry]:
        """Checks every subject before it runs any. Temporary folders last only for a log."""
        if not out and is_submitted():
            raise InputError("On a cluster, give --out a folder that every node shares.")
        root = out / "runs" if out else Path(tempfile.mkdtemp(prefix="millpond-eval-"))
        entries: list[Entry] = []
        try:
            folders = [RunFolder(str(root / str(place + 1))) for place in range(len(subjects))]
            for folder in folders:
                folder.check_is_free()
            inputs = [self._prepare(one, data, one.recipe(shared, request)) for one in subjects]
            entries += self._run([one.name for one in subjects], inputs, folders)
        finally:
            if not out and not any(one.error and str(root) in one.error.message for one in entries):
                shutil.rmtree(root, ignore_errors=True)
        return entries

    def _prepare(self, subject: Subject, data: DataPaths, given: dict[str, Any]) -> _Inputs:
        self._terminal.status(f"Checking {subject.name}")
        with naming_subject(subject.name):
            recipe, parent = complete_recipe(given, "recipe", {}, self._observer.note), None
            if subject.parent:
                with tuned_models.parent_at(subject.parent) as (location, _):
                    parent = tuned_models.read_parent(location, recipe.base_model.id)
            recipe = tuned_models.with_jobs_fetched(recipe)
            return launch.prepare(recipe, data, parent, self._settings, self._observer)

    def _run(
        self, names: Sequence[str], inputs: Sequence[_Inputs], folders: Sequence[RunFolder]
    ) -> Iterator[Entry]:
        """Goes on after a subject has failed, so that the others' scores are not lost."""
        ending = None
        for place, (name, own, folder) in enumerate(zip(names, inputs, folders, strict=True)):
            entry = Entry(name, None, ending)
            try:
                entry = entry if ending else self._run_one(name, own, folder)
            except KeyboardInterrupt:
                entry = Entry(name, None, Failure.of(RunInterruptedError()))
            except MillpondError as error:
                if not place and isinstance(error, InputError):  # nothing has run
                    raise
                entry = Entry(name, None, Failure.of(error))
            if entry.error and entry.error.code in _ENDING_ALL:
                ending = entry.error
            yield entry

    def _run_one(self, name: str, inputs: _Inputs, folder: RunFolder) -> Entry:
        view = RunView(self._terminal, folder, self._caps)
        # A process keeps its first Ray's token, while a cluster is joined anew for each run.
        if not (self._cluster and self._cluster.is_private):
            workers = inputs[0].recipe.millpond.workers
            self._cluster = find_cluster(workers, self._gpu, self._settings, self._observer)
        with naming_subject(name):
            result = launch.start(
                *inputs, folder, self._cluster, self._settings, self._observer, view
            )
        return Entry(name, result.scoring, result.error)
