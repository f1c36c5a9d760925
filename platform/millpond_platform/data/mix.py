"""Splits off the held-out rows, then repeats the others by their sources' weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from millpond_platform.common.data_parts import require_unweighted
from millpond_platform.common.sources import SourceCounts
from millpond_platform.data.dataset import Dataset
from millpond_platform.data.selection import Ranking, split_off
from millpond_platform.data.tokens import Tokens
from millpond_platform.spec.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Mix:
    """Says what becomes of each row of the training data."""

    train: Dataset
    held_out: Dataset | None
    is_held: NDArray[np.bool_]
    copies: NDArray[np.int64]  # in an epoch
    is_scored: bool = False  # by an evaluation, which holds out every row

    @property
    def rows(self) -> int:
        return int(self.copies.sum())

    @property
    def split_off(self) -> list[int]:
        return list(np.flatnonzero(self.is_held).tolist())

    @property
    def is_weighted(self) -> bool:
        return any(part.source.weight not in (None, 1) for part in self.train.parts)

    def tokens(self) -> tuple[Tokens, Tokens]:
        """Returns the rows of one epoch, and the held-out rows."""
        whole = self.train.tokens
        if self.is_scored:  # whose passes are sized as if the rows were trained
            return whole, whole
        if self.held_out and not self.is_weighted:
            return whole, self.held_out.tokens
        train = whole.repeated(self.copies) if self.is_weighted else whole.where(~self.is_held)
        return train, self.held_out.tokens if self.held_out else whole.where(self.is_held)

    @cached_property
    def sources(self) -> tuple[SourceCounts, ...]:
        """Counts each source's rows, unless the totals say it all."""
        sides = [self.train, *filter(None, [self.held_out])]
        if all(len(side.parts) == 1 and side.parts[0].source.is_plain for side in sides):
            return ()
        counts = [*_counts(self.train, self.is_held, self.copies, is_held_out=self.is_scored)]
        if self.held_out:
            every = np.ones(len(self.held_out.rows), np.bool_)
            counts += _counts(self.held_out, every, np.zeros(len(every), int), is_held_out=True)
        return tuple(counts)

    def notes(self) -> Iterator[str]:
        """Names the sources that give nothing, which the totals of a mix would hide."""
        empty = [one for one in self.sources if not one.rows]
        if empty and len(self.sources) > 1:
            names = ", ".join(one.name for one in empty[:10]) + " and more" * (len(empty) > 10)
            yield (
                f"No row of {names} is used. If a source has columns of its own, name them after "
                "it, as in #prompt=COLUMN,completion=COLUMN."
            )


def mix_of(train: Dataset, held_out: Dataset | None, recipe: Recipe) -> Mix:
    if recipe.millpond.evaluate:
        for part in train.parts:
            require_unweighted(part.source)
        every = np.ones(len(train.rows), np.bool_)
        return Mix(train, None, every, np.zeros(len(every), np.int64), is_scored=True)
    is_held = train.tokens.marked(() if held_out else _split_off(train, recipe))
    copies = (~is_held).astype(np.int64)
    ranking = Ranking(train.dataset_hash, recipe.dataset.selection_seed, "weight")
    for part, span in zip(train.parts, _spans(train), strict=True):
        rows = span.start + np.flatnonzero(copies[span])
        if part.source.weight and len(rows):
            # Half a row rounds up, and no weight is so small that its source has none.
            each, rest = divmod(max(int(len(rows) * part.source.weight + 0.5), 1), len(rows))
            copies[rows] = each
            if rest:
                copies[rows[ranking.first([train.rows[at].id for at in rows], rest)]] += 1
    return Mix(train, held_out, is_held, copies)


def _split_off(whole: Dataset, recipe: Recipe) -> set[int]:
    settings = recipe.dataset
    ranking = Ranking(whole.dataset_hash, settings.selection_seed, settings.validation_split)
    return split_off(ranking, [row.id for row in whole.rows], [row.group for row in whole.rows])


def _spans(dataset: Dataset) -> list[slice]:
    """Returns where each source's rows lie. They keep the order of the files."""
    parts = np.fromiter((row.part for row in dataset.rows), np.int64, len(dataset.rows))
    edges = np.searchsorted(parts, range(len(dataset.parts) + 1)).tolist()
    return list(map(slice, edges, edges[1:]))


def _counts(
    dataset: Dataset, is_held: NDArray[np.bool_], copies: NDArray[np.int64], *, is_held_out: bool
) -> Iterator[SourceCounts]:
    tokens = dataset.tokens
    starts = tokens.example_starts[tokens.row_starts]
    sizes = np.diff(starts)
    trained = np.array([np.count_nonzero(tokens.trained[a:b]) for a, b in pairwise(starts)], int)
    for part, span in zip(dataset.parts, _spans(dataset), strict=True):
        yield SourceCounts(
            name=part.source.name or "data",
            is_held_out=is_held_out,
            weight=part.source.weight or 1,
            row_limit=part.source.rows,
            rows_read=part.rows_read,
            rows=span.stop - span.start,
            held_out_rows=int(is_held[span].sum()),
            trained_rows=int(copies[span].sum()),
            tokens=int(copies[span] @ sizes[span]),
            trained_tokens=int(copies[span] @ trained[span]),
        )
