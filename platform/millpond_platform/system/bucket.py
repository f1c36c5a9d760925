"""Makes a bucket's objects behave as files in folders do, and bounds the wait for a bucket.

pyarrow's calls cannot be interrupted, so each runs in a thread that the caller can walk away from.
"""

import errno
import io
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import IO, Any, TypeVar
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

PATIENT_SECONDS = 30.0
IMPATIENT_SECONDS = 5.0
_POLLS = 5

_T = TypeVar("_T")
Probe = Callable[[], object]

_PIECE_BYTES = 16 << 20
_READ_AHEAD_BYTES = 1 << 20  # on S3 each read is a request
_MOST_COPIED_BYTES = 5 * 10**9  # that S3 copies in one request
_GCS_RETRY_SECONDS = 20  # pyarrow's own limit is 15 minutes

# Within `impatiently`, an event that is set once a wait has timed out.
_timed_out: ContextVar[threading.Event | None] = ContextVar("timed_out", default=None)
_overdue_changes: dict[Future[None], str] = {}  # given up on, and still under way, by path


@contextmanager
def impatiently() -> Iterator[None]:
    """Shortens the wait for a bucket, and skips further waits once one has timed out."""
    token = _timed_out.set(_timed_out.get() or threading.Event())
    try:
        yield
    finally:
        _timed_out.reset(token)


def ask(path: str, call: Callable[[], _T], probe: Probe | None = None) -> _T:
    """Makes a call that reads. One with a `probe` is waited for while the probe is answered."""
    _let_overdue_changes_end(path)
    return _wait_for(_start(call), probe)


def change(path: str, call: Callable[[], None], probe: Probe | None = None) -> None:
    """Makes a call that writes, like `ask`. One that is given up on may yet take effect."""
    _let_overdue_changes_end(path)
    outcome = _start(call)
    try:
        _wait_for(outcome, probe)
    finally:
        _overdue_changes[outcome] = path
        outcome.add_done_callback(_overdue_changes.pop)


def _let_overdue_changes_end(path: str) -> None:
    """Waits for abandoned writes to this path, so that none lands on top of a newer one."""
    for outcome, other in _overdue_changes.copy().items():
        if f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/"):
            _wait_for(_start(outcome.exception), None)


def _start(call: Callable[[], _T]) -> Future[_T]:
    if (timed_out := _timed_out.get()) and timed_out.is_set():
        raise _no_answer(IMPATIENT_SECONDS)
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    # Not a pool's: a process would wait for those before it ends.
    threading.Thread(target=run, name="bucket", daemon=True).start()
    return outcome


def _wait_for(outcome: Future[_T], probe: Probe | None) -> _T:
    timed_out = _timed_out.get()
    seconds = IMPATIENT_SECONDS if timed_out else PATIENT_SECONDS
    probing: Future[object] | None = None
    silent_polls = 0  # counted, not timed, so that a suspended process does not give up
    while not wait([outcome], seconds / _POLLS).done:
        silent_polls += 1
        if probing and probing.done():
            silent_polls = silent_polls if probing.exception() else 0
            probing = None
        if silent_polls == _POLLS:
            if timed_out:
                timed_out.set()
            raise _no_answer(seconds)
        if probe and not probing:
            probing = _start(probe)
    return outcome.result()


def _no_answer(seconds: float) -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, f"The bucket has not answered for {seconds:g} seconds")


def connect(location: str) -> tuple[fs.FileSystem, str]:
    """Returns the filesystem of a URL, and its path there."""
    url = urlsplit(location)
    if url.scheme not in ("s3", "gs", "gcs") or not url.hostname:
        filesystem, root = fs.FileSystem.from_uri(location)
        return filesystem, root
    options = url.query
    if url.scheme != "s3" and "retry_limit_seconds=" not in options:
        options = f"{options}&retry_limit_seconds={_GCS_RETRY_SECONDS}".removeprefix("&")
    filesystem, bucket = _client(url._replace(path="", query=options).geturl())
    return filesystem, f"{bucket}{unquote(url.path)}".rstrip("/")


@cache  # a new one would connect, and fetch its credentials, again
def _client(bucket_url: str) -> tuple[fs.FileSystem, str]:
    # It may ask for the bucket's region.
    filesystem, bucket = ask(bucket_url, partial(fs.FileSystem.from_uri, bucket_url))
    return filesystem, bucket


class Bucket:
    """The objects under `root`. It needs no access to the bucket's own settings."""

    def __init__(self, filesystem: fs.FileSystem, root: str) -> None:
        self._files, self._is_gcs = filesystem, filesystem.type_name == "gcs"
        self._probe: Probe = partial(filesystem.get_file_info, f"{root}/.probe")

    def describe(self, path: str) -> fs.FileInfo:
        if "/" not in path:  # pyarrow would ask for the bucket's own metadata
            return fs.FileInfo(path, fs.FileType.Directory)
        found = ask(path, partial(self._files.get_file_info, path))
        # On GCS, pyarrow takes a listing that has failed for one that has found something.
        if self._is_gcs and found.type == fs.FileType.Directory and not self.names_in(path):
            return fs.FileInfo(path, fs.FileType.NotFound)
        return found

    def names_in(self, path: str) -> list[str]:
        # On GCS, a listing of one level leaves out the folders.
        selector = fs.FileSelector(path, allow_not_found=True, recursive=self._is_gcs)
        entries = ask(path, partial(self._files.get_file_info, selector), self._probe)
        return list({one.path.removeprefix(f"{path}/").partition("/")[0] for one in entries})

    def files_in(self, path: str) -> dict[str, tuple[int, int]]:
        selector = fs.FileSelector(path, allow_not_found=True, recursive=True)
        entries = ask(path, partial(self._files.get_file_info, selector), self._probe)
        return {one.path: (one.size, one.mtime_ns) for one in entries if one.is_file}

    def read(self, path: str) -> bytes:
        def whole() -> bytes:
            with self._reading(path) as file:
                return bytes(file.read())

        return ask(path, whole, self._probe)

    def open(self, path: str) -> IO[bytes]:
        file = ask(path, partial(self._reading, path))
        return io.BufferedReader(_Download(path, file, self._probe), _READ_AHEAD_BYTES)

    def write(self, path: str, content: bytes | memoryview) -> None:
        whole = pa.py_buffer(content)
        starts = range(0, whole.size, _PIECE_BYTES)
        self._upload(path, (whole[start : start + _PIECE_BYTES] for start in starts))

    def write_pieces(self, path: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Uploads the pieces once it has them all, since pyarrow commits an abandoned upload."""
        with ExitStack() as unless_whole:
            copy = unless_whole.enter_context(tempfile.TemporaryFile())
            copy.writelines(pieces)
            copy.seek(0)
            unless_whole.pop_all()
        self._upload(path, _pieces_of(copy))

    def share(self, source: str, path: str) -> bool:
        """Has the bucket copy an object itself, and returns False if it is too large for that."""
        if (self.describe(source).size or 0) > _MOST_COPIED_BYTES:
            return False
        change(path, partial(self._files.copy_file, source, path), self._probe)
        return True

    def read_at(self, path: str, start: int, size: int) -> bytes:
        def part() -> bytes:
            with self._files.open_input_file(path) as file:
                return bytes(file.read_at(size, start))

        return ask(path, part, self._probe)

    def remove(self, path: str) -> None:
        change(path, partial(self._files.delete_file, path))

    def remove_folder(self, path: str) -> None:
        def remove() -> None:
            try:
                self._files.delete_dir(path)
            except OSError as error:
                if not str(error).startswith("No such directory"):  # GCS's has no number
                    raise

        change(path, remove, self._probe)

    def _reading(self, path: str) -> pa.NativeFile:
        # GCS's seekable file connects while it holds the GIL, so an outage would stop every
        # thread. It also finds nothing if the object is rewritten between its two requests.
        if self._is_gcs:
            return self._files.open_input_stream(path, compression=None)
        return self._files.open_input_file(path)

    def _upload(self, path: str, pieces: Iterable[bytes | pa.Buffer]) -> None:
        """Uploads in one call, which no signal and no time-out can cut short."""

        def upload() -> None:
            with self._files.open_output_stream(path, compression=None) as file:
                for piece in pieces:
                    file.write(piece)
                    if len(piece) == _PIECE_BYTES:  # or S3's client would hold them all in memory
                        file.flush()

        change(path, upload, self._probe)


def _pieces_of(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, _PIECE_BYTES), b"")


class _Download(io.RawIOBase):
    """Reads an object. The file closes once it is let go of, and so never under an overdue read."""

    def __init__(self, path: str, file: pa.NativeFile, probe: Probe) -> None:
        self._path, self._file, self._probe = path, file, probe

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = ask(self._path, partial(self._file.read, len(buffer)), self._probe)
        buffer[: len(piece)] = piece
        return len(piece)

    def close(self) -> None:
        self._file = None
        super().close()
