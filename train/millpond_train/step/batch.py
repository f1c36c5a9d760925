"""A micro-batch as tensors on the device. Every index is worked out here, on the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from millpond_platform.runs.packing import Indices, MicroBatch


@dataclass(frozen=True)
class Branch:
    """The tokens `start:end` of a forest, which attend along `path`."""

    start: int
    end: int
    path: Tensor

    @property
    def depth(self) -> int:
        """How many tokens come before the branch on its path."""
        return len(self.path) - (self.end - self.start)


@dataclass(frozen=True)
class Targets:
    """The trained tokens, ordered by place. Each place needs one row of logits."""

    places: Tensor
    counts: Tensor  # targets per place
    starts: list[int]  # each place's first target, and last of all their number
    rows: Tensor  # each target's index in `places`
    ids: Tensor


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    targets: Targets
    depths: Tensor | None
    branches: tuple[Branch, ...] | None


def to_device(batch: MicroBatch, device: torch.device) -> Batch:
    def send(array: Indices) -> Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)

    order = np.argsort(batch.places, kind="stable")
    places, rows, counts = np.unique(batch.places[order], return_inverse=True, return_counts=True)
    targets = Targets(
        places=send(places),
        counts=send(counts),
        starts=[0, *np.cumsum(counts).tolist()],
        rows=send(rows),
        ids=send(batch.targets[order]),
    )
    if batch.segments is None:
        return Batch(send(batch.tokens), targets, None, None)
    branches = tuple(Branch(part.start, part.end, send(part.path)) for part in batch.segments)
    depths = np.concatenate([np.arange(branch.depth, len(branch.path)) for branch in branches])
    return Batch(send(batch.tokens), targets, send(depths[None]), branches)
