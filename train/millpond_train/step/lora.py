"""LoRA layers: PEFT's own modules and names, computed by one autograd function each."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

ADAPTER = "default"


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


class FusedLinear(lora.Linear):
    """Stock PEFT makes five tensors for the adapter; this adds it into the base's product."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        dropped = self.lora_dropout[ADAPTER](rows)
        output: Tensor = _LoraProduct.apply(
            rows,
            None if dropped is rows else dropped,
            self.base_layer.weight,
            self.base_layer.bias,
            self.lora_A[ADAPTER].weight,
            self.lora_B[ADAPTER].weight,
            self.scaling[ADAPTER],
            isinstance(self.base_layer, Conv1D),
        )
        return output.view(*x.shape[:-1], -1)


def set_fused(model: nn.Module, fused: bool) -> None:
    for layer in model.modules():
        # A subclass of nn.Linear may compute anything, so PEFT keeps those.
        if type(layer) in (lora.Linear, FusedLinear) and type(layer.base_layer) in (
            nn.Linear,
            Conv1D,
        ):
            layer.__class__ = FusedLinear if fused else lora.Linear


class _LoraProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
        transposed: bool,
    ) -> Tensor:
        adapter_input = x if dropped is None else dropped
        narrow = adapter_input @ down.T
        output = nn.functional.linear(x, weight.T if transposed else weight, bias)
        # The parameters themselves: under ZeRO 3, a view would keep the gathered weight alive.
        ctx.save_for_backward(adapter_input, narrow, weight, down, up)
        ctx.scale, ctx.transposed, ctx.has_dropout = scale, transposed, dropped is not None
        return output.addmm_(narrow, up.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        adapter_input, narrow, weight, down, up = ctx.saved_tensors
        narrow_grad = (grad @ up).mul_(ctx.scale)
        x_grad = dropped_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = grad @ (weight.T if ctx.transposed else weight)
            if ctx.has_dropout:
                dropped_grad = narrow_grad @ down
            else:
                x_grad.addmm_(narrow_grad, down)
        down_grad = narrow_grad.T @ adapter_input
        up_grad = (grad.T @ narrow).mul_(ctx.scale)
        return x_grad, dropped_grad, None, None, down_grad, up_grad, None, None
