"""Starts, talks to and kills the process of a grader. Nothing that it sends is trusted."""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import psutil
from pydantic import BaseModel, Field, StringConstraints, ValidationError

import millpond_platform
from millpond_platform.common.units import GIB
from millpond_platform.grading import bubblewrap
from millpond_platform.grading.grades import MAX_FEEDBACK
from millpond_platform.grading.host import LARGEST_SCORE, MAX_PARTS
from millpond_platform.grading.supervisor import MAX_PROCESSES, kill_descendants

_MAX_MESSAGE_BYTES = 32 << 20
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import millpond_platform; del sys.path[0]; "
    "from millpond_platform.grading.supervisor import main; main()"
)

Question = tuple[int, str, Any, dict[str, Any]]  # a number, a judge, messages and sampling
_Score = Annotated[float, Field(ge=-LARGEST_SCORE, le=LARGEST_SCORE, allow_inf_nan=False)]
_Text = Annotated[str, StringConstraints(max_length=2_000)]
_Feedback = Annotated[str, StringConstraints(max_length=MAX_FEEDBACK)]
_Parts = Annotated[dict[_Text, _Score], Field(max_length=MAX_PARTS)]


class Answer(BaseModel):
    takes_batches: bool = False
    grades: list[tuple[_Score | None, _Parts, _Text | None, bool | None, _Feedback | None]] = []
    error: _Text | None = None
    is_spent: bool = False  # it is out of memory or of scratch space, which may last
    exit_code: int | None = None
    judge: Question | None = None


class CallError(Exception):
    """A call of a grader failed as a whole."""


class Child:
    """A process, with lines of JSON to and from it. No method waits for it for long."""

    def __init__(self, is_sandboxed: bool, memory_bytes: int, echo: Callable[[bytes], None]):
        self._memory_bytes, self._echo = memory_bytes, echo
        self._unsent, self._received, self._last_printed = bytearray(), bytearray(), b""
        self._channel, theirs = socket.socketpair()
        self._printed, their_output = socket.socketpair()
        if is_sandboxed:
            command, environment = bubblewrap.sandboxed_python()
            packages = bubblewrap.PACKAGES
        else:
            command, environment = [sys.executable], dict(os.environ)
            packages = str(Path(millpond_platform.__file__).parents[1])
        arguments = [packages, theirs.fileno(), memory_bytes, int(is_sandboxed)]
        with theirs, their_output:
            self._process = subprocess.Popen(
                [*command, "-P", "-c", _START, *map(str, arguments)],
                env={"OMP_NUM_THREADS": "1"} | environment | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=their_output.fileno(),
                stderr=their_output.fileno(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._channel, selectors.EVENT_READ)
        self._selector.register(self._printed, selectors.EVENT_READ)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        self._unsent += json.dumps(message).encode() + b"\n"

    def receive(self, seconds: float) -> Answer | None:
        if b"\n" not in self._received:
            self._exchange(seconds)
        if (end := self._received.find(b"\n")) < 0 and len(self._received) < _MAX_MESSAGE_BYTES:
            return None
        line, self._received = self._received[: max(end, 0)], self._received[end + 1 :]
        try:
            return Answer.model_validate_json(line)
        except ValidationError:
            raise CallError("It sent something that is not an answer.") from None

    def require_within_limits(self) -> None:
        """Counts what it has forked too, since a resource limit holds for each process apart."""
        with suppress(psutil.Error):
            family = psutil.Process(self._process.pid).children(recursive=True)
            if len(family) > MAX_PROCESSES:
                raise CallError(f"It started over {MAX_PROCESSES} processes.")
            if sum(map(_own_bytes, family)) > self._memory_bytes:
                limit = f"{self._memory_bytes / GIB:g} GiB (MILLPOND_GRADER_MEMORY_BYTES)"
                raise CallError(f"Its processes needed over {limit}.")

    def kill(self) -> None:
        if self.is_running():
            kill_descendants(self._process.pid)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for each in (self._selector, self._channel, self._printed):
            each.close()

    def ending(self, code: int | None) -> CallError:
        how = "" if code is None else f" with exit code {code}"
        if code is not None and -signal.NSIG < code < 0:
            how = f" by a signal ({signal.strsignal(-code)})"
        lines = self._last_printed.decode(errors="replace").strip().splitlines()
        last = f" It last printed: {lines[-1]!r}" if lines else ""
        return CallError(f"Its process ended{how}.{last}")

    def _exchange(self, seconds: float) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
        self._selector.modify(self._channel, events)
        ready = {key.fileobj: mask for key, mask in self._selector.select(seconds)}
        if self._printed in ready:
            if printed := self._printed.recv(1 << 18):
                self._last_printed = (self._last_printed + printed)[-300:]
                self._echo(printed)
            else:
                self._selector.unregister(self._printed)
        try:
            if ready.get(self._channel, 0) & selectors.EVENT_READ:
                if not (received := self._channel.recv(1 << 20)):
                    raise self.ending(None)
                self._received += received
            elif self._channel in ready:
                del self._unsent[: self._channel.send(self._unsent)]
        except ConnectionError:
            raise self.ending(None) from None


def _own_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0
