"""Merges an adapter into its base model, checks the logits, and saves it as it was published."""

import os
import warnings
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig, PeftModel, TaskType
from safetensors.torch import load_file
from transformers import AutoConfig

from millpond_platform.common.errors import CapacityError, RunError
from millpond_platform.common.units import GIB
from millpond_platform.models import layout
from millpond_platform.models.files import ModelFiles
from millpond_platform.results.adapter import CONFIG_FILE, WEIGHTS_FILE
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.targets import SCORE_HEAD
from millpond_train.model.loaded_model import DTYPES, LoadedModel
from millpond_train.model.saving import save_as_published
from millpond_train.model.vocabulary import put_in
from millpond_train.step import nf4

_PROBE_TOKENS = 32
_MAX_FP32_DRIFT = 1e-3  # of the largest logit
_HEADROOM = 1.2


def merge_in_place(folder: Path, plan: Plan, base_files: ModelFiles, precision: str) -> float:
    """Turns an adapter's folder into a whole model's.

    Returns the most that a logit has moved, as a share of the largest. A reward model's logits
    are its scores.
    """
    dtype = DTYPES[precision]
    _require_memory(base_files, dtype)
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # PEFT imports DeepSpeed, which would warn
    # The adapter has learnt to correct the 4-bit weights, so those are what it is folded into.
    base = LoadedModel(plan, torch.device("cpu"), dtype, base_files.folder, towers=True).base
    if plan.quantize:
        nf4.unpack(base)
    put_in(base, plan.vocabulary, {})
    vocabulary = base.get_input_embeddings().num_embeddings
    length = min(_PROBE_TOKENS, plan.dataset.max_sequence_length)
    probe = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    config = LoraConfig.from_pretrained(str(folder))
    score = load_file(folder / WEIGHTS_FILE)[SCORE_HEAD].to(dtype) if plan.heads else None
    if plan.heads:  # not every family has a class with that head, so it is put on afterwards
        config.task_type = TaskType.CAUSAL_LM
        config.modules_to_save = [*plan.vocabulary.whole] if plan.vocabulary else None

    def logits_of(model: Any) -> torch.Tensor:
        output = model(input_ids=probe, output_hidden_states=score is not None)
        logits: torch.Tensor = (
            output.logits if score is None else output.hidden_states[-1] @ score.T
        )
        return logits.float()

    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", rf"Found unexpected adapter keys: \['{SCORE_HEAD}'] while"
        )
        adapted = PeftModel.from_pretrained(base, folder, config=config, torch_device="cpu").eval()
        before = logits_of(adapted)
        merged = adapted.merge_and_unload()
        drift = float((logits_of(merged) - before).abs().max() / (before.abs().max() or 1))
    if not drift <= (_MAX_FP32_DRIFT if dtype == torch.float32 else 1):
        raise RunError(
            f"Merging moved the logits by {drift:.1%}, so nothing was written. Export the adapter "
            "without --merged."
        )
    for name in (CONFIG_FILE, WEIGHTS_FILE):  # or transformers would apply the adapter again
        (folder / name).unlink()
    save_as_published(merged, base_files, folder, plan, score)
    return drift


def _require_memory(files: ModelFiles, dtype: torch.dtype) -> None:
    config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    with torch.device("meta"):  # towers included
        model = layout.auto_class(config).from_config(config, trust_remote_code=False)
    needed = model.num_parameters() * dtype.itemsize * _HEADROOM
    if needed > (free := psutil.virtual_memory().available):
        half = "Give --precision bf16 for half of that, or use" if dtype.itemsize > 2 else "Use"
        raise CapacityError(
            f"Merging needs {needed / GIB:.0f} GiB of memory, and {free / GIB:.0f} are free. "
            f"{half} a larger machine."
        )
