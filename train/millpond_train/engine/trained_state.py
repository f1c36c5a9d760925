"""Reads and writes all that training changes, in a form that any Execution can load."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

from millpond_platform.models import layout
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.packing.forest import idle_batch
from millpond_platform.runs.adapter_files import only_lora, scaled, with_published_names
from millpond_platform.runs.checkpoints import WEIGHT
from millpond_platform.runs.tensor_files import Streamed, Weights, in_memory, streamed
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.schedule import AdamParams
from millpond_platform.spec.targets import VALUE_HEAD
from millpond_train.engine import deepspeed_internals, sharded_state
from millpond_train.engine.optimizer import Optimizer
from millpond_train.engine.reference_weights import MovingAverage
from millpond_train.model.folding import weight_changes
from millpond_train.step.model import StepModel
from millpond_train.step.passes import add_gradients

_MOMENTS = ("exp_avg", "exp_avg_sq")
_PREFIXES: dict[str | None, str] = {None: WEIGHT, **{moment: f"{moment}/" for moment in _MOMENTS}}
_AVERAGE = "teacher/"
_PartOf = Callable[[nn.Parameter], sharded_state.Part]
_NO_CHANGE = AdamParams(0.0, 0.9, 0.999, epsilon=1e-8, weight_decay=0.0, max_grad_norm=0.0)


class TrainedState:
    """The weights, Adam's moments and any moving average. Every method is a collective."""

    def __init__(self, model: StepModel, optimizer: Optimizer, device: torch.device) -> None:
        self._model, self._optimizer, self._device = model, optimizer, device
        self._trained = model.trained_parameters()
        self._decoder = layout.name_in(model.base, model.base.get_decoder())
        self.average: MovingAverage | None = None

    def start_from(self, plan: Plan, parent: Weights) -> None:
        """Puts into the trained weights what they take from the parent."""
        parent = with_published_names(parent, self._decoder)
        start = {name: parent[name] for name in plan.heads if name in parent}
        if VALUE_HEAD in parent:
            start[VALUE_HEAD] = parent[VALUE_HEAD] / plan.value_gain
        if plan.parent and plan.parent.mode == "shared":
            start |= scaled(only_lora(parent), 1 / plan.scaling)
        if folds := plan.is_full and parent:
            for name, change in weight_changes(self._model.base, only_lora(parent)):
                sharded_state.add(self._optimizer.own_part(self._trained[name]), change)
        if start or folds or plan.samples:  # whose checkpoint may come before its first update
            self.set_weights(start)

    def weights(self) -> Weights:
        """Returns the trained fp32 master weights, all at once. That suits only an adapter's."""
        return in_memory(self._streamed(self._own_parts(None)))

    def tensors(self) -> list[Streamed]:
        """Returns what a checkpoint holds: those weights, Adam's moments, and any moving average.

        Each piece is gathered as it is read, so every worker must read them all, in their order.
        """
        parts = {prefix: self._own_parts(moment) for moment, prefix in _PREFIXES.items()}
        if self.average:
            parts[_AVERAGE] = self.average.own_part
        return [
            one._replace(name=prefix + one.name)
            for prefix, part_of in parts.items()
            for one in self._streamed(part_of)
        ]

    def set_weights(self, weights: Weights) -> None:
        """Replaces these of the trained weights, and starts the optimizer anew."""
        self._write(streamed(weights), self._own_parts(None))
        self._step_in_place()
        self._optimizer.start_anew()

    def restore(self, tensors_under: Callable[[str], Iterable[Streamed]], updates: int) -> None:
        """Loads a state that was saved after so many updates, under any Execution."""
        parts = {prefix: self._own_parts(moment) for moment, prefix in _PREFIXES.items()}
        if self.average:
            parts[_AVERAGE] = self.average.held_part
        for prefix, part_of in parts.items():
            if missing := self._trained.keys() - self._write(tensors_under(prefix), part_of):
                raise KeyError(prefix + min(missing))
            if prefix == WEIGHT:
                self._step_in_place()
        self._optimizer.set_updates(updates)

    def _own_parts(self, moment: str | None) -> _PartOf:
        return partial(self._optimizer.own_part, moment=moment)

    def _streamed(self, part_of: _PartOf) -> Iterator[Streamed]:
        for name, parameter in self._trained.items():
            shape = tuple(deepspeed_internals.whole_shape(parameter))
            yield Streamed(name, shape, sharded_state.pieces(part_of(parameter), self._device))

    def _write(self, tensors: Iterable[Streamed], part_of: _PartOf) -> set[str]:
        """Takes this worker's part of each tensor that is trained, and returns their names."""
        names = set()
        for one in tensors:
            [name] = with_published_names({one.name: one}, self._decoder)
            if name in self._trained:
                sharded_state.write(part_of(self._trained[name]), one.pieces)
                names.add(name)
        return names

    def _step_in_place(self) -> None:
        """Copies the master weights to the model's own, and gives Adam a state. Only a step can."""
        optimizer = self._optimizer
        if not optimizer.flat:  # DeepSpeed needs a backward pass first
            idle = idle_batch(FastPath.FOREST in self._model.fast_paths)
            self._model.train()
            add_gradients(optimizer.forward, [idle], np.zeros(0), self._device, optimizer.backward)
        optimizer.step(_NO_CHANGE)
