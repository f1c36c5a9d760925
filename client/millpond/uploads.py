"""Uploads a job's data from wherever it is, and names it as the short request does."""

from collections.abc import Callable, Iterator, Sequence, Set, ValuesView
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from millpond.sources.arguments import Source, parsed
from millpond.sources.locate import Sides, locate
from millpond.sources.values import is_row
from millpond_platform.common.data_files import DataPaths, files_to_upload
from millpond_platform.common.data_parts import as_scored, find_parts
from millpond_platform.common.errors import DataError
from millpond_platform.common.progress import Notify, Observer
from millpond_platform.common.sources import DataSource
from millpond_platform.wire.openai.files import File

Upload = Callable[[Path], File]

_MAX_JOB_NAME = 200


class Uploaded(NamedTuple):
    """The sources of each side. The `data` of each is a list of files on the service."""

    train: list[Source]
    held_out: list[Source]
    kept_out: list[Source]

    @property
    def job_name(self) -> str | None:
        """Returns the first file's name, or that of its dataset on the Hub."""
        if not self.train:
            return None
        first = self.train[0]
        name = first.data[0].filename
        if first.name and first.name.startswith("hf://datasets/"):
            name = first.name.removeprefix("hf://datasets/").partition("@")[0]
        return str(name[:_MAX_JOB_NAME])

    def fields(self) -> dict[str, Any]:
        """Returns the request's files: as ids alone, unless there is more to say of them."""
        named = [[(_options(one), one.data) for one in side] for side in self]
        is_plain = all(
            source.is_plain
            and len(files) == 1
            and (len(side) == 1 or source.name == files[0].filename)
            for side in named
            for source, files in side
        )

        def entry(source: DataSource, files: list[File]) -> Any:
            return files[0].id if is_plain else source.wire() | {"files": [one.id for one in files]}

        train, held_out, kept_out = ([entry(*one) for one in side] for side in named)
        return {
            "trainingFile": train,
            "validationFile": held_out or None,
            "keptOutFile": kept_out or None,
        }


def upload_data(upload: Upload, notify: Notify, *sides: Any, is_scored: bool = False) -> Uploaded:
    """Uploads the training, held-out and kept-out data, in any form that `Client` takes.

    An evaluation's data, which `is_scored`, is chosen as held-out data is, and sent as `train`.
    """
    given = [[parsed(source) for source in _sources_in(side)] for side in sides]
    elsewhere = [[one for one in side if not _files_in(one)] for side in given]
    with ExitStack() as stack:
        if is_scored:
            data = as_scored(locate(Sides((), *elsewhere), Observer(), stack), notify)
        else:
            data = locate(Sides(*elsewhere), Observer(), stack)
        uploaded = upload_paths(upload, notify, data)
    for sources, side in zip(uploaded, given, strict=False):
        for place, one in enumerate(side):
            if files := _files_in(one):
                if one.split or one.config:
                    raise DataError(f"{files[0].filename} is an upload, so it has no splits.")
                sources.insert(place, _source(one.named(files[0].filename), files))
    return uploaded


def upload_paths(upload: Upload, notify: Notify, data: DataPaths) -> Uploaded:
    """Uploads what has been located. A folder stands for its data files."""
    sides = find_parts(data, notify, files_to_upload)
    return Uploaded(
        *([_source(source, [*map(upload, files)]) for source, files in side] for side in sides)
    )


def _sources_in(side: Any) -> list[Source]:
    if side is None:
        return []
    if isinstance(side, Iterator | Set | ValuesView):  # of rows, or of paths as from `glob`
        side = list(side)
    is_several = isinstance(side, list | tuple) and not (side and is_row(side[0]))
    several = side if is_several else [side]
    return [one if isinstance(one, Source) else Source(one) for one in several]


def _files_in(source: Source) -> list[File]:
    items: Sequence[Any] = source.data if isinstance(source.data, list | tuple) else [source.data]
    return list(items) if all(isinstance(one, File) for one in items) else []


def _source(options: DataSource, files: list[File]) -> Source:
    return Source(files, **dict(options))


def _options(source: Source) -> DataSource:
    return source.named(source.data[0].filename)
