"""The limits on a file and on one line of it."""

from collections.abc import Iterator
from typing import IO

from millpond_platform.data.rows import LONGEST_ROW
from millpond_platform.errors import DataError


def check_size(name: str, size: int, largest: int) -> None:
    if size > largest:
        raise DataError(
            f"{name} holds more than {largest:,} bytes once unpacked, the limit for one file. "
            "Split it, or raise MILLPOND_MAX_DATA_BYTES."
        )


def row_too_long(name: str, line: int) -> DataError:
    return DataError(
        f"{name}, line {line}: the row is over {LONGEST_ROW:,} characters long, the limit. "
        "Shorten it, and check that each row ends with a line break and that no outer object, "
        'such as {"data": [...]}, wraps them all.'
    )


def bounded_lines(name: str, text: IO[str], start: str = "", first: int = 1) -> Iterator[str]:
    """The lines of `text`, whose first characters were already read as `start`."""
    number = first - 1
    while line := start if start.endswith("\n") else start + text.readline(LONGEST_ROW + 1):
        number, start = number + 1, ""
        if len(line) > LONGEST_ROW:
            raise row_too_long(name, number)
        if number == first and "\0" in line:
            raise DataError(
                f"{name} is not text in this encoding: it holds NUL bytes. Name its encoding with "
                "--encoding (utf-16-le, say), or save it as UTF-8."
            )
        # Files that were joined end to end have a byte order mark at each join.
        yield line.removeprefix("\ufeff")
