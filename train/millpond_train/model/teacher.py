"""Loads the other model that a distillation learns from."""

from typing import Any

import torch

from millpond_platform.runs.adapter_files import only_lora, with_published_names
from millpond_platform.runs.teachers import TeacherFiles, about_the_teacher
from millpond_train.model.loaded_model import SharedBase, TrainedAdapter
from millpond_train.model.vocabulary import put_in
from millpond_train.step import nf4
from millpond_train.step.lora import add_adapter, load_adapter
from millpond_train.step.projection import ADAPTER


def load_teacher(files: TeacherFiles, device: torch.device, dtype: torch.dtype) -> Any:
    """Keeps an adapter beside its base, as in training: merged, bf16 would round it away."""
    teacher = files.teacher
    with about_the_teacher():
        loaded = SharedBase(teacher.base_model, teacher.quantised, device, dtype, files.base.folder)
    if not files.adapter:
        return loaded.base
    plan, lora = files.adapter.plan, files.adapter.plan.published
    weights = with_published_names(TrainedAdapter.of(files.adapter).weights, loaded.decoder)
    put_in(loaded.base, plan.vocabulary, weights)
    adapted = add_adapter(
        loaded.base,
        rank=lora.rank,
        alpha=lora.alpha,
        dropout=0,
        targets=lora.target_modules,
        seed=0,
        expert_rank=plan.expert_rank,
        rslora=plan.publishes_rslora,
    )
    with nf4.showing_whole_shapes(adapted):
        load_adapter(adapted, ADAPTER, only_lora(weights))
    return adapted
