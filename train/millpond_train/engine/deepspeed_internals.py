"""Every private DeepSpeed name that Millpond uses. A test fails when one of them moves."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def avoid_compilers() -> None:
    """Keeps DeepSpeed's start from using compilers, for an op and an optimizer that go unused."""
    deepspeed.ops.__compatible_ops__ = {}
    # DeepSpeed imports Muon only to check that our optimizer is not one.
    with patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def set_clipping(engine: Any, max_grad_norm: float) -> None:
    """Sets the norm that gradients are clipped to, which DeepSpeed's config gives only once."""
    engine.optimizer.clip_grad = max_grad_norm


def held_bytes(parameter: nn.Parameter) -> int:
    """Returns what this worker holds of a parameter: any shard, and the whole if it is gathered."""
    shard = getattr(parameter, "ds_tensor", None)
    return parameter.nbytes + (0 if shard is None else int(shard.nbytes))


def held_values(parameter: nn.Parameter) -> torch.Tensor:
    """Returns what this worker's passes read of a parameter: its shard, or else the whole."""
    values: torch.Tensor = getattr(parameter, "ds_tensor", parameter).data
    return values


def is_sharded(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def whole_shape(parameter: nn.Parameter) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def own_part(parameter: Any, moment: str | None = None) -> tuple[int, torch.Tensor]:
    """Returns where this worker's run of a parameter's flat fp32 values starts, and that run.

    They are the master weights, or one of Adam's moments. DeepSpeed's public calls would make a
    whole copy, on the device.
    """
    if is_sharded(parameter):
        optimizer = parameter._z3_optimizer
        values = optimizer._get_fp32_opt_state_partition(parameter, False, moment)[0].detach()
        start = optimizer._get_param_partition_rank(parameter) * len(values)
        return start, values[: max(0, parameter.ds_numel - start)]  # the last may be padded
    if (mapping := parameter._hp_mapping) is None:
        return 0, torch.zeros(0)
    return mapping.lp_fragment_address.start, mapping.get_hp_fragment(moment).detach()


@contextmanager
def bypassed(model: nn.Module) -> Iterator[None]:
    """Hides passes from DeepSpeed: they take their usual memory, but do not communicate.

    It watches through hooks, so each trained weight is replaced by a twin that has none. A sharded
    weight's twin is zeros, and all those lie in one buffer, as if gathered in turn.
    """
    sharded = [weight for weight in model.parameters() if hasattr(weight, "ds_shape")]
    most_bytes = max((whole_shape(one).numel() * one.itemsize for one in sharded), default=0)
    device = next(model.parameters()).device
    zeros = torch.zeros(most_bytes, dtype=torch.uint8, device=device)

    def trained(values: torch.Tensor) -> nn.Parameter:
        weight = nn.Parameter(values)
        # As DeepSpeed does, once the gradient is in its own sums.
        weight.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
        return weight

    def twin(weight: nn.Parameter) -> nn.Parameter:
        if not hasattr(weight, "ds_shape"):
            return trained(weight.detach()) if weight.requires_grad else weight
        shape = whole_shape(weight)
        whole = zeros[: shape.numel() * weight.itemsize].view(weight.dtype).view(shape)
        return trained(whole) if weight.requires_grad else nn.Parameter(whole, False)

    with ExitStack() as stack:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                stack.callback(setattr, module, name, weight)
                setattr(module, name, twin(weight))
            for kind in _HOOKS:
                hooks = getattr(module, kind)
                stack.callback(setattr, module, kind, hooks)
                others = (one for one in hooks.items() if not _is_deepspeeds(one[1]))
                setattr(module, kind, type(hooks)(others))
        yield


def _is_deepspeeds(hook: object) -> bool:
    return str(getattr(hook, "__module__", None)).startswith("deepspeed.")
