"""A folder on disk or in a bucket. Files appear whole or not at all, and are never appended to."""

import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from pyarrow import fs

_PAUSE_OVER_ACCESS, _LONGEST_PAUSE = 25, 4


@dataclass(frozen=True)
class Storage:
    filesystem: fs.FileSystem
    root: str
    location: str

    @classmethod
    def at(cls, location: str | Path) -> "Storage":
        if isinstance(location, str) and "://" in location:
            filesystem, root = fs.FileSystem.from_uri(location)
            return cls(filesystem, root, location)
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

    def pause_after(self, seconds: float, least: float) -> float:
        """Between two accesses from a training loop, of which one took `seconds`. A bucket's are
        slow enough to cost GPU time."""
        slowed = 0 if self.local_path else min(_PAUSE_OVER_ACCESS * seconds, _LONGEST_PAUSE)
        return max(least, slowed)

    def exists(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(self._path(name)).type != fs.FileType.NotFound)

    def is_folder(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(self._path(name)).type == fs.FileType.Directory)

    def names_in(self, folder: str) -> list[str]:
        entries = self.filesystem.get_file_info(
            fs.FileSelector(self._path(folder), allow_not_found=True)
        )
        return sorted(entry.base_name for entry in entries)

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_file(self._path(name)) as file:
            return bytes(file.read())

    def open(self, name: str) -> IO[bytes]:
        return cast(IO[bytes], self.filesystem.open_input_file(self._path(name)))

    def size(self, name: str) -> int:
        return int(self.filesystem.get_file_info(self._path(name)).size)

    def write(self, name: str, content: bytes | memoryview) -> None:
        with self._writing(name) as file:
            file.write(content)

    def copy_in(self, name: str, source: IO[bytes]) -> None:
        with self._writing(name) as file:
            shutil.copyfileobj(source, file, 1 << 20)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self._path(name))

    def remove_folder(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self._path(name))

    def _writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        if self.local_path:
            return _writing_whole(self.local_path / name)
        stream = self.filesystem.open_output_stream(self._path(name), compression=None)
        return cast(IO[bytes], stream)

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name)


@contextmanager
def _writing_whole(path: Path) -> Iterator[IO[bytes]]:
    """Gives a disk what a bucket has by nature: no reader ever sees half a file."""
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
