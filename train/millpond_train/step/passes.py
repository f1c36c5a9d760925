"""Runs a worker's micro-batches in order. No pass waits for the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from millpond_platform.runs.packing import Example, MicroBatch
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


def sum_by_example(
    examples: Sequence[Example], batches: Sequence[MicroBatch], per_token: Sequence[Tensor]
) -> Tensor:
    """From each pass's `Loss.per_token`. An example's tokens may lie in a stem and a follower."""
    numbers = {example: number for number, example in enumerate(examples)}
    totals = np.zeros(len(examples))
    for batch, losses in zip(batches, per_token, strict=True):
        if batch.owners:
            owners = [numbers[example] for example, _ in batch.owners]
            by_target = np.repeat(owners, [count for _, count in batch.owners])
            by_place = by_target[np.argsort(batch.places, kind="stable")]
            np.add.at(totals, by_place, losses.double().cpu().numpy())
    return torch.from_numpy(totals)
