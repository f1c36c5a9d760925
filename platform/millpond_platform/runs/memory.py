"""Predicts one worker's peak memory on its device."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from millpond_platform.runs.fast_paths import LOGIT_CHUNK_ROWS, FastPath
from millpond_platform.runs.shape import ModelShape

GIB = 1 << 30

# Python and the libraries on a CPU; the context, NCCL and workspaces on a GPU.
_RUNTIME_BYTES = {"cpu": GIB * 5 // 8, "cuda": GIB * 3 // 2}
# What the allocator holds beyond the live activations.
_FRAGMENTATION = {"cpu": 1.5, "cuda": 1.15}
# Logits are large and differ in size, so they leave holes in a CPU's heap: about this many of them
# each time that the number of passes doubles.
_HOLES_A_DOUBLING = {"cpu": 0.9, "cuda": 0}
_PASSES_THAT_ADD_HOLES = 256


class Largest(NamedTuple):
    """The most that a micro-batch has, and how many of them a worker runs."""

    tokens: int
    trained_tokens: int
    passes: int


@dataclass(frozen=True)
class MemoryModel:
    shape: ModelShape
    device: str
    value_bytes: int
    adapter_parameters: int
    has_dropout: bool
    fast_paths: frozenset[FastPath]
    workers: int

    def peak_bytes(self, *, zero: int, checkpointing: bool, largest: Largest) -> int:
        holes = _HOLES_A_DOUBLING[self.device] * math.log2(
            min(largest.passes, _PASSES_THAT_ADD_HOLES)
        )
        return int(
            _RUNTIME_BYTES[self.device]
            + self._base_weights(zero)
            + self._adapter()
            + self._activations(checkpointing, largest.tokens) * _FRAGMENTATION[self.device]
            + self._logits(largest, holes)
        )

    def _base_weights(self, zero: int) -> float:
        parameters: float = self.shape.parameters
        if zero == 3:
            head = self.shape.head.inputs * self.shape.head.outputs
            gathered = head + 2 * (parameters - head) / self.shape.layers
            parameters = parameters / self.workers + gathered
        return parameters * self.value_bytes

    def _adapter(self) -> float:
        # The weight, its gradient and a bucket; then fp32 sums, master and two Adam moments, which
        # are shared out; and a whole copy of the last three while a checkpoint is made.
        return self.adapter_parameters * (2 * self.value_bytes + 4 + 16 / self.workers + 12)

    def _activations(self, checkpointing: bool, tokens: int) -> float:
        """A linear layer's input is kept for the adapter, and about its output for what follows."""
        inputs = sum(linear.inputs for linear in self.shape.linears)
        outputs = sum(linear.outputs for linear in self.shape.linears)
        hidden = self.shape.head.inputs
        norms = 2 * hidden * self.shape.layers * 4
        copies = 2 if self.has_dropout or FastPath.FUSED_LORA not in self.fast_paths else 1
        a_token: float = (inputs * copies + outputs) * self.value_bytes + norms
        a_layer = a_token / self.shape.layers
        if checkpointing:
            a_token = self.shape.layers * hidden * self.value_bytes + a_layer
        return tokens * (a_token + a_layer)  # one more layer's worth for the gradients in flight

    def _logits(self, largest: Largest, holes: float) -> float:
        vocabulary = self.shape.head.outputs
        if FastPath.CHUNKED_LOSS in self.fast_paths:
            rows = min(largest.trained_tokens, LOGIT_CHUNK_ROWS[self.device])
            return rows * vocabulary * (self.value_bytes + 4) * (1 + holes)
        whole = largest.tokens * vocabulary * (2 * self.value_bytes + 12)
        return whole * _FRAGMENTATION[self.device]
