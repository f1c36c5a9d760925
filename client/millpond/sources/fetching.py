"""What the Hub and the buckets share: their libraries, and the check for room on disk."""

import shutil
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from millpond.installation import is_light_client
from millpond_platform.common.errors import DataError
from millpond_platform.common.units import GIB


class Fetched(NamedTuple):
    """A source's files, or its folder, on this machine."""

    name: str
    paths: list[Path]
    names: dict[Path, str]  # for messages, in place of a path


def require_extra(extra: str, library: str, url: str) -> None:
    if not find_spec(library):
        package = "./client" if is_light_client() else "."
        raise DataError(
            f"Reading {url} needs the {library} library. Install it with "
            f"`pip install '{package}[{extra}]'` in Millpond's repository."
        )


def require_room(name: str, size: int, folder: Path, variable: str) -> None:
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if size > (free := shutil.disk_usage(nearest).free):
        raise DataError(
            f"{name} takes {size / GIB:,.1f} GiB, and {nearest} has {free / GIB:,.1f} GiB free. "
            f"Name only some of its files, or set {variable} to a folder on a larger disk."
        )


def lay_out(folder: Path, names: Iterable[str]) -> None:
    """Makes an empty file for each name, so that files can be chosen before any is fetched."""
    for name in filter(is_safe, names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def is_safe(name: str) -> bool:
    """Says whether a name from elsewhere stays inside the folder that it is put in."""
    return not (Path(name).anchor or ".." in Path(name).parts or "://" in name or "::" in name)
