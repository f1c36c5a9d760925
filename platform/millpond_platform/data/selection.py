"""`stable_hash_top_n`, and the held-out split. Both depend on the rows and the seed alone."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from millpond_platform.contracts.canonical import canonical_json, sha256

_HELD_OUT_PERCENT = 5
_MOST_SPLIT_OFF = 200


@dataclass(frozen=True)
class Ranking:
    dataset_hash: str
    seed: int
    split: str

    def first(self, ids: Sequence[str], count: int) -> list[int]:
        """The indices of the `count` rows with the lowest hashes, lowest first."""
        # Only the last item of [dataset hash, seed, split, id] changes from row to row.
        opening = canonical_json([self.dataset_hash, self.seed, self.split])[:-1] + b","

        def priority(index: int) -> str:
            return sha256(opening + canonical_json(ids[index]) + b"]")

        return heapq.nsmallest(count, range(len(ids)), key=priority)


def select(ranking: Ranking, ids: Sequence[str], most: int) -> Sequence[int]:
    """The rows to keep, in the order of the file."""
    return range(len(ids)) if len(ids) <= most else sorted(ranking.first(ids, most))


def split_off(ranking: Ranking, ids: Sequence[str], contents: Sequence[bytes]) -> set[int]:
    """The rows to hold out. Copies of a row go together, and something is always left to train."""
    copies: dict[bytes, list[int]] = defaultdict(list)
    for index in ranking.first(ids, len(ids)):
        copies[contents[index]].append(index)
    if len(copies) < 2:
        return set()
    wanted = min(max(len(ids) * _HELD_OUT_PERCENT // 100, 1), _MOST_SPLIT_OFF)
    held_out: set[int] = set()
    for group in copies.values():
        if len(held_out) + len(group) <= wanted:
            held_out.update(group)
    smallest = min(copies.values(), key=len)
    return held_out or set(smallest)
