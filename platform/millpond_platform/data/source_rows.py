"""Checks the rows of one side of the data, keeps the good ones, and chooses among them."""

import hashlib
import json
from array import array
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from millpond_platform.chat.comparison import Comparison
from millpond_platform.chat.messages import Chat
from millpond_platform.common.errors import BadRowError, DataError
from millpond_platform.common.messages import say
from millpond_platform.common.progress import Observer
from millpond_platform.common.sources import DataSource
from millpond_platform.data.preferences.reader import LeftOut, PreferenceReader
from millpond_platform.data.prompts.prompt import Prompt, columns_of
from millpond_platform.data.prompts.reader import PromptReader
from millpond_platform.data.readers.files import ReadOptions
from millpond_platform.data.rows import Problems, RawRow
from millpond_platform.data.selection import Ranking, select
from millpond_platform.data.shapes import MAX_SHAPES_NAMED, RowReader, UnknownShapeError
from millpond_platform.results.data_report import Place

_DIGEST_BYTES = 32

Reader = RowReader | PreferenceReader | PromptReader
Parsed = Chat | Comparison | Prompt


@dataclass(frozen=True, slots=True)
class SourceRow:
    id: str
    place: Place
    digest: bytes
    group: bytes  # shared by rows that are held out together: copies, or those with one prompt
    start: int  # of the chat in the spool
    end: int
    part: int  # which of the side's sources it is from


@dataclass
class PartRead:
    """One source of a side, as far as it has been read."""

    source: DataSource
    first_row: int  # among the side's good rows
    rows_before: int  # that the sources before it have, good or bad
    rows_read: int = 0
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)  # only under a row limit


class Source:
    """Collects the good rows of some files. Their chats wait on disk, to keep memory small."""

    # Set by `choose`.
    rows: list[SourceRow]
    dataset_hash: str
    has_reasoning: bool

    def __init__(self, spool: IO[bytes], options: ReadOptions, held_out: Collection[bytes]) -> None:
        self._spool, self._options, self._held_out = spool, options, held_out
        self.parts: list[PartRead] = []
        self.readers: list[Reader] = []  # of each part
        # Only these few bytes are kept for each good row, until `choose` has sampled them.
        self._ids: list[str | int] = []  # a row's own, or else its position
        self._lines, self._ends, self._reasoning = array("q"), array("q", [0]), bytearray()
        self._groups = bytearray()  # of rows that go by their prompt
        self._file_starts: list[int] = []
        self._file_parts: list[int] = []
        self._units: list[str] = []  # what each file calls a row
        self._hash = hashlib.sha256()
        self._unknown_shapes = 0
        self.files: list[str] = []
        self.rows_read = 0
        self.problems = Problems()
        self.kept_out: list[bytes] = []  # the group of each row that is in `held_out`
        self.left_out: dict[LeftOut, list[Place]] = {}

    @property
    def shapes(self) -> list[str]:
        names = dict.fromkeys(name for reader in self.readers for name in reader.shapes)
        return list(names)[:MAX_SHAPES_NAMED]

    @property
    def content_hash(self) -> str:
        return self._hash.hexdigest()

    def chat(self, row: SourceRow) -> Chat:
        return Chat.from_bytes(self._spooled(row.start, row.end))

    def comparison(self, row: SourceRow) -> Comparison:
        return Comparison.from_bytes(self._spooled(row.start, row.end))

    def prompt(self, row: SourceRow) -> Prompt:
        return Prompt.from_bytes(self._spooled(row.start, row.end))

    def columns(self, row: SourceRow) -> dict[str, Any]:
        self._spool.seek(row.start)
        return dict(json.loads(self._spool.read(row.end - row.start).partition(b"\n")[2]))

    def start_part(self, source: DataSource, reader: Reader) -> None:
        last = self.readers[-1] if self.readers else None
        if isinstance(reader, PreferenceReader) and isinstance(last, PreferenceReader):
            reader.are_texts = last.are_texts  # plain texts do not mix with chats
        self.parts.append(PartRead(source, len(self._ids), self.rows_read))
        self.readers.append(reader)

    def start_file(self, file: Path) -> None:
        self.files.append(self._options.name(file))
        self._file_starts.append(len(self._ids))
        self._file_parts.append(len(self.parts) - 1)
        self._units.append("line")

    def add(self, row: RawRow) -> None:
        self._units[-1] = self._options.unit or row.unit
        self.rows_read += 1
        self.parts[-1].rows_read += 1
        place = Place(self.files[-1], row.line, self._units[-1])
        try:
            if isinstance(row.value, BadRowError):
                raise row.value
            own_id, found = self.readers[-1].read(row.value)
            if isinstance(found, LeftOut):
                self.left_out.setdefault(found, []).append(place)
                return
            if isinstance(found, Chat) and found.masked and not self._options.completion_only:
                raise BadRowError(
                    found.masked,
                    "is masked, but dataset.completionOnly is false, which trains every token. "
                    "Set it to true in the recipe, or remove the mask.",
                )
            contents = [(one, one.to_bytes()) for one in each_of(found)]
        except BadRowError as fault:
            self.problems.add(place, fault)
            self._unknown_shapes += isinstance(fault, UnknownShapeError)
            return
        columns = b""
        if self._options.keeps_columns:  # which may not make a row bad, or graders would move it
            text = json.dumps(columns_of(row.value), ensure_ascii=False)
            columns = b"\n" + text.encode(errors="replace")
        for one, content in contents:
            self._keep(own_id or self.rows_read, row.line, one, content, columns)

    def _keep(
        self, row_id: str | int, line: int, row: Parsed, content: bytes, columns: bytes
    ) -> None:
        # The same prompts are split alike, whatever types their file gives the other columns.
        hashed = row.prompt_digest if isinstance(row, Prompt) else content
        self._hash.update(hashed)
        if self.parts[-1].source.rows:
            self.parts[-1].digest.update(hashed)
        if self._held_out or not isinstance(row, Chat):
            if (group := group_of(row, content)) in self._held_out:
                self.kept_out.append(group)
                return
            if not isinstance(row, Chat):
                self._groups += group
        self._ids.append(row_id)
        self._reasoning.append(row.has_reasoning)
        self._lines.append(line)
        self._ends.append(self._ends[-1] + self._spool.write(content + columns))

    def refuse_if_unusable(self) -> None:
        if not self.rows_read:
            names = ", ".join(self.files[:10])
            raise DataError(f"{names} is empty: it has no rows. Give a file with examples in it.")
        if self._unknown_shapes == self.rows_read:
            first = self.problems.first[0]
            raise DataError(f"{first.file} " + first.message)

    def within_limits(self, seed: int, split: str) -> Sequence[int]:
        """Returns the rows that the sources' own limits leave, once all have been added.

        A source goes by its own hash and positions, so the rest of the mix does not move its rows.
        """
        if not any(part.source.rows for part in self.parts):
            return range(len(self._ids))
        kept: list[int] = []
        ends = [*(part.first_row for part in self.parts[1:]), len(self._ids)]
        for part, end in zip(self.parts, ends, strict=True):
            own = self._ids[part.first_row : end]
            ids = [one if isinstance(one, str) else str(one - part.rows_before) for one in own]
            ranking = Ranking(part.digest.hexdigest(), seed, split)
            kept += (part.first_row + at for at in select(ranking, ids, part.source.rows or end))
        return kept

    def choose(self, among: Sequence[int], most: int, ranking: Ranking, observer: Observer) -> None:
        """Sets `rows` to at most `most` of these good rows."""
        self.dataset_hash = ranking.dataset_hash
        chosen = [among[at] for at in select(ranking, [str(self._ids[at]) for at in among], most)]
        if len(chosen) < len(among):
            observer.note(
                f"Using {len(chosen):,} of {len(among):,} rows "
                + say("({--max-examples}), by a stable hash.")
            )
        self.rows = list(map(self._row, chosen))
        self.has_reasoning = any(self._reasoning[index] for index in chosen)

    def _row(self, index: int) -> SourceRow:
        start, end = self._ends[index], self._ends[index + 1]
        file = bisect_right(self._file_starts, index) - 1
        place = Place(self.files[file], self._lines[index], self._units[file])
        digest = hashlib.sha256(self._spooled(start, end)).digest()
        group = bytes(self._groups[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES])
        part = self._file_parts[file]
        return SourceRow(str(self._ids[index]), place, digest, group or digest, start, end, part)

    def _spooled(self, start: int, end: int) -> bytes:
        self._spool.seek(start)
        return self._spool.read(end - start).partition(b"\n")[0]  # before any columns


def each_of(found: Chat | Prompt | list[Comparison]) -> Sequence[Parsed]:
    return found if isinstance(found, list) else [found]


def group_of(row: Parsed, content: bytes) -> bytes:
    return hashlib.sha256(content).digest() if isinstance(row, Chat) else row.prompt_digest
