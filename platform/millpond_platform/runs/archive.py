"""An adapter folder as one file."""

import tarfile
from collections.abc import Iterable
from typing import IO

from millpond_platform.storage import Storage


def write_archive(folder: Storage, names: Iterable[str], file: IO[bytes]) -> None:
    """With no times or owners in it, so that the same adapter always gives the same bytes."""
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name in names:
            entry = tarfile.TarInfo(f"adapter/{name}")
            entry.size = folder.size(name)
            with folder.open(name) as content:
                archive.addfile(entry, content)
