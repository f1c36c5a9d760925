"""LoRA layers: PEFT's own modules and names, computed by one autograd function each."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from millpond_train.step.projection import ADAPTER, Projection, project

__all__ = ["ADAPTER", "add_adapter", "set_fused"]


def add_adapter(
    model: PreTrainedModel,
    *,
    rank: int,
    alpha: float,
    dropout: float,
    targets: Sequence[str],
    seed: int,
) -> PeftModel:
    """Adapts the text decoder's layers only: a vision tower would never get a gradient."""
    text = {*model.get_decoder().modules(), model.get_output_embeddings()}
    suffixes = tuple(f".{target}" for target in targets)
    named = {name: layer for name, layer in model.named_modules() if f".{name}".endswith(suffixes)}
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=cast(int, alpha),  # PEFT takes fractions, whatever its annotation says
        lora_dropout=dropout,
        target_modules=list(targets),
        exclude_modules=[name for name, layer in named.items() if layer not in text] or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in named.values()),
    )
    torch.manual_seed(seed)
    return cast(PeftModel, get_peft_model(model, config, autocast_adapter_dtype=False))


def set_fused(model: nn.Module, fused: bool) -> None:
    """Stock PEFT makes five tensors for the adapter; fused, it goes into the base's product."""
    for layer in model.modules():
        if isinstance(layer, lora.LoraLayer) and Projection.can_compute(layer):
            vars(layer).pop("forward", None)
            if fused:
                layer.forward = partial(_fused_forward, layer)


def _fused_forward(layer: nn.Module, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return project(layer, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
