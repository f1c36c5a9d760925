"""Parquet files, a batch of rows at a time."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from millpond_platform.data.readers.size import check_size
from millpond_platform.data.rows import Record
from millpond_platform.errors import DataError

_BATCH_ROWS = 256


def read_parquet(name: str, file: IO[bytes], largest: int) -> Iterator[Record]:
    try:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        groups = (table.metadata.row_group(index) for index in range(table.num_row_groups))
        check_size(name, sum(group.total_byte_size for group in groups), largest)
        line = size = 0
        for batch in table.iter_batches(_BATCH_ROWS):
            # The footer counts a repeated value once, so the true size shows only now.
            size += batch.nbytes
            check_size(name, size, largest)
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                line += 1
                yield Record(line, {key: _without_filler(value) for key, value in row.items()})
    except pa.ArrowException as error:
        raise DataError(
            f"{name} is not a readable Parquet file ({error}). Copy it again."
        ) from None


def _without_filler(value: Any) -> Any:
    """A column has one type, so each object comes with nulls for the keys of all the others."""
    if isinstance(value, dict):
        return {str(key): _without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_filler(item) for item in value]
    return value
