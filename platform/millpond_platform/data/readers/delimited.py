"""CSV and TSV. Every cell stays the text that it is: "007" and "NA" included."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO

from millpond_platform.data.readers.size import bounded_lines
from millpond_platform.data.readers.table import (
    HEADER_WITHIN,
    TableRow,
    find_header,
    note_titles,
    table_records,
)
from millpond_platform.data.rows import (
    LONGEST_ROW,
    BadRowError,
    Columns,
    Notify,
    Record,
    some_lines,
)

_SEPARATORS = ",;\t|"
_FENCE = re.compile(r"(```+|~~~+)\w*\s*")
_FENCE_FAULT = "is a Markdown code fence. Remove both fence lines."


def read_delimited(name: str, text: IO[str], columns: Columns, notify: Notify) -> Iterator[Record]:
    """The separator is the one under which a header appears."""
    csv.field_size_limit(LONGEST_ROW)
    lines = bounded_lines(name, text)
    top = list(islice(lines, HEADER_WITHIN))
    candidates = [
        (header, separator)
        for separator in _SEPARATORS
        if (header := find_header(_single_lines(top, separator), columns))
    ]
    if not candidates:
        return iter(())
    header, separator = max(candidates, key=lambda candidate: candidate[0][:3])
    note_titles(name, header, _single_lines(top, separator), notify)
    # Whoever types "prompt, completion" puts the same space in every row.
    spaced = f"{separator} " in top[header.line - 1] and all(
        cell.startswith(" ") for cell in top[header.line - 1].split(separator)[1:]
    )
    body = chain(top[header.line :], lines)
    rows = _noting_swallowed(name, _rows(body, header.line, separator, spaced), separator, notify)
    return table_records(name, header, rows, padded=False)


def _single_lines(lines: list[str], separator: str) -> Iterator[TableRow]:
    """Line by line, so that a stray quote in a title cannot swallow the header."""
    for number, line in enumerate(lines, 1):
        yield number, next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _rows(lines: Iterable[str], offset: int, separator: str, spaced: bool) -> Iterator[TableRow]:
    latest = ""
    watched = (latest := text for text in lines)
    reader = csv.reader(watched, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        line = offset + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = offset + reader.line_num
            if separator == "\t" and last == line:  # plain TSV has no quoting
                yield line, latest.removesuffix("\n").split("\t")
                continue
            reach = f", and takes in the lines up to {last}" if last > line else ""
            fault = (
                f"has a stray or unclosed quote ({error}){reach}. Put double quotes around the "
                'whole cell, and write a quote inside it as "".'
            )
            yield line, BadRowError(None, fault)
        else:
            yield line, BadRowError(None, _FENCE_FAULT) if _FENCE.fullmatch(latest) else cells


def _noting_swallowed(
    name: str, rows: Iterable[TableRow], separator: str, notify: Notify
) -> Iterator[TableRow]:
    """Two stray quotes make one valid cell of the rows between them, so this is only a note."""
    lines = []
    for line, cells in rows:
        if not isinstance(cells, BadRowError) and _swallows_rows(cells, separator):
            lines.append(line)
        yield line, cells
    if lines:
        notify(
            f"{name}, {some_lines(lines)}: a quoted cell runs over lines that look like rows, and "
            'is read as one cell. If they are rows, remove the stray quotes or write each as "" '
            "in a quoted cell."
        )


def _swallows_rows(cells: Sequence[str], separator: str) -> bool:
    """Whether a cell ends its own row, holds mostly whole ones, and then begins another."""
    per_row = len(cells) - 1
    for column, cell in enumerate(cells):
        if "\n" in cell and separator in cell and per_row:
            first, *between, last = cell.split("\n")
            whole = [line.count(separator) == per_row for line in between if line.strip()]
            ends = first.count(separator), last.count(separator)
            if ends == (per_row - column, column) and 2 * sum(whole) >= len(whole):
                return True
    return False
