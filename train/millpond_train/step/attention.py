"""Attention over a prefix forest, plugged into transformers' attention interface.

Each branch attends to the keys on its own path, so work and memory follow the paths and never the
square of the micro-batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from millpond_train.step.attention_check import Trial, require_right
from millpond_train.step.batch import Forest
from millpond_train.step.path_attention import Scoring, Window, attend_by_products

FOREST_ATTENTION = "millpond_forest"
_TRIAL = Trial("flash along a path")


def _window(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Window | None:
    """Stands in for the mask: transformers hands its result to each layer of that kind."""
    return None if local_size is None else Window(local_size, mask_function)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | None,
    *,
    forest: Forest,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in others.items():
        # Sinks or a position bias, say. In bf16, leaving one out could pass for rounding.
        if isinstance(given, Tensor) and name != "position_ids":
            raise TypeError(f"its attention takes {name}")
    if forest.lends_to:
        forest.lends_to.hold(module, key, value)
    if forest.borrows_from:
        key, value = forest.borrows_from.put_before(module, key, value)
    window, branches = attention_mask, forest.branches
    if window and all(len(branch.path) <= window.size for branch in branches):
        window = None
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if window is None and softcap is None:
        # The forest's kernel falls back on this one, so the probe must try it either way.
        if has_flash_kernel(query) and not torch.is_grad_enabled():
            require_right(_attend_by_kernel, _TRIAL, (query, key, value), scale)
        if forest.kernel and (output := forest.kernel(query, key, value, scale)) is not None:
            return output, None
        if has_flash_kernel(query):
            return _attend_by_kernel(query, key, value, forest, scale), None
    return attend_by_products(query, key, value, forest, Scoring(scale, softcap, window)), None


def has_flash_kernel(query: Tensor) -> bool:
    """The CPU has one too, but its backward pass is slower than plain products."""
    return query.is_cuda and query.dtype == torch.bfloat16


def _attend_by_kernel(
    query: Tensor, key: Tensor, value: Tensor, forest: Forest, scale: float
) -> Tensor:
    def along_path(queries: Tensor, key: Tensor, value: Tensor, path: Tensor) -> Tensor:
        keys, values = key.index_select(2, path), value.index_select(2, path)
        mask = _causal(queries.shape[2], len(path))
        return scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )

    sizes = [branch.end - branch.start for branch in forest.branches]
    own = (tensor.narrow(2, tensor.shape[2] - sum(sizes), sum(sizes)) for tensor in (key, value))
    pieces = (tensor.split(sizes, dim=2) for tensor in (query, *own))
    outputs = []
    for branch, queries, keys, values in zip(forest.branches, *pieces, strict=True):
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


def _causal(queries: int, keys: int) -> CausalBias:
    # Given the lengths, torch would also allocate a tensor of that shape, which nothing reads.
    mask = causal_lower_right(0, 0)
    mask.seq_len_q, mask.seq_len_kv = queries, keys
    return mask


AttentionInterface.register(FOREST_ATTENTION, attend)
AttentionMaskInterface.register(FOREST_ATTENTION, _window)
