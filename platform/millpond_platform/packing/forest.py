"""Packs a step's examples into prefix forests, as many micro-batches for every worker.

A micro-batch is a prefix forest: with the examples sorted by their tokens, each adds only what
differs from the one before it, so whatever they share is computed once. Where the examples under
one prefix are too many for a micro-batch, that prefix becomes a stem: a pass of its own, whose keys
the following ones borrow. Architectures that cannot follow a forest get right-padded rows instead.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from millpond_platform.packing.cutting import Costs, Cut, Cutter, Line

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]

# The labels of preference data. Within a row a higher one is preferred, and equal ones are a tie.
# Replies ranked between these two are numbered from 1.
REJECTED, CHOSEN = 0, 127
MISMATCHED = -1  # another row's reply after this row's prompt, from which KTO estimates the KL


@dataclass(frozen=True, eq=False)
class Example:
    """A sequence of tokens. `trained[i]` says that token i is predicted, which the first is not."""

    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    label: int | None = field(default=None, kw_only=True)

    @classmethod
    def of_reply(cls, prompt: NDArray[np.int32], reply: NDArray[np.int32]) -> "Example":
        tokens = np.concatenate([prompt, reply])
        return Example(tokens, np.arange(len(tokens)) >= len(prompt))

    @property
    def inputs(self) -> NDArray[np.int32]:
        return self.tokens[:-1]

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.trained))


@dataclass(frozen=True, eq=False)
class _Numbered(Example):
    numbers: Indices  # as in MicroBatch


_Kind = TypeVar("_Kind", bound=Example)


@dataclass(frozen=True, eq=False)
class Segment:
    """The tokens `start:end` that one example adds, and the keys on its whole path to them.

    Keys are numbered through those borrowed from a stem, and then the micro-batch's own.
    """

    start: int
    end: int
    path: Indices


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The tokens of one pass. Where paths fork, one place is trained on several targets."""

    tokens: Indices  # (rows, length); a forest is one row
    places: Indices  # into the flattened tokens, example by example
    targets: Indices
    numbers: Indices  # of each target, counted through the trained tokens of all the examples
    segments: tuple[Segment, ...] | None  # None for padded rows
    is_stem: bool = False
    borrowed: int = 0  # tokens, from the last stem


class _Unit(NamedTuple):
    """Examples that go into one micro-batch together."""

    members: list[_Numbered]
    trunk: NDArray[np.int32]  # the first tokens of all, which may be shared with other units
    size: int


def pack(
    examples: Sequence[Example],
    *,
    budget: int,
    workers: int = 1,
    forest: bool = True,
    stems: bool = False,
    costs: Costs | None = None,
    least_saving: float = 0,
) -> list[list[MicroBatch]]:
    """Returns each worker's micro-batches. An example longer than the budget goes alone.

    If sharing would save less than `least_saving` of all the tokens, nothing is shared.
    """
    units = [_Unit([one], one.inputs, len(one.inputs)) for one in _numbered(examples)]
    return _pack(units, budget, workers, costs, least_saving, forest=forest, stems=stems)


def pack_rows(
    rows: Sequence[Sequence[Example]],
    *,
    budget: int,
    workers: int = 1,
    forest: bool = True,
    stems: bool = False,
    costs: Costs | None = None,
    least_saving: float = 0,
) -> list[list[MicroBatch]]:
    """Packs as `pack` does, but with all the trained tokens of each row in one micro-batch."""
    numbered, widest = iter(_numbered([*chain(*rows)])), max(map(len, rows))
    units = []
    for row in rows:
        members = _sorted([*islice(numbered, len(row))])
        # A stem comes from the trunk, and so holds no place that is trained.
        untrained = [int(one.trained.argmax()) - 1 for one in row]
        trunk = min([*untrained, *shared_lengths([one.inputs for one in members])[1:]])
        size = size_together(row, forest=forest)
        # Padded rows are all as long as the first unit's, so sizes must follow their lengths.
        size = size if forest else size // len(row) * widest
        units.append(_Unit(members, members[0].inputs[:trunk], size))
    return _pack(units, budget, workers, costs, least_saving, forest=forest, stems=stems)


def size_together(examples: Sequence[Example], *, forest: bool) -> int:
    """Returns the tokens of a micro-batch that holds just these examples."""
    inputs = [example.inputs for example in _sorted(examples)]
    if not forest:
        return len(inputs) * max(map(len, inputs))
    return sum(map(len, inputs)) - sum(shared_lengths(inputs))


def _numbered(examples: Sequence[Example]) -> list[_Numbered]:
    spans = pairwise([0, *accumulate(example.trained_count for example in examples)])
    return [
        _Numbered(example.tokens, example.trained, np.arange(*span))
        for example, span in zip(examples, spans, strict=True)
    ]


def _sorted(examples: Iterable[_Kind]) -> list[_Kind]:
    return sorted(examples, key=lambda example: example.inputs.tobytes())


def _pack(
    units: list[_Unit],
    budget: int,
    workers: int,
    costs: Costs | None,
    least_saving: float,
    *,
    forest: bool,
    stems: bool,
) -> list[list[MicroBatch]]:
    is_sharing = forest and _is_worth_sharing(units, least_saving)

    def line(ordered: Sequence[_Unit]) -> Line:
        trunks = [unit.trunk for unit in ordered]
        return Line(
            lengths=[unit.size for unit in ordered],
            shared=shared_lengths(trunks) if is_sharing else [0] * len(ordered),
            trained=[sum(one.trained_count for one in unit.members) for unit in ordered],
            costs=costs or Costs(),
        )

    def batch(share: Sequence[_Unit], cut: Cut) -> MicroBatch:
        members = [one for unit in share[cut.start : cut.end] for one in unit.members]
        return _forest(_sorted(members), cut, is_sharing) if forest else _padded_rows(members)

    rest = sorted(units, key=lambda unit: unit.trunk.tobytes() if forest else -unit.size)
    shares = []
    for left in range(workers, 0, -1):
        taken = line(rest).one_share(left) if left > 1 else slice(None)
        shares.append(rest[taken])
        del rest[taken]

    cutters = [Cutter(line(share), budget, padded=not forest, stems=stems) for share in shares]
    count = max(cutter.fewest for cutter in cutters)
    packed = []
    for share, cutter in zip(shares, cutters, strict=True):
        batches = [batch(share, cut) for cut in cutter.evenly(count)]
        # ZeRO communicates on every pass, so a worker with nothing to do must still make one.
        packed.append(batches + [idle_batch(forest)] * (count - len(batches)))
    return packed


def _is_worth_sharing(units: Sequence[_Unit], least_saving: float) -> bool:
    # A row of several examples may fit its micro-batch only by what they share.
    if not least_saving or any(len(unit.members) > 1 for unit in units):
        return True
    together = size_together([unit.members[0] for unit in units], forest=True)
    return together <= (1 - least_saving) * sum(unit.size for unit in units)


def idle_batch(forest: bool) -> MicroBatch:
    """Returns the smallest micro-batch that there is, which trains nothing."""
    none = np.zeros(0, np.int64)
    segments = (Segment(0, 2, np.arange(2)),) if forest else None
    return MicroBatch(np.zeros((1, 2), np.int64), none, none, none, segments)


def shared_lengths(ordered: Sequence[NDArray[np.int32]]) -> list[int]:
    """Returns how many leading tokens each sequence has in common with the one before it."""
    shared = [0] if ordered else []
    for before, after in pairwise(ordered):
        length = min(len(before), len(after))
        differences = np.flatnonzero(before[:length] != after[:length])
        shared.append(int(differences[0]) if len(differences) else length)
    return shared


def _forest(ordered: Sequence[_Numbered], cut: Cut, is_sharing: bool) -> MicroBatch:
    first, last = (0, cut.stem) if cut.is_stem else (cut.stem, None)
    tokens, places, targets, numbers, segments = [], [], [], [], []
    path = np.arange(first)
    size = 0
    with_the_last = shared_lengths([example.inputs for example in ordered])
    for example, in_common in zip(ordered, with_the_last, strict=True):
        shared = max(in_common, first) if is_sharing else 0
        added = example.inputs[shared:last]
        path = np.concatenate([path[:shared], first + size + np.arange(len(added))])
        if len(added):
            tokens.append(added)
            segments.append(Segment(size, size + len(added), path))
            size += len(added)
        is_trained = example.trained[1:][first:last]
        places.append(path[first:][is_trained] - first)
        targets.append(example.tokens[1:][first:last][is_trained])
        in_the_stem = np.count_nonzero(example.trained[: first + 1])
        numbers.append(example.numbers[in_the_stem:][: len(places[-1])])
    return MicroBatch(
        tokens=np.concatenate(tokens, dtype=np.int64)[None],
        places=np.concatenate(places),
        targets=np.concatenate(targets, dtype=np.int64),
        numbers=np.concatenate(numbers),
        segments=tuple(segments),
        is_stem=cut.is_stem,
        borrowed=first,
    )


def _padded_rows(examples: Sequence[_Numbered]) -> MicroBatch:
    # Padding on the right needs no mask and no pad token: a causal model never looks ahead.
    width = max(len(example.inputs) for example in examples)
    tokens = np.zeros((len(examples), width), np.int64)
    places = []
    for row, example in enumerate(examples):
        tokens[row, : len(example.inputs)] = example.inputs
        places.append(row * width + np.flatnonzero(example.trained[1:]))
    targets = [example.tokens[example.trained] for example in examples]
    return MicroBatch(
        tokens=tokens,
        places=np.concatenate(places),
        targets=np.concatenate(targets, dtype=np.int64),
        numbers=np.concatenate([example.numbers for example in examples]),
        segments=None,
    )
