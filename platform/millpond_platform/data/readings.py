"""Gives each source its columns, and the reader that turns its rows into what a method trains."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from millpond_platform.chat.parsing.labels import Numbers, numbers_in
from millpond_platform.common.data_files import Columns, check_reading
from millpond_platform.common.data_parts import Part
from millpond_platform.common.errors import BadRowError, DataError
from millpond_platform.common.progress import Observer
from millpond_platform.common.sources import DataSource
from millpond_platform.data.preferences.reader import PreferenceReader
from millpond_platform.data.preferences.scored import ScoredReplyReader
from millpond_platform.data.prompts.reader import PromptReader
from millpond_platform.data.readers.files import ReadOptions, read_file
from millpond_platform.data.shapes import RowReader
from millpond_platform.data.source_rows import Reader
from millpond_platform.spec.methods import SAMPLING

_OPTIONS = {"prompt-column": "prompt=", "completion-column": "completion="}


class Reading(NamedTuple):
    part: Part
    options: ReadOptions
    reader: Reader  # its own, which expects no columns because another source had them


def readings_of(
    parts: Sequence[Part], options: ReadOptions, *, for_training: bool
) -> list[Reading]:
    pairs = [(part, _with_own_columns(options, part.source)) for part in parts]

    @cache
    def numbers(column: str) -> set[float]:
        """Looks ahead in a column, once, to tell a label of 0 or 1 from a class or a grade."""
        if not all(file.is_file() for part in parts for file in part.files):
            return {1}  # a pipe can be read only once, so assume a label and train no bad row
        rows = (row for part, own in pairs for row in parsed_rows(part.files, own, Observer()))
        return numbers_in(row.get(column) for row in rows)

    return [
        Reading(part, own, _reader(own, numbers, for_training=for_training)) for part, own in pairs
    ]


def parsed_rows(
    files: Iterable[Path], options: ReadOptions, observer: Observer
) -> Iterator[Mapping[str, Any]]:
    rows = (row.value for file in files for row in read_file(file, options, observer))
    return (row for row in rows if not isinstance(row, BadRowError))


def _with_own_columns(options: ReadOptions, source: DataSource) -> ReadOptions:
    prompts, completion = source.prompt_column, source.completion_column
    if not prompts and not completion:
        return options
    prompt = prompts if len(prompts) > 1 else next(iter(prompts), None)
    columns = Columns(prompt, completion, options.columns.method)
    try:
        check_reading(columns, None)
    except DataError as error:
        fault = error.message.render(lambda slot: _OPTIONS.get(slot.value))
        raise DataError(f"{source.name}: " + fault) from None
    return replace(options, columns=columns)


def _reader(options: ReadOptions, numbers: Numbers, *, for_training: bool) -> Reader:
    columns = options.columns
    if columns.method == "sft":
        return RowReader(columns, for_training=for_training, numbers=numbers)
    if columns.method in SAMPLING:
        return PromptReader(columns, for_training=for_training, numbers=numbers)
    if columns.method == "reward_model" and options.is_scored:
        return ScoredReplyReader(columns, numbers=numbers)
    return PreferenceReader(columns, numbers=numbers)
