"""A frozen base in 4 bits. bitsandbytes is an optional extra, so it is imported only when used."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig


def loading_options(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """QLoRA's settings. Each weight is quantised as it is read, so the model is never whole."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs, a layer in eval mode repacks its weight for a kernel with no backward pass."""
    for layer in filter(is_quantised, model.modules()):
        vars(layer)["support_avx512bf16_for_cpu"] = False


def is_quantised(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Linear4bit" and hasattr(layer, "quant_state")


def whole_weight(layer: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(layer.compute_dtype)
