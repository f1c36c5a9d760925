"""Saves a whole model with the names, the config and the extra tensors of its base's files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from millpond_platform.models.files import ModelFiles
from millpond_platform.models.scorers import scorer_of
from millpond_platform.results.adapter import MODEL_INDEX
from millpond_platform.runs.tokenizer_files import read_config, set_vocabulary, write_config
from millpond_platform.spec.plan import Plan

_SHARD_BYTES = 2 * 10**9
_BLOCK = re.compile(r".*?\.\d+\.|")
_PLAIN_TYPES = {"F64", "F32", "F16", "BF16", "I64", "I32", "BOOL"}
_EXTRA_LAYER_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_SCORE = "score.weight"


def save_as_published(
    model: Any, base: ModelFiles, folder: Path, plan: Plan, score: Tensor | None = None
) -> None:
    """Writes the weights and config.json, with any reward head. The model is left empty."""
    files: list[Any] = [safe_open(path, "pt") for path in base.fetch_weights()]
    stored = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (no dictionary)
    # Saved by transformers 5, a config has names that transformers 4 silently ignores.
    config = read_config(base.folder / "config.json")
    was_packed = any(part.get("quantization_config") for part in _parts(config))
    tensors = _under_published_names(model, set(stored))
    for name in tensors.keys() & stored.keys():
        # Loading transposes some stacks of experts, such as Qwen3-VL's, and saving leaves them so.
        stack = tensors[name]
        if stack.ndim == 3 and stored[name].get_slice(name).get_shape() != list(stack.shape):
            tensors[name] = stack.mT
    unloaded = _unloaded(tensors, stored, was_packed=was_packed)
    lengths = {one.shape[:1] for one in (unloaded or {}).values()}
    if plan.vocabulary and plan.vocabulary.grows and (plan.vocabulary.base_size,) in lengths:
        unloaded = None  # they have matrices of their own, which lack the new rows
    head = {} if score is None else {_SCORE: score}
    _save_shards(tensors | (unloaded or {}) | head, folder)

    set_dtype(config, model.dtype)
    for part in list(_parts(config)):
        for key in ("quantization_config", "auto_map"):
            part.pop(key, None)
        for key in part.keys() & _EXTRA_LAYER_COUNTS if unloaded is None else ():
            part[key] = 0
    config.get("text_config", config)["eos_token_id"] = plan.stop_token_ids[0]
    set_vocabulary(config, plan.vocabulary)
    if head:
        config |= {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
        if scorer := scorer_of(base.folder).stock:
            config["architectures"] = [scorer]
    write_config(folder / "config.json", config)


def set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    name = str(dtype).removeprefix("torch.")
    for part in _parts(config):
        part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, name)
    if "torch_dtype" not in config:
        config["dtype"] = name


def _under_published_names(model: Any, published: set[str]) -> dict[str, Tensor]:
    """Undoes the renaming, and the stacking of experts, that loading did."""
    state = model.state_dict()
    tied = {name: state.pop(name) for name in model.all_tied_weights_keys if name in state}
    # Unstacking copies the experts, so it goes a block at a time, and each stack is then let go.
    model.to("meta")
    blocks: dict[str, list[str]] = {}
    for name in state:
        blocks.setdefault(_BLOCK.findall(name)[0], []).append(name)
    tensors: dict[str, Tensor] = {}
    for names in blocks.values():
        tensors |= revert_weight_conversion(model, {name: state.pop(name) for name in names})
    copies = revert_weight_conversion(model, tied)
    tensors |= {name: copies[name] for name in copies.keys() & published}
    prefix = f"{model.base_model_prefix}."  # a checkpoint saved without its head lacks this
    bare = {name: name.removeprefix(prefix) for name in tensors.keys() - published}
    renamed = {name: short for name, short in bare.items() if short in published}
    return {renamed.get(name, name): tensor for name, tensor in tensors.items()}


def _unloaded(
    tensors: dict[str, Tensor], stored: dict[str, Any], *, was_packed: bool
) -> dict[str, Tensor] | None:
    """Returns the published tensors that transformers does not load, or None if they are lost.

    The layers for speculative decoding are such tensors.
    """
    names = stored.keys() - tensors.keys()
    for new in tensors.keys() - stored.keys():
        if not any(name.startswith(new) for name in names):
            return None  # it is among them, unmerged, under another name
    if was_packed:  # a packed weight's blocks and scales lie beside it
        layers = {name.rpartition(".")[0] for name in tensors}
        names = {name for name in names if name.rpartition(".")[0] not in layers}
    if any(stored[name].get_slice(name).get_dtype() not in _PLAIN_TYPES for name in names):
        return None
    return {name: stored[name].get_tensor(name) for name in sorted(names)}


def _save_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        # Copies, since safetensors refuses tied weights and the slices of a stack of experts.
        own = {name: tensors[name].clone(memory_format=torch.contiguous_format) for name in names}
        save_file(own, folder / file, metadata={"format": "pt"})
        del own
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_config(folder / MODEL_INDEX, index)


def _parts(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for name, part in config.items():
        if name.endswith("_config") and isinstance(part, dict):
            yield from _parts(part)
