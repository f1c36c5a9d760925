"""Keeps a copy of the storage, and brings it up to date while jobs write and prune their files."""

import posixpath
from collections import defaultdict

from millpond_platform.backup.manifest import Content, CopyError, for_each, transfer
from millpond_platform.backup.references import References
from millpond_platform.common.progress import Observer
from millpond_platform.runs.checkpoints import names_by_step
from millpond_platform.system.storage import UNFINISHED, Stamp, Storage

_JOBS = "jobs"
_NOT_KEPT = {"groups", "kernels"}  # workers that a restore will not find, and a cache
_SIGNS_OF_LIFE = {"heartbeat", ".lock"}
_MAX_TRIES = 20


class Mirror:
    def __init__(self, source: Storage, target: Storage, observer: Observer) -> None:
        self._source, self._target, self._observer = source, target, observer
        self._copied: dict[str, dict[str, tuple[Stamp, Content]]] = defaultdict(dict)  # by folder
        self._finished: dict[str, object] = {}  # the marks of jobs as they were copied

    @property
    def files(self) -> dict[str, Content]:
        return {
            name: content
            for copied in self._copied.values()
            for name, (_, content) in sorted(copied.items())
        }

    def update(self, references: References) -> None:
        """Copies what has changed since the last call, and removes what is no longer wanted."""
        folders = {f"teams/{team}" for team in references.teams}
        for folder in sorted(folders):
            listed = self._team_files(folder)
            self._match(
                folder, {name: listed[name] for name in filter(references.includes, listed)}
            )
        for team, job, mark in references.jobs:
            folders.add(folder := f"teams/{team}/{_JOBS}/{job}")
            if job in references.unfinished:
                self._follow(folder, job)
            elif self._finished.get(folder) != mark:
                self._match(folder, self._source.files_in(folder))
                self._finished[folder] = mark
        for folder in self._copied.keys() - folders:
            self._match(folder, {})
            self._target.remove_folder(folder)

    def _team_files(self, folder: str) -> dict[str, Stamp]:
        listed: dict[str, Stamp] = {}
        for name in {*self._source.names_in(folder)} - {_JOBS, *_NOT_KEPT}:
            listed |= self._source.files_in(f"{folder}/{name}")
        return listed

    def _follow(self, folder: str, job: str) -> None:
        """Copies the folder of a job that may be running, as a crash could have left it."""
        run = self._source.under(folder)

        def milestones() -> tuple[set[str], bool]:
            return {*names_by_step(run).values()}, run.exists("result.json")

        for _ in range(_MAX_TRIES):
            # Each is written after the files that it vouches for, so the listing has all of those.
            whole, _ = before = milestones()
            listed = self._source.files_in(folder)
            if milestones() != before:
                continue
            saves = [name for name in listed if name.startswith(f"{folder}/checkpoints/")]
            # First, since they are the first to be pruned.
            wanted = {
                name: stamp
                for name, stamp in zip(saves, [*map(listed.pop, saves)], strict=True)
                if posixpath.basename(posixpath.dirname(name)) in whole
            }
            if self._match(folder, wanted | listed):
                return
        raise CopyError(
            f"{job} replaces its checkpoints faster than they can be copied. Back up to a faster "
            "place, or try again when that job has ended."
        )

    def _match(self, folder: str, listed: dict[str, Stamp]) -> bool:
        """Makes a folder's copy match its listing. Returns False if a file went meanwhile."""
        copied = self._copied[folder]
        changed = [
            name
            for name, stamp in listed.items()
            if _is_lasting(name) and (name not in copied or copied[name][0] != stamp)
        ]
        label = f"Copying {folder}"
        contents = for_each(changed, self._copy, label, self._observer) if changed else {}
        copied |= {name: (listed[name], one) for name, one in contents.items() if one}
        for name in [one for one in copied if one not in listed or not contents.get(one, True)]:
            self._target.remove(name)
            del copied[name]
        return all(contents.values())

    def _copy(self, name: str) -> Content | None:
        try:
            return transfer(self._source, name, self._target)
        except OSError:  # a bucket has no one error for an object that goes while it is read
            if self._source.exists(name):
                raise
            return None


def _is_lasting(path: str) -> bool:
    name = posixpath.basename(path)
    return name not in _SIGNS_OF_LIFE and not UNFINISHED.fullmatch(name)
