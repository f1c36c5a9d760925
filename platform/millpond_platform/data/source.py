"""One pass over the data files: every row is checked, and only the chosen ones are kept."""

import hashlib
import re
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from millpond_platform.data.chat import Chat
from millpond_platform.data.readers.files import ReadOptions, find_files, read_file
from millpond_platform.data.rows import BadRowError, Notify, Place, Problem
from millpond_platform.data.selection import Ranking, select
from millpond_platform.data.shapes import RowReader, UnknownShapeError
from millpond_platform.errors import DataError
from millpond_platform.observer import Advance, Observer

MOST_PROBLEMS_KEPT = 100
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.I)


@dataclass
class Problems:
    """The first few bad rows, and the count of them all."""

    first: list[Problem] = field(default_factory=list)
    count: int = 0

    def add(self, place: Place, fault: BadRowError) -> None:
        self.count += 1
        if len(self.first) < MOST_PROBLEMS_KEPT:
            self.first.append(Problem(place, fault.field, fault.reason))


@dataclass(frozen=True)
class SourceRow:
    id: str
    place: Place
    digest: bytes
    span: tuple[int, int]  # of the chat in the spool


@dataclass(frozen=True)
class Source:
    """The chosen rows. Their chats wait on disk, so memory does not grow with the file."""

    files: list[str]
    shapes: list[str]
    dataset_hash: str
    rows_read: int
    rows: list[SourceRow]
    has_reasoning: bool
    problems: Problems
    spool: IO[bytes]

    def chat(self, row: SourceRow) -> Chat:
        return Chat.from_bytes(_read_span(self.spool, row.span))


@contextmanager
def open_source(
    paths: Sequence[Path],
    options: ReadOptions,
    *,
    seed: int,
    split: str,
    most: int,
    observer: Observer,
    dataset_hash: str | None = None,
) -> Iterator[Source]:
    files = find_files(paths, observer.note)
    for file in set(files) - set(paths):
        if split == "train" and _HELD_OUT_NAME.search(file.name):
            observer.note(f"{file} is trained on with the rest. If it is held out, use --eval.")
    with tempfile.TemporaryFile() as spool:
        scan = _Scan(spool, options, for_training=split == "train")
        for file in files:
            with observer.progress(f"Reading {file.name}", file.stat().st_size) as advance_to:
                scan.read(file, advance_to, observer.note)
        scan.refuse_if_unusable(paths)

        dataset_hash = dataset_hash or scan.dataset_hash.hexdigest()
        chosen = select(Ranking(dataset_hash, seed, split), scan.ids, most)
        if len(chosen) < len(scan.ids):
            flag = "--max-examples" if split == "train" else "the limit on held-out rows"
            observer.note(
                f"Using {len(chosen):,} of {len(scan.ids):,} rows ({flag}), by a stable hash."
            )
        yield Source(
            files=scan.files,
            shapes=list(scan.reader.shapes),
            dataset_hash=dataset_hash,
            rows_read=scan.rows_read,
            rows=[scan.row(index) for index in chosen],
            has_reasoning=any(scan.reasoning[index] for index in chosen),
            problems=scan.problems,
            spool=spool,
        )


class _Scan:
    """Keeps a few bytes for each good row."""

    def __init__(self, spool: IO[bytes], options: ReadOptions, *, for_training: bool) -> None:
        self._spool, self._options = spool, options
        self._lines, self._ends = array("q"), array("q", [0])
        self._file_starts: list[int] = []
        self._units: list[str] = []
        self._unknown_shapes = 0
        self.reader = RowReader(options.columns, for_training=for_training)
        self.dataset_hash = hashlib.sha256()
        self.problems = Problems()
        self.files: list[str] = []
        self.ids: list[str] = []
        self.reasoning = bytearray()
        self.rows_read = 0

    def read(self, file: Path, advance_to: Advance, notify: Notify) -> None:
        self.files.append(str(file))
        self._file_starts.append(len(self.ids))
        self._units.append("line")
        for line, value, unit in read_file(file, self._options, advance_to, notify):
            self._units[-1] = unit
            self.rows_read += 1
            try:
                if isinstance(value, BadRowError):
                    raise value
                own_id, chat = self.reader.read(value)
                content = chat.to_bytes()
            except BadRowError as fault:
                self.problems.add(Place(str(file), line, unit), fault)
                self._unknown_shapes += isinstance(fault, UnknownShapeError)
                continue
            self.dataset_hash.update(content)
            self.ids.append(own_id or str(self.rows_read))
            self.reasoning.append(chat.has_reasoning)
            self._lines.append(line)
            self._ends.append(self._ends[-1] + self._spool.write(content))

    def refuse_if_unusable(self, paths: Sequence[Path]) -> None:
        if not self.rows_read:
            names = ", ".join(map(str, paths))
            raise DataError(f"{names} is empty: it has no rows. Give a file with examples in it.")
        if self._unknown_shapes == self.rows_read:
            first = self.problems.first[0]
            raise DataError(f"{first.place.file} {first.reason}")

    def row(self, index: int) -> SourceRow:
        span = self._ends[index], self._ends[index + 1]
        file = bisect_right(self._file_starts, index) - 1
        place = Place(self.files[file], self._lines[index], self._units[file])
        digest = hashlib.sha256(_read_span(self._spool, span)).digest()
        return SourceRow(self.ids[index], place, digest, span)


def _read_span(spool: IO[bytes], span: tuple[int, int]) -> bytes:
    spool.seek(span[0])
    return spool.read(span[1] - span[0])
