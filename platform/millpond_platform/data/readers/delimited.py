"""CSV and TSV. Every cell stays the text that it is: "007" and "NA" included."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO

from millpond_platform.data.readers.size import bounded_lines
from millpond_platform.data.readers.table import (
    HEADER_WITHIN,
    TableRow,
    find_header,
    table_records,
)
from millpond_platform.data.rows import LONGEST_ROW, BadRowError, Columns, Record

_SEPARATORS = ",;\t|"


def read_delimited(name: str, text: IO[str], columns: Columns) -> Iterator[Record]:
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
    # Whoever types "prompt, completion" puts the same space in every row.
    spaced = f"{separator} " in top[header.line - 1] and all(
        cell.startswith(" ") for cell in top[header.line - 1].split(separator)[1:]
    )
    body = chain(top[header.line :], lines)
    return table_records(name, header, _rows(body, header.line, separator, spaced), padded=False)


def _single_lines(lines: list[str], separator: str) -> Iterator[TableRow]:
    """Line by line, so that a stray quote in a title cannot swallow the header."""
    for number, line in enumerate(lines, 1):
        yield TableRow(number, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))


def _rows(lines: Iterable[str], offset: int, separator: str, spaced: bool) -> Iterator[TableRow]:
    latest = ""
    watched = (latest := text for text in lines)
    reader = csv.reader(watched, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        line = offset + reader.line_num + 1
        try:
            yield TableRow(line, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            last = offset + reader.line_num
            if separator == "\t" and last == line:  # plain TSV has no quoting
                yield TableRow(line, latest.removesuffix("\n").split("\t"))
                continue
            reach = f", and takes in the lines up to {last}" if last > line else ""
            fault = (
                f"has a stray or unclosed quote ({error}){reach}. Put double quotes around the "
                'whole cell, and write a quote inside it as "".'
            )
            yield TableRow(line, BadRowError(None, fault))
