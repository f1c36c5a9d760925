"""Translates the settings of TRL's DPO and GRPO, which Axolotl passes on to it."""

from pathlib import Path
from typing import get_args

from millpond.importing.translation import Status, Translation
from millpond_platform.spec.methods import DpoLoss

_GRPO_LOSSES = ("grpo", "dapo", "dr_grpo", "cispo")
_GROUP_SIZE, _REPLY_TOKENS, _CLIP = 8, 512, 0.2  # TRL's defaults
_PROMPT_TOKENS, _MAX_LENGTH = 8_192, 32_768


def translate_dpo_loss(t: Translation, names: str, weights: str) -> None:
    """Translates one loss, or a list of one and `sft`."""
    losses = t.names(names) or ["sigmoid"]
    weight_of = dict(zip(losses, _weights(t, weights, len(losses)), strict=True))
    sft_weight = weight_of.pop("sft", 0)
    if len(weight_of) != 1 or (loss := next(iter(weight_of))) not in get_args(DpoLoss):
        detail = f"The loss is sigmoid. Millpond also has {', '.join(get_args(DpoLoss)[1:])}."
        return t.mark(names, "no_equivalent", detail)
    t.put("dpo_loss", loss, names)
    if sft_weight and weight_of[loss]:  # Adam is not moved by the scale of the whole loss
        t.put("sft_weight", sft_weight / weight_of[loss], f"{weights} | {names}")
    else:
        t.mark(weights, "not_needed", "There is only one loss.")
    t.copy("sft_weight", "rpo_alpha")


def translate_grpo(t: Translation, within: str, prompt_tokens: int | None = None) -> None:
    """Translates the keys that start with `within`. It comes after the batch size."""
    group = t.copy("group_size", f"{within}num_generations", _GROUP_SIZE)
    reply_key = f"{within}max_completion_length"
    translate_lengths(t, reply_key, _REPLY_TOKENS, "sequence_len", prompt_tokens)
    t.copy("kl", f"{within}beta | rl_beta")
    t.copy("temperature", f"{within}temperature")
    t.copy("top_p", f"{within}top_p")
    t.copy("iterations", f"{within}num_iterations")
    t.copy("template_kwargs", f"{within}chat_template_kwargs")
    prompts_in_a_step(t, max(group, 1))
    _loss(t, within)
    translate_rewards(t, within)


def translate_lengths(
    t: Translation, reply_key: str, usual: int, prompt_key: str, prompt_tokens: int | None
) -> None:
    """There a prompt and its reply each have a limit. Here the max length is for both."""
    reply = t.copy("max_new_tokens", reply_key, usual)
    length = min((prompt_tokens or _PROMPT_TOKENS) + reply, _MAX_LENGTH)
    t.put("max_length", length, f"{prompt_key} | {reply_key}")
    t.copy("max_new_tokens", reply_key)  # whose verdict this is


def prompts_in_a_step(t: Translation, group: int) -> None:
    """TRL's batch counts replies, and Millpond's counts prompts."""
    replies = t.value("batch_size") * (t.value("grad_accum") or 1)
    t.settings.pop("optimizer.gradientAccumulationSteps", None)
    prompts = max(replies // group, 1)
    t.put("batch_size", prompts, names := "per_device_train_batch_size | micro_batch_size")
    detail = f"optimizer.batchSize: {prompts}, the prompts for {replies} replies in a step"
    for key in (names, "gradient_accumulation_steps", "batch_size"):
        t.mark(key, "approximated" if replies % group else "translated", detail)


def _loss(t: Translation, within: str) -> None:
    kind, level = f"{within}loss_type", f"{within}importance_sampling_level"
    if (loss := t.get(kind, str) or "dapo") in _GRPO_LOSSES:
        t.put("grpo_loss", loss, kind)
    elif loss == "bnpo":
        t.put("grpo_loss", loss := "dapo", kind, "It averages over the step, not a micro-batch.")
    else:
        t.mark(kind, "no_equivalent", f"Millpond has no {loss}. The loss is dapo.")
        loss = "dapo"
    if t.get(level, str) == "sequence":
        caveat = "" if loss == "grpo" else "It averages over each reply, and then the replies."
        t.put("grpo_loss", loss := "gspo", level, caveat)
        t.mark(kind, "not_needed", f"{level} chooses the loss.")
    else:
        t.mark(level, "not_needed", "Each token has its own ratio.")

    scale = str(t.config.get(key := f"{within}scale_rewards", "group")).lower()
    if scale in (("none", "false") if loss == "dr_grpo" else ("group", "true")):
        t.mark(key, "not_needed", "The loss scales its advantages in that way.")
    else:
        detail = "dr_grpo does not scale advantages, and the other losses scale them by group."
        t.mark(key, "no_equivalent", detail)
        t.notes += [detail] * (key not in t.config)

    low, high = f"{within}epsilon", f"{within}epsilon_high"
    down = t.get(low, float) or _CLIP
    up = t.get(high, float) or down
    if (t.value("iterations") or 1) == 1:
        for key in (low, high):
            t.mark(key, "not_needed", "With one iteration, nothing is clipped.")
    elif (loss, down, up) in (("dapo", 0.2, 0.28), ("gspo", 3e-4, 4e-4)):
        for key in (low, high):
            t.mark(key, "not_needed", f"It is {loss}'s own bound.")
    elif loss != "cispo":
        t.put("clip_range", down, low)
        status: Status = "not_needed" if up == down else "no_equivalent"
        t.mark(high, status, "millpond.clipRange sets both bounds.")


def translate_rewards(t: Translation, within: str) -> None:
    """Names each function by its file, which the trainers import from the working directory."""
    functions = t.names(key := f"{within}reward_funcs")
    models = t.names("reward_model_name_or_path")  # which TRL weighs first
    weights = _weights(t, f"{within}reward_weights", len(models) + len(functions))[len(models) :]
    t.mark(f"{within}reward_weights", "translated", "=WEIGHT after each --reward")
    lacking = []
    for name, weight in zip(functions, weights, strict=True):
        module, _, function = name.rpartition(".")
        if all(map(str.isidentifier, name.split("."))) and module:
            file = Path(*module.split("."))
            file = file / "__init__.py" if file.is_dir() else file.with_suffix(".py")
            t.notes += [f"{file} is not here. Correct its --reward."] * (not file.exists())
        else:
            lacking.append(name)
            file, function = Path("FILE.py"), name if name.isidentifier() else "FUNCTION"
        t.add_flag("--reward", f"{file}:{function}" + f"={weight:g}" * (weight != 1), key)
    if lacking:
        detail = f"Millpond has no {', '.join(lacking)}. Define each in a file, for FILE.py."
        t.mark(key, "no_equivalent", detail)
    if not functions:
        t.flags += ["--reward", "FILE.py:FUNCTION"]
        t.notes.append("The config names no reward function. Name yours in the command's --reward.")


def _weights(t: Translation, key: str, count: int) -> list[float]:
    try:
        weights = [float(one) for one in t.names(key)] or [1.0] * count
    except ValueError:
        weights = []
    if len(weights) != count:
        raise t.fault(key, f"a list of {count} numbers")
    return weights
