"""Describes how a model was tuned: a record for programs, and a model card for people."""

import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.common.text import counted
from millpond_platform.results.adapter import PLAN_FILE
from millpond_platform.results.result import TABLE_HEADER, Findings
from millpond_platform.results.sources import MAX_SOURCES_SHOWN, describe_source
from millpond_platform.runs import card_code
from millpond_platform.spec.graders import GRADER_KINDS, GraderSummary
from millpond_platform.spec.methods import DISTILLING, METHODS
from millpond_platform.spec.plan import Plan, TokenCounts
from millpond_platform.spec.teacher import Teacher

RECORD_FILE, CARD_FILE = "millpond_record.json", "README.md"
_TOKENS_SHOWN = 20
_NOT_SCORED = "It was not scored on held-out rows.\n"
_SCORING = """
It scores a whole chat, and cannot write one. A higher score is better, and only the difference
between two replies to one prompt has a meaning. Pad with this folder's tokenizer, as below.
"""
_ON_WHOLE_WEIGHTS = """
It was trained on the base model in 4 bits, and this code loads the base model whole, so its outputs
differ a little from the run's. `millpond export --merged` gives a model with the run's own.
"""
_ON_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)@", re.ASCII)
_PACKAGES = ("millpond", "torch", "transformers", "peft", "deepspeed", "ray")


class AdapterRecord(Document):
    format: Literal["millpond.record.v1"] = "millpond.record.v1"
    adapter_sha256: str  # of the weights file, or of a whole model's files together
    # A whole model's weights files, with their hashes.
    files: Annotated[dict[str, str], UNLESS_USED] = Field(default_factory=dict)
    precision: str
    versions: dict[str, str]
    answer_regex: str | None
    findings: Findings


def installed_versions() -> dict[str, str]:
    return {name: version(name) for name in _PACKAGES}


def model_card(
    plan: Plan, record: AdapterRecord | None, folder: Path, base: Path, *, is_merged: bool
) -> str:
    """Returns the card for `folder`. `base` is the folder of the base model's config."""
    if plan.heads:
        title = "Fully tuned reward model" if plan.is_full else "Reward model, as a LoRA adapter"
        merged = "Reward model with a merged LoRA adapter"
    else:
        title = "Fully tuned model" if plan.is_full else "LoRA adapter"
        merged = "Model with a merged LoRA adapter"
    title = merged if is_merged and not plan.is_full else title
    code = card_code.scoring if plan.heads else card_code.generating
    usage = _SCORING if plan.heads else ""
    if plan.quantize and not is_merged:
        usage += _ON_WHOLE_WEIGHTS
    return f"""{_description(plan, record, title, "transformers" if is_merged else "peft")}{usage}
```python
{code(plan, folder, base, is_whole=is_merged)}
```
"""


def gguf_card(plan: Plan, record: AdapterRecord | None, commands: list[str]) -> str:
    """Returns the card for a GGUF, with the commands that serve it from its folder."""
    lines = "\n".join(commands)
    title = "GGUF of a fully tuned model" if plan.is_full else "GGUF with a merged LoRA adapter"
    return f"""{_description(plan, record, title, "gguf")}
It takes text only. Any scores are from before its weights were converted.

```sh
{lines}
```
"""


def _description(plan: Plan, record: AdapterRecord | None, title: str, library: str) -> str:
    # The Hub refuses a card whose base_model is a path.
    base_model = f"base_model: {json.dumps(plan.base_model.id)}\n" if plan.is_on_hub else ""
    scores = record.findings.table() if record else []
    how = "full-fine-tuning" if plan.is_full else "lora"
    return f"""---
{base_model}{_datasets(plan)}library_name: {library}
pipeline_tag: {"text-classification" if plan.heads else "text-generation"}
tags: [{how}, {plan.method.replace("_", "-")}, millpond]
---

# {title}

Trained with Millpond. `{PLAN_FILE}` holds every setting that defines it.

{_table(["", ""], [[name, value] for name, value in _facts(plan, record).items()])}
{_table(TABLE_HEADER, scores) if scores else _NOT_SCORED}"""


def _method(plan: Plan) -> str:
    """Names the method, with the settings of its loss."""
    options = plan.method_options
    settings: dict[str, object] = {}
    if plan.method == "dpo":
        settings = {"beta": options.beta, "loss": options.dpo_loss}
        settings |= {"label smoothing": options.label_smoothing, "SFT weight": options.sft_weight}
    elif plan.method == "kto":
        settings = {"beta": options.beta, "desirable weight": options.desirable_weight}
        settings["undesirable weight"] = options.undesirable_weight
    elif plan.samples:
        settings = {"loss": plan.method == "grpo" and options.grpo_loss}
        settings["group size"] = options.group_size
        settings |= {"max new tokens": options.max_new_tokens, "temperature": options.temperature}
        settings |= {"top p": options.top_p != 1 and options.top_p, "KL weight": options.kl}
        settings["iterations"] = options.iterations != 1 and options.iterations
        settings["clip range"] = options.clip_range
        settings |= _of_ppo_or_distillation(plan)
    elif plan.heads:
        settings = {"center rewards": options.center_rewards, "tie weight": options.tie_weight}
        settings["bucket weight"] = options.bucket_weight
        settings["ranking weight"] = options.ranking_weight != 1 and options.ranking_weight
    shown = (
        f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in settings.items()
        if value
    )
    return ", ".join([METHODS[plan.method].title, *shown])


def _of_ppo_or_distillation(plan: Plan) -> dict[str, object]:
    """Returns the settings that GRPO lacks. Where 0 is a value like any other, it is text."""
    options = plan.method_options
    if plan.method == "ppo":
        return {
            "discount": f"{options.gamma:g}",
            "GAE lambda": f"{options.gae_lambda:g}",
            "value clip": options.value_clip,
            "value weight": f"{options.value_weight:g}",
            "value learning rate": options.value_lr,
            "minibatch size": options.minibatch_size,
        }
    if plan.method not in DISTILLING:
        return {}
    return {
        "divergence": f"{options.divergence:g} ({options.divergence_name})",
        "top k": options.top_k,
        "divergence cap": options.divergence_cap,
        "teacher rate": plan.teaches_itself and f"{options.teacher_rate:g}",
        "success reward": plan.is_graded and f"{options.success_reward:g}",
    }


def _teacher(teacher: Teacher) -> str:
    base = f"{_code(teacher.base_model.id)} at `{teacher.base_model.revision}`"
    return f"The adapter `{teacher.adapter.sha256}`, on {base}" if teacher.adapter else base


def _facts(plan: Plan, record: AdapterRecord | None) -> dict[str, str]:
    optimizer, parent = plan.optimizer, plan.parent
    schedule, adam = plan.schedule, plan.optimizer_options
    clipping = f"max gradient norm {adam.max_grad_norm:g}" if adam.max_grad_norm else "no clipping"
    facts = {
        "Base model": f"{_code(plan.base_model.id)} at `{plan.base_model.revision}`"
        + f", held in {plan.quantize}" * bool(plan.quantize),
        "Method": _method(plan),
        **({"Teacher": _teacher(plan.teacher)} if plan.teacher else {}),
        **({"Graders": ", ".join(map(_grader, plan.graded_by))} if plan.graded_by else {}),
        "Training data": _data(plan, plan.train),
        "Held-out data": _data(plan, plan.held_out),
        **_sources(plan),
        "Chat template": f"`{plan.base_model.chat_template_hash}`",
        "Stop tokens": ", ".join(map(str, plan.stop_token_ids)),
        **(
            {"Full tuning": "all of the text model's weights"}
            if plan.is_full
            else _adapter_facts(plan)
        ),
        "Recipe": f"learning rate {optimizer.learning_rate:g}, "
        f"batch size {optimizer.rows_per_step:,}, max length {plan.dataset.max_sequence_length:,}, "
        f"seed {optimizer.seed}",
        "Schedule": f"{adam.lr_schedule}, warm-up ratio {adam.warmup_ratio:g}",
        "Optimizer": f"AdamW, betas {adam.adam_beta1:g} and {adam.adam_beta2:g}, epsilon "
        f"{adam.adam_epsilon:g}, weight decay {adam.weight_decay:g}, {clipping}",
    }
    if tokens := plan.added_tokens:
        shown = [_code(one.content) for one in tokens[:_TOKENS_SHOWN]]
        more = [f"and {len(tokens) - len(shown):,} more"] * (len(tokens) > len(shown))
        facts["Added tokens"] = ", ".join(shown + more)
    if plan.vocabulary and not plan.is_full:
        facts["Also trained"] = plan.vocabulary.trained_parts
    if parent:
        how = "added to the weights" if plan.is_full else f"by `{parent.mode}`"
        head = "the base model's own reward head"
        facts["Parent"] = f"rank {parent.rank}, {how}" if parent.rank else head
    if plan.frozen_ranks.linear:  # "LoRA" describes the joined adapter
        own = f"rank {plan.own_lora.rank}, alpha {plan.own_lora.alpha:g}"
        facts["Trained LoRA"] = own + ", rsLoRA" * plan.rslora
    if record:
        step = record.findings.published_step or 0
        facts["Step"] = f"{step:,} of {schedule.steps:,}, in {record.precision}"
        facts["Epochs trained"] = f"{schedule.epochs_at(step):.3g}"
        facts["Weights" if plan.is_full else "Adapter weights"] = f"`{record.adapter_sha256}`"
        facts["Versions"] = ", ".join(f"{name} {at}" for name, at in record.versions.items())
    if record and record.answer_regex:
        facts["Answers picked by"] = _code(record.answer_regex)
    return facts


def _datasets(plan: Plan) -> str:
    """Returns the line by which the Hub links the model to the datasets that it was trained on."""
    found = (_ON_HUB.match(one.name) for one in plan.sources if one.trained_rows)
    names = list(dict.fromkeys(one[1] for one in found if one))
    return f"datasets: {json.dumps(names)}\n" if names else ""


def _sources(plan: Plan) -> dict[str, str]:
    return {
        f"Source {number}": f"{_code(one.name)}: {describe_source(one, plan.method)}"
        for number, one in enumerate(plan.sources[:MAX_SOURCES_SHOWN], 1)
    } | ({"More sources": f"in `{PLAN_FILE}`"} if plan.sources[MAX_SOURCES_SHOWN:] else {})


def _grader(grader: GraderSummary) -> str:
    weight = f", weight {grader.weight:g}" if grader.weight != 1 else ""
    return f"{_code(grader.name)} ({GRADER_KINDS[grader.kind]}{weight})"


def _adapter_facts(plan: Plan) -> dict[str, str]:
    lora = plan.published
    return {
        "LoRA": f"rank {lora.rank}, alpha {lora.alpha:g}, dropout {lora.dropout:g}"
        + ", rsLoRA" * plan.publishes_rslora,
        "Target modules": ", ".join(map(_code, lora.target_modules)),
    }


def _data(plan: Plan, counts: TokenCounts) -> str:
    are_pairs = plan.heads and counts.examples == 2 * counts.rows
    rows = counted(counts.rows, "pair" if are_pairs else METHODS[plan.method].row)
    return f"{rows}, tokens hashing to `{counts.sha256}`"


def _code(text: str) -> str:
    """Escapes a user's text for a table's cell, so that it is neither Markdown nor HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    cell = " ".join(text.splitlines()).replace("|", "\\|")
    return f"{fence}{space}{cell}{space}{fence}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
