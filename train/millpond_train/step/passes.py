"""Runs a worker's micro-batches in order. Nothing here waits for the device."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from millpond_platform.runs.packing import MicroBatch
from millpond_train.step.batch import Batch, to_device
from millpond_train.step.loss import Loss
from millpond_train.step.stem import Stem


def on_device(batches: Iterable[MicroBatch], device: torch.device) -> Iterator[Batch]:
    """Each stem's followers are joined to it."""
    stem = None
    for batch in batches:
        if not batch.borrowed:
            stem = Stem() if batch.is_stem else None
        yield to_device(batch, device, stem)


def add_gradients(
    batches: list[MicroBatch],
    device: torch.device,
    forward: Callable[[Batch], Loss],
    backward: Callable[[Tensor], object],
    scale: float,
) -> Tensor:
    """Returns the scaled loss. There is one backward pass for each micro-batch."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    waiting: list[tuple[Stem, Tensor]] = []
    is_followed = [bool(batch.borrowed) for batch in batches[1:]] + [False]
    for batch, sent, goes_on in zip(batches, on_device(batches, device), is_followed, strict=True):
        loss = forward(sent).total * (batch.weight * scale)
        total += loss.detach()
        if sent.forest and sent.forest.lends_to:
            waiting.append((sent.forest.lends_to, loss))
            continue
        backward(loss)
        if waiting and not goes_on:
            backward(Stem.with_followers(*waiting.pop()))
    return total
