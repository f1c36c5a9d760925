"""Keeps a copy of the trained weights as at step 0, or their moving average, to swap in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from millpond_train.engine import deepspeed_internals
from millpond_train.engine.optimizer import Optimizer
from millpond_train.engine.sharded_state import Part


class ReferenceWeights:
    """Each worker keeps what it holds of them: under ZeRO 3, only its shards."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        optimizer.release_gathered()
        trained = optimizer.parameters
        self._kept = {one: deepspeed_internals.held_values(one).clone() for one in trained}

    def swapped_in(self) -> AbstractContextManager[None]:
        return self._swapped()

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        self._optimizer.release_gathered()  # a weight that is still gathered would be stale
        for parameter, kept in self._kept.items():
            held = deepspeed_internals.held_values(parameter)
            before = held.clone()
            held.copy_(kept)
            kept.copy_(before)


class MovingAverage(ReferenceWeights):
    """Such a copy, which follows the trained weights. In bf16, its small moves would round away."""

    def __init__(self, optimizer: Optimizer, rate: float) -> None:
        super().__init__(optimizer)
        self._rate = rate
        self._averages = {
            one: kept.to(torch.float32, copy=True) for one, kept in self._kept.items()
        }

    def follow(self) -> None:
        for parameter, average in self._averages.items():
            average.lerp_(deepspeed_internals.held_values(parameter).float(), self._rate)

    def own_part(self, weight: nn.Parameter) -> Part:
        """Returns the run of a weight's average for which this worker has the master weights."""
        master, held = self._optimizer.own_part(weight), self.held_part(weight)
        return master._replace(
            values=held.values[master.start - held.start :][: len(master.values)]
        )

    def held_part(self, weight: nn.Parameter) -> Part:
        """Returns all that this worker holds of a weight's average."""
        size, start = deepspeed_internals.whole_shape(weight).numel(), 0
        if flat := self._optimizer.flat:
            return Part(size, 0, self._averages[flat.values][flat.starts[weight] :][:size])
        values = self._averages[weight].view(-1)
        if deepspeed_internals.is_sharded(weight):
            start = self._optimizer.own_part(weight).start
        return Part(size, start, values[: max(0, size - start)])

    def swapped_in(self) -> AbstractContextManager[None]:
        for parameter, average in self._averages.items():
            self._kept[parameter].copy_(average)
        return super().swapped_in()
