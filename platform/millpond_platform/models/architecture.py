"""Reads any architecture's layers and sizes from its config, without its weights."""

import math
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from millpond_platform.common.errors import ModelError
from millpond_platform.common.messages import say
from millpond_platform.models import fused_blocks, layout
from millpond_platform.models.shape import DeltaLayer, ExpertWeight, Linear, ModelShape
from millpond_platform.models.tracing import measure_activations

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "top_k")
# The attributes whose product is the state of a delta rule, and of Mamba.
_STATE_SIZES = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("intermediate_size", "ssm_state_size"),
)


def read_shape(name: str, folder: Path) -> ModelShape:
    try:
        config = layout.read_config(folder)
        model = layout.empty_model(config)
    except Exception as error:  # transformers raises many kinds over a config
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"transformers cannot load {name} as a causal language model without running the "
            f"model's own code. Choose another model. ({cause})"
        ) from None
    text = config.get_text_config()
    if _looks_ahead(model):
        raise ModelError(f"{name} is not a causal language model. Choose a decoder-only model.")
    stored_format = layout.stored_format(config)
    if stored_format not in (None, *layout.UNPACKED_FORMATS):
        raise ModelError(
            f"{name} is quantised ({stored_format:.40}). Give "
            + say("{--model} its unquantised original, with {--quantize} nf4 to train in 4 bits.")
        )

    head, decoder = model.get_output_embeddings(), model.get_decoder()
    weights = decoder.named_parameters(layout.name_in(model, decoder))
    return ModelShape(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        largest_weight=max(parameter.numel() for parameter in model.parameters()),
        layers=text.num_hidden_layers,
        linears=tuple(_linear(*named) for named in layout.linear_layers(model).items()),
        head=_linear(layout.name_in(model, head), head),
        head_is_tied=head.weight is model.get_input_embeddings().weight,
        longest_sequence=getattr(text, "max_position_embeddings", None),
        forest_obstacle=_forest_obstacle(model, text),
        fixed_rope_length=layout.fixed_rope_length(text),
        activations=cache(partial(measure_activations, model)),
        caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
        has_fusable_blocks=fused_blocks.can_fuse(text),
        experts=tuple(_expert_weights(model, text)),
        decoder=layout.name_in(model, model.get_decoder()),
        stored_format=stored_format,
        has_delta_rule=bool(layout.delta_rules(model)),
        state_values=sum(map(_state_values, model.get_decoder().modules())),
        delta_layers=tuple(map(DeltaLayer.of, layout.branching_layers(model))),
        embedding=layout.name_in(model, model.get_input_embeddings()),
        has_layer_embeddings=bool(getattr(text, "hidden_size_per_layer_input", None)),
        norms=tuple(
            (name, one.numel())
            for name, one in weights
            if one.ndim == 1
            and "Norm" in type(model.get_submodule(name.rpartition(".")[0])).__name__
        ),
    )


def _state_values(layer: Any) -> int:
    """Counts what a layer carries from one token to the next, other than keys and values."""
    if isinstance(layer, torch.nn.Conv1d):
        return layer.in_channels * layer.kernel_size[0]
    for sizes in _STATE_SIZES:
        if all(hasattr(layer, name) for name in sizes):
            return int(math.prod(getattr(layer, name) for name in sizes))
    return 0


def _linear(name: str, layer: Any) -> Linear:
    outputs, inputs = layer.weight.T.shape if isinstance(layer, Conv1D) else layer.weight.shape
    return Linear(name, inputs, outputs)


def _expert_weights(model: Any, text: Any) -> Iterator[ExpertWeight]:
    stated = (getattr(text, key, None) for key in _EXPERTS_PER_TOKEN)
    active = next((one for one in stated if isinstance(one, int)), None)
    for layer, experts in layout.expert_layers(model).items():
        for name in layout.expert_weight_names(experts):
            count, *sizes = getattr(experts, name).shape
            inputs, outputs = sizes if experts.is_transposed else reversed(sizes)
            yield ExpertWeight(layer, name, inputs, outputs, count, active or count)


def _looks_ahead(model: Any) -> bool:
    """Recognises an encoder such as BERT, which loads as a causal model but sees the answer."""
    flags = [layer.is_causal for layer in model.modules() if hasattr(layer, "is_causal")]
    return bool(model.config.is_encoder_decoder or (flags and not any(flags)))


def _forest_obstacle(model: Any, text: Any) -> str | None:
    if layout.branching_layers(model):  # its attention uses the interface, and does not say so
        return None
    kinds = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS
    convolves = any(isinstance(layer, torch.nn.Conv1d) for layer in model.get_decoder().modules())
    if kinds or convolves:
        return "its recurrent or convolutional layers would carry one example into the next"
    if getattr(text, "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the row, not by its position"
    if not model._supports_attention_backend:
        return "it does not use transformers' attention interface"
    return None
