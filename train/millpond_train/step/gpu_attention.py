"""One kernel for a whole forest: FlexAttention, or a flash kernel where nothing is shared.

Both see only a few padded lengths, since each new length costs a build.
"""

import warnings
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from millpond_platform.runs.fast_paths import padded_length
from millpond_platform.runs.packing import Indices
from millpond_train.step.attention_check import Trial, require_right
from millpond_train.step.batch import Forest, send

_BLOCK = 128
# Two lengths an octave, with gradients and without, for each kind of layer.
_MOST_FLEX_BUILDS = 128
# Shorter examples are too many to give a launch each.
_SHORTEST_FLASH = 1000
_FLASH_MULTIPLE = 256
# cuDNN's is the fastest on recent GPUs. torch passes over it when asked to be deterministic.
_FLASH_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_TRIALS = (
    Trial("FlexAttention"),
    Trial("flash", trunk=0, branches=(_SHORTEST_FLASH + 2,) * 2, budget=4096),
)
_unbuilt: set[int] = set()


class ForestKernel:
    """Made once for a micro-batch, and called by each layer."""

    def __init__(self, forest: Forest) -> None:
        self._segments, self._device = forest.segments, forest.depths.device
        self._borrowed = forest.branches[0].depth
        self._keys = self._borrowed + forest.segments[-1].end
        self._shares_nothing = all(
            branch.depth == 0 and len(branch.path) >= _SHORTEST_FLASH for branch in forest.branches
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        """Checks both kernels when it first meets these heads, which is in the start-up probe.
        Other lengths are built as they come, and None says that this one could not be."""
        for trial in _TRIALS:
            require_right(_unchecked, trial, (query, key, value), scale)
        if (length := padded_length(self._keys)) not in _unbuilt:
            try:
                return self.unchecked(query, key, value, scale)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                _unbuilt.add(length)
                warnings.warn(f"FlexAttention is off for {length} tokens: {error}", stacklevel=1)
        return None

    def unchecked(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes (1, heads, tokens, width), and gives (1, tokens, heads, width)."""
        if self._shares_nothing:
            sizes = [part.end - part.start for part in self._segments]
            examples = zip(*(one.split(sizes, 2) for one in (query, key, value)), strict=True)
            return torch.cat([_flash(q, k, v, scale) for q, k, v in examples], 1)
        length = padded_length(self._keys)
        # A stem's keys get queries of zero, so that one length describes the kernel.
        query = _padded(query, self._borrowed, length)
        key, value = _padded(key, 0, length), _padded(value, 0, length)
        with torch._dynamo.config.patch(recompile_limit=_MOST_FLEX_BUILDS):
            output = _flex()(
                query, key, value, block_mask=self.block_mask, scale=scale, enable_gqa=True
            )
        return output.transpose(1, 2)[:, self._borrowed : self._keys]

    @cached_property
    def block_mask(self) -> BlockMask:
        """Worked out by blocks on the host: `create_block_mask` would try every pair of tokens."""
        ends = self._subtree_ends()
        by_block = ends.reshape(-1, _BLOCK)
        starts = np.arange(0, len(ends), _BLOCK)[:, None]
        is_earlier = (starts > starts.T) & (starts + _BLOCK > self._borrowed)
        full = is_earlier & (by_block.min(1) >= starts + _BLOCK)
        partial = (starts == starts.T) | (is_earlier & (by_block.max(1) > starts) & ~full)
        lists = {}
        kinds = {"kv": partial, "full_kv": full, "q": partial.T, "full_q": full.T}
        for name, blocks in kinds.items():
            lists[f"{name}_num_blocks"] = self._send(blocks.sum(1)[None, None])
            lists[f"{name}_indices"] = self._send(np.argsort(~blocks, kind="stable")[None, None])
        subtree_ends = self._send(ends)

        def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < subtree_ends[key])

        lengths = (len(ends), len(ends))
        return BlockMask(lengths, **lists, BLOCK_SIZE=(_BLOCK, _BLOCK), mask_mod=visible)  # type: ignore[arg-type]

    def _subtree_ends(self) -> Indices:
        """A key is seen from its own place up to this one. Padding sees only itself."""
        ends = np.arange(padded_length(self._keys)) + 1
        for part in self._segments:
            ends[part.path] = self._borrowed + part.end
        return ends

    def _send(self, array: NDArray[Any]) -> Tensor:
        return send(np.ascontiguousarray(array, np.int32), self._device)


def _unchecked(query: Tensor, key: Tensor, value: Tensor, forest: Forest, scale: float) -> Tensor:
    return ForestKernel(forest).unchecked(query, key, value, scale)


@cache
def _flex() -> Callable[..., Tensor]:
    # Static, so that a length's kernel does not depend on what ran before it, as after a resume.
    built: Callable[..., Any] = torch.compile(
        flex_attention, dynamic=False, fullgraph=True, options={"deterministic": True}
    )
    return built


def _flash(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    tokens = query.shape[2]
    length = tokens + -tokens % _FLASH_MULTIPLE
    query, key, value = (_padded(one, 0, length) for one in (query, key, value))
    with sdpa_kernel(_FLASH_KERNELS, set_priority=True):
        output = scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
    return output.transpose(1, 2)[:, :tokens]


def _padded(heads: Tensor, before: int, length: int) -> Tensor:
    """Laid out token by token, as the projections on either side have it."""
    after = length - before - heads.shape[2]
    return pad(heads.transpose(1, 2), (0, 0, 0, 0, before, after)).contiguous().transpose(1, 2)
