"""What openpyxl does not tell while it streams a sheet: merged cells and formulas with no value."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import IO
from xml.etree.ElementTree import Element

from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

_ROW, _FORMULA, _VALUE, _MERGE = (
    f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "f", "v", "mergeCell")
)


@dataclass
class Layout:
    """Each by row: the merges that start there, and the columns that were never calculated."""

    merges: dict[int, list[CellRange]] = field(default_factory=lambda: defaultdict(list))
    uncalculated: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    hidden_rows: list[int] = field(default_factory=list)


def read_layout(sheet_xml: IO[bytes], *, zero_is_a_stand_in: bool) -> Layout:
    layout = Layout()
    row = 0
    for _, element in iterparse(sheet_xml):
        if element.tag == _MERGE:
            merge = CellRange(element.attrib["ref"])
            layout.merges[merge.min_row].append(merge)
        elif element.tag == _ROW:
            row, column = int(float(element.get("r", row + 1))), 0
            if element.get("hidden") in ("1", "true") and len(element):
                layout.hidden_rows.append(row)
            for cell in element:
                column = coordinate_to_tuple(at)[1] if (at := cell.get("r")) else column + 1
                if _is_uncalculated(cell, zero_is_a_stand_in):
                    layout.uncalculated[row].append(column)
            element.clear()
    return layout


def _is_uncalculated(cell: Element, zero_is_a_stand_in: bool) -> bool:
    if cell.find(_FORMULA) is None or cell.get("t") == "inlineStr":
        return False
    value = cell.findtext(_VALUE)
    if cell.get("t") == "str":  # a formula may well give the empty text
        return value is None
    return not value or (zero_is_a_stand_in and value == "0")
