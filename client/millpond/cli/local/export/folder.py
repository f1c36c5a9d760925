"""Writes the folder of an export: a copy of the adapter, or a merged model."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from safetensors.numpy import load_file, save

from millpond_platform.common.errors import FolderError, HubUnavailableError, InputError, ModelError
from millpond_platform.common.hashes import sha256
from millpond_platform.models.files import (
    ModelFiles,
    find_model,
    find_pinned,
    find_pinned_tokenizer,
    verify_revision,
)
from millpond_platform.results.adapter import CONFIG_FILE, PLAN_FILE, WEIGHTS_FILE
from millpond_platform.runs.adapter_files import decoder_in, with_published_names
from millpond_platform.runs.model_card import CARD_FILE, RECORD_FILE, AdapterRecord, model_card
from millpond_platform.runs.published import (
    PublishedAdapter,
    changed_file,
    copy_small_files,
    require_base,
)
from millpond_platform.runs.tokenizer_files import copy_tokenizer, read_config, write_config
from millpond_platform.spec.plan import Plan


class Export(NamedTuple):
    plan: Plan
    record: AdapterRecord | None


def copy_adapter(adapter: PublishedAdapter, folder: Path) -> Export:
    """Copies an adapter, and refuses one whose settings have changed since it was published."""
    copy_small_files(adapter.folder, folder)
    (folder / WEIGHTS_FILE).write_bytes(adapter.weights)
    require_settings(folder, adapter.plan)
    return Export(adapter.plan, adapter.record)


def require_settings(folder: Path, plan: Plan) -> None:
    expected: dict[str, dict[str, object]] = {}
    if not plan.is_full:
        lora, rslora = plan.published, plan.publishes_rslora
        expected[CONFIG_FILE] = {"r": lora.rank, "lora_alpha": lora.alpha, "use_rslora": rslora}
        expected[CONFIG_FILE] |= plan.peft_settings
    expected["generation_config.json"] = {"eos_token_id": list(plan.stop_token_ids)}
    expected["tokenizer_config.json"] = {}
    for name, values in expected.items():
        try:
            found = json.loads((folder / name).read_text(encoding="utf-8"))  # as its readers will
        except (FileNotFoundError, ValueError):
            raise changed_file(name) from None
        if not isinstance(found, dict) or any(found.get(k, False) != v for k, v in values.items()):
            raise changed_file(name)


def _set_pad_token(folder: Path, plan: Plan) -> None:
    if plan.heads:
        from millpond_platform.runs.padding import set_pad_token  # which needs transformers

        set_pad_token(folder, plan)


def with_moved_base(export: Export, folder: Path, location: str) -> Export:
    """Points the export at a base model's folder that has moved, if its hash is the same."""
    pin = export.plan.base_model
    if export.plan.is_on_hub or not Path(location).expanduser().is_dir():
        raise InputError(
            "--model takes a folder, and is only for a base model that was a folder. This "
            f"adapter's base model is {pin.id}."
        )
    files = find_model(location)
    verify_revision(files.id, "revision", pin.revision, files.revision())
    config = read_config(folder / CONFIG_FILE) | {"base_model_name_or_path": files.id}
    write_config(folder / CONFIG_FILE, config)
    plan = export.plan.with_base_named(files.id)
    (folder / PLAN_FILE).write_bytes(plan.to_json())
    return export._replace(plan=plan)


def fit_to_base(export: Export, folder: Path, *, is_merged: bool) -> tuple[Export, ModelFiles]:
    """Gives the folder the base's tokenizer and processor, and the adapter the base's layer names.

    Also returns the base. No weights are fetched.
    """
    pin = export.plan.base_model
    require_base(export.plan)
    base = find_model(pin.id, pin.revision)
    tokenizer = find_pinned_tokenizer(base, pin).folder
    copy_tokenizer(tokenizer, folder, export.plan.added_tokens, is_merged=is_merged)
    _set_pad_token(folder, export.plan)
    if "text_config" in read_config(base.folder / "config.json") and _has_text_only_names(folder):
        export = _renamed(export, folder, base)
    return export, base


def update_adapter(export: Export, folder: Path) -> list[str]:
    """Fits an adapter to its base, and writes its card again.

    Where the base cannot be reached, the folder stays as it is, and the notes say so.
    """
    try:
        export, base = fit_to_base(export, folder, is_merged=False)
    except (ModelError, HubUnavailableError) as error:
        names = ", and its layers' names were not checked against a multimodal base's"
        unchecked = names * _has_text_only_names(folder)
        return [f"The adapter is as stored: its tokenizer needs transformers 5{unchecked}. {error}"]
    if export.record:  # without which the card would lose its scores
        card = model_card(*export, folder, base.folder, is_merged=False)
        (folder / CARD_FILE).write_text(card, encoding="utf-8")
    return []


def _has_text_only_names(folder: Path) -> bool:
    with safe_open(folder / WEIGHTS_FILE, "numpy") as weights:
        return decoder_in(weights.keys()) == decoder_in([])


def _renamed(export: Export, folder: Path, base: ModelFiles) -> Export:
    """Renames the layers of an adapter that was made on a multimodal model's text-only class."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # PEFT imports DeepSpeed, which would warn
    from transformers import AutoConfig

    from millpond_platform.models import layout
    from millpond_train.step.lora import lora_config

    model = layout.empty_model(AutoConfig.from_pretrained(base.folder, trust_remote_code=False))
    stored = load_file(folder / WEIGHTS_FILE)
    weights = with_published_names(stored, layout.name_in(model, model.get_decoder()))
    if weights.keys() == stored.keys():
        return export
    (folder / WEIGHTS_FILE).write_bytes(content := save(weights, metadata={"format": "pt"}))
    lora, record = export.plan.published, export.record
    towers = lora_config(model, rank=lora.rank, alpha=lora.alpha, targets=lora.target_modules)
    config = read_config(folder / CONFIG_FILE) | {"exclude_modules": towers.exclude_modules}
    write_config(folder / CONFIG_FILE, config)
    if record:
        record = record.model_copy(update={"adapter_sha256": sha256(content)})
        (folder / RECORD_FILE).write_bytes(record.to_json())
    return export._replace(record=record)


def merge(export: Export, folder: Path, precision: str) -> float:
    """Replaces the adapter with a merged model, and returns how far that moved the logits."""
    from millpond_train.model.merge import merge_in_place  # only now is torch needed

    base = find_pinned(export.plan.base_model)[0]
    drift = merge_in_place(folder, export.plan, base, precision)
    _set_pad_token(folder, export.plan)  # now in config.json too
    card = model_card(*export, folder, base.folder, is_merged=True)
    (folder / CARD_FILE).write_text(card, encoding="utf-8")
    for file in folder.glob("*.safetensors"):  # which that library lets only their owner read
        shutil.copymode(folder / CARD_FILE, file)
    return drift


@contextmanager
def atomic_folder(out: Path) -> Iterator[Path]:
    """Yields a folder that becomes `out` if all goes well. Its parent is scratch space."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise FolderError(f"{out} is not an empty folder. Give --out a new one.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            (staging := Path(scratch, "folder")).mkdir()
            yield staging
            staging.replace(out)
    except OSError as error:
        raise FolderError(f"Cannot write {out}: {error.strerror or error}. Change --out.") from None


def served_name(out: Path) -> str:
    return re.sub(r"[^\w.-]+", "-", out.name).strip("-") or "tuned"
