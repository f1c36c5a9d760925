"""The Execution: how a plan is run on given hardware. It changes the speed, not the result."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.packing.fast_paths import GPU_PATHS, LOGIT_CHUNK_ROWS, FastPath, usable
from millpond_platform.spec.run_options import RunOptions

Device = Literal["cpu", "cuda"]
Precision = Literal["bf16", "fp32"]

# Raise it with any change to the cutting or the arithmetic of a step that changes its bytes.
STEP_VERSION = 7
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
    """One node's device, memory and cores."""

    device: Device
    name: str
    memory_bytes: int  # of one GPU, or of the whole machine where the CPU trains
    native_bf16: bool
    cores: int
    rates: Rates | None = None
    host_bytes: Annotated[int | None, UNLESS_USED] = None  # beside a GPU, where it is known

    def room(self, workers: int) -> float:
        """Returns the memory that each worker may count on."""
        return self.memory_bytes * _USABLE_MEMORY / (workers if self.device == "cpu" else 1)

    @property
    def host_room(self) -> float | None:
        return self.host_bytes and self.host_bytes * _USABLE_MEMORY

    def share(self, taken: int, gpus: int) -> "Hardware":
        """Returns the share of a job that takes some of the node's GPUs."""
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
    offload: Annotated[bool, UNLESS_USED] = False  # the optimizer is in the host's memory
    fast_paths: tuple[FastPath, ...]
    predicted_peak_bytes: int
    # Costs for dividing work among workers, where a token's trip through the linear layers is 1.
    logits_cost: float = 0
    key_cost: float = 0
    # The tokens whose keys and values the sampler may hold. A stored run may lack it.
    cache_tokens: Annotated[int, UNLESS_USED] = 0
    sampling_bytes: Annotated[int, UNLESS_USED] = 0  # predicted, for that cache and its passes
    step_version: int = 1
    # The processor and the libraries' versions, as the workers found them.
    environment: Annotated[dict[str, str], UNLESS_USED] = Field(default_factory=dict)

    @property
    def value_bytes(self) -> int:
        return 2 if self.precision == "bf16" else 4

    def with_budget(self, tokens: int) -> "Execution":
        return self.model_copy(update={"token_budget": tokens})

    def with_cache(self, tokens: int) -> "Execution":
        size = self.sampling_bytes * tokens // self.cache_tokens
        return self.model_copy(update={"cache_tokens": tokens, "sampling_bytes": size})

    def at_stage(self, zero: int) -> "Execution":
        # Under ZeRO 3 a forward pass communicates too, and a stem would put the workers' passes
        # in different orders. A build that failed on one worker would leave the other waiting.
        dropped = [FastPath.SHARED_STEM, *GPU_PATHS] if zero == 3 else []
        return self.without(dropped).model_copy(update={"zero": zero})

    def changes_from(self, before: "Execution") -> str:
        """Lists what differs and may change the bytes. An older checkpoint has no environment."""
        old, new = (
            one.model_dump(exclude={"predicted_peak_bytes", "sampling_bytes", "environment"})
            | {"offload": one.offload}
            | one.environment
            for one in (before, self)
        )
        changed = (key for key in new if old.get(key, new[key]) != new[key])
        return ", ".join(f"{key} {old[key]} to {new[key]}" for key in changed)

    def without(self, dropped: Collection[FastPath]) -> "Execution":
        budget = self.token_budget
        if FastPath.CHUNKED_LOSS in dropped:  # the memory model counted on one chunk of logits
            budget = min(budget, LOGIT_CHUNK_ROWS[self.device])
        kept = usable({*self.fast_paths} - {*dropped})
        return self.model_copy(update={"fast_paths": kept, "token_budget": budget})

    def suits(self, hardware: Hardware, options: RunOptions) -> bool:
        """Whether a resumed run can keep this Execution, and with it the same bytes."""
        has_precision = self.precision == "fp32" or hardware.native_bf16 or self.device == "cpu"
        return (
            (self.device, self.workers) == (hardware.device, options.workers)
            and has_precision
            and self.predicted_peak_bytes <= hardware.room(self.workers)
        )
