"""Finds a run's files, and groups them by the source that each came from."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from millpond_platform.common.data_files import (
    DataFiles,
    DataPaths,
    Finder,
    files_to_score,
    find_files,
)
from millpond_platform.common.errors import DataError, blaming
from millpond_platform.common.messages import Message, say
from millpond_platform.common.progress import Notify
from millpond_platform.common.sources import MAX_NAME_LENGTH, SIDES, DataSource, Side
from millpond_platform.common.text import typeable


class Part(NamedTuple):
    """The files that one source gives to one side."""

    source: DataSource
    files: Sequence[Path]


class DataParts(NamedTuple):
    train: list[Part]
    held_out: list[Part]
    kept_out: list[Part]


def find_parts(data: DataPaths, notify: Notify, find: Finder = find_files) -> DataParts:
    folders = {str(path): name for path, name in data.names.items() if path.is_dir()}

    def renamed(text: str) -> Message:
        """Calls the copy of a bucket's folder by the bucket's name."""
        parts = Message(text).parts
        for path, name in folders.items():
            parts = tuple(one.replace(path, name) if isinstance(one, str) else one for one in parts)
        return Message(*parts)

    def note(text: str) -> None:
        notify(renamed(text))

    try:
        found = find(data.train, data.held_out, note)
        found.kept_out.extend(find([], data.kept_out, note).held_out)
    except DataError as error:
        error.message = renamed(error.message)
        raise
    named = (data.train, data.held_out, data.kept_out)
    sides = {side: _sources(data, side, paths) for side, paths in zip(SIDES, named, strict=True)}
    apart = {path: one.held_apart() for path, one in sides["train"].items() if path.is_dir()}
    return DataParts(
        _grouped(found.train, sides["train"]),
        _grouped(found.held_out, apart | sides["heldOut"]),
        _grouped(found.kept_out, apart | sides["keptOut"]),
    )


def as_scored(data: DataPaths, notify: Notify) -> DataPaths:
    """Returns the held-out side as an evaluation's data, with each folder's files named."""

    def find(_: Sequence[Path], held_out: Sequence[Path], note: Notify) -> DataFiles:
        return DataFiles([], files_to_score(held_out, note), [])

    named = [
        (file, one) for one, files in find_parts(data, notify, find).held_out for file in files
    ]
    sources: dict[tuple[Side, Path], DataSource] = {("train", file): one for file, one in named}
    return DataPaths([file for file, _ in named], names=data.names, sources=sources)


def label_of(path: Path) -> str:
    """Names a local source. A model card shows this, so it has no folder above the working one."""
    is_below = not path.is_absolute() and ".." not in path.parts and path.name
    return as_label(path.as_posix() if is_below else path.name or path.resolve().name)


def as_label(name: str) -> str:
    return typeable(name)[:MAX_NAME_LENGTH] or "data"


def require_unweighted(source: DataSource) -> None:
    """Refuses a weight on rows that are held out."""
    if source.weight not in (None, 1):
        message = "{name} is not trained on, and each of its rows counts once. Remove its weight."
        raise DataError(say(message, name=source.name))


def _sources(data: DataPaths, side: Side, paths: Sequence[Path]) -> dict[Path, DataSource]:
    sources = {}
    for path in paths:
        plain = DataSource(name=as_label(data.names.get(path) or label_of(path)))
        sources[path] = data.sources.get((side, path), plain)
        if side != "train":
            with blaming(f"data.{side}", DataError):
                require_unweighted(sources[path])
    return sources


def _grouped(files: Sequence[Path], sources: dict[Path, DataSource]) -> list[Part]:
    def source_of(file: Path) -> DataSource:
        return next(sources[path] for path in (file, *file.parents) if path in sources)

    # By identity, since two sources may look alike.
    runs = (list(run) for _, run in groupby(files, lambda file: id(source_of(file))))
    return [Part(source_of(run[0]), run) for run in runs]
