"""A run's training in plain PyTorch, with the loss that TRL's own trainer gives each step."""

import os
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from millpond_platform.packing.forest import CHOSEN
from millpond_platform.packing.seeds import derived_seed
from millpond_platform.planning.order import rows_of
from support.oracle import mean_loss

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report usage when they are built

_ARGUMENTS = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
_TEXT = {"prompt": ["a", "b"], "chosen": [" c", " d"], "rejected": [" e", " f"]}


class TrlRun(NamedTuple):
    model: torch.nn.Module
    losses: list[float]
    norms: list[float]
    metrics: dict[str, list[float]]


def train_with_trl(folder, scratch, parent=None, replies=()):
    """For GRPO, `replies` has the token ids of each step's replies."""
    plan = folder.run().plan
    model = first_model(plan, parent)
    if plan.samples:
        return _train_by_grpo(folder, model, str(scratch), replies)
    loss_of, trainer = _LOSSES[plan.method](plan, model, str(scratch))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    epsilon = plan.optimizer_options.adam_epsilon
    optimizer = torch.optim.AdamW(weights, weight_decay=0, eps=epsilon)
    tokens, losses, norms = folder.train_tokens(plan), [], []
    model.eval()
    for step in range(1, plan.schedule.steps + 1):
        loss = loss_of([tokens.examples_of([row]) for row in rows_of(plan.schedule, step)])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights, 1.0).item())
        optimizer.param_groups[0]["lr"] = plan.schedule.learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
    return TrlRun(model, losses, norms, trainer._metrics["eval"] if trainer else {})


def _train_by_grpo(folder, model, scratch, replies):
    plan, options = folder.run().plan, folder.run().plan.method_options
    (low, high), kind = options.ratio_bounds("grpo"), options.grpo_loss
    trainer = _trainer(
        "GRPO",
        plan,
        model,
        scratch,
        _TEXT,
        {"reward_funcs": lambda completions, **_: [0.0] * len(completions)},
        loss_type="grpo" if kind == "gspo" else kind,
        importance_sampling_level="sequence" if kind == "gspo" else "token",
        epsilon=1 - low,
        epsilon_high=5.0 if kind == "cispo" else high - 1,
        temperature=options.temperature,
        max_completion_length=options.max_new_tokens,
        use_bias_correction_kl=False,
    )
    trainer.beta, trainer.current_gradient_accumulation_steps = options.kl, 1
    first, tokens, losses, norms = deepcopy(model.eval()), folder.train_tokens(plan), [], []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0, eps=plan.optimizer_options.adam_epsilon)
    for step in range(1, plan.schedule.steps + 1):
        ids, scored = iter(replies[step - 1]), []
        for group in folder.rollouts().of_step(step).groups:
            prompt, rewards = tokens.examples_of([group.row])[0].tokens.tolist(), group.rewards
            scale = 1 if kind == "dr_grpo" else np.std(rewards) + 1e-8
            for reply, own in zip(group.replies, ids, strict=False):
                if reply.reward is not None:
                    advantage = (reply.reward - np.mean(rewards)) / scale
                    scored.append((prompt, own, advantage, len(set(rewards)) > 1))
        outcomes = []
        if any(has_signal for *_, has_signal in scored):
            inputs = _grpo_inputs(trainer, model, first, scored)
            optimizer.param_groups[0]["lr"] = plan.schedule.learning_rate(step)
            for _ in range(options.iterations):
                (loss := trainer._compute_loss(model, inputs)).backward()
                outcomes.append([loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()])
                optimizer.step()
                optimizer.zero_grad()
        loss, norm = np.mean(outcomes or [[0, 0]], 0)
        losses.append(loss)
        norms.append(norm)
    return TrlRun(model, losses, norms, {})


def _grpo_inputs(trainer, model, first, scored):
    """A group without a signal counts in the divisor, and has neither an advantage nor a KL."""
    prompts, replies, advantages, have_signal = zip(*scored, strict=True)
    inputs = {}
    for name, rows, side in [("prompt", prompts, "left"), ("completion", replies, "right")]:
        padded = partial(pad_sequence, batch_first=True, padding_side=side)
        inputs[f"{name}_ids"] = padded([*map(torch.tensor, rows)])
        inputs[f"{name}_mask"] = padded([torch.ones(len(row), dtype=torch.long) for row in rows])
    ids, mask = (
        torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1)
        for part in ("ids", "mask")
    )
    total, width = inputs["completion_mask"].sum(), inputs["completion_ids"].shape[1]
    with torch.no_grad():
        old, reference = (
            trainer._get_per_token_logps_and_entropies(one, ids, mask, width)[0]
            for one in (model, first)
        )
    has_signal = torch.tensor(have_signal)
    return inputs | {
        "advantages": torch.tensor(advantages).float() * has_signal,
        "old_per_token_logps": old,
        "ref_per_token_logps": reference,
        "num_items_in_batch": total,
        "tool_mask": has_signal[:, None].expand(-1, width).long(),
    }


def first_model(plan, parent):
    options = {"num_labels": 1, "pad_token_id": 511} if plan.heads else {}
    kind = AutoModelForSequenceClassification if plan.heads else AutoModelForCausalLM
    model = kind.from_pretrained(plan.base_model.id, dtype=torch.float32, **options)
    if plan.heads:
        torch.nn.init.zeros_(model.score.weight)
    if parent:
        model = PeftModel.from_pretrained(model, f"{parent}/adapter").merge_and_unload()
        model.requires_grad_(True)
        vars(model).pop("peft_config", None)
    if plan.is_full:
        return model
    torch.manual_seed(derived_seed("adapter", plan.optimizer.seed))
    lora = plan.lora
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.target_modules)
    config.task_type = "SEQ_CLS" if plan.heads else "CAUSAL_LM"
    return get_peft_model(model, config)


def _trainer(name, plan, model, scratch, text, arguments=(), **settings):
    import trl

    config = getattr(trl, f"{name}Config")(output_dir=scratch, **_ARGUMENTS | settings)
    tokenizer = AutoTokenizer.from_pretrained(plan.base_model.id)
    if plan.heads:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # which no chat here ends with
    reference = {"ref_model": deepcopy(model)} if plan.is_full and plan.has_reference else {}
    return getattr(trl, f"{name}Trainer")(
        model,
        args=config,
        train_dataset=Dataset.from_dict(text),
        processing_class=tokenizer,
        **reference | dict(arguments),
    )


def _parts(example):
    start = int(example.trained.argmax())
    return example.tokens[:start].tolist(), example.tokens[start:].tolist()


def _loss(trainer, model, rows):
    return trainer.compute_loss(model, trainer.data_collator(rows))


def _dpo(plan, model, scratch):
    options = plan.method_options
    kinds = {options.dpo_loss: 1.0} | ({"sft": options.sft_weight} if options.sft_weight else {})
    settings = {"loss_type": list(kinds), "loss_weights": list(kinds.values())}
    trainer = _trainer("DPO", plan, model, scratch, _TEXT, beta=options.beta, **settings)

    def loss_of(rows):
        pairs = [
            {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
            for (prompt, chosen), (_, rejected) in (map(_parts, row) for row in rows)
        ]
        loss = _loss(trainer, model, pairs)
        if not (smoothing := options.label_smoothing):
            return loss
        # TRL's sigmoid loss ignores the smoothing, which mixes in the loss of the swapped pair.
        swapped = [
            pair | {"chosen_ids": pair["rejected_ids"], "rejected_ids": pair["chosen_ids"]}
            for pair in pairs
        ]
        return (1 - smoothing) * loss + smoothing * _loss(trainer, model, swapped)

    return loss_of, trainer


def _kto(plan, model, scratch):
    text = {"prompt": _TEXT["prompt"], "completion": _TEXT["chosen"], "label": [True, False]}
    names = {"beta", "desirable_weight", "undesirable_weight"}
    settings = {name: getattr(plan.method_options, name) for name in names}
    trainer = _trainer("KTO", plan, model, scratch, text, **settings)

    def loss_of(rows):
        replies = [
            dict(zip(["prompt_ids", "completion_ids"], _parts(own), strict=True))
            | {"KL_completion_ids": _parts(mismatched)[1], "label": own.label == CHOSEN}
            for own, mismatched in rows
        ]
        return _loss(trainer, model, replies)

    return loss_of, trainer


def _reward_model(plan, model, scratch):
    centring = plan.method_options.center_rewards or None
    trainer = _trainer("Reward", plan, model, scratch, _TEXT, center_rewards_coefficient=centring)

    def loss_of(rows):
        pairs = [
            {"chosen_ids": chosen.inputs.tolist(), "rejected_ids": rejected.inputs.tolist()}
            for chosen, rejected in rows
        ]
        return _loss(trainer, model, pairs)

    return loss_of, trainer


def _sft(plan, model, scratch):
    return lambda rows: mean_loss(model, [example for row in rows for example in row]), None


_LOSSES = {"sft": _sft, "dpo": _dpo, "kto": _kto, "reward_model": _reward_model}
