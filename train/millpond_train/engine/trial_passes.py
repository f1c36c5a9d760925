"""Makes passes that change nothing, beside buffers as large as those that a real step holds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from millpond_platform.packing.forest import MicroBatch
from millpond_platform.planning.zero_memory import GATHERED_AHEAD, FlatMemory, ZeroMemory
from millpond_platform.spec.execution import Execution
from millpond_train.engine import deepspeed_internals
from millpond_train.engine.optimizer import Optimizer
from millpond_train.step.divergence import Teaching
from millpond_train.step.model import StepModel
from millpond_train.step.passes import add_weighed_gradients


def try_passes(
    model: StepModel,
    optimizer: Optimizer,
    execution: Execution,
    batches: list[MicroBatch],
    more_bytes: int,
    device: torch.device,
    teach: Callable[[], Teaching] | None = None,
) -> None:
    """Raises if the device runs out of memory. It does not communicate."""

    def allocated(*sizes: float) -> list[Tensor]:
        return [torch.empty(int(n), dtype=torch.uint8, device=device) for n in sizes]

    kept, in_a_pass, in_the_step = _later_sizes(model, optimizer, execution)
    held, passing = allocated(*kept, more_bytes), allocated(*in_a_pass)
    if not batches:
        return
    count = 1 + max(int(batch.numbers.max(initial=0)) for batch in batches)
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), _alone(model, optimizer) as backward:
        forward = partial(model, teaching=teach()) if teach else model
        model.train()  # dropout's masks take memory
        add_weighed_gradients(
            forward, batches, count, lambda _, outputs: np.ones(outputs.shape), device, backward
        )
    del passing, forward
    allocated(in_the_step)
    del held


@contextmanager
def _alone(model: StepModel, optimizer: Optimizer) -> Iterator[Callable[[Tensor], object]]:
    """Yields a backward pass that takes its usual memory, and leaves no gradient behind."""
    if not optimizer.flat:
        with deepspeed_internals.bypassed(model):
            yield Tensor.backward
        return
    try:
        yield optimizer.backward
    finally:
        optimizer.flat.clear_sums()


def _later_sizes(
    model: StepModel, optimizer: Optimizer, run: Execution
) -> tuple[list[float], list[float], float]:
    """Sizes what DeepSpeed and Adam will allocate: to keep, in a pass, and in their step."""
    trained = _sizes(optimizer.parameters)
    kind = FlatMemory if optimizer.flat else ZeroMemory
    state = kind(sum(trained), max(trained), run.value_bytes, run.workers, run.zero, run.offload)
    moments = [] if optimizer.has_moments else [state.moments / 2] * 2
    in_a_pass = [state.reducing]
    if run.zero == 3:
        block = max((sum(_sizes(block.parameters())) for block in model.blocks), default=0)
        # A block is gathered into a buffer and copied out of it, while the next is fetched.
        gathered = 2 * block + GATHERED_AHEAD * (run.device == "cuda")
        in_a_pass.append(gathered * run.value_bytes)
    return [*moments, state.later_gradients], in_a_pass, state.updating


def _sizes(weights: Iterable[torch.nn.Parameter]) -> list[int]:
    return [deepspeed_internals.whole_shape(weight).numel() for weight in weights]
