"""Attention over a prefix forest, plugged into transformers' attention interface.

Each branch attends to the keys on its own path, so work and memory follow the paths and never the
square of the micro-batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from millpond_train.step.batch import Branch

FOREST_ATTENTION = "millpond_forest"

# Queries scored at a time: small enough for a CPU's cache, large enough to keep a GPU busy.
_CPU_BLOCK = 128
_GPU_BLOCK = 1024
# Up to this many keys, a block's weights are small beside the layer's other activations.
_KEPT_UP_TO = 384


@dataclass(frozen=True)
class Window:
    """A layer's own limit on looking back (sliding or chunked), as a rule over depths."""

    size: int
    visible: Callable[[int, int, Tensor, Tensor], Tensor]

    def __getitem__(self, _: object) -> "Window":
        """Some models slice their mask to the queries that they keep, which here is all."""
        return self


@dataclass(frozen=True)
class _Scoring:
    scale: float
    softcap: float | None
    window: Window | None


def _window(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Window | None:
    """Stands in for the mask: transformers hands its result to each layer of that kind."""
    return None if local_size is None else Window(local_size, mask_function)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | None,
    *,
    branches: tuple[Branch, ...],
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in others.items():
        # Sinks or a position bias, say. In bf16, leaving one out could pass for rounding.
        if isinstance(given, Tensor) and name != "position_ids":
            raise TypeError(f"its attention takes {name}")
    window = attention_mask
    if window and all(len(branch.path) <= window.size for branch in branches):
        window = None
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if window is None and softcap is None and has_flash_kernel(query):
        return _attend_by_kernel(query, key, value, branches, scale), None
    scoring = _Scoring(scale, softcap, window)
    return _BlockAttention.apply(query[0], key[0], value[0], branches, scoring)[None], None


def has_flash_kernel(query: Tensor) -> bool:
    """The CPU has one too, but its backward pass is slower than plain products."""
    return query.is_cuda and query.dtype == torch.bfloat16


def _attend_by_kernel(
    query: Tensor, key: Tensor, value: Tensor, branches: tuple[Branch, ...], scale: float
) -> Tensor:
    def along_path(queries: Tensor, key: Tensor, value: Tensor, path: Tensor) -> Tensor:
        keys, values = key.index_select(2, path), value.index_select(2, path)
        mask = causal_lower_right(queries.shape[2], len(path))
        return scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )

    sizes = [branch.end - branch.start for branch in branches]
    pieces = (tensor.split(sizes, dim=2) for tensor in (query, key, value))
    outputs = []
    for branch, queries, keys, values in zip(branches, *pieces, strict=True):
        if branch.depth == 0:
            output = scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
            )
        else:
            # Gathered again for the backward pass, or each branch would keep a copy of the prefix.
            output = checkpoint(
                along_path,
                queries,
                key,
                value,
                branch.path,
                use_reentrant=False,
                preserve_rng_state=False,
            )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


class _BlockAttention(torch.autograd.Function):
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
        scoring: _Scoring,
    ) -> Tensor:
        query = query.unflatten(0, (len(key), -1)).transpose(1, 2).contiguous()
        heads, length, group, _ = query.shape
        output = query.new_empty(length, heads, group, value.shape[-1])
        kept: list[Tensor | None] = []
        for branch in branches:
            keys, values = key.index_select(1, branch.path), value.index_select(1, branch.path)
            for rows, seen in _blocks(branch, scoring.window):
                weights, cap_slope = _weights(query[:, rows], keys[:, seen], seen, scoring)
                is_small = weights.shape[-1] <= _KEPT_UP_TO and weights.dtype == value.dtype
                kept.append(weights if is_small and cap_slope is None else None)
                mixed = weights.to(value.dtype) @ values[:, seen]
                output[rows] = mixed.unflatten(1, (-1, group)).transpose(0, 1)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.branches, ctx.scoring = branches, scoring
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, *kept = ctx.saved_tensors
        heads, _, group, _ = query.shape
        output_grad = output_grad.unflatten(1, (heads, group)).transpose(0, 1).contiguous()
        query_grad = torch.empty_like(query)
        key_grad = key.new_zeros(key.shape, dtype=torch.float32)
        value_grad = value.new_zeros(value.shape, dtype=torch.float32)
        for branch in ctx.branches:
            keys, values = key.index_select(1, branch.path), value.index_select(1, branch.path)
            keys_grad = torch.zeros_like(keys, dtype=torch.float32)
            values_grad = torch.zeros_like(values, dtype=torch.float32)
            for rows, seen in _blocks(branch, ctx.scoring.window):
                weights, cap_slope = kept.pop(0), None
                if weights is None:
                    weights, cap_slope = _weights(query[:, rows], keys[:, seen], seen, ctx.scoring)
                grad = output_grad[:, rows].flatten(1, 2)
                values_grad[:, seen] += weights.to(grad.dtype).mT @ grad
                scores_grad = _through_softmax(grad @ values[:, seen].mT, weights)
                if cap_slope is not None:
                    scores_grad *= cap_slope
                scores_grad = scores_grad.to(grad.dtype)
                query_grad[:, rows] = (scores_grad @ keys[:, seen]).unflatten(1, (-1, group))
                keys_grad[:, seen] += scores_grad.mT @ query[:, rows].flatten(1, 2)
            key_grad.index_add_(1, branch.path, keys_grad, alpha=ctx.scoring.scale)
            value_grad.index_add_(1, branch.path, values_grad)
        query_grad = query_grad.mul_(ctx.scoring.scale).transpose(1, 2).flatten(0, 1)
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), None, None


def _blocks(branch: Branch, window: Window | None) -> Iterator[tuple[slice, slice]]:
    """Each block's queries, as places in the forest, and the depths that they can see."""
    size = _GPU_BLOCK if branch.path.is_cuda else _CPU_BLOCK
    to_depth = branch.depth - branch.start
    for start in range(branch.start, branch.end, size):
        end = min(start + size, branch.end)
        oldest = max(0, start + to_depth - window.size + 1) if window else 0
        yield slice(start, end), slice(oldest, end + to_depth)


def _weights(
    queries: Tensor, keys: Tensor, seen: slice, scoring: _Scoring
) -> tuple[Tensor, Tensor | None]:
    """One block's attention weights, and the slope of the soft cap where there is one."""
    heads, count, group, _ = queries.shape
    # In fp32, as the kernels do: some models' scores run into the hundreds.
    scores = (queries.flatten(1, 2).float() @ keys.float().mT).mul_(scoring.scale)
    cap_slope = None
    if scoring.softcap is not None:
        cap_slope = 1 - scores.div_(scoring.softcap).tanh_().square()
        scores *= scoring.softcap
    by_query = scores.view(heads, count, group, -1)
    if scoring.window is None:
        ahead = scores.new_full((count, count), -torch.inf).triu_(1)
        by_query[..., -count:] += ahead[:, None]
    else:
        depths = torch.arange(seen.start, seen.stop, device=scores.device)
        visible = scoring.window.visible(0, 0, depths[-count:, None], depths[None])
        by_query.masked_fill_(~visible[:, None], -torch.inf)
    return scores.softmax(-1), cap_slope


def _through_softmax(weights_grad: Tensor, weights: Tensor) -> Tensor:
    product = weights_grad.float().mul_(weights)
    return product.addcmul_(weights, product.sum(-1, keepdim=True), value=-1)


AttentionInterface.register(FOREST_ATTENTION, _attend)
AttentionMaskInterface.register(FOREST_ATTENTION, _window)
