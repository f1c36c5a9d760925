"""A backup's layout. It counts as whole only once it has its manifest, which is written last."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Literal, TypeVar

import pyarrow as pa
from pydantic import AfterValidator, ValidationError
from sqlalchemy.exc import DBAPIError

from millpond_platform.common.documents import Document
from millpond_platform.common.errors import InputError, MillpondError
from millpond_platform.common.progress import Observer
from millpond_platform.system.storage import Storage

MANIFEST, DATABASE, STORAGE = "manifest.json", "database.sqlite", "storage"
_PIECE_BYTES = 4 << 20
_FILES_AT_ONCE = 8

_T = TypeVar("_T")


class BackupError(InputError):
    code = "invalid_backup"


class CopyError(MillpondError):
    code = "copy_failed"


def _within_the_storage(name: str) -> str:
    if {"", ".", ".."} & {*name.split("/")}:
        raise ValueError("it names a file outside the storage")
    return name


class Content(Document):
    size: int
    sha256: str


class Manifest(Document):
    format: Literal["millpond.backup.v1"] = "millpond.backup.v1"
    created_at: str  # the moment that the database's copy shows
    revision: str  # of the database
    jobs: int
    unfinished_jobs: int
    lost_uploads: list[str]  # that the storage already lacked, or held damaged
    database: Content
    files: dict[Annotated[str, AfterValidator(_within_the_storage)], Content]

    @property
    def size(self) -> int:
        return self.database.size + sum(one.size for one in self.files.values())


def read_manifest(backup: Storage) -> Manifest:
    if not backup.exists(MANIFEST):
        is_begun = backup.exists(STORAGE) or backup.exists(DATABASE)
        cause = "is a backup that was not finished" if is_begun else "holds no backup"
        raise BackupError(
            f"{backup.location} {cause}: it has no {MANIFEST}. Give the folder of a "
            "`millpond backup` that succeeded."
        )
    try:
        return Manifest.model_validate_json(backup.read(MANIFEST))
    except ValidationError as error:
        faults = error.errors()
    if any(fault["loc"] == ("format",) for fault in faults):
        raise BackupError(f"{backup.location} is from a newer Millpond. Upgrade this one.")
    raise damaged(backup, f"{MANIFEST} cannot be read ({faults[0]['msg']})")


def damaged(backup: Storage, cause: str) -> BackupError:
    return BackupError(f"{backup.location} is damaged: {cause}. Use another backup.")


def transfer(source: Storage, name: str, target: Storage | None) -> Content:
    """Hashes a file, and copies it on the way if there is a target."""
    digest, size = hashlib.sha256(), 0

    def pieces() -> Iterator[bytes]:
        nonlocal size
        for piece in iter(partial(file.read, _PIECE_BYTES), b""):
            digest.update(piece)
            size += len(piece)
            yield piece

    with source.open(name) as file:
        if target:
            target.write_pieces(name, pieces())
        else:
            all(pieces())
    return Content(size=size, sha256=digest.hexdigest())


def for_each(
    names: Collection[str], work: Callable[[str], _T], label: str, observer: Observer
) -> dict[str, _T]:
    """Works on several files at once, since most are small and a bucket is slow to answer."""
    done: dict[str, _T] = {}
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool, observer.progress(label, len(names)) as show:
        for name, outcome in zip(names, pool.map(work, names), strict=True):
            done[name] = outcome
            show(len(done))
    return done


def open_storage(location: str, what: str) -> Storage:
    try:
        return Storage.at(location)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{what} cannot be used ({error}). Give a path, s3:// or gs://.") from None


def require_apart(backup: Storage, storage: Storage) -> None:
    one, other = (f"{place.filesystem.type_name}:{place.root}/" for place in (backup, storage))
    if one.startswith(other) or other.startswith(one):
        raise BackupError(
            f"The backup {backup.location} and the service's storage {storage.location} lie one "
            "within the other. Keep the backup somewhere else."
        )


@contextmanager
def explaining_faults(outcome: str) -> Iterator[None]:
    try:
        yield
    except (OSError, DBAPIError, sqlite3.Error) as error:
        cause = " ".join(str(getattr(error, "orig", error)).split())
        raise CopyError(f"{outcome} ({cause}). Fix that, and run the command again.") from None


@contextmanager
def privately() -> Iterator[None]:
    """Closes the files and folders that this process makes meanwhile to all other users."""
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)
