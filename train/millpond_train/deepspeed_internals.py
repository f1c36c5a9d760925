"""Every private DeepSpeed name that Millpond uses. A test fails when one of them moves."""

import os
from importlib import import_module
from unittest.mock import patch

import deepspeed
from torch import nn


def forbid_compiled_ops() -> None:
    """Otherwise DeepSpeed looks for a compiler at start-up, and builds an op that goes unused."""
    deepspeed.ops.__compatible_ops__ = {}


def leave_muon_uncompiled() -> None:
    """DeepSpeed imports this optimiser to check ours against it, and with it torch's compiler."""
    with patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def held_bytes(parameter: nn.Parameter) -> int:
    """What this worker holds of a parameter: its shard under ZeRO 3, and the whole if gathered."""
    shard = getattr(parameter, "ds_tensor", None)
    return parameter.nbytes + (0 if shard is None else int(shard.nbytes))
