"""The Execution: how a plan is run on given hardware. It changes the speed, not the result."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

from millpond_platform.contracts.common import Document
from millpond_platform.contracts.recipe import Extension, ResourceLimits
from millpond_platform.data.tokens import Tokens
from millpond_platform.errors import CapacityError
from millpond_platform.runs.fast_paths import LOGIT_CHUNK_ROWS, FastPath
from millpond_platform.runs.memory import GIB, Largest, MemoryModel
from millpond_platform.runs.packing import Example, pack
from millpond_platform.runs.plan import Plan
from millpond_platform.runs.shape import ModelShape

Device = Literal["cpu", "cuda"]
Precision = Literal["bf16", "fp32"]

# Past these sizes a micro-batch runs no faster, and is worth its memory only for what it shares.
_SATURATING_TOKENS = {"cpu": 512, "cuda": 8_192}
_LARGEST_BUDGET = 65_536
_SHARING_WORTH_KEEPING = 1.05
_SAMPLED_STEPS = 8
_ROWS_PACKED_FOR_MEMORY = 800
_USABLE_MEMORY = 0.92


@dataclass(frozen=True)
class Rates:
    """Peak speeds: of one GPU, or of all the CPU's `threads`."""

    fp32_flops: float
    bf16_flops: float | None  # None where it is only emulated
    memory_bytes_a_second: float
    operation_seconds: float  # for torch to dispatch one
    interpreter_seconds: float  # for Python to make a string and store it
    threads: int


@dataclass(frozen=True)
class Hardware:
    """One node, as a worker on it finds it."""

    device: Device
    name: str
    memory_bytes: int  # of one GPU, or of the whole machine where the CPU trains
    native_bf16: bool
    cores: int
    rates: Rates | None = None

    def room(self, workers: int) -> float:
        """The memory that each worker may count on."""
        return self.memory_bytes * _USABLE_MEMORY / (workers if self.device == "cpu" else 1)

    def share(self, taken: int, gpus: int) -> "Hardware":
        """What falls to a job that takes some of the node's GPUs."""
        memory = self.memory_bytes if self.device == "cuda" else self.memory_bytes * taken // gpus
        return replace(self, memory_bytes=memory, cores=max(1, self.cores * taken // gpus))


class Execution(Document):
    device: Device
    workers: int
    zero: int
    precision: Precision
    threads: int
    token_budget: int
    activation_checkpointing: bool
    fast_paths: tuple[FastPath, ...]
    predicted_peak_bytes: int

    def without(self, dropped: Collection[FastPath]) -> "Execution":
        budget = self.token_budget
        if FastPath.CHUNKED_LOSS in dropped:  # the memory model counted on one chunk of logits
            budget = min(budget, LOGIT_CHUNK_ROWS[self.device])
        kept = tuple(path for path in self.fast_paths if path not in dropped)
        return self.model_copy(update={"fast_paths": kept, "token_budget": budget})

    def suits(self, hardware: Hardware, wishes: Extension) -> bool:
        """Whether a resumed run can keep this Execution, and with it the same bytes."""
        has_precision = self.precision == "fp32" or hardware.native_bf16 or self.device == "cpu"
        return (
            (self.device, self.workers) == (hardware.device, wishes.workers)
            and has_precision
            and self.predicted_peak_bytes <= hardware.room(self.workers)
        )


def choose_execution(
    plan: Plan,
    tokens: Tokens,
    shape: ModelShape,
    hardware: Hardware,
    wishes: Extension,
    limits: ResourceLimits,
    notify: Callable[[str], None],
) -> Execution:
    """The fastest Execution that fits in memory and grants what the user asked for."""
    longest = plan.train.longest_example - 1
    precision = _precision(wishes, hardware, notify)
    fast_paths = _fast_paths(plan, shape, wishes, notify)
    memory = MemoryModel(
        shape=shape,
        device=hardware.device,
        value_bytes=2 if precision == "bf16" else 4,
        adapter_parameters=shape.adapter_parameters(plan.adapter.rank, plan.adapter.target_modules),
        has_dropout=plan.lora.dropout > 0,
        fast_paths=frozenset(fast_paths),
        workers=wishes.workers,
    )
    forest = FastPath.FOREST in fast_paths
    budget = wishes.token_budget or _best_budget(plan, tokens, hardware, wishes.workers, forest)
    if _positions_depend_on_batch(plan, shape):
        budget = 1  # so each example goes alone
    threads = max(1, min(limits.cpu_threads, hardware.cores // wishes.workers))
    largest = cache(partial(_largest, plan, tokens, wishes.workers, forest))
    choices = [
        Execution(
            device=hardware.device,
            workers=wishes.workers,
            zero=zero,
            precision=precision,
            threads=threads,
            token_budget=size,
            activation_checkpointing=checkpointing,
            fast_paths=fast_paths,
            predicted_peak_bytes=memory.peak_bytes(
                zero=zero, checkpointing=checkpointing, largest=largest(size)
            ),
        )
        for zero, checkpointing, size in _fastest_first(wishes, budget, longest)
    ]
    return _first_that_fits(choices, hardware, limits, longest)


def _largest(plan: Plan, tokens: Tokens, workers: int, forest: bool, budget: int) -> Largest:
    """As a short plan is packed. In a long one, some micro-batch will be as large as can be."""
    schedule = plan.schedule
    most_steps = -(-_ROWS_PACKED_FOR_MEMORY // plan.optimizer.rows_a_step)
    steps = range(1, min(schedule.steps, most_steps) + 1)
    shares = (
        pack(
            tokens.examples_of(schedule.rows_of(step)),
            budget=budget,
            workers=workers,
            forest=forest,
        )
        for step in steps
    )
    sizes = [
        (one.tokens.size, len(one.places)) for step in shares for share in step for one in share
    ]
    most, trained = (max(column) for column in zip(*sizes, strict=True))
    if len(steps) < schedule.steps:
        longest = plan.train.longest_example - 1
        most = max(most, longest, min(budget, 2 * most))
        trained = min(most, 2 * trained)
    return Largest(most, trained, len(sizes) * schedule.steps // (len(steps) * workers))


def _first_that_fits(
    choices: list[Execution], hardware: Hardware, limits: ResourceLimits, longest: int
) -> Execution:
    leanest = min(choices, key=lambda choice: choice.predicted_peak_bytes)
    room = allowed = hardware.room(leanest.workers)
    if hardware.device == "cpu":
        allowed = min(room, limits.memory_bytes / leanest.workers)
    if leanest.predicted_peak_bytes > room:
        second_gpu = ", --workers 2" if hardware.device == "cuda" and leanest.workers == 1 else ""
        raise CapacityError(
            f"This run needs about {leanest.predicted_peak_bytes / GIB:.1f} GiB a worker, with a "
            f"longest example of {longest + 1:,} tokens, and {hardware.name} has "
            f"{room / GIB:.1f} GiB for each. Try a lower --max-length{second_gpu}, a smaller model "
            "or more memory."
        )
    # The user's own limit is enforced on what is measured; a prediction only steers under it.
    return next((choice for choice in choices if choice.predicted_peak_bytes <= allowed), leanest)


def _fastest_first(wishes: Extension, budget: int, longest: int) -> Iterator[tuple[int, bool, int]]:
    stages = [wishes.zero] if wishes.zero else [2, 3] if wishes.workers > 1 else [2]
    forced = wishes.activation_checkpointing
    budgets = [budget]
    while not wishes.token_budget and budgets[-1] > longest:
        budgets.append(max(longest, budgets[-1] * 3 // 4))
    for zero in stages:
        for checkpointing in (False, True) if forced is None else (forced,):
            for size in budgets:
                yield zero, checkpointing, size


def _best_budget(plan: Plan, tokens: Tokens, hardware: Hardware, workers: int, forest: bool) -> int:
    """The smallest budget that keeps the device busy and nearly all of the sharing."""
    budget = _SATURATING_TOKENS[hardware.device]
    if not forest:
        return budget
    schedule = plan.schedule
    sampled = range(1, min(schedule.steps, _SAMPLED_STEPS) + 1)
    steps: list[list[Example]] = [tokens.examples_of(schedule.rows_of(step)) for step in sampled]

    def computed(size: int) -> int:
        shares = (share for step in steps for share in pack(step, budget=size, workers=workers))
        return sum(batch.tokens.size for share in shares for batch in share)

    least = computed(_LARGEST_BUDGET)
    while computed(budget) > least * _SHARING_WORTH_KEEPING:
        budget = min(_LARGEST_BUDGET, budget * 5 // 4)
    return budget


def _precision(wishes: Extension, hardware: Hardware, notify: Callable[[str], None]) -> Precision:
    if wishes.precision == "auto":
        return "bf16" if hardware.native_bf16 else "fp32"
    if wishes.precision == "bf16" and not hardware.native_bf16:
        if hardware.device == "cuda":
            raise CapacityError(f"{hardware.name} has no bf16. Use --precision fp32.")
        notify(f"{hardware.name} only emulates bf16; --precision fp32 would be faster.")
    return wishes.precision


def _fast_paths(
    plan: Plan, shape: ModelShape, wishes: Extension, notify: Callable[[str], None]
) -> tuple[FastPath, ...]:
    if wishes.reference:
        return ()
    obstacles = {FastPath.FOREST: shape.forest_obstacle}
    if _positions_depend_on_batch(plan, shape):
        obstacles[FastPath.FOREST] = "its positions depend on the longest example in a batch"
    if any(map(shape.head.matches, plan.adapter.target_modules)):
        obstacles[FastPath.CHUNKED_LOSS] = "the output head is being trained"
    for path, reason in obstacles.items():
        if reason:
            notify(f"The fast path {path} is off for this model: {reason}.")
    return tuple(path for path in FastPath if not obstacles.get(path))


def _positions_depend_on_batch(plan: Plan, shape: ModelShape) -> bool:
    longest = max(plan.train.longest_example, plan.held_out.longest_example) - 1
    return shape.fixed_rope_length is not None and longest > shape.fixed_rope_length
