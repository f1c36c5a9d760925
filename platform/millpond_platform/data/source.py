"""Checks every row of the data files, and chooses those to train on and to hold out."""

import hashlib
import json
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from millpond_platform.chat.comparison import Comparison
from millpond_platform.chat.messages import Chat
from millpond_platform.chat.parsing.labels import Numbers, numbers_in
from millpond_platform.common.data_files import (
    Columns,
    DataPaths,
    check_reading,
    find_files,
    is_named_as_held_out,
)
from millpond_platform.common.errors import BadRowError, DataError, blaming
from millpond_platform.common.messages import say
from millpond_platform.common.progress import Observer
from millpond_platform.common.text import counted, listed
from millpond_platform.data.preferences.reader import LeftOut, PreferenceReader
from millpond_platform.data.preferences.scored import ScoredReplyReader
from millpond_platform.data.prompts.prompt import Prompt, columns_of
from millpond_platform.data.prompts.reader import PromptReader
from millpond_platform.data.readers.files import ReadOptions, holds_more_than, read_file
from millpond_platform.data.rows import Problems, RawRow
from millpond_platform.data.selection import Ranking, select
from millpond_platform.data.shapes import RowReader, UnknownShapeError
from millpond_platform.results.data_report import Place
from millpond_platform.spec.recipe import MAX_EXAMPLES, Recipe

_ENOUGH_TO_REFUSE = 1_000  # rows, if none has a shape that the method reads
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


class Source:
    """Collects the good rows of some files. Their chats wait on disk, to keep memory small."""

    # Set by `choose`.
    rows: list[SourceRow]
    dataset_hash: str
    has_reasoning: bool

    def __init__(
        self, spool: IO[bytes], reader: Reader, options: ReadOptions, held_out: Collection[bytes]
    ) -> None:
        self._spool, self._reader, self._options, self._held_out = spool, reader, options, held_out
        # Only these few bytes are kept for each good row, until `choose` has sampled them.
        self._ids: list[str] = []
        self._lines, self._ends, self._reasoning = array("q"), array("q", [0]), bytearray()
        self._groups = bytearray()  # of rows that go by their prompt
        self._file_starts: list[int] = []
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
        return list(self._reader.shapes)

    def chat(self, row: SourceRow) -> Chat:
        return Chat.from_bytes(self._spooled(row.start, row.end))

    def comparison(self, row: SourceRow) -> Comparison:
        return Comparison.from_bytes(self._spooled(row.start, row.end))

    def prompt(self, row: SourceRow) -> Prompt:
        return Prompt.from_bytes(self._spooled(row.start, row.end))

    def columns(self, row: SourceRow) -> dict[str, Any]:
        self._spool.seek(row.start)
        return dict(json.loads(self._spool.read(row.end - row.start).partition(b"\n")[2]))

    def start_file(self, file: Path) -> None:
        self.files.append(self._options.name(file))
        self._file_starts.append(len(self._ids))
        self._units.append("line")

    def add(self, row: RawRow) -> None:
        self._units[-1] = self._options.unit or row.unit
        self.rows_read += 1
        place = Place(self.files[-1], row.line, self._units[-1])
        try:
            if isinstance(row.value, BadRowError):
                raise row.value
            own_id, found = self._reader.read(row.value)
            if isinstance(found, LeftOut):
                self.left_out.setdefault(found, []).append(place)
                return
            if isinstance(found, Chat) and found.masked and not self._options.completion_only:
                raise BadRowError(
                    found.masked,
                    "is masked, but dataset.completionOnly is false, which trains every token. "
                    "Set it to true in the recipe, or remove the mask.",
                )
            contents = [(one, one.to_bytes()) for one in _each(found)]
        except BadRowError as fault:
            self.problems.add(place, fault)
            self._unknown_shapes += isinstance(fault, UnknownShapeError)
            return
        columns = b""
        if self._options.keeps_columns:  # which may not make a row bad, or graders would move it
            text = json.dumps(columns_of(row.value), ensure_ascii=False)
            columns = b"\n" + text.encode(errors="replace")
        for one, content in contents:
            self._keep(own_id or str(self.rows_read), row.line, one, content, columns)

    def _keep(self, row_id: str, line: int, row: Parsed, content: bytes, columns: bytes) -> None:
        # The same prompts are split alike, whatever types their file gives the other columns.
        self._hash.update(row.prompt_digest if isinstance(row, Prompt) else content)
        if self._held_out or not isinstance(row, Chat):
            if (group := _group_of(row, content)) in self._held_out:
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

    def choose(
        self, most: int, seed: int, split: str, dataset_hash: str | None, observer: Observer
    ) -> None:
        """Sets `rows` to at most `most` of the good rows, once all have been added."""
        self.dataset_hash = dataset_hash or self._hash.hexdigest()
        chosen = select(Ranking(self.dataset_hash, seed, split), self._ids, most)
        if len(chosen) < len(self._ids):
            observer.note(
                f"Using {len(chosen):,} of {len(self._ids):,} rows "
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
        return SourceRow(self._ids[index], place, digest, group or digest, start, end)

    def _spooled(self, start: int, end: int) -> bytes:
        self._spool.seek(start)
        return self._spool.read(end - start).partition(b"\n")[0]  # before any columns


def grades_held_out_rows(recipe: Recipe) -> bool:
    """Says whether graders score the held-out replies of a method that does not need them."""
    return bool(recipe.graders) and recipe.method in ("sft", "dpo", "kto")


def read_options(recipe: Recipe, data: DataPaths, max_bytes: int) -> ReadOptions:
    asked, own = recipe.dataset, recipe.millpond
    columns = Columns(own.prompt_column, own.completion_column, recipe.method)
    check_reading(columns, own.encoding)
    return ReadOptions(
        columns,
        own.encoding,
        max_bytes,
        asked.completion_only,
        data.names,
        data.unit,
        own.skip_bad_rows,
        keeps_columns=grades_held_out_rows(recipe),
        is_scored=bool(own.evaluate),
    )


def open_sources(
    recipe: Recipe, data: DataPaths, max_bytes: int, observer: Observer, stack: ExitStack
) -> list[Source]:
    """Opens the training rows, without any that is held out, and then the held-out rows, if any."""
    asked, options = recipe.dataset, read_options(recipe, data, max_bytes)
    files = find_files(data.train, data.held_out, observer.note)
    named = [file for file in files.train if is_named_as_held_out(file) and file in data.train]
    if named and len(named) < len(files.train) and not options.is_scored:
        note = "{file} is trained on, as it was named. To hold it out, use {--eval}."
        observer.note(say(note, file=options.name(named[0])))
    opened = partial(
        open_source,
        options=options,
        seed=asked.selection_seed,
        observer=observer,
        dataset_hash=data.dataset_hash,
    )
    held_out = []
    if files.held_out:
        with blaming("data.heldOut", DataError):
            held_out = [stack.enter_context(opened(files.held_out, split=asked.validation_split))]
    with blaming("data.keptOut", DataError):
        unscored = set(_groups_in([*files.kept_out, *data.kept_out], options, observer))
    train = opened(
        files.train,
        split=asked.validation_split if options.is_scored else asked.train_split,
        most=asked.max_examples if asked.max_examples < MAX_EXAMPLES else None,
        held_out=unscored | {row.group for source in held_out for row in source.rows},
    )
    return [stack.enter_context(train), *held_out]


@contextmanager
def open_source(
    files: Sequence[Path],
    options: ReadOptions,
    *,
    seed: int,
    split: str,
    observer: Observer,
    most: int | None = None,
    held_out: Collection[bytes] = (),
    dataset_hash: str | None = None,
) -> Iterator[Source]:
    """Reads the files, and keeps up to `most` rows whose groups are not in `held_out`."""
    for_training = split == "train"
    if most is None and holds_more_than(MAX_EXAMPLES, files, options):
        raise _too_many_rows(for_training=for_training)
    reader = reader_for(files, options, for_training=for_training)
    with tempfile.TemporaryFile() as spool:
        source = Source(spool, reader, options, held_out)
        for file in files:
            source.start_file(file)
            for row in read_file(file, options, observer, observer.note):
                if most is None and source.rows_read == MAX_EXAMPLES:
                    raise _too_many_rows(for_training=for_training)
                source.add(row)
                if source.rows_read == _ENOUGH_TO_REFUSE and not options.skips_bad_rows:
                    source.refuse_if_unusable()
        source.refuse_if_unusable()
        side = "training" if for_training else "scored" if options.is_scored else "held-out"
        if (ignored := reader.ignored) and isinstance(reader, PromptReader):
            observer.note(
                f"Only the graders will see {counted(len(ignored), 'column')} of the {side} data: "
                f"{listed(ignored)}."
            )
        elif ignored:
            observer.note(
                f"Ignoring {counted(len(ignored), 'column')} of the {side} data, which the model "
                f"will not see: {listed(ignored)}."
            )
        for column, rows in reader.empty_prompts.items():
            observer.note(
                f"{listed([column])} is empty in {counted(rows, 'row')} of the {side} data, so the "
                "prompt there has only the other columns."
            )
        if isinstance(reader, PreferenceReader) and reader.narrowed:
            observer.note(
                f"Using only the best and the worst replies of {counted(reader.narrowed, 'row')} "
                + say("of the {side} data. {--method} reward_model uses them all.", side=side)
            )
        source.choose(most or MAX_EXAMPLES, seed, split, dataset_hash, observer)
        yield source


def parsed_rows(
    files: Iterable[Path], options: ReadOptions, observer: Observer
) -> Iterator[Mapping[str, Any]]:
    rows = (row.value for file in files for row in read_file(file, options, observer))
    return (row for row in rows if not isinstance(row, BadRowError))


def _groups_in(files: Sequence[Path], options: ReadOptions, observer: Observer) -> Iterator[bytes]:
    """Yields the good rows' groups. A bad row, such as one with no answer, has no good copy."""
    reader = reader_for(files, options, for_training=False)
    for row in parsed_rows(files, options, observer):
        with suppress(BadRowError):
            if not isinstance(found := reader.read(row)[1], LeftOut):
                yield from (_group_of(one, one.to_bytes()) for one in _each(found))


def _each(found: Chat | Prompt | list[Comparison]) -> Sequence[Parsed]:
    return found if isinstance(found, list) else [found]


def _group_of(row: Parsed, content: bytes) -> bytes:
    return hashlib.sha256(content).digest() if isinstance(row, Chat) else row.prompt_digest


def reader_for(files: Sequence[Path], options: ReadOptions, *, for_training: bool) -> Reader:
    columns, numbers = options.columns, _numbers(files, options)
    if columns.method == "sft":
        return RowReader(columns, for_training=for_training, numbers=numbers)
    if columns.method == "grpo":
        return PromptReader(columns, for_training=for_training, numbers=numbers)
    if columns.method == "reward_model" and options.is_scored:
        return ScoredReplyReader(columns, numbers=numbers)
    return PreferenceReader(columns, numbers=numbers)


def _numbers(files: Sequence[Path], options: ReadOptions) -> Numbers:
    """Looks ahead in a column, once, to tell a label of 0 or 1 from a class or a grade."""

    @cache
    def in_column(name: str) -> set[float]:
        if not all(map(Path.is_file, files)):
            return {1}  # a pipe can be read only once, so assume a label and train no bad row
        return numbers_in(row.get(name) for row in parsed_rows(files, options, Observer()))

    return in_column


def _too_many_rows(*, for_training: bool) -> DataError:
    if for_training:
        return DataError(
            f"The training data has more than {MAX_EXAMPLES:,} rows, the most that a run takes. "
            + say("Choose some of them with a {--max-examples} below that, or split the data and ")
            + say("train each part {--from} the one before.")
        )
    return DataError(
        f"The held-out data has more than {MAX_EXAMPLES:,} rows, the most that a run takes. Give "
        + say("{--eval} a part of it.")
    )
