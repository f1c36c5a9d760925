"""The loop in a grader's process: it builds the grader, and then grades what it is sent."""

import errno
import json
import os
import random
import signal
import socket
import sys
import threading
import zlib
from collections.abc import Sequence
from importlib import import_module
from itertools import count, islice
from operator import itemgetter
from typing import Any

from pydantic import TypeAdapter

from millpond_platform.common.errors import GraderError, MillpondError
from millpond_platform.common.tasks import Task
from millpond_platform.common.units import GIB
from millpond_platform.grading import kinds
from millpond_platform.grading.functions import TrlFunction
from millpond_platform.grading.grades import Completion, Grade, Progress, joined_feedback
from millpond_platform.spec.graders import FunctionGrader, Grader

LARGEST_SCORE = 1e15  # so that weighted sums, and their squares, stay finite in fp32
MAX_PARTS = 128
_MAX_ERROR_CHARACTERS = 1_000


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lines = connection, connection.makefile("rb")
        self._sending, self._reading = threading.Lock(), threading.Lock()
        self._numbers, self._pid = count(), os.getpid()
        self._judged: dict[int, dict[str, Any]] = {}

    def send(self, **message: Any) -> None:
        if os.getpid() != self._pid:  # the grader forked, and both halves returned
            os._exit(0)
        with self._sending:
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        if not (line := self._lines.readline()):
            os._exit(0)
        return json.loads(line)

    def judge(self, model: str, messages: Any, sampling: dict[str, Any]) -> str:
        """Asks a judge through the parent. Several threads may do so at once."""
        number = next(self._numbers)
        self.send(judge=(number, model, messages, sampling))
        while number not in self._judged:
            if self._reading.acquire(timeout=0.01):
                if number not in self._judged:
                    answer = self.receive()
                    self._judged[answer["judged"]] = answer
                self._reading.release()
        if "error" in (answer := self._judged.pop(number)):
            raise GraderError(answer["error"])
        return str(answer["text"])


def serve(connection: socket.socket, memory_bytes: int, is_sandboxed: bool) -> None:
    channel = _Channel(connection)
    given, builder = itemgetter("spec", "builder")(channel.receive())
    spec: Grader = TypeAdapter(Grader).validate_python(given)
    if is_sandboxed and isinstance(spec, FunctionGrader):
        spec = spec.model_copy(update={"path": None})
    try:
        if "numpy" in json.dumps(given):  # it may be imported within a call, after the seeding
            import_module("numpy")
        _seed([])
        grader = (
            kinds.Builder(*builder).build(spec) if builder else kinds.build(spec, channel.judge)
        )
    except BaseException as error:
        channel.send(error=_described(error, spec, memory_bytes))
        return
    channel.send(takes_batches=isinstance(grader, TrlFunction) or kinds.judges_in(spec) > 0)
    while True:
        request = channel.receive()
        completions = [
            Completion(Task.model_validate(task), *rest) for task, *rest in request["completions"]
        ]
        if isinstance(grader, TrlFunction):
            grader.progress = Progress(*request["progress"])
        _seed(completions)
        try:
            answer: dict[str, Any] = {"grades": list(map(_sendable, grader(completions)))}
        except BaseException as error:
            is_spent = isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOSPC
            answer = {"error": _described(error, spec, memory_bytes), "is_spent": is_spent}
        signal.alarm(0)  # one that the grader left would go off in another reply's call
        channel.send(**answer)


def _seed(completions: Sequence[Completion]) -> None:
    """Seeds from the replies, so that a resumed run draws what an unbroken one did."""
    seed = zlib.crc32(json.dumps([(one.task.messages, one.text) for one in completions]).encode())
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _sendable(grade: Grade) -> Grade:
    if grade.reward is not None and not abs(grade.reward) <= LARGEST_SCORE:
        return Grade(None, error=f"It gave {grade.reward}, which cannot be a reward.")
    parts = ((name, score) for name, score in grade.parts.items() if abs(score) <= LARGEST_SCORE)
    return Grade(
        None if grade.reward is None else float(grade.reward),
        {_printable(name)[:100]: float(score) for name, score in islice(parts, MAX_PARTS)},
        grade.error and _printable(grade.error),
        None if grade.passed is None else bool(grade.passed),
        joined_feedback([grade.feedback]),
    )


def _described(error: BaseException, spec: Grader, memory_bytes: int) -> str:
    if isinstance(error, MillpondError):
        return _printable(str(error))
    if isinstance(error, MemoryError):
        return f"It needed over {memory_bytes / GIB:g} GiB (MILLPOND_GRADER_MEMORY_BYTES)."
    place, frame = "", error.__traceback__
    while frame:
        if isinstance(spec, FunctionGrader) and frame.tb_frame.f_code.co_filename == spec.file:
            place = f" on line {frame.tb_lineno}"
        frame = frame.tb_next
    return _printable(f"{type(error).__name__}{place}: {error}".removesuffix(": "))


def _printable(text: str) -> str:
    shown = text[:_MAX_ERROR_CHARACTERS]
    return "".join(each if each.isprintable() else " " for each in shown)
