"""Predicts one worker's peak memory on its device, and what a GPU's host must hold."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from millpond_platform.common.units import GIB
from millpond_platform.models.shape import Activations, Attention, Block, Conditions, ModelShape
from millpond_platform.packing.fast_paths import (
    BLOCK_QUERIES,
    FEWEST_FLEX_QUERIES,
    LOGIT_CHUNK_ROWS,
    SOFTMAX_ROWS,
    FastPath,
)
from millpond_platform.packing.legs import DELTA_KERNEL_CHUNK, LEG_STRIDE
from millpond_platform.planning.passes import teachers_paths, teachers_plan
from millpond_platform.planning.teaching_memory import TeachingMemory
from millpond_platform.planning.vocabulary_sizes import sizes_of
from millpond_platform.planning.zero_memory import FlatMemory, ZeroMemory, is_flat_under
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.graders import reward_models_in
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.run_options import RunOptions
from millpond_platform.spec.targets import EXPERTS

# Python and the libraries on a CPU. On a GPU, what torch's allocator does not see: the context,
# loaded kernels and NCCL.
RUNTIME_BYTES = {"cpu": GIB * 5 // 8, "cuda": GIB * 3 // 2}
# cuBLAS's workspaces, and the partly used pages of the allocator's pools.
_WORKSPACE_BYTES = {"cpu": 0, "cuda": GIB * 3 // 8}
# What the allocator holds, for each byte of live activations.
_FRAGMENTATION = {"cpu": 1.6, "cuda": 1.07}
# Half a byte, an 8-bit scale for each 64 weights, and a scale for those.
_NF4_BYTES_PER_WEIGHT = 0.516
_HOST_RUNTIME_BYTES = 2 * GIB  # an allowance for Python and the libraries, beside a GPU
_FILE_BYTES = 2 * 10**9
_EXPERT_RANK_MULTIPLE = 8  # as the GPU's grouped product pads it

_GRADER_BYTES_PER_WEIGHT_BYTE = 1.15  # an allowance for a reward model's pass


def grader_bytes(options: RunOptions, execution: Execution) -> int:
    """Sizes the reward models, each of which has a process on the first worker's device."""
    each = execution.value_bytes * _GRADER_BYTES_PER_WEIGHT_BYTE
    runtime = RUNTIME_BYTES[execution.device] + _WORKSPACE_BYTES[execution.device]
    models = reward_models_in(options.graders)
    return int(sum(runtime + (one.parameters or 0) * each for one in models))


class Largest(NamedTuple):
    """The most that a micro-batch holds, together with its stem."""

    tokens: int
    kept_scores: int  # pairs of a query and a key whose weight waits for the backward pass
    stem_tokens: int
    legs: int = 0  # of a recurrent layer's kernel; each starts from a state of its own
    repeated: int = 0  # tokens that those legs read again
    teachers_tokens: int = 0  # of a teacher's own largest micro-batch


@dataclass(frozen=True)
class MemoryModel:
    plan: Plan
    shape: ModelShape
    device: str
    value_bytes: int
    fast_paths: frozenset[FastPath]
    workers: int

    @classmethod
    def of(cls, plan: Plan, shape: ModelShape, execution: Execution) -> "MemoryModel":
        paths = frozenset(execution.fast_paths)
        return cls(plan, shape, execution.device, execution.value_bytes, paths, execution.workers)

    def peak_bytes(
        self,
        *,
        zero: int,
        checkpointing: bool,
        largest: Largest,
        offload: bool = False,
        sampling_bytes: int = 0,
    ) -> int:
        held = RUNTIME_BYTES[self.device] + _WORKSPACE_BYTES[self.device] + self._base_weights(zero)
        state, passing = self._state(zero, offload), self._pass(checkpointing, largest)
        held += self._reference(state) + self.teachers_weights()
        if self.plan.distills:
            passing = self._with_teaching(passing, state, largest)
        if not self.plan.is_full:
            return int(held + self._adapter(state) + max(passing, sampling_bytes))
        optimizer = state.masters + state.moments
        passing += self._weight_gradients() + state.reducing
        stepping = optimizer + state.gradients + max(passing, state.updating, sampling_bytes)
        if self.device == "cuda":
            return int(held + max(stepping, state.starting + self._weight_gradients()))
        # A CPU's heap keeps what was freed before, and seldom finds it a use.
        beside = state.starting + state.on_the_host + self._publishing() / self.workers
        return int(held + stepping + beside)

    def host_bytes(self, *, zero: int, offload: bool) -> int:
        """Returns the peak of all the workers together, on their GPUs' host."""
        each = _HOST_RUNTIME_BYTES + self._state(zero, offload).on_the_host
        return int(self.workers * each + self._publishing())

    def teachers_weights(self) -> float:
        """Sizes another model and any adapter of it. Each worker holds the whole."""
        if (teacher := self._teacher) is self:
            return 0
        plan, count = teacher.plan, teacher.shape.adapter_parameters
        adapter = count(plan.own_ranks.linear, plan.target_modules, plan.expert_rank)
        return teacher._base_weights(zero=2) + adapter * self.value_bytes

    def kept_bytes(self, largest: Largest) -> float:
        """Returns the bytes kept for the backward pass, without activation checkpointing."""
        blocks = sum(one.repeats * self._kept_by(one, largest) for one in self._measured.blocks)
        return blocks + largest.tokens * (self._measured.outside + self._kept_by_adapter())

    def forward_bytes(self, tokens: int) -> float:
        """Bounds a pass with no gradient, which holds one block's values at a time."""
        return tokens * max(one.peak for one in self._as_sampled.blocks) + self._copied_weights()

    @property
    def attention(self) -> list[Attention]:
        """Lists every use of attention. Layers that share keys each have their own in the cache."""
        uses = [use for one in self._measured.blocks for use in one.attention * one.repeats]
        if uses or self.shape.state_values:
            return uses
        width = self.shape.head.inputs  # the model's own attention, which cannot be traced
        return [Attention(1, width, width, width, width)] * self.shape.layers

    @property
    def cached_values(self) -> int:
        """Counts the keys and values of one token, in all layers."""
        return sum(use.keys + use.values for use in self.attention)

    @cached_property
    def _measured(self) -> Activations:
        of_plan = self.plan.target_modules, self._longest, self.plan.is_full
        return self.shape.activations(
            Conditions(self.device, self.value_bytes, self.fast_paths, *of_plan)
        )

    @cached_property
    def _as_sampled(self) -> Activations:
        """The sampler runs recurrent layers by their own code."""
        if not self.shape.delta_layers:
            return self._measured
        return replace(self, fast_paths=self.fast_paths - {FastPath.FOREST})._measured

    @cached_property
    def _teacher(self) -> "MemoryModel":
        if not self.shape.teacher:
            return self
        paths = frozenset(teachers_paths(self.plan, self.fast_paths))
        return replace(
            self, plan=teachers_plan(self.plan), shape=self.shape.teacher, fast_paths=paths
        )

    @property
    def _longest(self) -> int:
        return self.plan.longest_example

    @property
    def _parameters(self) -> int:
        return self.shape.parameters + sizes_of(self.plan, self.shape).added

    def _base_weights(self, zero: int) -> float:
        parameters: float = self._parameters
        if zero == 3:
            head = self.shape.head.weights
            gathered = head + 2 * (parameters - head) / self.shape.layers
            parameters = parameters / self.workers + gathered
        packed = self.shape.quantised_weights(self.plan.quantised)
        return packed * _NF4_BYTES_PER_WEIGHT + (parameters - packed) * self.value_bytes

    def _state(self, zero: int, offload: bool) -> ZeroMemory:
        shape, lora = self.shape, self.plan.lora
        if lora:
            expert_rank, largest = self.plan.own_ranks.expert, 0
            trained = shape.adapter_parameters(lora.rank, lora.target_modules, expert_rank)
            trained += sizes_of(self.plan, shape).trained
        else:
            unused = shape.head.weights if self.plan.heads and not shape.head_is_tied else 0
            trained, largest = self._parameters - unused, shape.largest_weight
        trained += shape.head.inputs * bool(self.plan.value_gain)
        kind = FlatMemory if is_flat_under(zero, self.plan) else ZeroMemory
        return kind(trained, largest, self.value_bytes, self.workers, zero, offload)

    def _adapter(self, state: ZeroMemory) -> float:
        is_on_cpu = self.device == "cpu"
        # The weight; and on the host, a whole copy of the master and the moments for a checkpoint.
        saved = 12 + 4 * bool(self.plan.method_options.teacher_rate)
        own: float = state.trained * (self.value_bytes + saved * is_on_cpu)
        if isinstance(state, FlatMemory):
            own += state.masters + state.moments + state.on_the_host * is_on_cpu
            own += state.gradients + max(state.collecting, state.updating)
        else:  # a gradient and a bucket; then fp32 sums, master and moments, which are shared out
            shared = 4 if state.offload and not is_on_cpu else 16
            own += state.trained * (self.value_bytes + 4 + shared / self.workers)
        ranks, parent = self.plan.frozen_ranks, self.plan.parent
        count = self.shape.adapter_parameters
        frozen = count(ranks.linear, parent.target_modules, ranks.expert) if parent else 0
        return own + frozen * self.value_bytes

    def _reference(self, state: ZeroMemory) -> float:
        """Sizes the copy of the trained weights for a KL term or a teacher, and any average."""
        options = self.plan.method_options
        each = self.value_bytes * bool(options.kl or self.plan.teaches_itself)
        each += 4 * bool(options.teacher_rate)
        return state.trained * each / (self.workers if state.zero == 3 else 1)

    def _teaching(self, zero: int = 2) -> TeachingMemory:
        return TeachingMemory(self.plan, self.shape, self.device, self.value_bytes, zero)

    def _with_teaching(self, passing: float, state: ZeroMemory, largest: Largest) -> float:
        """Returns the larger of the teacher's pass and the student's, with what both hold."""
        teaching, teacher, tokens = (
            self._teaching(state.zero),
            self._teacher,
            largest.teachers_tokens,
        )
        scores = max(map(teacher._scores_in_use, teacher._measured.blocks)) / 2  # no gradient
        reading = teacher.forward_bytes(tokens) + scores + teacher._stem(tokens) / 3
        # Its passes' states are joined, and then put in order. Weights are swapped through a copy.
        swapping = 4 * (state.largest or state.trained) * self.plan.teaches_itself
        before = max(reading, 2 * teaching.states, teaching.copied_head, swapping)
        before *= _FRAGMENTATION[self.device]
        return teaching.states + teaching.copied_head + max(before, passing)

    def _weight_gradients(self) -> float:
        """Sizes the gradients that wait to be reduced. A tied head's waits for the embeddings'."""
        shape = self.shape
        waiting = shape.head.weights if shape.head_is_tied and not self.plan.heads else 0
        return (shape.largest_weight + waiting) * self.value_bytes

    def _publishing(self) -> float:
        """Sizes the whole model that one worker writes, and a copy of one of its files."""
        size = self._parameters * self.value_bytes * self.plan.is_full
        return size + min(size, _FILE_BYTES)

    def _pass(self, checkpointing: bool, largest: Largest) -> float:
        """Returns what a pass adds at its peak: at the loss, or in one block's backward pass."""
        blocks, tokens = self._measured.blocks, largest.tokens
        outside = tokens * self._measured.outside
        if checkpointing:
            inputs = self.shape.layers * self.shape.head.inputs * self.value_bytes
            kept = outside + tokens * inputs
            adapter = tokens * self._kept_by_adapter() / self.shape.layers
            made_again = [self._kept_by(one, largest) + adapter for one in blocks]
        else:
            kept, made_again = self.kept_bytes(largest), [0] * len(blocks)
        in_a_block = max(
            again + self._in_use(one, largest) - outside
            for one, again in zip(blocks, made_again, strict=True)
        )
        kept += self._stem(largest.stem_tokens)
        slack, logits = _FRAGMENTATION[self.device], self._logits(tokens)
        if self.device == "cpu":  # the heap seldom gives the logits' place to anything else
            return (kept + in_a_block) * slack + self._copied_weights() + logits
        return (kept + max(in_a_block + self._copied_weights(), logits)) * slack

    def _kept_by(self, block: Block, largest: Largest) -> float:
        kept = largest.tokens * block.kept
        if self._follows_legs(block) and FastPath.HYBRID_KERNELS in self.fast_paths:
            layer = self.shape.delta_layers[0]
            values = (2 + self.plan.is_full) * layer.channels + DELTA_KERNEL_CHUNK * layer.heads
            kept += self._added_slots(largest) * values * self.value_bytes
            kept += largest.legs * layer.state_values * 4
        for one in block.attention:
            if FastPath.KERNEL_ATTENTION in self.fast_paths:
                # A short pass is padded, and a follower keeps the stem's keys and values again.
                padding = max(0, FEWEST_FLEX_QUERIES - largest.tokens + largest.stem_tokens)
                values = padding * (one.queries + one.outputs)
                values += (padding + largest.stem_tokens) * (one.keys + one.values)
                kept += values * self.value_bytes
            elif self._is_by_products(one.is_plain):
                kept += largest.kept_scores * one.heads * self.value_bytes
        return kept

    def _in_use(self, block: Block, largest: Largest) -> float:
        """Sizes what comes and goes in one block, with all that is outside the blocks."""
        passing = largest.tokens * (block.peak - block.kept) + self._scores_in_use(block)
        if not self._follows_legs(block):
            return passing
        layer, stride = self.shape.delta_layers[0], LEG_STRIDE[self.device]
        if FastPath.HYBRID_KERNELS in self.fast_paths:
            # Each chunk's state and its gradient, the slots' gradients, and those of a leg's ends.
            each = 2 * layer.state_values / DELTA_KERNEL_CHUNK + 4 * layer.channels
            slots = self._added_slots(largest) * each * self.value_bytes
            return passing + slots + 2 * largest.legs * layer.state_values * 4
        # A branch repeats half a stride on average, and is padded by up to a whole one.
        legs = largest.tokens / stride + 1.5 * largest.legs
        return passing + legs * layer.bytes_by_products(stride, self.value_bytes)

    def _follows_legs(self, block: Block) -> bool:
        is_recurrent = bool(self.shape.delta_layers and block.repeats and not block.attention)
        return is_recurrent and FastPath.FOREST in self.fast_paths

    def _added_slots(self, largest: Largest) -> int:
        return largest.repeated + largest.legs * self.shape.delta_layers[0].lead_in

    def _scores_in_use(self, block: Block) -> float:
        """Sizes one block of queries' fp32 scores, their weights, and the gradient of those."""
        heads = sum(one.heads for one in block.attention if self._is_by_products(one.is_plain))
        pairs = min(BLOCK_QUERIES[self.device], self._longest) * self._longest
        return heads * pairs * 3 * 4

    def _is_by_products(self, is_plain: bool) -> bool:
        if FastPath.FOREST not in self.fast_paths or FastPath.KERNEL_ATTENTION in self.fast_paths:
            return False
        return self.device == "cpu" or self.value_bytes == 4 or not is_plain

    def _stem(self, tokens: int) -> float:
        """Sizes a stem's keys, values and states, their fp32 copy and its gradient."""
        states = 8 * self.shape.state_values if tokens else 0
        return tokens * self.cached_values * (self.value_bytes + 8) + states

    def _kept_by_adapter(self) -> float:
        """Returns the bytes kept for each token: its low-rank products, and dropout's mask."""
        if self.plan.is_full:
            return 0
        adapter = self.plan.published
        linears = self.shape.adapted_linears(adapter.target_modules)
        thin = adapter.rank * len(linears)
        if EXPERTS in adapter.target_modules:
            rank = self.plan.expert_rank + -self.plan.expert_rank % _EXPERT_RANK_MULTIPLE
            thin += rank * sum(one.active for one in self.shape.experts)
        dropped = sum(one.inputs for one in linears) if adapter.dropout else 0
        copied = FastPath.FUSED_LORA not in self.fast_paths  # PEFT keeps the dropped input too
        return thin * self.value_bytes + dropped * (1 + copied * self.value_bytes)

    def _copied_weights(self) -> float:
        """Sizes the largest copy of a weight: one unpacked from 4 bits, or merged experts."""
        quantised, experts = self.plan.quantised, self.shape.experts
        copies = [2 * one.weights for one in self.shape.linears if quantised.linears]
        if quantised.experts:
            copies += [one.weights for one in experts]
        elif FastPath.FUSED_LORA not in self.fast_paths:
            copies += [3 * one.weights for one in experts]
        return max(copies, default=0) * self.value_bytes

    def _logits(self, tokens: int) -> float:
        if self.plan.heads:  # a reward model has none
            return 0
        if self.plan.distills:
            is_chunked = FastPath.CHUNKED_LOSS in self.fast_paths
            return self._teaching().logits(tokens, is_chunked=is_chunked)
        own, is_capped = self.plan.vocabulary, self.shape.caps_logits
        vocabulary = own.size if own else self.shape.head.outputs
        if FastPath.CHUNKED_LOSS in self.fast_paths:
            chunk = LOGIT_CHUNK_ROWS[self.device] * self.value_bytes
            if FastPath.COMPILED_LOSS not in self.fast_paths:
                chunk += SOFTMAX_ROWS[self.device] * 4 * (1 + is_capped)
            # The trained rows' logits, what the softmax leaves of them, and their gradient.
            of_rows = tokens * len(own.ids) * (3 * self.value_bytes + 4) if own else 0
            return chunk * vocabulary + of_rows
        each = (2 + is_capped) * self.value_bytes + 12
        return tokens * vocabulary * each * (1.5 if self.device == "cpu" else 1)
