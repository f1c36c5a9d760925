"""Translates what the three trainers have from transformers: the schedule and the optimizer."""

import math
from typing import NamedTuple

from millpond.importing.translation import Translation

_MAX_EPOCHS, _MAX_LENGTH = 100, 32_768
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant_with_warmup": "constant"}
_EVAL_STRATEGY = "eval_strategy | evaluation_strategy"


class Defaults(NamedTuple):
    """What a trainer takes for a key that its config omits. These are transformers' own."""

    learning_rate: float | None = 5e-5
    epochs: float = 3.0
    batch_size: int = 8
    schedule: str = "linear"
    warmup_ratio: float = 0.0
    eval_strategy: str = "no"


def translate_training(t: Translation, defaults: Defaults) -> None:
    t.copy("lr", "learning_rate", defaults.learning_rate)
    t.copy("seed", "seed", 42)
    t.copy("weight_decay", "weight_decay")
    t.copy("max_grad_norm", "max_grad_norm")
    for name in ("adam_beta1", "adam_beta2", "adam_epsilon"):
        t.copy(name, name)
    t.copy("deterministic", "full_determinism")
    _length_of_run(t, defaults)
    _batch(t, defaults)
    _schedule(t, defaults)
    _optimizer(t)
    _precision(t)
    _evaluation(t, defaults)


def translate_model(t: Translation, names: str, revision: str) -> None:
    t.copy("model", names)
    if (pinned := t.config.get(t.key(revision))) not in (None, "main"):
        t.put("baseModel.tokenizerRevision", str(pinned), revision)
        t.put("baseModel.revision", str(pinned), revision)
    else:
        t.mark(revision, "not_needed", "The run pins the latest revision.")


def translate_max_length(t: Translation, names: str, default: int) -> None:
    if (length := t.get(names, int) or default) > _MAX_LENGTH:
        t.put("max_length", _MAX_LENGTH, names, "That is the most that Millpond takes.")
    else:
        t.put("max_length", length, names)


def translate_packing(t: Translation, names: str) -> None:
    if t.get(names, bool):
        detail = (
            "There a batch counts packed sequences, and here it counts rows, however they are "
            "packed. For as many tokens in a step, multiply optimizer.batchSize by the maximum "
            "length over a row's mean length, which `millpond check` gives."
        )
        t.mark(names, "approximated", detail)
    else:
        t.mark(names, "not_needed", "Millpond's packing never changes the result.")


def translate_held_out_share(t: Translation, names: str) -> None:
    if (share := t.get(names, float)) == 0.05 or (t.held_out and not share):
        t.mark(names, "not_needed", "Millpond holds out the --eval data, or else 5% of the rows.")
    elif share is not None:
        t.mark(names, "approximated", "Millpond holds out 5% of the rows, unless you give --eval.")
    elif not t.held_out:
        t.notes.append("Millpond holds out 5% of the rows to score, unless you give --eval.")


def translate_template_name(t: Translation, key: str) -> None:
    detail = (
        "Millpond uses the model's own template. If that is another one, or the model has none, "
        "give --chat-template a Jinja file or a model that has this one."
    )
    t.mark(key, "approximated", detail)


def evaluates(t: Translation) -> bool:
    return str(t.config.get(t.key(_EVAL_STRATEGY)) or "no") != "no"


def _length_of_run(t: Translation, defaults: Defaults) -> None:
    epochs = "num_train_epochs | num_epochs"
    if (t.get("max_steps", int) or 0) <= 0:
        t.mark("max_steps", "not_needed", "It sets no limit.")
        t.copy("epochs", epochs, defaults.epochs)
        return
    t.put("epochs", _MAX_EPOCHS, "max_steps")
    steps = t.copy("max_steps", "max_steps")
    detail = f"optimizer.maxSteps: {steps}, with enough epochs to reach it, up to {_MAX_EPOCHS}"
    t.mark("max_steps", "translated", detail)
    t.mark(epochs, "not_needed", "max_steps overrides it.")


def _batch(t: Translation, defaults: Defaults) -> None:
    names = "per_device_train_batch_size | micro_batch_size"
    each = t.get(names, int) or defaults.batch_size
    gpus = t.gpus or t.get(workers := "num_processes | ray_num_workers", int)
    t.put("batch_size", each * (gpus or 1), names)
    if whole := t.get("batch_size", int):  # Axolotl's other way to say it, for each GPU
        t.put("grad_accum", max(whole // each, 1), "batch_size")
    t.copy("grad_accum", "gradient_accumulation_steps")
    if not gpus:
        t.notes.append("The batch size is that of one GPU. If the config ran on more, give --gpus.")
    elif not t.gpus:
        t.mark(workers, "translated", "It multiplies optimizer.batchSize.")


def _schedule(t: Translation, defaults: Defaults) -> None:
    names = "lr_scheduler_type | lr_scheduler"
    schedule = t.get(names, str) or defaults.schedule
    if schedule == "constant":
        t.put("lr_schedule", "constant", names)
        t.put("warmup_ratio", 0.0, names)
        t.mark(names, "translated", "millpond.lrSchedule: constant, with no warm-up")
        for key in ("warmup_ratio", "warmup_steps"):
            t.mark(key, "not_needed", "transformers' constant schedule ignores it.")
        return
    if schedule in _SCHEDULES:
        t.put("lr_schedule", _SCHEDULES[schedule], names)
    else:
        nearest = "cosine" if "cosine" in schedule else "linear"
        t.put("lr_schedule", nearest, names, f"Millpond has no {schedule} schedule.")

    warmup, steps = t.get("warmup_steps", float), t.value("max_steps")
    ratio = t.get("warmup_ratio", float)
    if warmup is None or (not warmup and ratio):
        t.mark("warmup_steps", "not_needed", "warmup_ratio takes its place.")
        t.copy("warmup_ratio", "warmup_ratio", defaults.warmup_ratio)
        return
    t.mark("warmup_ratio", "not_needed", "warmup_steps overrides it.")
    if warmup < 1:  # which is a share
        t.put("warmup_ratio", warmup, "warmup_steps")
    elif steps:  # rounded down, since Millpond rounds the steps up
        t.put("warmup_ratio", min(math.floor(1e9 * warmup / steps) / 1e9, 1.0), "warmup_steps")
    else:
        caveat = f"Warm-up is a share of the steps here. Set it to {warmup:g} over the run's steps."
        t.put("warmup_ratio", 0.03, "warmup_steps", caveat)


def _optimizer(t: Translation) -> None:
    name = t.get(names := "optim | optimizer", str) or ""
    if "adamw" not in name or "schedule_free" in name:
        t.mark(names, "no_equivalent", "The optimizer is AdamW, so check the learning rate.")
    elif name.endswith(("8bit", "4bit", "fp8")):
        t.mark(names, "approximated", "The optimizer is AdamW, with its state in fp32.")
    else:
        t.mark(names, "not_needed", "The optimizer is AdamW.")


def _precision(t: Translation) -> None:
    is_on = {
        key: t.config.get(key) == "auto" or t.get(key, bool) for key in ("bf16", "fp16", "float32")
    }
    for key in is_on:
        t.mark(key, "not_needed", "Millpond takes bf16 where the device has it, or else fp32.")
    if is_on["fp16"]:
        t.mark("fp16", "approximated", "Millpond has no fp16. It takes bf16, or else fp32.")
    elif is_on["float32"] or is_on["bf16"] is False:
        t.put("precision", "fp32", "float32 | bf16")


def _evaluation(t: Translation, defaults: Defaults) -> None:
    strategy = t.config.get(t.key(_EVAL_STRATEGY)) or defaults.eval_strategy
    t.mark(_EVAL_STRATEGY, "not_needed", "Millpond always validates, by eval_steps if it can.")
    if strategy == "steps":
        _every(t, "eval_every", "eval_steps")
    else:
        t.mark("eval_steps", "not_needed", "It applies only with `eval_strategy: steps`.")
    if t.get("evals_per_epoch", int) == 1:
        t.mark("evals_per_epoch", "not_needed", "Millpond validates about that often.")
    else:
        detail = "Millpond chooses when to validate, unless you set millpond.evalEvery in steps."
        t.mark("evals_per_epoch", "approximated", detail)
    if t.config.get("save_strategy") in (None, "steps"):
        _every(t, "checkpoint_every", "save_steps")

    _best_checkpoint(t)


def _best_checkpoint(t: Translation) -> None:
    names = "early_stopping_patience | early_stopping_steps"
    if patience := t.get(names, int):
        caveat = (
            "It counts validations, and Millpond may validate more often than the config did, and "
            "so stop sooner. Set millpond.evalEvery to the steps between two."
        )
        t.put("early_stopping", patience, names, caveat * (not t.value("eval_every")))
    else:
        t.mark(names, "not_needed", "It is off.")
    if wants_best := t.get(key := "load_best_model_at_end", bool):
        t.put("publish", "best", key)
    elif patience and wants_best is False:  # since early stopping would publish the best
        t.put("publish", "last", key)
    if t.get("metric_for_best_model", str) in (None, "loss", "eval_loss"):
        for key in ("metric_for_best_model", "greater_is_better"):
            t.mark(key, "not_needed", "The best checkpoint has the lowest validation loss.")


def _every(t: Translation, setting: str, key: str) -> None:
    """Translates an interval, which below 1 is a share of the steps."""
    if (interval := t.get(key, float) or 0) >= 1:
        t.put(setting, int(interval), key)
    elif interval > 0 and (steps := t.value("max_steps")):
        t.put(setting, math.ceil(interval * steps), key)
    else:
        t.mark(key, "no_equivalent", "Millpond takes a number of steps, and not a share of them.")
