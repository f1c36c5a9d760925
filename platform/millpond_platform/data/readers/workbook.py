"""Excel workbooks: the one visible sheet that holds training data."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from millpond_platform.data.readers.size import check_size
from millpond_platform.data.readers.table import (
    HEADER_WITHIN,
    Header,
    TableRow,
    find_header,
    table_records,
)
from millpond_platform.data.rows import BadRowError, Columns, Record
from millpond_platform.errors import DataError

_FIXED_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def read_workbook(name: str, file: IO[bytes], columns: Columns, largest: int) -> Iterator[Record]:
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which are not read
    try:
        with zipfile.ZipFile(file) as archive:
            check_size(name, sum(part.file_size for part in archive.infolist()), largest)
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
            for sheet, header in _data_sheet(name, workbook, columns):
                yield from table_records(name, header, _rows(sheet), padded=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise DataError(
            f"{name} is not a readable .xlsx workbook ({error}). Save it again, with no password."
        ) from None


def _data_sheet(name: str, workbook: Any, columns: Columns) -> list[tuple[Any, Header]]:
    """One sheet, or none in an empty workbook."""
    sheets = [
        (sheet, header)
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
        and (header := find_header(islice(_rows(sheet), HEADER_WITHIN), columns))
    ]
    recognised = [(sheet, header) for sheet, header in sheets if header.named_columns]
    if len(recognised) > 1:
        titles = ", ".join(repr(sheet.title) for sheet, _ in recognised)
        raise DataError(
            f"{name} has data on several sheets ({titles}). Hide all but one, or save each as a "
            "file of its own."
        )
    return recognised or sorted(sheets, key=lambda pair: -pair[1].width)[:1]


def _rows(sheet: Any) -> Iterator[TableRow]:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut the sheet short
    for line, cells in enumerate(sheet.iter_rows(), 1):
        yield TableRow(line, [_shown(cell) for cell in cells])


def _shown(cell: Any) -> Any:
    """A cell as its author saw it, where the stored value would read differently."""
    value = cell.value
    if cell.data_type == "e":
        return BadRowError(None, f"holds the spreadsheet error {value}. Correct the cell.")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, time) and "s" not in cell.number_format:
        return f"{value:%H:%M}".removeprefix("" if "hh" in cell.number_format else "0")
    if not isinstance(value, int | float):
        return value
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # as Excel keeps it
    if not (fixed := _FIXED_FORMAT.fullmatch(cell.number_format or "")):
        return number
    grouping, digits, decimals, percent = fixed.groups("")
    width = (number < 0) + len(digits) + (len(decimals) + 1 if decimals else 0)
    with localcontext(rounding=ROUND_HALF_UP):
        shown = number * 100 if percent else number
        return f"{shown:0{width}{',' if grouping else ''}.{len(decimals)}f}{percent}"
