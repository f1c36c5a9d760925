"""Translates a config of TRL's scripts, as its release 1.20 reads one, or of their kin."""

import re
from pathlib import Path

from millpond.importing import adapters, losses, teachers_and_ppo
from millpond.importing import trainer_arguments as arguments
from millpond.importing.data import Dataset
from millpond.importing.translation import Translation
from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.methods import METHODS, MethodName

_LENGTH, _RANK, _ALPHA, _DROPOUT = 1_024, 16, 32.0, 0.05
_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward_model": 1e-4, "grpo": 1e-6}
_RATES |= {"ppo": 3e-6, "opd": 1e-6, "sdft": 5e-5, "sdpo": 5e-5}
# A config does not say which script it is for. These keys do, and then the words in its path.
_TELLING: dict[MethodName, str] = {
    "opd": "teacher_model_name_or_path lmbda",
    "ppo": "num_ppo_epochs total_episodes vf_coef cliprange_value",
    "sdpo": "success_reward_threshold use_successful_as_teacher include_environment_feedback",
    "sdft": "distillation_alpha distillation_mode teacher_model_kind teacher_prompt_template",
    "grpo": "num_generations reward_funcs reward_weights use_vllm",
    "kto": "desirable_weight undesirable_weight",
    "reward_model": "center_rewards_coefficient",
    "sft": "packing assistant_only_loss completion_only_loss dataset_text_field",
}
_WORDS: dict[str, MethodName] = {name: name for name in METHODS if name in _RATES}
_WORDS |= {"reward": "reward_model", "gkd": "opd"}
_OTHER_METHODS = ("orpo", "cpo", "simpo", "rloo", "bco", "xpo", "prm")


def translate(t: Translation, method: MethodName | None) -> None:
    path = Path(t.file).resolve()
    words = re.findall("[a-z]+", f"{path.stem} {path.parent.name}".lower())
    if (method := method or _method(t, words)) not in _RATES:
        raise RecipeError(f"TRL has no script for {METHODS[method].title}. Change --method.")
    is_gkd = method == "opd" and teachers_and_ppo.is_gkd(t, words)
    t.settings["method"] = (method, "the script")
    arguments.translate_model(t, "model_name_or_path", "model_revision")
    rate = _RATES["sft" if is_gkd else method]
    arguments.translate_training(t, arguments.Defaults(learning_rate=rate))
    arguments.translate_packing(t, "packing")
    _adapter(t)
    _datasets(t)
    t.copy("chat_template", "chat_template")
    if place := t.get("chat_template_path", str):
        t.add_flag("--chat-template", place, "chat_template_path")
    if method == "grpo":
        return losses.translate_grpo(t, "")
    if method == "ppo":
        return teachers_and_ppo.translate_trl_ppo(t)
    if method == "opd":
        return teachers_and_ppo.translate_opd(t, is_gkd=is_gkd)
    if METHODS[method].teaches_itself:
        return teachers_and_ppo.translate_self_distillation(t, method)

    if t.config.get("max_length", _LENGTH) is None:  # which means no limit
        t.config["max_length"] = 1 << 30
    arguments.translate_max_length(t, "max_length | max_seq_length", _LENGTH)
    if method == "sft":
        return _trained_tokens(t)
    for key, limit in (("max_prompt_length", "Prompt"), ("max_completion_length", "Completion")):
        if tokens := t.get(key, int):
            t.put(f"dataset.max{limit}Tokens", tokens, key)
    if method == "reward_model":
        t.copy("center_rewards", "center_rewards_coefficient")
        return
    t.copy("beta", "beta")
    if method == "dpo":
        losses.translate_dpo_loss(t, "loss_type", "loss_weights")
        t.copy("label_smoothing", "label_smoothing")
        return
    if t.get("loss_type", str) == "kto":
        t.mark("loss_type", "not_needed", "It is KTO's own loss.")
    t.copy("desirable_weight", "desirable_weight")
    t.copy("undesirable_weight", "undesirable_weight")


def _method(t: Translation, words: list[str]) -> MethodName:
    if (word := next((w for w in words if w in (*_WORDS, *_OTHER_METHODS)), "")) in _OTHER_METHODS:
        raise t.refuse("its name, unless you give --method,", word.upper())
    found = [name for name, keys in _TELLING.items() if t.config.keys() & keys.split()]
    found += ["reward_model"] * (t.config.get("lora_task_type") == "SEQ_CLS")
    found += [_WORDS[word]] if word else []
    found += ["kto"] * (t.config.get("loss_type") == "kto")
    method = found[0] if found else "dpo" if "beta" in t.config else "sft"
    if method in ("grpo", "sdft") and word in ("sdft", "sdpo"):  # which share those keys
        method = _WORDS[word]
    elif method == "sdft" and t.config.keys() & {"reward_funcs", "reward_weights"}:
        method = "sdpo"
    t.notes.append(
        f"A TRL config does not name its script. This one was taken for {METHODS[method].title}. "
        "If that is wrong, import it again with --method."
    )
    return method


def _trained_tokens(t: Translation) -> None:
    keys = ("assistant_only_loss", "completion_only_loss")
    is_masked = any(t.get(key, bool) for key in keys)
    for key in sorted(keys, key=lambda key: key in t.config):
        t.put("dataset.completionOnly", is_masked, key)
    if not is_masked and t.get("completion_only_loss", bool) is None:
        t.notes.append(
            "TRL trains on every token of a chat, so dataset.completionOnly is false. If your data "
            "has prompt and completion columns, TRL trained only on the completion: set it to true."
        )
    if t.get("loss_type", str) in ("nll", "chunked_nll"):
        t.mark("loss_type", "not_needed", "It is SFT's own loss.")


def _adapter(t: Translation) -> None:
    if not t.get("use_peft", bool):
        return adapters.translate_full(t, "use_peft")
    adapters.translate_lora(t, "use_peft", rank=_RANK, alpha=_ALPHA, dropout=_DROPOUT)
    adapters.translate_targets(t, "lora_target_modules", t.names("lora_target_modules"))
    if t.get("load_in_4bit", bool):
        t.put("quantize", "nf4", "load_in_4bit")


def _datasets(t: Translation) -> None:
    t.open("dataset_mixture")
    datasets = [_listed(t, entry) for entry in t.open(t.key("datasets | dataset_mixture.datasets"))]
    if datasets:
        t.mark("dataset_name", "not_needed", "The list of datasets overrides it.")
    elif t.get("dataset_name", str):
        datasets = _named(t)
    else:
        datasets = _mixed(t)
    for dataset in datasets:
        if (column := t.get("dataset_text_field", str)) not in (None, "text"):
            dataset.add("completion", column, "dataset_text_field")
        if column := t.get("dataset_prompt_column", str):
            dataset.add("prompt", column, "dataset_prompt_column")
        dataset.finish()
    if t.get("dataset_text_field", str) == "text":
        t.mark("dataset_text_field", "not_needed", "Millpond reads that by itself.")
    arguments.translate_held_out_share(t, "test_split_size | dataset_mixture.test_split_size")


def _named(t: Translation) -> list[Dataset]:
    datasets = [Dataset(t, is_held_out=False), Dataset(t, is_held_out=True)]
    for dataset, split in zip(datasets, ("train", "test"), strict=True):
        dataset.locate("dataset_name")
        key = f"dataset_{split}_split"
        if dataset.is_held_out and not (arguments.evaluates(t) and dataset.has_splits):
            t.mark(key, "not_needed", "The config names no other data that it evaluates on.")
            return datasets[:1]
        dataset.choose(config="dataset_config", split=key, default_split=split)
    return datasets


def _listed(t: Translation, entry: str) -> Dataset:
    t.open(entry)
    dataset, path = Dataset(t, is_held_out=False), f"{entry}.path | {entry}.id"
    dataset.locate(path, files=f"{entry}.data_files", folder=f"{entry}.data_dir")
    dataset.choose(config=f"{entry}.name | {entry}.config", split=f"{entry}.split")
    dataset.weigh(f"{entry}.weight")
    t.mark(f"{entry}.columns", "not_needed", "Millpond finds its columns, and names the others.")
    detail = "A source's weight= multiplies its rows, and is no share of the mix. Set it by that."
    t.mark(f"{entry}.fraction", "no_equivalent", detail)
    return dataset


def _mixed(t: Translation) -> list[Dataset]:
    """Reads the handbook's earlier form, which gives each dataset the share of it to use."""
    datasets = []
    for entry in t.open("dataset_mixer") if t.get("dataset_mixer", dict) else ():
        for split in t.names("dataset_splits") or ["train", "test"]:
            place = "hf://datasets/" + entry.removeprefix("dataset_mixer.")
            datasets.append(dataset := Dataset(t, "train" not in split, [place]))
            dataset.options.append(("split", split))
            dataset.weigh(entry)
        t.mark(entry, "translated", "A source in the command")
        t.mark("dataset_splits", "translated", "split= in each source")
    return datasets
