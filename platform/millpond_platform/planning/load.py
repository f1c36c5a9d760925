"""Counts the arithmetic and the traffic of a model's passes, and times them at given rates."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Self

import numpy as np

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.models.shape import ModelShape
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.packing.forest import MicroBatch
from millpond_platform.planning.passes import Passes, teachers_execution, teachers_plan
from millpond_platform.planning.vocabulary_sizes import sizes_of
from millpond_platform.planning.zero_memory import is_flat_under
from millpond_platform.spec.execution import Execution, Rates
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.targets import EXPERTS

# How often a layer's forward pass reads or writes each of its values, outside the products.
_TOUCHES_PER_VALUE = 4
_TOUCHES_IN_A_FUSED_BLOCK = 2
_OPTIMIZER_BYTES_PER_PARAMETER = 64
# After each pass a whole model's gradient is written, copied to a bucket, cast and added to a sum.
_GRADIENT_BYTES_PER_PARAMETER = 28
# A KL divergence, or its gradient, goes over each logit about twenty times in fp32.
_DIVERGENCE_BYTES_PER_LOGIT = 80
# A self-teacher's weights are swapped in and out, and a moving one follows the student in fp32.
_SWAPPING_TOUCHES, _AVERAGING_BYTES_PER_PARAMETER = 12, 24
# What a whole step reaches of a probe's best product.
_SHARE_OF_PEAK = 0.7
_EMULATED_BF16_SLOWDOWN = 3
# A compiled block launches about a sixth of the kernels, and each of its calls costs more.
_OPERATIONS_PER_LAYER_PASS, _OPERATIONS_PER_COMPILED_PASS = 400, 100
# Between two workers, or a GPU and its host; and within that host. Guesses until a job has run.
_SENT_BYTES_PER_SECOND = {"cpu": 1e9, "cuda": 15e9}
_HOST_BYTES_PER_SECOND = 40e9


class Load(Document):
    """An amount of computation: a worker's own, or that of a slower one which it waits for."""

    flops: float = 0
    memory_bytes: float = 0
    layer_passes: float = 0  # forward or backward; each costs some dispatching, however small
    tokens: float = 0  # that are computed, by all workers
    sent_bytes: Annotated[float, UNLESS_USED] = 0  # to another worker, or to or from the host
    host_bytes: Annotated[float, UNLESS_USED] = 0  # that an offloaded optimizer reads and writes
    # Parts of the amounts above, which go at speeds of their own.
    optimizer_bytes: Annotated[float, UNLESS_USED] = 0
    decoding: Annotated["Load | None", UNLESS_USED] = None

    def __add__(self, other: "Load") -> Self:
        ours, theirs = self.decoding, other.decoding
        sums = {name: getattr(self, name) + getattr(other, name) for name in _AMOUNTS}
        return type(self)(**sums, decoding=ours + theirs if ours and theirs else ours or theirs)

    def __mul__(self, factor: float) -> Self:
        products = {name: getattr(self, name) * factor for name in _AMOUNTS}
        return type(self)(**products, decoding=self.decoding and self.decoding * factor)

    @property
    def around_the_passes(self) -> "Load":
        """Returns the part that is DeepSpeed's: moving gradients and weights, and the update."""
        return Load(
            memory_bytes=self.optimizer_bytes,
            optimizer_bytes=self.optimizer_bytes,
            sent_bytes=self.sent_bytes,
            host_bytes=self.host_bytes,
        )

    def seconds(self, execution: Execution, rates: Rates) -> float:
        flops = rates.fp32_flops
        if execution.precision == "bf16":
            flops = rates.bf16_flops or flops / _EMULATED_BF16_SLOWDOWN
        is_gpu = execution.device == "cuda"
        share = 1 if is_gpu else min(1, execution.threads / rates.threads)
        computing = (
            self.flops / (flops * _SHARE_OF_PEAK) + self.memory_bytes / rates.memory_bytes_a_second
        )
        is_compiled = FastPath.COMPILED_BLOCK in execution.fast_paths
        operations = _OPERATIONS_PER_COMPILED_PASS if is_compiled else _OPERATIONS_PER_LAYER_PASS
        dispatching = self.layer_passes * operations * rates.operation_seconds
        waiting = self.sent_bytes / _SENT_BYTES_PER_SECOND[execution.device]
        waiting += self.host_bytes / _HOST_BYTES_PER_SECOND
        # A GPU computes while the host dispatches.
        working = max(computing, dispatching) if is_gpu else computing / share + dispatching
        return working + waiting


_AMOUNTS = tuple(name for name in Load.model_fields if name != "decoding")


def total(loads: Iterable[Load]) -> Load:
    return sum(loads, Load())


class LoadCounter:
    """Counts for one model, under one plan and one Execution."""

    def __init__(self, shape: ModelShape, plan: Plan, execution: Execution) -> None:
        self.shape, self.plan, self.execution = shape, plan, execution
        self._weights = shape.active_weights
        # A reward model has no logits, and its own heads are too small to count.
        self._vocabulary = 0 if plan.heads else shape.head.outputs
        self._head = self._vocabulary * shape.head.inputs
        routed = sum(one.active * (one.inputs + one.outputs) for one in shape.experts)
        self._values_per_token = routed + sum(one.inputs + one.outputs for one in shape.linears)
        self.adapter_parameters = self._active_adapter = 0
        self._replaced = sizes_of(plan, shape).trained
        if not plan.is_full:
            held, rank = plan.published, plan.expert_rank
            self.adapter_parameters = shape.adapter_parameters(held.rank, held.target_modules, rank)
            self.adapter_parameters += self._replaced
            self._active_adapter = shape.adapter_parameters(held.rank, held.target_modules)
            self._active_adapter += routed * rank * (EXPERTS in held.target_modules)
        self._share_of_experts = max((one.active / one.count for one in shape.experts), default=0)
        self._touches, self._after_last_attention = _TOUCHES_PER_VALUE, 0.0
        if FastPath.FUSED_BLOCK in execution.fast_paths:
            self._touches = _TOUCHES_IN_A_FUSED_BLOCK
            before = "q_proj", "k_proj", "v_proj", "qkv_proj"
            after = (one for one in shape.linears if not one.matches(*before))
            self._after_last_attention = sum(one.weights for one in after) / shape.layers
        self._is_chunked = FastPath.CHUNKED_LOSS in execution.fast_paths
        self._is_off_the_gpu = execution.offload and execution.device == "cuda"
        self._teacher = self
        if shape.teacher:  # which is whole on each worker
            paths = teachers_execution(plan, execution).at_stage(2)
            self._teacher = LoadCounter(shape.teacher, teachers_plan(plan), paths)

    def step(self, passes: Iterable[Passes]) -> Load:
        return self.passes(passes) + self.updates()

    def passes(self, passes: Iterable[Passes]) -> Load:
        return total(
            (self._teacher if one.is_teachers else self)._of_slowest_worker(one) for one in passes
        )

    def _of_slowest_worker(self, passes: Passes) -> Load:
        loads = [self._in_order(share, passes) for share in passes.shares]
        # The workers meet after each pass that communicates, and else only at the end.
        zero = self.execution.zero
        if zero < (2 if passes.is_training else 3) or is_flat_under(zero, self.plan):
            loads = [[total(of_worker)] for of_worker in loads]
        slowest = total(max(side, key=lambda load: load.flops) for side in zip(*loads, strict=True))
        tokens = sum(batch.tokens.size for share in passes.shares for batch in share)
        return slowest.model_copy(update={"tokens": tokens})

    def _in_order(self, share: Sequence[MicroBatch], kind: Passes) -> list[Load]:
        """Lists a worker's loads. A stem runs forward before its followers, and back after."""
        loads: list[Load] = []
        ahead = Load()
        for batch in share:
            load = self._pass(batch, kind)
            if batch.is_stem:
                ahead = self._pass(batch, kind._replace(is_training=False))
                loads.append(load + ahead * -1)
            else:
                loads.insert(len(loads) - bool(batch.borrowed), load + ahead)
                ahead = Load()
        return loads

    def _pass(self, batch: MicroBatch, kind: Passes) -> Load:
        tokens = batch.tokens.size
        # A query sees only the keys before it, which is half of its own branch.
        pairs = tokens * batch.tokens.shape[1] // 2
        if batch.segments is not None:
            sizes = ((part.end - part.start, len(part.path)) for part in batch.segments)
            pairs = sum(own * (path - own // 2) for own, path in sizes)
        wanted = len(np.unique(batch.places)) if self._is_chunked else tokens
        skipped = self._after_last_attention * (tokens - wanted)
        taught = Load()
        if kind.is_taught:  # where replies that part at one place each have a row
            wanted = max(wanted, len(batch.places))
            taught = self._divergence(len(batch.places), kind.is_training)
        forward = self.forward(tokens, pairs, wanted * (not kind.is_teachers))
        forward += Load(flops=-2 * skipped)
        if not kind.is_training:
            return forward + taught
        # Frozen weights need no gradient, so the backward pass has one product for each forward
        # one. The adapter and attention have two, and the rest moves about twice the memory.
        again = Load(
            flops=2 * self._active_adapter * tokens + self._attention_flops(pairs),
            memory_bytes=forward.memory_bytes,
        )
        # So has every trained weight. A head that keeps no logits first computes them again.
        of_head = self._head * wanted * (1 + self._is_chunked)
        if self.plan.is_full:
            again += Load(flops=2 * (self._weights * tokens - skipped + of_head))
            again += self._gradient_traffic()
        elif vocabulary := self.plan.vocabulary:
            touched = _GRADIENT_BYTES_PER_PARAMETER * self._replaced
            again += Load(flops=2 * of_head * vocabulary.trains_whole_head, memory_bytes=touched)
        if self.execution.activation_checkpointing:  # of the blocks, and not of the head
            again += forward + Load(flops=-2 * self._head * wanted, sent_bytes=-forward.sent_bytes)
        return forward * 2 + again + taught

    def _divergence(self, rows: int, is_training: bool) -> Load:
        """Counts the teacher's logits and the divergence. A trained head makes them twice."""
        plan, head = self.plan, self._teacher.shape.head
        is_head_trained = (
            plan.is_full or plan.vocabulary or self.shape.head.matches(*plan.target_modules)
        )
        times = 2 if is_training and is_head_trained and self._is_chunked else 1
        terms = 1 if plan.divergence.alpha in (0, 1) or plan.divergence.top_k else 2
        touched = _DIVERGENCE_BYTES_PER_LOGIT * terms * (1 + is_training) * rows * head.outputs
        read = head.weights * self.execution.value_bytes
        return Load(flops=2 * head.weights * rows, memory_bytes=read + touched) * times

    def forward(self, tokens: float, pairs: float, logit_rows: float) -> Load:
        """Counts one pass. `pairs` are of a query and a key."""
        products = (self._weights + self._active_adapter) * tokens + self._head * logit_rows
        values = self._values_per_token * tokens + self._vocabulary * logit_rows
        # A 4-bit weight is unpacked and written out before it is read.
        unpacked = self.shape.quantised_weights(self.plan.quantised)
        # Only the experts that get a token are read. Tokens are taken to be spread evenly.
        experts = self.shape.expert_weights * min(1, tokens * self._share_of_experts)
        weights = self.shape.linear_weights + experts + unpacked + self._head
        return Load(
            flops=2 * products + self._attention_flops(pairs),
            memory_bytes=(weights + self._touches * values) * self.execution.value_bytes,
            layer_passes=self.shape.layers,
            tokens=tokens,
            sent_bytes=self._gathering_bytes if self.execution.zero == 3 else 0,
        )

    def _attention_flops(self, pairs: float) -> float:
        return 4 * self.shape.attention_width * pairs

    def _gradient_traffic(self) -> Load:
        """Counts what moves a whole model's gradient after one pass. An adapter's is slight."""
        size, execution = self.shape.parameters, self.execution
        touched = _GRADIENT_BYTES_PER_PARAMETER * size
        moved = Load(memory_bytes=touched, optimizer_bytes=touched)
        if execution.zero == 1:  # which reduces once for each step
            return moved
        # ZeRO 2 sums the gradients of 16-bit weights on the GPU, even if the optimizer is not.
        is_summed_on_the_host = execution.zero == 3 or execution.precision == "fp32"
        to_the_host_and_back = 8 * size / execution.workers
        to_the_host_and_back *= self._is_off_the_gpu and is_summed_on_the_host
        return moved + Load(sent_bytes=self._reducing_bytes + to_the_host_and_back)

    def updates(self) -> Load:
        """Counts the optimizer's steps in one iteration. PPO has one for each minibatch."""
        plan, size = self.plan, self.plan.method_options.minibatch_size
        each = _SWAPPING_TOUCHES * self.execution.value_bytes * plan.teaches_itself
        each += _AVERAGING_BYTES_PER_PARAMETER * bool(plan.method_options.teacher_rate)
        teaching = Load(memory_bytes=each * (self.adapter_parameters or self.shape.parameters))
        return self.update() * (-(-plan.replies_per_step // size) if size else 1) + teaching

    def update(self) -> Load:
        execution, size = self.execution, self.adapter_parameters
        sent = 0.0
        if self.plan.is_full:
            size = self.shape.parameters // execution.workers
            sent += self._reducing_bytes * (execution.zero == 1)
            sent += self._gathering_bytes * (execution.zero < 3)
        elif execution.workers > 1:  # an adapter's own share of this is slight
            sent += (4 + execution.value_bytes / 2) * self._replaced
        touched = _OPTIMIZER_BYTES_PER_PARAMETER * size
        if self._is_off_the_gpu:
            return Load(host_bytes=touched, sent_bytes=sent + (4 + execution.value_bytes) * size)
        apart = touched * self.plan.is_full  # an adapter's update is too slight to time apart
        return Load(memory_bytes=touched, optimizer_bytes=apart, sent_bytes=sent)

    @property
    def _gathering_bytes(self) -> float:
        """Sizes the other workers' shares of the weights."""
        others = 1 - 1 / self.execution.workers
        return self.shape.parameters * others * self.execution.value_bytes

    @property
    def _reducing_bytes(self) -> float:
        """Sizes an all-reduce of every weight's gradient, in fp32."""
        return 2 * 4 * self._gathering_bytes / self.execution.value_bytes
