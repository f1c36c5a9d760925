"""A folder on disk or in a bucket. Files appear whole or not at all, and are never appended to."""

import os
import posixpath
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pyarrow import fs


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

    def exists(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(self._path(name)).type != fs.FileType.NotFound)

    def names_in(self, folder: str) -> list[str]:
        entries = self.filesystem.get_file_info(
            fs.FileSelector(self._path(folder), allow_not_found=True)
        )
        return sorted(entry.base_name for entry in entries)

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_file(self._path(name)) as file:
            return bytes(file.read())

    def write(self, name: str, content: bytes | memoryview) -> None:
        if self.local_path:
            _write_whole(self.local_path / name, content)
            return
        with self.filesystem.open_output_stream(self._path(name), compression=None) as file:
            file.write(content)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self._path(name))

    def remove_folder(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self._path(name))

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name)


def _write_whole(path: Path, content: bytes | memoryview) -> None:
    """Gives a disk what a bucket has by nature: no reader ever sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with staging.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)
