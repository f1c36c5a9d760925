"""Copies a file or a folder from s3:// or gs://, with the user's own credentials."""

import posixpath
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from millpond.sources.arguments import shown
from millpond.sources.fetching import Fetched, is_safe, lay_out, require_extra, require_room
from millpond_platform.common.data_files import (
    files_of_split,
    is_data_file,
    is_hidden,
    known_format,
)
from millpond_platform.common.errors import DataError, StorageError
from millpond_platform.common.progress import Observer

if TYPE_CHECKING:
    from millpond_platform.system.storage import Storage

_PIECE_BYTES = 1 << 20


def fetch_from_bucket(url: str, split: str | None, folder: Path, observer: Observer) -> Fetched:
    """Copies into `folder`. A last name with a `*` stands for the files that match it."""
    name = shown(url).rstrip("/")
    require_extra("buckets", "pyarrow", name)
    import pyarrow as pa

    from millpond_platform.system.storage import Storage

    observer.status(f"Listing {name}")
    try:
        return _fetch(Storage.at(url), name, split, folder, observer)
    except TimeoutError as error:  # which is no fault of the request
        raise StorageError(f"Cannot read {name} ({error.strerror}). Try again later.") from None
    except (OSError, pa.ArrowException) as error:
        cause = str(getattr(error, "strerror", None) or error).replace(url, name).rstrip(". \n")
        raise DataError(
            f"Cannot read {name} ({cause}). Check its name, and the credentials in this "
            "environment, which need to list and read its objects."
        ) from None


def _fetch(
    named: "Storage", name: str, split: str | None, folder: Path, observer: Observer
) -> Fetched:
    last = posixpath.basename(named.root)
    is_folder = "*" not in last and named.is_folder("")
    if is_folder:
        storage, above = named, name
        sizes = _sizes(named, _is_data)
    else:
        storage, above = named.parent, posixpath.dirname(name)
        if "*" in last:
            sizes = _sizes(storage, lambda one: "/" not in one and fnmatchcase(one, last))
        else:
            known_format(Path(last))
            sizes = {last: storage.size(last)}
    if not sizes:
        raise DataError(f"{name} holds no data file. Check the name.")
    lay_out(folder, sizes)
    files = [folder / one for one in sizes]
    if is_folder and split:
        files = files_of_split(folder, split, name)
    elif split not in (None, "train"):
        raise DataError(f"{name} is not a folder, so it has no splits. Remove split={split}.")
    keys = {file: file.relative_to(folder).as_posix() for file in files}
    total = sum(sizes[key] for key in keys.values())
    require_room(name, total, folder, "TMPDIR")
    with observer.progress(f"Fetching {name}", total) as advance_to:
        done = 0
        for file, key in keys.items():
            with storage.open(key) as content, file.open("wb") as copy:
                for piece in iter(partial(content.read, _PIECE_BYTES), b""):
                    advance_to(done := done + copy.write(piece))
    names = {file: f"{above}/{key}" for file, key in keys.items()}
    if is_folder and not split:  # whose held-out files are found by their names
        return Fetched(name, [folder], names | {folder: name})
    return Fetched(f"{name}#split={split}" if is_folder else name, files, names)


def _sizes(folder: "Storage", is_wanted: Callable[[str], bool]) -> dict[str, int]:
    listed = folder.files_in("").items()
    return {name: size for name, (size, _) in listed if is_safe(name) and is_wanted(name)}


def _is_data(name: str) -> bool:
    return is_data_file(Path(name)) and not is_hidden(Path(name))
