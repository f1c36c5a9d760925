"""Reads a fully tuned model as a parent. It becomes the base model, so no weights are copied."""

import json

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load

from millpond_platform.common.errors import FolderError, ParentError
from millpond_platform.common.hashes import canonical_hash, sha256
from millpond_platform.results.adapter import (
    BUCKET_HEAD_FILE,
    MODEL_FILE,
    MODEL_INDEX,
    VALUE_HEAD_FILE,
)
from millpond_platform.runs.adapter_files import Adapter, Setup, TunedBase
from millpond_platform.runs.model_card import RECORD_FILE
from millpond_platform.runs.published import PublishedModel, changed_file, read_published
from millpond_platform.runs.tensor_files import Weights, in_fp32
from millpond_platform.spec.targets import SCORE_HEAD, VALUE_HEAD
from millpond_platform.system.storage import Storage

_CONFIG, _SCORE = "config.json", "score.weight"
_LENGTH_BYTES = 8


def read_tuned_parent(location: str, name: str | None = None) -> Adapter:
    """Returns the model as an adapter of rank 0 on itself, with a reward model's heads.

    `name` is what the new plan calls the model, by default its location.
    """
    try:
        model = read_published(location)
        if not isinstance(model, PublishedModel) or not model.record:
            raise changed_file(RECORD_FILE)
        folder, plan = model.folder, model.plan
        # As a folder's revision is worked out, but from the hashes that are already known.
        revision = canonical_hash({_CONFIG: sha256(folder.read(_CONFIG)), **model.record.files})
        heads = heads_of(folder) if plan.heads else {}
        values = None
        if folder.exists(VALUE_HEAD_FILE):
            values = {VALUE_HEAD: load(folder.read(VALUE_HEAD_FILE))[VALUE_HEAD]}
    except FolderError as error:
        raise ParentError(error.message) from None
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise ParentError(
            f"The parent's model cannot be read ({type(error).__name__}: {error}). Download it "
            "again, or restore its files."
        ) from None
    setup = Setup(
        template=model.template or None,
        template_hash=plan.base_model.chat_template_hash,
        variables=plan.template_kwargs,
        stop_ids=plan.stop_token_ids,
        quantize=None,
    )
    base = TunedBase(name or folder.location, folder.location, revision)
    return Adapter({}, 0, 0, revision, setup, heads, base, value_head=values)


def heads_of(folder: Storage) -> Weights:
    file = MODEL_FILE
    if folder.exists(MODEL_INDEX):
        file = json.loads(folder.read(MODEL_INDEX))["weight_map"][_SCORE]
    buckets = load(folder.read(BUCKET_HEAD_FILE)) if folder.exists(BUCKET_HEAD_FILE) else {}
    return {SCORE_HEAD: _one_tensor(folder, file, _SCORE), **buckets}


def _one_tensor(folder: Storage, file: str, name: str) -> NDArray[np.float32]:
    """Reads a tensor, and nothing else of its shard. safetensors can do that only on a disk."""
    length = int.from_bytes(folder.read_at(file, 0, _LENGTH_BYTES), "little")
    entry = json.loads(folder.read_at(file, _LENGTH_BYTES, min(length, folder.size(file))))[name]
    start, end = entry["data_offsets"]
    content = folder.read_at(file, _LENGTH_BYTES + length + start, end - start)
    return in_fp32(content, entry["dtype"]).reshape(entry["shape"])
