"""What CSV files and spreadsheets share: finding the header, and reading the rows under it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from statistics import mode
from typing import Any, NamedTuple

from millpond_platform.chat.parsing.values import as_text, is_blank
from millpond_platform.common.data_files import Columns
from millpond_platform.common.errors import BadRowError, DataError
from millpond_platform.common.progress import Notify
from millpond_platform.common.text import counted, duplicate_column_fault, some_lines, typeable
from millpond_platform.data.preferences.layouts import find_layout
from millpond_platform.data.prompts.layouts import find_prompt_layout
from millpond_platform.data.rows import RawRow
from millpond_platform.data.shapes import UnknownShapeError, find_shape
from millpond_platform.spec.methods import SAMPLING

HEADER_WITHIN = 50  # rows

TableRow = tuple[int, Sequence[Any] | BadRowError]  # its line, and its cells

_LIKE_A_NAME = re.compile(r"(?=.*[^\W\d_]).{1,60}(?<![.?!:])", re.DOTALL)


class Header(NamedTuple):
    line: int
    names: tuple[str, ...]  # "" where a column has none
    named_columns: int  # how many of them its shape needs; 0 if it has none
    follows_a_gap: bool

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def extent(self) -> int:
        """Returns the width up to the last name, so that pandas' nameless index column counts."""
        return max((place for place, name in enumerate(self.names, 1) if name), default=0)


def find_header(top: Iterable[TableRow], columns: Columns) -> Header | None:
    """Returns the first row that names a shape, or else the first that is not a title."""
    rows, gap = [], False
    for line, cells in top:
        if not isinstance(cells, BadRowError):
            names = tuple(map(_name, cells))
            if any(names):
                rows.append(Header(line, names, _named_columns(names, columns), gap))
            gap = not any(names)
    for index, header in enumerate(rows):
        if header.named_columns > 1:
            return header
        # One word, such as "Text" or "Conversation", may also be a title or a cell of the data.
        is_title = header.width == 1 and any(later.named_columns > 1 for later in rows[index:])
        is_data = any(1 < earlier.width >= header.width for earlier in rows[:index])
        if header.named_columns and not is_title and not is_data:
            return header
    return _first_below_titles(rows)._replace(named_columns=0) if rows else None


def _first_below_titles(rows: list[Header]) -> Header:
    start = next((index for index, row in enumerate(rows) if row.width > 1), len(rows))
    body = rows[start:]
    # The later rows win a tie, since titles come first.
    extent = mode(row.extent for row in reversed(body or rows))
    if not body or (extent == 1 and rows[0].extent == 1):
        return rows[0]
    if start and _heads_a_series(rows[start - 1], body):
        return rows[start - 1]
    for index, row in enumerate(body):
        full = [later for later in body[index + 1 :] if later.extent >= extent]
        if row.width > 1 and not (full and _is_title(row, full[0], extent)):
            return row
    return body[0]


def _heads_a_series(row: Header, body: list[Header]) -> bool:
    """Recognises a pandas Series, whose header is `,name` over the rows' numbers."""
    return row.extent == 2 and all(one.extent <= 2 and one.names[0].isdigit() for one in body)


def _is_title(row: Header, next_full_row: Header, extent: int) -> bool:
    """Tells a title such as `Exported,2024-02-01` from a narrow header over unquoted commas."""
    signs = (next_full_row.follows_a_gap, _has_only_names(next_full_row))
    return any(signs) if row.extent < extent else all(signs) and not _has_only_names(row)


def _has_only_names(row: Header) -> bool:
    return all(_LIKE_A_NAME.fullmatch(name.strip()) for name in row.names if name)


def _name(cell: Any) -> str:
    """Returns a header cell as text, since a column may be headed by a year or a date."""
    try:
        text = as_text(cell, "")
    except BadRowError:
        return ""
    return text if typeable(text) else ""


def _named_columns(names: tuple[str, ...], columns: Columns) -> int:
    if columns.method in SAMPLING:
        with suppress(UnknownShapeError):
            found = find_prompt_layout(names, None, columns)
            return len(found.prompts) + len(found.answers[:1])
    try:
        if columns.method != "sft" and (layout := find_layout(names, columns)):
            return len(layout.columns)
        return len(find_shape(names, columns).required)
    except UnknownShapeError:
        return 0


def note_titles(name: str, header: Header, top: Iterable[TableRow], notify: Notify) -> None:
    """Notes what lies above the header, which may be rows that the user meant to train."""
    titles = [
        line
        for line, cells in top
        if line < header.line
        and not isinstance(cells, BadRowError)
        and (text := " ".join(str(cell).strip() for cell in cells if not is_blank(cell)))
        and not text.startswith("sep=")  # Excel's hint at the separator
    ]
    if titles:  # it quotes none, since a job's log outlives a deleted file
        notify(
            f"{name}: skipping {some_lines(titles)}, above the header on line {header.line}. "
            "Move any rows to train below it."
        )


def table_rows(
    name: str, header: Header, rows: Iterable[TableRow], *, padded: bool
) -> Iterator[RawRow]:
    """Yields the rows under the header. With `padded`, a short row only lacks empty cells."""
    named = {index: key for index, key in enumerate(header.names) if key}
    if twins := duplicate_column_fault(named.values()):
        raise DataError(f"{name}, line {header.line}: " + twins)
    width = header.extent
    for line, cells in rows:
        if line <= header.line:
            continue
        if isinstance(cells, BadRowError):
            yield RawRow(line, cells)
        elif all(map(is_blank, cells)) or tuple(cells) == header.names:
            continue
        elif not padded and (len(cells) < width or not all(map(is_blank, cells[width:]))):
            fault = (
                f"has {counted(len(cells), 'cell')} under a header of {width}. Fill in every "
                "column, and put double quotes around a cell that holds the separator or a line "
                "break."
            )
            yield RawRow(line, BadRowError(None, fault))
        else:
            filled = [*cells, *[None] * (width - len(cells))]
            yield RawRow(line, {key: filled[index] for index, key in named.items()})
