"""Token ids and masks, row by row, in Arrow. The trainer never tokenises."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from millpond_platform.common.tasks import Task
from millpond_platform.packing.forest import Example
from millpond_platform.packing.lessons import Lesson
from millpond_platform.spec.plan import TokenCounts

FORMAT = "millpond.tokens.v1"
_WITH_LABELS = "millpond.tokens.v2"
_WITH_TASKS = "millpond.tokens.v3"
_WITH_LESSONS = "millpond.tokens.v4"
# Raise it with any change that gives other rows, tokens or faults for the same files.
RULES_VERSION = 6


@dataclass(frozen=True, eq=False)
class Tokens:
    """Flat arrays: a row is a run of examples, and an example a run of tokens."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    example_starts: NDArray[np.int64]
    row_starts: NDArray[np.int64]
    labels: NDArray[np.int8]  # one for each example of preference data, and else none
    tasks: Sequence[bytes] = ()  # each row's as JSON, where its replies are graded, and else none
    lessons: Sequence[bytes] = ()  # each row's, for a method that teaches itself

    @classmethod
    def of(cls, rows: Sequence[Sequence[Example]], tasks: Sequence[bytes] = ()) -> "Tokens":
        examples = [example for row in rows for example in row]
        return cls(
            np.concatenate([np.zeros(0, np.int32), *(example.tokens for example in examples)]),
            np.concatenate([np.zeros(0, np.bool_), *(example.trained for example in examples)]),
            np.cumsum([0, *(len(example.tokens) for example in examples)], dtype=np.int64),
            np.cumsum([0, *map(len, rows)], dtype=np.int64),
            np.array([one.label for one in examples if one.label is not None], np.int8),
            [*tasks],
        )

    @classmethod
    def joined(cls, parts: Sequence["Tokens"]) -> "Tokens":
        """Joins the rows of the parts, of which there must be at least one."""
        return cls(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.trained for part in parts]),
            _starts(np.concatenate([part.lengths for part in parts])),
            _starts(np.concatenate([np.diff(part.row_starts) for part in parts])),
            np.concatenate([part.labels for part in parts]),
            [task for part in parts for task in part.tasks],
            [lesson for part in parts for lesson in part.lessons],
        )

    @property
    def rows(self) -> int:
        return len(self.row_starts) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.example_starts)

    @property
    def longest_example(self) -> int:
        return int(self.lengths.max(initial=0))

    @property
    def _format(self) -> str:
        if self.lessons:
            return _WITH_LESSONS
        return _WITH_TASKS if self.tasks else _WITH_LABELS if len(self.labels) else FORMAT

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256(f"{self._format} {self.rows}".encode())
        for array in (self.row_starts, self.example_starts, self.ids, self.trained, self.labels):
            digest.update(array.data)
        for task in self.tasks:
            digest.update(task + b"\n")
        for lesson in self.lessons:
            digest.update(b"%d " % len(lesson) + lesson)
        return digest.hexdigest()

    def task_of(self, row: int) -> Task:
        return Task.model_validate_json(self.tasks[row])

    def lesson_of(self, row: int) -> Lesson | None:
        return Lesson.from_bytes(self.lessons[row]) if self.lessons else None

    def each_lesson(self) -> Iterator[Lesson]:
        return map(Lesson.from_bytes, self.lessons)

    def examples_of(self, rows: Iterable[int]) -> list[Example]:
        return [*map(self._example, self.numbers_of(rows))]

    def numbers_of(self, rows: Iterable[int]) -> list[int]:
        """Returns the numbers of these rows' examples, counted through all the rows."""
        return [at for row in rows for at in range(self.row_starts[row], self.row_starts[row + 1])]

    def _example(self, number: int) -> Example:
        span = slice(self.example_starts[number], self.example_starts[number + 1])
        label = int(self.labels[number]) if len(self.labels) else None
        return Example(self.ids[span], self.trained[span], label=label)

    def count_in(self, rows: Sequence[int]) -> int:
        """Counts the tokens of these rows."""
        starts = np.array(rows, np.int64)
        first, last = (self.example_starts[self.row_starts[at]] for at in (starts, starts + 1))
        return int((last - first).sum())

    def trained_in(self, rows: Sequence[int]) -> int:
        """Counts the trained tokens of these rows, none of which is given twice."""
        return int(np.count_nonzero(self.where(self.marked(rows)).trained))

    def marked(self, rows: Iterable[int]) -> NDArray[np.bool_]:
        """Returns a mask of the rows that is true for these."""
        marks = np.zeros(self.rows, np.bool_)
        marks[np.fromiter(rows, np.int64)] = True
        return marks

    def where(self, marks: NDArray[np.bool_]) -> "Tokens":
        """Returns the marked rows, in their order."""
        examples_per_row, lengths = np.diff(self.row_starts), self.lengths
        examples = np.repeat(marks, examples_per_row)
        tokens = np.repeat(examples, lengths)
        return Tokens(
            self.ids[tokens],
            self.trained[tokens],
            _starts(lengths[examples]),
            _starts(examples_per_row[marks]),
            self.labels[examples] if len(self.labels) else self.labels,
            [*compress(self.tasks, marks)],
            [*compress(self.lessons, marks)],
        )

    def repeated(self, copies: NDArray[np.int64]) -> "Tokens":
        """Returns each row as many times as `copies` says: all first copies, then all second."""
        layers = [self]
        while len(copies):
            layers.append(layers[-1].where(copies > 0))
            copies = copies[copies > 0] - 1
        return Tokens.joined(layers[1:] or layers)

    def to_arrow(self) -> memoryview:
        def nested(values: NDArray[np.generic]) -> pa.Array:
            examples = pa.LargeListArray.from_arrays(self.example_starts, values)
            return pa.LargeListArray.from_arrays(self.row_starts, examples)

        columns = {"tokenIds": nested(self.ids), "trained": nested(self.trained)}
        if len(self.labels):
            columns["labels"] = pa.LargeListArray.from_arrays(self.row_starts, self.labels)
        if self.tasks:
            columns["task"] = pa.array(self.tasks, pa.large_binary())
        if self.lessons:
            columns["lesson"] = pa.array(self.lessons, pa.large_binary())
        batch = pa.record_batch(columns, metadata={"format": self._format})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return memoryview(sink.getvalue())

    @classmethod
    def from_arrow(cls, content: bytes, sha256: str) -> "Tokens":
        """Reads stored tokens, and raises ValueError unless they have this hash."""
        try:
            batch = pa.ipc.open_file(content).get_batch(0)
            batch.validate(full=True)
            rows, has_labels = batch["tokenIds"], "labels" in batch.column_names
            tokens = cls(
                rows.values.values.to_numpy(),
                batch["trained"].values.values.to_numpy(zero_copy_only=False),
                rows.values.offsets.to_numpy(),
                rows.offsets.to_numpy(),
                batch["labels"].values.to_numpy() if has_labels else np.zeros(0, np.int8),
                batch["task"].to_pylist() if "task" in batch.column_names else (),
                batch["lesson"].to_pylist() if "lesson" in batch.column_names else (),
            )
        except (pa.ArrowException, OSError, KeyError) as error:
            raise ValueError(str(error)) from None
        if tokens.sha256 != sha256:
            raise ValueError("their hash has changed")
        return tokens


def _starts(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes)])


def token_counts(tokens: Tokens) -> TokenCounts:
    is_only_graded = bool(tokens.tasks) and tokens.trained.any()
    return TokenCounts(
        sha256=tokens.sha256,
        sha256_without_tasks=replace(tokens, tasks=()).sha256 if is_only_graded else None,
        rows=tokens.rows,
        examples=len(tokens.lengths),
        tokens=len(tokens.ids),
        trained_tokens=int(tokens.trained.sum()),
        longest_example=tokens.longest_example,
        longest_lesson=max((lesson.length for lesson in tokens.each_lesson()), default=0),
    )
