"""Translates a config of LLaMA-Factory, as its release 0.9.5 reads one."""

import os
from pathlib import Path
from typing import Any

from millpond.importing import adapters, teachers_and_ppo
from millpond.importing import trainer_arguments as arguments
from millpond.importing.data import Dataset
from millpond.importing.translation import Translation
from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.document_files import read_document
from millpond_platform.spec.targets import ALL_LINEAR

_INFO = "dataset_info.json"
_LENGTH, _RANK = 2_048, 8
_STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward_model"}
_STAGES["ppo"] = "ppo"
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
# The values in dataset_info.json that Millpond finds by itself.
_DETECTED: dict[str, tuple[object, ...]] = {
    "formatting": ("alpaca", "sharegpt", "openai"),
    "ranking": (True, False),
    "columns.messages": ("conversations", "messages"),
    **{f"columns.{name}": (name,) for name in ("system", "tools", "history", "chosen", "rejected")},
    **{f"columns.{name}": (column,) for name, column in _ALPACA.items()},
    "columns.kto_tag": ("kto_tag", "label"),
    "tags.role_tag": ("from", "role"),
    "tags.content_tag": ("value", "content"),
    "tags.user_tag": ("human", "user"),
    "tags.assistant_tag": ("gpt", "assistant"),
    "tags.system_tag": ("system",),
    "tags.observation_tag": ("observation", "tool"),
    "tags.function_tag": ("function_call",),
}


def translate(t: Translation) -> None:
    if not t.names("dataset | tokenized_path") or t.get("do_train", bool) is False:
        raise RecipeError(f"{t.file} trains nothing. Give a config with `do_train` and a dataset.")
    if (stage := t.get("stage", str) or "sft") not in _STAGES:
        raise t.refuse("stage", stage)
    t.put("method", _STAGES[stage], "stage")
    arguments.translate_model(t, "model_name_or_path", "model_revision")
    arguments.translate_training(t, arguments.Defaults())
    arguments.translate_max_length(t, "cutoff_len", _LENGTH)
    arguments.translate_packing(t, "packing | neat_packing")
    if stage == "pt" and t.get("packing", bool) is None:
        t.notes.append("There `stage: pt` joins texts into full sequences. Here each is one row.")
    arguments.translate_template_name(t, "template")
    if (thinks := t.get("enable_thinking", bool)) is not None:
        t.put("template_kwargs", {"enable_thinking": thinks}, "enable_thinking")
    keys = ("add_tokens", "add_special_tokens")
    for key in filter(t.config.get, keys):
        t.put("add_tokens", [one for key in keys for one in t.names(key, commas=True)], key)
    _adapter(t)
    _datasets(t)
    arguments.translate_held_out_share(t, "val_size")

    if stage == "sft":
        t.put("dataset.completionOnly", not t.get("train_on_prompt", bool), "train_on_prompt")
    elif stage == "dpo":
        if (loss := t.get("pref_loss", str) or "sigmoid") not in ("sigmoid", "hinge", "ipo"):
            raise t.refuse("pref_loss", loss)
        t.put("dpo_loss", loss, "pref_loss")
        t.copy("label_smoothing", "dpo_label_smoothing")
        t.copy("sft_weight", "pref_ftx")
    elif stage == "kto":
        t.copy("desirable_weight", "kto_chosen_weight")
        t.copy("undesirable_weight", "kto_rejected_weight")
    elif stage == "ppo":
        teachers_and_ppo.translate_factory_ppo(t, t.value("max_length"))
    if stage in ("dpo", "kto"):
        t.copy("beta", "pref_beta")


def _adapter(t: Translation) -> None:
    if (kind := t.get("finetuning_type", str) or "lora") == "full":
        return adapters.translate_full(t, "finetuning_type")
    if kind != "lora":
        raise t.refuse("finetuning_type", kind)
    adapters.translate_lora(t, "finetuning_type", rank=_RANK, alpha=None, dropout=0.0)
    targets = t.names("lora_target", commas=True) or ["all"]
    adapters.translate_targets(t, "lora_target", [ALL_LINEAR] if targets == ["all"] else targets)
    if t.get("quantization_bit", int) == 4:
        is_nf4 = t.get("quantization_method", str) in (None, "bnb", "bitsandbytes")
        t.put("quantize", "nf4", "quantization_bit", "That is the only kind." * (not is_nf4))
        if is_nf4:
            t.mark("quantization_method", "not_needed", "Millpond's nf4 is bitsandbytes'.")
    if len(parents := t.names("adapter_name_or_path", commas=True)) == 1:
        is_new = bool(t.get("create_new_adapter", bool))
        adapters.translate_parent(t, "adapter_name_or_path", parents[0], is_frozen=is_new)
        t.mark("create_new_adapter", "translated", "millpond.adapterMode")


def _datasets(t: Translation) -> None:
    folder = t.get("dataset_dir", str) or "data"
    names = {key: t.names(key, commas=True) for key in ("dataset", "eval_dataset")}
    info: Any = {name: {"hf_hub_url": name} for side in names.values() for name in side}
    if folder != "ONLINE":
        # It is relative to where LLaMA-Factory ran, which is here or above the config.
        roots = (Path(), *Path(t.file).resolve().parents)
        files = (root / os.path.expanduser(folder) / _INFO for root in roots)  # noqa: PTH111
        if not (file := next(filter(os.path.isfile, files), None)):
            detail = f"{folder}/{_INFO} was not found, which says where that data is."
            for key in (*names, "dataset_dir"):
                t.mark(key, "no_equivalent", detail)
            return
        info, folder = read_document(file, "list of datasets"), str(file.parent)
    t.mark("dataset_dir", "translated", "The sources in the command")
    for key, side in names.items():
        t.mark(key, "translated", "The sources in the command")
        for name in side:
            if not isinstance(info, dict) or not isinstance(info.get(name), dict):
                raise RecipeError(f"{t.file}: {key} names {name}, which {folder}/{_INFO} lacks.")
            t.config[entry := f"{_INFO}: {name}"] = info[name]
            _dataset(t, entry, folder, is_held_out=key == "eval_dataset")


def _dataset(t: Translation, entry: str, folder: str, *, is_held_out: bool) -> None:
    for key in (entry, f"{entry}.columns", f"{entry}.tags"):
        t.open(key)
    dataset = Dataset(t, is_held_out)
    if t.config.get(key := f"{entry}.hf_hub_url"):
        dataset.locate(key, folder=f"{entry}.folder")
        for other in ("ms_hub_url", "om_hub_url"):
            t.mark(f"{entry}.{other}", "not_needed", "The data comes from the Hugging Face Hub.")
    elif place := t.get(key := f"{entry}.cloud_file_name | {entry}.file_name", str):
        dataset.places = [place if "://" in place else str(Path(folder, place))]
        t.mark(key, "translated", dataset.places[0])
    else:
        t.notes.append(f"Millpond cannot fetch {entry}. Save its rows, and name that file.")
        dataset.places = ["DATA"]
    dataset.choose(config=f"{entry}.subset", split=f"{entry}.split", default_split="train")
    limits = {key: t.get(key, int) for key in ("max_samples", f"{entry}.num_samples")}
    for key in limits.keys() - t.verdicts.keys():
        t.mark(key, "not_needed", "A lower limit applies.")
    if given := {key: rows for key, rows in limits.items() if rows}:
        dataset.limit(min(given.values()), min(given, key=given.__getitem__))

    for name, values in _DETECTED.items():
        if t.config.get(f"{entry}.{name}") in values:
            t.mark(f"{entry}.{name}", "not_needed", "Millpond reads that by itself.")
    _name_columns(t, dataset, f"{entry}.columns")
    dataset.finish()


def _name_columns(t: Translation, dataset: Dataset, within: str) -> None:
    given = {name: t.get(f"{within}.{name}", str) for name in (*_ALPACA, "messages")}
    is_sft = t.value("method") == "sft"
    if t.config.get("stage") == "pt":
        dataset.add("completion", given["prompt"] or "instruction", f"{within}.prompt")
    elif given["messages"]:
        if is_sft and given["messages"] not in _DETECTED["columns.messages"]:
            dataset.add("completion", given["messages"], f"{within}.messages")
    elif any(given[name] not in (None, usual) for name, usual in _ALPACA.items()):
        dataset.add("prompt", given["prompt"] or "instruction", f"{within}.prompt")
        if given["query"]:
            dataset.add("prompt", given["query"], f"{within}.query")
        if t.value("method") in ("sft", "kto"):
            dataset.add("completion", given["response"] or "output", f"{within}.response")
