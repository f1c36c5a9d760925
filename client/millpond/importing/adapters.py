"""Translates LoRA's settings, which the three trainers have from PEFT."""

import json
import re
from contextlib import suppress
from itertools import product
from pathlib import Path

from millpond.importing.translation import Translation
from millpond_platform.results.adapter import CONFIG_FILE
from millpond_platform.spec.targets import ALL_LINEAR, EXPERTS

_PROJECTIONS = {"self_attn": ("q", "k", "v", "o"), "mlp": ("gate", "up", "down")}
_DECODERS = ("model", "model.language_model", "language_model.model")
_SAVED = {"embed_tokens": "train_embeddings", "lm_head": "train_head"}
_LORA_KEYS = re.compile(r"(peft_)?(use_rslora|use_dora|lora_.*)|additional_target")


def translate_full(t: Translation, names: str) -> None:
    t.put("full", "full", names)
    for key in filter(_LORA_KEYS.fullmatch, t.config):
        t.mark(key, "not_needed", "The config trains in full, with no adapter.")


def translate_lora(
    t: Translation, names: str, *, rank: int | None, alpha: float | None, dropout: float
) -> None:
    """Takes the trainer's defaults. With none for alpha it is twice the rank, as in Millpond."""
    t.put("full", "lora", names)
    t.copy("rank", "lora_r | lora_rank", rank)
    t.copy("alpha", "lora_alpha", alpha)
    t.copy("rslora", "use_rslora | peft_use_rslora")
    _dropout(t, dropout)

    saved = t.names(key := "lora_modules_to_save | additional_target", commas=True)
    for name in _SAVED.keys() & set(saved):
        t.put(_SAVED[name], True, key)
    if others := [name for name in saved if name not in (*_SAVED, "score")]:
        detail = f"Only the embeddings and the head can be trained whole, not {', '.join(others)}."
        t.mark(key, "no_equivalent", detail)
    elif saved:
        t.mark(key, "translated", "Those layers are trained whole.")


def _dropout(t: Translation, default: float) -> None:
    method, key = t.value("method"), "lora_dropout"
    given = t.get(key, float)
    # LLaMA-Factory has trainers of its own for reward models and PPO. The others are TRL's.
    is_off_there = method not in ("grpo", "opd") and t.config.get("stage") not in ("rm", "ppo")
    if method == "sft":
        t.copy("dropout", key, default)
    elif not (default if given is None else given):
        t.mark(key, "not_needed", "It is off.")
    elif is_off_there if (asked := t.get("disable_dropout", bool)) is None else asked:
        t.mark(key, "not_needed", "The method switches dropout off, there as here.")
    elif given is None:
        t.notes.append(f"There {key} is {default} by default. Here only SFT has dropout.")
    else:
        t.mark(key, "no_equivalent", "Only SFT has dropout in Millpond.")


def translate_targets(t: Translation, names: str, targets: list[str]) -> None:
    """Translates PEFT's `target_modules`. With none, PEFT has its own for each model."""
    caveat = ""
    if not targets:
        targets = ["q_proj", "v_proj"]
        t.notes.append("q_proj and v_proj are PEFT's targets for Llama, Qwen, Mistral and Gemma.")
    elif len(targets) == 1 and re.search(r"[|*+(\[\\]", targets[0]):
        targets = _matched_by(targets[0]) or [ALL_LINEAR]
        caveat = "Millpond takes names and no pattern, and adapts them in every block. Check them."
    if any(EXPERTS in one for one in t.names("lora_target_parameters")):
        targets = [*targets, EXPERTS]
        t.mark("lora_target_parameters", "approximated", "All the experts' weights are adapted.")
    t.put("target_modules", targets, names, caveat)


def _matched_by(pattern: str) -> list[str]:
    """Returns the usual layers that a regular expression matches, in any block."""
    with suppress(re.error):
        matches = re.compile(pattern).fullmatch
        blocks = [f"{top}.layers.{number}" for top, number in product(_DECODERS, range(8))]
        return [
            f"{name}_proj"
            for part, names in _PROJECTIONS.items()
            for name in names
            if any(matches(f"{block}.{part}.{name}_proj") for block in blocks)
        ]
    return []


def translate_parent(t: Translation, key: str, folder: str, *, is_frozen: bool) -> None:
    """Starts from an adapter. One that is trained further keeps its own shape, as in PEFT."""
    t.put("adapter_mode", "residual_append" if is_frozen else "shared", key)
    t.add_flag("--from", folder, key)
    if t.value("method") in ("dpo", "kto"):
        t.mark(key, "approximated", "--from in the command. The reference includes that adapter.")
    try:
        own = json.loads(Path(folder, CONFIG_FILE).read_bytes())
        shape = {"rank": own["r"], "alpha": own["lora_alpha"]}
        shape |= {"target_modules": own["target_modules"], "rslora": own.get("use_rslora", False)}
    except (OSError, ValueError, LookupError, TypeError):
        t.notes.append(
            f"{folder} is no adapter's folder here. Download it, and give the recipe's lora its "
            "rank, alpha and target modules if it is trained further."
        )
        return
    for name, value in () if is_frozen else shape.items():
        t.override(name, value, key, "The adapter that is trained further has its own.")
