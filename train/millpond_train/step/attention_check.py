"""Tries an attention kernel's outputs and gradients against plain products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from millpond_platform.runs.packing import Example, pack
from millpond_train.step.batch import Forest, to_device
from millpond_train.step.path_attention import Scoring, attend_by_products
from millpond_train.step.self_check import noise, require_close

Kernel = Callable[[Tensor, Tensor, Tensor, Forest, float], Tensor]
_passed: set[tuple[Any, ...]] = set()


class Trial(NamedTuple):
    """A forest: one trunk, and a branch of each size."""

    name: str
    trunk: int = 300
    branches: tuple[int, ...] = (20, 150, 330, 400)  # with every kind of block
    budget: int = 1000  # so that the trunk is a stem

    def forest(self, device: torch.device) -> Forest:
        rows = (
            np.repeat(np.array([0, token], np.int32), [self.trunk, size])
            for token, size in enumerate(self.branches, 1)
        )
        examples = [Example(row, np.arange(len(row)) > 0) for row in rows]
        [batches] = pack(examples, budget=self.budget, stems=True)
        forest = to_device(max(batches, key=lambda one: len(one.segments or ())), device).forest
        assert forest
        return forest


def require_right(
    kernel: Kernel, trial: Trial, like: tuple[Tensor, Tensor, Tensor], scale: float
) -> None:
    """Once for each kind of query, key and value. The start-up probe meets them all."""
    kind = (trial, scale, like[0].dtype, *((one.shape[1], one.shape[3]) for one in like))
    if kind in _passed:
        return
    forest = trial.forest(like[0].device)
    tokens, borrowed = forest.branches[-1].end, forest.branches[0].depth
    lengths = (tokens, borrowed + tokens, borrowed + tokens)
    with torch.enable_grad():
        query, key, value = inputs = [
            noise((1, one.shape[1], length, one.shape[3]), one, seed).requires_grad_()
            for seed, (one, length) in enumerate(zip(like, lengths, strict=True))
        ]
        found = kernel(query, key, value, forest, scale)
        expected = attend_by_products(
            query.float(), key.float(), value.float(), forest, Scoring(scale, None, None)
        )
        grad = noise(found.shape, found, len(inputs))
        require_close(
            trial.name,
            [found.detach(), *torch.autograd.grad(found, inputs, grad)],
            [expected.detach(), *torch.autograd.grad(expected, inputs, grad.float())],
        )
    _passed.add(kind)
