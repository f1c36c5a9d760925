"""Loads the other model that a distillation learns from."""

from typing import Any

import torch

from millpond_platform.models.files import find_pinned
from millpond_platform.spec.targets import WHOLE
from millpond_platform.spec.teacher import Teacher
from millpond_train.model.loaded_model import SharedBase


def load_teacher(teacher: Teacher, device: torch.device, dtype: torch.dtype) -> Any:
    files = find_pinned(teacher.base_model)[0]
    return SharedBase(teacher.base_model, WHOLE, device, dtype, files.folder).base
