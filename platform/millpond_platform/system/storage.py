"""A folder on disk or in a bucket. Files appear whole or not at all, and are never appended to.

A missing file raises FileNotFoundError. An unreachable storage raises another OSError.
"""

import errno
import os
import posixpath
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, cast

from pyarrow import fs

from millpond_platform.system.bucket import Bucket, connect

_PAUSE_OVER_ACCESS, _MAX_PAUSE = 25, 4
_COPIED_BYTES = 1 << 20
UNFINISHED = re.compile(r"\..+\.[0-9a-f]{32}")  # the name of a file whose writer was killed

Stamp = tuple[int, int]  # a file's size, and the time of its last change in nanoseconds


class Disk:
    _files = fs.LocalFileSystem()

    def describe(self, path: str) -> fs.FileInfo:
        return self._files.get_file_info(path)

    def names_in(self, path: str) -> list[str]:
        try:  # pyarrow's listing fails if the folder is made while it looks
            return [entry.name for entry in Path(path).iterdir()]
        except FileNotFoundError:
            return []

    def files_in(self, path: str) -> dict[str, Stamp]:
        found: dict[str, Stamp] = {}
        with suppress(FileNotFoundError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_dir():
                    found |= self.files_in(entry.path)
                    continue
                with suppress(FileNotFoundError):  # pyarrow's listing would fail
                    found[entry.path] = entry.stat().st_size, entry.stat().st_mtime_ns
        return found

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read()

    def open(self, path: str) -> IO[bytes]:
        return cast(IO[bytes], self._files.open_input_file(path))

    def write(self, path: str, content: bytes | memoryview) -> None:
        with _writing_whole(Path(path)) as file:
            file.write(content)

    def write_pieces(self, path: str, pieces: Iterable[bytes | memoryview]) -> None:
        with _writing_whole(Path(path)) as file:
            file.writelines(pieces)

    def share(self, source: str, path: str) -> bool:
        """Makes a hard link. That is safe because a file is replaced, and never written into."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # some network filesystems have no links
            os.link(source, path)
            return True
        return False

    def read_at(self, path: str, start: int, size: int) -> bytes:
        with self._files.open_input_file(path) as file:
            return bytes(file.read_at(size, start))

    def remove(self, path: str) -> None:
        self._files.delete_file(path)

    def remove_folder(self, path: str) -> None:
        self._files.delete_dir(path)


@contextmanager
def _writing_whole(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with staging.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@dataclass(frozen=True)
class Storage:
    filesystem: fs.FileSystem
    root: str
    location: str

    @classmethod
    def at(cls, location: str | Path) -> "Storage":
        if isinstance(location, str) and "://" in location:
            return cls(*connect(location), location)
        root = str(Path(location).expanduser().resolve())
        return cls(fs.LocalFileSystem(), root, root)

    @property
    def local_path(self) -> Path | None:
        return Path(self.root) if isinstance(self.filesystem, fs.LocalFileSystem) else None

    def under(self, name: str) -> "Storage":
        place, mark, options = self.location.partition("?")  # a bucket's endpoint, say
        in_bucket = f"{place.rstrip('/')}/{name}{mark}{options}"
        root = self._path(name)
        return Storage(self.filesystem, root, root if self.local_path else in_bucket)

    @property
    def parent(self) -> "Storage":
        place, mark, options = self.location.partition("?")
        location = f"{posixpath.dirname(place.rstrip('/'))}{mark}{options}"
        return Storage(self.filesystem, posixpath.dirname(self.root), location)

    def beside(self, name: str) -> "Storage":
        """Returns a folder in the one that holds this one."""
        return self.parent.under(name)

    def pause_after(self, seconds: float, least: float) -> float:
        """Returns the pause after an access of `seconds`, so a bucket costs little GPU time."""
        slowed = 0 if self.local_path else min(_PAUSE_OVER_ACCESS * seconds, _MAX_PAUSE)
        return max(least, slowed)

    def exists(self, name: str) -> bool:
        return bool(self._files.describe(self._path(name)).type != fs.FileType.NotFound)

    def is_folder(self, name: str) -> bool:
        return bool(self._files.describe(self._path(name)).type == fs.FileType.Directory)

    def names_in(self, folder: str) -> list[str]:
        return sorted(self._files.names_in(self._path(folder)))

    def files_in(self, folder: str) -> dict[str, Stamp]:
        """Returns the files at any depth in a folder, by the names that `read` takes."""
        found = self._files.files_in(self._path(folder))
        return {posixpath.relpath(path, self.root): found[path] for path in sorted(found)}

    def read(self, name: str) -> bytes:
        return self._files.read(self._path(name))

    def read_at(self, name: str, start: int, size: int) -> bytes:
        return self._files.read_at(self._path(name), start, size)

    def open(self, name: str) -> IO[bytes]:
        """Opens a file to be read from start to end."""
        return self._files.open(self._path(name))

    def size(self, name: str) -> int:
        found = self._files.describe(self._path(name))
        if not found.is_file:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), found.path)
        return int(found.size)

    def write(self, name: str, content: bytes | memoryview) -> None:
        self._files.write(self._path(name), content)

    def copy_in(self, name: str, source: IO[bytes]) -> None:
        self.write_pieces(name, iter(partial(source.read, _COPIED_BYTES), b""))

    def share(self, source: "Storage", name: str) -> None:
        """Copies a file from a folder of the same storage, without reading it where it can."""
        if not self._files.share(source._path(name), self._path(name)):
            with source.open(name) as file:
                self.copy_in(name, file)

    def write_pieces(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        self._files.write_pieces(self._path(name), pieces)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.remove(self._path(name))

    def remove_folder(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.remove_folder(self._path(name))

    @property
    def _files(self) -> Disk | Bucket:
        return Disk() if self.local_path else Bucket(self.filesystem, self.root)

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name) if name else self.root
