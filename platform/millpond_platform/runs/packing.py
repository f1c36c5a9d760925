"""Cuts a step's examples into micro-batches, the same number for every worker.

A micro-batch is a prefix forest: with the examples sorted by their tokens, each adds only what
differs from the one before it, so whatever they share is computed once. Architectures that cannot
follow a forest get right-padded rows instead.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Example:
    """`trained[i]` says that token i is predicted from those before it; never true at 0."""

    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]

    @property
    def inputs(self) -> NDArray[np.int32]:
        return self.tokens[:-1]


@dataclass(frozen=True, eq=False)
class Segment:
    """The tokens `start:end` that one example adds, and the places of its whole path to them."""

    start: int
    end: int
    path: Indices


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """A trained token is a (place, target) pair: where paths fork, a place has several targets."""

    tokens: Indices  # (rows, length); a forest is one row
    places: Indices  # into the flattened tokens, example by example
    targets: Indices
    segments: tuple[Segment, ...] | None  # None for padded rows
    weight: float = 1.0


def pack(
    examples: Sequence[Example], *, budget: int, workers: int = 1, forest: bool = True
) -> list[list[MicroBatch]]:
    """Each worker's micro-batches. An example longer than the budget goes alone."""
    build = _forest if forest else _padded_rows
    batches = [build(group) for group in _groups(examples, budget, workers, forest)]
    # ZeRO communicates on every pass, so a worker with nothing to do must still make one.
    batches += [idle_batch(forest)] * (-len(batches) % workers)
    return [batches[rank::workers] for rank in range(workers)]


def idle_batch(forest: bool) -> MicroBatch:
    """The smallest pass that there is, weighted to count for nothing."""
    zeros = np.zeros(2, np.int64)
    segments = (Segment(0, 2, np.arange(2)),) if forest else None
    return MicroBatch(zeros[None], np.arange(2), zeros, segments, weight=0.0)


def _groups(
    examples: Sequence[Example], budget: int, workers: int, forest: bool
) -> list[list[Example]]:
    if forest:
        ordered = sorted(examples, key=lambda example: example.inputs.tobytes())
    else:
        ordered = sorted(examples, key=lambda example: -len(example.tokens))
    lengths = [len(example.inputs) for example in ordered]
    shared = _shared_lengths(ordered)

    def starts(limit: int) -> list[int]:
        found: list[int] = []
        size = 0
        for index, length in enumerate(lengths):
            if found:
                size += length - shared[index] if forest else lengths[found[-1]]
            if not found or size > limit:
                found.append(index)
                size = length
        return found

    # The tightest limit that needs no more rounds evens the sizes out, for memory and for balance.
    count = -(-len(starts(budget)) // workers) * workers
    tightest = bisect_left(range(budget), True, key=lambda limit: len(starts(limit)) <= count)
    return [ordered[start:end] for start, end in pairwise([*starts(tightest), len(ordered)])]


def _shared_lengths(ordered: Sequence[Example]) -> list[int]:
    """How many leading tokens each example has in common with the one before it."""
    shared = [0]
    for before, after in pairwise(ordered):
        length = min(len(before.inputs), len(after.inputs))
        differences = np.flatnonzero(before.inputs[:length] != after.inputs[:length])
        shared.append(int(differences[0]) if len(differences) else length)
    return shared


def _forest(ordered: Sequence[Example]) -> MicroBatch:
    tokens, places, segments = [], [], []
    path = np.zeros(0, np.int64)
    size = 0
    for example, shared in zip(ordered, _shared_lengths(ordered), strict=True):
        added = example.inputs[shared:]
        path = np.concatenate([path[:shared], np.arange(size, size + len(added))])
        if len(added):
            tokens.append(added)
            segments.append(Segment(size, size + len(added), path))
            size += len(added)
        places.append(path[example.trained[1:]])
    row = np.concatenate(tokens, dtype=np.int64)
    return MicroBatch(row[None], np.concatenate(places), _targets(ordered), tuple(segments))


def _padded_rows(longest_first: Sequence[Example]) -> MicroBatch:
    # Padding on the right needs no mask and no pad token: a causal model never looks ahead.
    width = len(longest_first[0].inputs)
    tokens = np.zeros((len(longest_first), width), np.int64)
    places = []
    for row, example in enumerate(longest_first):
        tokens[row, : len(example.inputs)] = example.inputs
        places.append(row * width + np.flatnonzero(example.trained[1:]))
    return MicroBatch(tokens, np.concatenate(places), _targets(longest_first), None)


def _targets(examples: Sequence[Example]) -> Indices:
    return np.concatenate([example.tokens[example.trained] for example in examples], dtype=np.int64)
