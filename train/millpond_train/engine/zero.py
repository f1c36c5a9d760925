"""Sets DeepSpeed up, and loads a model and any adapters in the form that a ZeRO stage needs."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from peft.tuners import lora
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from millpond_platform.models import layout
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.planning.zero_memory import GATHERED_AHEAD, SUB_GROUP, bucket_size
from millpond_platform.runs.adapter_files import only_lora, with_published_names
from millpond_platform.runs.tensor_files import Weights
from millpond_platform.runs.worker_group import folds_its_parent
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.plan import Plan
from millpond_train.engine import deepspeed_internals
from millpond_train.engine.flat_weights import FlatWeights
from millpond_train.model.folding import weight_changes
from millpond_train.model.kept_base import KeptBase
from millpond_train.model.loaded_model import DTYPES, LoadedModel
from millpond_train.model.vocabulary import make_trainable, start_from
from millpond_train.step.model import StepModel


def set_up_deepspeed() -> None:
    deepspeed_internals.avoid_compilers()
    # ZeRO 3 calls collectives by their old names, and would fill the log with a line for each.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    deepspeed.init_distributed(dist.get_backend())


def under_deepspeed(model: torch.nn.Module, adam: torch.optim.AdamW, execution: Execution) -> Any:
    size = sum(weight.numel() for group in adam.param_groups for weight in group["params"])
    config = _config(execution, size)
    if isinstance(model, FlatWeights):
        # A gradient that fits no bucket is reduced where it lies. A bucket would round it to bf16.
        config["zero_optimization"]["reduce_bucket_size"] = 1
    return deepspeed.initialize(model=model, optimizer=adam, config=config)[0]


def deepspeed_clips(execution: Execution) -> bool:
    """Whether DeepSpeed finds the gradient's norm. Plain ZeRO 2 leaves that to `Clipping`."""
    return execution.zero != 2 or execution.offload


def load_model(
    folder: Path,
    plan: Plan,
    execution: Execution,
    device: torch.device,
    parent: Weights,
    kept: KeptBase | None,
) -> StepModel:
    """Loads the base model to be trained whole, or with a new adapter and any frozen parent."""
    is_sharded = execution.zero == 3
    # While this object lives, transformers shards each weight as it loads it, so a model that
    # fits only when sharded is never whole on one GPU.
    sharding = HfDeepSpeedConfig(_config(execution, 0)) if is_sharded else None
    dtype = DTYPES[execution.precision]
    load = partial(LoadedModel, plan, device, dtype, folder, is_sharded=is_sharded)
    loaded = kept.lend(plan, load) if kept else load()
    del sharding
    if is_sharded and getattr(layout.read_config(folder), "tie_word_embeddings", False):
        _tie_a_copied_head(loaded.base)
    rows, gathered = {}, deepspeed.zero.GatheredParameters
    if vocabulary := plan.vocabulary:
        rows = start_from(loaded.base, vocabulary, parent, gathered, is_full=plan.is_full)
    parent = only_lora(parent)
    if folds_its_parent(plan, execution):
        _fold_into(loaded.base, with_published_names(parent, loaded.decoder))
        parent = {}  # it is now part of the base model
    if plan.is_full:
        adapted = loaded.trained_whole()
    else:
        adapted = loaded.add_trainable_adapter(parent if plan.frozen_ranks.linear else None)
        if vocabulary:
            make_trainable(loaded.base, vocabulary, rows)
    temperature = plan.loss_temperature
    model = StepModel(adapted, execution.fast_paths, plan.heads, temperature, plan.value_gain)
    if execution.activation_checkpointing:
        model.checkpoint_activations()
    if is_sharded:
        # A fused layer reads its children's weights without calling them.
        fused: list[type] = [lora.Linear, lora.ParamWrapper]
        if FastPath.FUSED_BLOCK in model.fast_paths:
            fused.append(type(model.blocks[0]))
        deepspeed.utils.set_z3_leaf_modules(model, fused, raise_if_not_found=False)
        # DeepSpeed releases such a layer once its input has a gradient: at once, if it needs none.
        loaded.base.enable_input_require_grads()
    return model


def _tie_a_copied_head(base: Any) -> None:
    """Ties a head that the files hold a copy of, as transformers does where it can compare them."""
    embedding, head = base.get_input_embeddings().weight, base.get_output_embeddings()
    if head.weight is not embedding:
        with deepspeed.zero.GatheredParameters([embedding, head.weight]):
            is_a_copy = torch.equal(embedding, head.weight)
        if is_a_copy:
            head.weight = embedding


@torch.no_grad()
def _fold_into(base: Any, parent: Weights) -> None:
    for name, change in weight_changes(base, parent):
        weight = base.get_parameter(name)
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            weight += change.to(weight)


def _config(execution: Execution, trained_size: int) -> dict[str, Any]:
    bucket, clips = bucket_size(trained_size), deepspeed_clips(execution)
    # torch rounds a pinned buffer up to a power of two, which could double what the host needs.
    offloaded = {"device": "cpu", "pin_memory": False}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "timers": {"throughput": {"enabled": False}},  # or each pass waits for the device
        "bf16": {"enabled": execution.precision == "bf16", "check_grad_overflow": clips},
        "gradient_clipping": 0.0,  # each step sets its own
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # which needs a compiler; torch's is fused too
        "zero_optimization": {
            "stage": execution.zero,
            "offload_optimizer": offloaded if execution.offload else None,
            "compute_grad_norm": clips,
            "overlap_comm": False,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket + bucket % 2,
            "sub_group_size": SUB_GROUP,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": GATHERED_AHEAD if execution.device == "cuda" else 0,
            "stage3_max_live_parameters": 4 * GATHERED_AHEAD,
        },
    }
