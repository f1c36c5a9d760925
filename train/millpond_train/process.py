"""The driver's signals and standard streams, for the length of an attempt."""

import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from millpond_platform.storage import Storage


class Signals:
    """Counts requests to stop. Raising at an arbitrary line could leave a Ray half started."""

    def __init__(self) -> None:
        self.count = 0
        stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        self._before = {number: signal.getsignal(number) for number in stops}
        if self._before[signal.SIGHUP] is signal.SIG_IGN:  # under nohup
            del self._before[signal.SIGHUP]

    def install(self) -> None:
        for number in self._before:
            signal.signal(number, self._received)

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _received(self, *_: Any) -> None:
        self.count += 1


def exit_at(deadline: float, last_words: Callable[[], object] = lambda: None) -> threading.Timer:
    """For whatever no watchdog covers. Ray ends the workers of a driver that has gone."""

    def leave() -> None:
        try:
            last_words()
        finally:
            os._exit(1)

    timer = threading.Timer(min(deadline - time.time(), threading.TIMEOUT_MAX), leave)
    timer.daemon = True
    timer.start()
    return timer


@contextmanager
def output_to_log(storage: Storage, name: str) -> Iterator[None]:
    """By descriptor, since much of Ray's noise comes from C++ and from child processes."""
    root = storage.local_path
    with (root / name).open("wb") if root else tempfile.TemporaryFile() as log:
        saved = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
        for stream in saved:
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
        try:
            yield
        finally:
            for stream, descriptor in saved.items():
                stream.flush()
                os.dup2(descriptor, stream.fileno())
                os.close(descriptor)
            if not root:
                log.seek(0)
                storage.write(name, log.read())
