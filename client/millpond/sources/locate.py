"""Turns the sources that a user names into paths on this machine."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from millpond.sources.arguments import BUCKETS, Source, shown
from millpond.sources.buckets import fetch_from_bucket
from millpond.sources.fetching import Fetched
from millpond.sources.hub import fetch_from_hub
from millpond.sources.values import write_rows
from millpond_platform.common.data_files import DataPaths, files_of_split
from millpond_platform.common.data_parts import label_of, require_unweighted
from millpond_platform.common.errors import DataError
from millpond_platform.common.progress import Observer
from millpond_platform.common.sources import SIDES, DataSource, Side

_FILE_OF_ROWS = {"train": "rows", "heldOut": "held-out-rows", "keptOut": "kept-out-rows"}


class Sides(NamedTuple):
    """Sources that have been through `parsed`."""

    train: Sequence[Source]
    held_out: Sequence[Source] = ()
    kept_out: Sequence[Source] = ()


def locate(sides: Sides, observer: Observer, stack: ExitStack) -> DataPaths:
    """Fetches what is elsewhere. Copies from a bucket or from memory last as long as `stack`."""
    for source in (*sides.held_out, *sides.kept_out):
        require_unweighted(source.named(_label(source)))
    paths: dict[Side, list[Path]] = {side: [] for side in SIDES}
    names: dict[Path, str] = {}
    sources: dict[tuple[Side, Path], DataSource] = {}
    for side, given in zip(SIDES, sides, strict=True):
        for number, source in enumerate(given, 1):
            stem = _FILE_OF_ROWS[side] + f"-{number}" * (len(given) > 1)
            fetched = _fetch(source, side, stem, observer, stack)
            named = source.named(fetched.name)
            names |= fetched.names
            for path in fetched.paths:
                if sources.setdefault((side, path), named) != named:
                    raise DataError(
                        f"{names.get(path, path)} is named twice, in different ways. Name it "
                        "once, and add #weight=2 to train on it twice."
                    )
                paths[side].append(path)
    return DataPaths(
        paths["train"], paths["heldOut"], paths["keptOut"], names=names, sources=sources
    )


def _fetch(source: Source, side: Side, stem: str, observer: Observer, stack: ExitStack) -> Fetched:
    data, split = source.data, source.split
    is_on_hub = isinstance(data, str) and not data.startswith(BUCKETS)
    if source.config and not is_on_hub:
        raise DataError(f"{_label(source)} is not on the Hub, so it has no config. Remove that.")
    if isinstance(data, Path) and data.is_dir() and split:
        return Fetched(
            f"{label_of(data)}#split={split}", files_of_split(data, split, str(data)), {}
        )
    if not isinstance(data, str) and split not in (None, "train"):
        raise DataError(
            f"{_label(source)} is not a folder, so it has no splits. Remove split={split}."
        )
    if isinstance(data, Path):
        return Fetched(label_of(data), [data], {})
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="millpond-data-")))
    if is_on_hub:
        is_held_out = side != "train"
        return fetch_from_hub(
            data, split, source.config, scratch, observer, is_held_out=is_held_out
        )
    if isinstance(data, str):
        return fetch_from_bucket(data, split, scratch, observer)
    file = scratch / f"{stem}.jsonl"
    write_rows(data, file, source.name or ("The data" if stem == "rows" else file.name))
    return Fetched(file.name, [file], {file: file.name})


def _label(source: Source) -> str:
    return shown(str(source.data)) if isinstance(source.data, str | Path) else "The data"
