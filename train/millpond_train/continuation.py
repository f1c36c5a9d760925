"""Starts a stage from its parent adapter. Its checkpoints hold only what the stage trains.

A frozen parent is the first ranks of one wider adapter, with their gradient set to zero. Adam then
never moves them, and the step needs no second branch.
"""

from functools import partial
from typing import Any

import deepspeed
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from millpond_platform.runs import lineage
from millpond_platform.runs.execution import Execution
from millpond_platform.runs.lineage import WEIGHT, Weights
from millpond_platform.runs.plan import Plan
from millpond_train.engine import Engine
from millpond_train.step.model import StepModel

_State = dict[str, Tensor]


class Stage:
    def __init__(self, plan: Plan, execution: Execution, parent: Weights) -> None:
        self._plan, self.parent = plan, parent
        mode = plan.parent.mode if plan.parent else None
        # In 16 bits or fewer, most of what the parent adds would round away.
        is_exact = execution.precision == "fp32" and not plan.quantize
        self._is_folded = mode == "sequential_merge" and is_exact
        is_branch = mode not in (None, "shared") and not self._is_folded
        self._frozen_rank = plan.parent.rank if plan.parent and is_branch else 0
        self._start = lineage.scaled(parent, plan.lora.rank / plan.lora.alpha)
        self.engine_plan = plan.model_copy(update={"parent": None}) if self._is_folded else plan

    def prepare(self, model: StepModel) -> None:
        if self._is_folded:
            self._fold_into(model)
        if self._frozen_rank:
            for name, parameter in model.adapter_parameters().items():
                is_trained = lineage.is_target(name, self._plan.lora)
                frozen = self._frozen_rank if is_trained else self._plan.adapter.rank
                parameter.register_hook(partial(_without, frozen, lineage.rank_axis(name)))

    def start(self, engine: Engine) -> None:
        if self._frozen_rank:
            fresh = {WEIGHT + name: one for name, one in engine.weights().items()}
            engine.set_weights(_part(self._widened(self._own(fresh), engine), WEIGHT))
        elif self.parent and not self._is_folded:
            engine.set_weights(engine.weights() | _tensors(self._start))

    def state(self, engine: Engine) -> _State:
        return self._own(engine.state())

    def restore(self, engine: Engine, state: _State, step: int) -> None:
        engine.restore(self._widened(state, engine) if self._frozen_rank else state, step)

    def adapter_file(self, engine: Engine) -> bytes:
        return lineage.adapter_file(self._plan, _arrays(self._own(engine.weights())), self.parent)

    def _own(self, state: _State) -> _State:
        if not self._frozen_rank:
            return state
        rank = self._plan.lora.rank
        return {
            name: one.narrow(lineage.rank_axis(name), self._frozen_rank, rank).contiguous()
            for name, one in state.items()
            if lineage.is_target(name.rpartition("/")[2], self._plan.lora)
        }

    def _widened(self, state: _State, engine: Engine) -> _State:
        layers, ranks = _arrays(engine.weights()), (self._frozen_rank, self._plan.lora.rank)
        whole: _State = {}
        for prefix in {f"{name.partition('/')[0]}/" for name in state}:
            frozen = self._start if prefix == WEIGHT else {}
            wide = lineage.joined(frozen, _arrays(_part(state, prefix)), ranks, layers)
            whole |= {prefix + name: one for name, one in _tensors(wide).items()}
        return whole

    @torch.no_grad()
    def _fold_into(self, model: StepModel) -> None:
        parent = _tensors(self.parent)
        for name in sorted(filter(lineage.rank_axis, parent)):
            layer: Any = model.base.get_submodule(lineage.layer_of(name))
            layer = getattr(layer, "base_layer", layer)
            delta = parent[name] @ parent[name.replace(".lora_B.", ".lora_A.")]
            with deepspeed.zero.GatheredParameters([layer.weight], modifier_rank=0):
                layer.weight += (delta.T if isinstance(layer, Conv1D) else delta).to(layer.weight)


def _without(ranks: int, axis: int, gradient: Tensor) -> Tensor:
    kept = gradient.clone()
    kept.narrow(axis, 0, ranks).zero_()
    return kept


def _part(state: _State, prefix: str) -> _State:
    return {name[len(prefix) :]: one for name, one in state.items() if name.startswith(prefix)}


def _arrays(tensors: _State) -> Weights:
    return {name: one.numpy() for name, one in tensors.items()}


def _tensors(arrays: Weights) -> _State:
    return {name: torch.tensor(one) for name, one in arrays.items()}
