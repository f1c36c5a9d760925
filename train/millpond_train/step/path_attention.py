"""Attention along each branch's path, by plain products on a block of queries at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from millpond_platform.runs.fast_paths import KEPT_ATTENTION_KEYS
from millpond_train.step.batch import Branch

# Queries scored at a time: small enough for a CPU's cache, large enough to keep a GPU busy.
BLOCK_QUERIES = {"cpu": 96, "cuda": 1024}


@dataclass(frozen=True)
class Window:
    """A layer's own limit on looking back (sliding or chunked), as a rule over depths."""

    size: int
    visible: Callable[[int, int, Tensor, Tensor], Tensor]

    def __getitem__(self, _: object) -> "Window":
        """Some models slice their mask to the queries that they keep, which here is all."""
        return self


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None
    window: Window | None


class PathAttention(torch.autograd.Function):
    """Scores all but the shortest blocks again for the backward pass, so memory stays linear.

    Queries are held as (key heads, tokens, group, width), so that the heads which share a key
    head make one matrix.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        branches: tuple[Branch, ...],
        scoring: Scoring,
    ) -> Tensor:
        query = query.unflatten(0, (len(key), -1)).transpose(1, 2).contiguous()
        heads, length, group, _ = query.shape
        output = query.new_empty(length, heads, group, value.shape[-1])
        kept: list[Tensor | None] = []
        for branch, keys, values in _paths(key, value, branches):
            for rows, seen in _blocks(branch, scoring.window):
                weights, cap_slope = _weights(query[:, rows], keys[:, seen], seen, scoring)
                rounded = weights.to(value.dtype)
                is_small = weights.shape[-1] <= KEPT_ATTENTION_KEYS and rounded is weights
                kept.append(weights if is_small and cap_slope is None else None)
                mixed = torch.bmm(rounded, values[:, seen])
                output[rows] = mixed.unflatten(1, (-1, group)).transpose(0, 1)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.branches, ctx.scoring = branches, scoring
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, *kept = ctx.saved_tensors
        scoring: Scoring = ctx.scoring
        heads, length, group, width = query.shape
        output_grad = output_grad.unflatten(1, (heads, group)).transpose(0, 1).contiguous()
        query_grad = query.new_empty(length, heads, group, width)
        key_grad, value_grad = _PathSums(key, ctx.branches), _PathSums(value, ctx.branches)
        for branch, keys, values in _paths(key, value, ctx.branches):
            key_grad.turn_to(branch)
            value_grad.turn_to(branch)
            for rows, seen in _blocks(branch, scoring.window):
                weights, cap_slope = kept.pop(0), None
                if weights is None:
                    weights, cap_slope = _weights(query[:, rows], keys[:, seen], seen, scoring)
                grad = output_grad[:, rows].flatten(1, 2)
                value_grad.add(seen, weights.to(grad.dtype), grad)
                weights_grad = torch.bmm(grad, values[:, seen].mT).float()
                scores_grad = torch.ops.aten._softmax_backward_data.out(
                    weights_grad, weights, -1, torch.float32, grad_input=weights_grad
                )
                if cap_slope is not None:
                    scores_grad *= cap_slope
                scores_grad = scores_grad.to(grad.dtype)
                block_grad = torch.bmm(scores_grad, keys[:, seen]).unflatten(1, (-1, group))
                torch.mul(block_grad.transpose(0, 1), scoring.scale, out=query_grad[rows])
                key_grad.add(seen, scores_grad, query[:, rows].flatten(1, 2))
        return (
            query_grad.flatten(1, 2).transpose(0, 1),
            key_grad.total().mul_(scoring.scale).to(key.dtype),
            value_grad.total().to(value.dtype),
            None,
            None,
        )


def _paths(
    key: Tensor, value: Tensor, branches: tuple[Branch, ...]
) -> Iterator[tuple[Branch, Tensor, Tensor]]:
    """Keys and values by depth. A branch starts on the last one's path, so only its own change."""
    deepest = max(len(branch.path) for branch in branches)
    borrowed = branches[0].depth
    keys, values = (one.new_empty(len(one), deepest, one.shape[-1]) for one in (key, value))
    keys[:, :borrowed], values[:, :borrowed] = key[:, :borrowed], value[:, :borrowed]
    for branch in branches:
        own = slice(borrowed + branch.start, borrowed + branch.end)
        depths = slice(branch.depth, len(branch.path))
        keys[:, depths], values[:, depths] = key[:, own], value[:, own]
        yield branch, keys, values


class _PathSums:
    """Gradients of keys or values, summed by depth and handed over as the path leaves them."""

    def __init__(self, like: Tensor, branches: tuple[Branch, ...]) -> None:
        heads, length, width = like.shape
        deepest = max(len(branch.path) for branch in branches)
        self._total = like.new_empty(length, heads, width, dtype=torch.float32)
        # Depth last: MKL is twice as fast with the weights on the right and not transposed.
        self._sums = like.new_zeros(heads, width, deepest, dtype=torch.float32)
        self._path = branches[0].path[:0]

    def turn_to(self, branch: Branch) -> None:
        self._leave(branch.depth)
        self._path = branch.path

    def add(self, depths: slice, weights: Tensor, rows: Tensor) -> None:
        self._sums[:, :, depths].add_(torch.bmm(rows.mT, weights))

    def total(self) -> Tensor:
        self._leave(0)
        return self._total.transpose(0, 1)

    def _leave(self, depth: int) -> None:
        if depth < len(self._path):
            done = self._sums[:, :, depth : len(self._path)]
            self._total.index_copy_(0, self._path[depth:], done.permute(2, 0, 1))
            done.zero_()


def _blocks(branch: Branch, window: Window | None) -> Iterator[tuple[slice, slice]]:
    """Each block's queries, as places in the forest, and the depths that they can see."""
    length = branch.end - branch.start
    size = -(-length // -(-length // BLOCK_QUERIES[branch.path.device.type]))
    to_depth = branch.depth - branch.start
    for start in range(branch.start, branch.end, size):
        end = min(start + size, branch.end)
        oldest = max(0, start + to_depth - window.size + 1) if window else 0
        yield slice(start, end), slice(oldest, end + to_depth)


def _weights(
    queries: Tensor, keys: Tensor, seen: slice, scoring: Scoring
) -> tuple[Tensor, Tensor | None]:
    """One block's attention weights, and the slope of the soft cap where there is one."""
    heads, count, group, _ = queries.shape
    # In fp32, as the kernels do: some models' scores run into the hundreds.
    scores = queries.new_empty(heads, count * group, keys.shape[1], dtype=torch.float32)
    scores.baddbmm_(queries.flatten(1, 2).float(), keys.float().mT, beta=0, alpha=scoring.scale)
    cap_slope = None
    if scoring.softcap is not None:
        cap_slope = 1 - scores.div_(scoring.softcap).tanh_().square()
        scores *= scoring.softcap
    by_query = scores.view(heads, count, group, -1)
    if scoring.window is None:
        ahead = _ahead(BLOCK_QUERIES[scores.device.type], scores.device)
        by_query[..., -count:].add_(ahead[:count, :, :count])
    else:
        depths = torch.arange(seen.start, seen.stop, device=scores.device)
        visible = scoring.window.visible(0, 0, depths[-count:, None], depths[None])
        by_query.masked_fill_(~visible[:, None], -torch.inf)
    return torch.softmax(scores, -1, out=scores), cap_slope


@cache
def _ahead(size: int, device: torch.device) -> Tensor:
    return torch.full((size, size), -torch.inf, device=device).triu_(1)[:, None]
