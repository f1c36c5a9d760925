"""Opens a data file, and hands it to the reader for its format."""

import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

from millpond_platform.common.data_files import Columns, known_format
from millpond_platform.common.errors import DataError
from millpond_platform.common.messages import say
from millpond_platform.common.progress import Notify, Observer
from millpond_platform.data.readers.delimited import read_delimited
from millpond_platform.data.readers.json_rows import read_json, unparsed_lines
from millpond_platform.data.readers.parquet import count_parquet, read_parquet
from millpond_platform.data.readers.workbook import read_workbook
from millpond_platform.data.rows import RawRow, check_size

_DELIMITED = (".csv", ".tsv")
_BINARY = (".xlsx", ".parquet")
_ENCODING_FIX = say(
    "Name its encoding with {--encoding} (such as cp1252 or utf-16), or save it as UTF-8."
)


@dataclass(frozen=True)
class ReadOptions:
    columns: Columns
    encoding: str | None
    max_bytes: int
    completion_only: bool = True
    names: Mapping[Path, str] = field(default_factory=dict)
    unit: str | None = None
    skips_bad_rows: bool = False
    keeps_columns: bool = False  # of every row, in case it is held out and graded
    is_scored: bool = False  # by an evaluation

    def name(self, file: Path) -> str:
        """Returns what messages call the file."""
        return self.names.get(file, str(file))


def read_file(
    path: Path, options: ReadOptions, observer: Observer, notify: Notify = lambda note: None
) -> Iterator[RawRow]:
    """Yields a file's rows. Progress goes to `observer`, and notes on the file to `notify`."""
    name, kind = options.name(path), known_format(path)
    with (
        observer.progress(f"Reading {path.name}", path.stat().st_size) as advance_to,
        _opened(path, options) as (file, content),
    ):
        if kind == ".parquet":
            rows = read_parquet(name, content, options.max_bytes)
        elif kind == ".xlsx":
            rows = read_workbook(name, content, options.columns, options.max_bytes, notify)
        elif kind in _DELIMITED:
            rows = read_delimited(name, content, options.columns, notify)
        else:
            rows = read_json(name, content, options.columns)
        for count, row in enumerate(rows):
            if count % 1024 == 0 and file.seekable():
                advance_to(file.tell())
            yield row


def holds_more_than(rows: int, paths: Sequence[Path], options: ReadOptions) -> bool:
    """Says whether a quick count finds more than `rows`. It skips files that need parsing."""
    for path in filter(Path.is_file, paths):  # a pipe can be read only once
        name, kind = options.name(path), known_format(path)
        with _opened(path, options) as (_, content):
            if kind == ".parquet":
                rows -= count_parquet(content)
            elif kind in _DELIMITED:
                table = read_delimited(name, content, options.columns, lambda note: None)
                rows -= sum(1 for _ in islice(table, rows + 1))
            elif kind != ".xlsx":
                lines = unparsed_lines(name, content, options.columns)
                rows -= sum(1 for _ in islice(lines, rows + 1))
        if rows < 0:
            return True
    return False


@contextmanager
def _opened(path: Path, options: ReadOptions) -> Iterator[tuple[IO[bytes], IO[Any]]]:
    """Gives the open file and its unpacked content, as text unless the format is binary."""
    name, limit, is_binary = options.name(path), options.max_bytes, known_format(path) in _BINARY
    try:
        with path.open("rb") as file, ExitStack() as stack:
            content: Any = file
            if path.suffix.lower() == ".gz":
                content = unpacked = stack.enter_context(gzip.GzipFile(fileobj=file))
                # Unpacking is far quicker than parsing, so too large a file is refused at once.
                check_size(name, unpacked.seek(limit + 1), limit)
                unpacked.rewind()
                if is_binary:  # whose readers seek
                    content = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(unpacked, content)
            else:
                check_size(name, path.stat().st_size, limit)
            if not is_binary:
                text = io.TextIOWrapper(content, options.encoding or "utf-8-sig")
                content = stack.enter_context(text)
            yield file, content
    except UnicodeError as error:
        encoding = options.encoding or "UTF-8"
        cause = getattr(error, "reason", error)
        raise DataError(f"{name} is not {encoding} text ({cause}). " + _ENCODING_FIX) from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise DataError(f"{name} is not a whole gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror or error}.") from None
