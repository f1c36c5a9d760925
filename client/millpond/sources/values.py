"""Writes rows that are in memory to a file: a list, a DataFrame, a Dataset or an Arrow table.

It goes by what an object can do, so it imports none of their libraries.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import UUID

from millpond_platform.common.errors import DataError
from millpond_platform.common.text import duplicate_column_fault

_SPEAKER_KEYS = ("role", "from")
_MISSING = ("NAType", "NaTType")  # pandas's own


def is_row(value: Any) -> bool:
    """Tells a row, which is a dict or a bare list of messages, from a source in a list."""
    if isinstance(value, list):
        first = value[0] if value else None
        return isinstance(first, Mapping) and any(key in first for key in _SPEAKER_KEYS)
    return isinstance(value, Mapping) and not _has_splits(value)


def write_rows(data: Any, path: Path, name: str) -> None:
    """Writes JSON Lines, so the row on line N is the data's Nth."""
    is_table = not isinstance(data, Sequence | Iterator)
    number = 0
    with path.open("w", encoding="ascii", newline="\n") as file:
        for number, row in enumerate(_rows_of(data, name), 1):
            if isinstance(row, str | PathLike):
                raise DataError(
                    f"{name}, row {number}: it is text or a path. Give a dict for each row, and "
                    "each path a Source of its own."
                )
            try:
                file.write(json.dumps(_plain(row, is_table=is_table, is_row=True)) + "\n")
            except (TypeError, RecursionError) as error:
                fault = error if isinstance(error, TypeError) else "itself, or is nested too deeply"
                raise DataError(
                    f"{name}, row {number}: it holds {fault}. Remove that column, or make it text."
                ) from None
    if not number:
        raise DataError(f"{name} is empty: it has no rows. Give data with examples in it.")


def _rows_of(data: Any, name: str) -> Iterable[Any]:
    kind = type(data).__name__
    if _has_splits(data):
        raise DataError(
            f"The data is a {kind}, with the splits {', '.join(map(str, data))}. Give one of "
            'them, as in data["train"], and any other as held_out.'
        )
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas
        names = list(map(str, data.columns))
        if fault := duplicate_column_fault(names):
            raise DataError(f"{name}: " + fault)
        columns = (data.iloc[:, at].array for at in range(len(names)))  # which keep their types
        return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))
    if hasattr(data, "with_format"):
        if not hasattr(data, "__len__"):
            raise DataError(f"An {kind} may never end. Give some rows, as list(data.take(N)).")
        return _dataset_rows(data)
    if hasattr(data, "iter_rows"):  # Polars
        return (row for row in data.iter_rows(named=True))
    if hasattr(data, "to_batches"):  # Arrow
        return (row for batch in data.to_batches(1024) for row in batch.to_pylist())
    if isinstance(data, list | tuple | Iterator):
        return data
    raise DataError(
        f"The data is of type {kind}. Give a path, a URL, a list with a dict for each row, a "
        "DataFrame or a Dataset."
    )


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    import numpy as np  # which `datasets` needs too

    if (form := dataset.format)["type"] != "custom":  # a transform makes the rows that are meant
        dataset = dataset.with_format(None, form["columns"], form["output_all_columns"])
    short = {
        name for name, one in dataset.features.items() if getattr(one, "dtype", "") == "float32"
    }
    for row in dataset:
        yield row | {key: np.float32(row[key]) for key in short if isinstance(row.get(key), float)}


def _has_splits(data: Any) -> bool:
    return isinstance(data, Mapping) and any(hasattr(one, "with_format") for one in data.values())


def _plain(value: Any, *, is_table: bool, is_row: bool = False) -> Any:
    """Returns what JSON can hold. A table is read as Parquet is, without what its schema adds."""
    if type(value).__name__ in _MISSING:
        return None
    if getattr(getattr(value, "dtype", None), "kind", "") == "f":
        # By way of text, so that a float32's 0.1 does not become 0.10000000149.
        value = list(value) if value.ndim else float(str(value))
    elif getattr(getattr(value, "dtype", None), "kind", "") == "M":
        value = value.astype("datetime64[us]").tolist()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    match value:
        case str() | int() | None:
            return value
        case float():
            if math.isnan(value):
                return None
            return int(value) if is_table and value.is_integer() else value
        case Mapping():
            items = ((str(key), _plain(item, is_table=is_table)) for key, item in value.items())
            return {key: item for key, item in items if item is not None or is_row or not is_table}
        case list() | tuple():
            return [_plain(item, is_table=is_table) for item in value]
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case date() | time() | UUID():
            return str(value)
        case Decimal():
            return f"{value:f}"
    raise TypeError(f"a value of type {type(value).__name__}, which is not text")
