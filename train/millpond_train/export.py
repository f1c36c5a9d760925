"""Writes the adapter as a folder that stock PEFT loads, with all that prompting it needs."""

import copy
import json
from pathlib import Path
from typing import Any

from millpond_platform.contracts.canonical import sha256
from millpond_platform.runs.lineage import PLAN_FILE, WEIGHTS_FILE
from millpond_platform.runs.model import ModelFiles
from millpond_platform.runs.plan import Plan
from millpond_train.step.lora import ADAPTER
from millpond_train.step.model import StepModel


def write_adapter(
    folder: Path,
    weights: bytes,
    *,
    model: StepModel,
    files: ModelFiles,
    tokenizer: Any,
    plan: Plan,
    facts: dict[str, str],
) -> str:
    """Returns the hash of the weights file. `facts` are further rows for the model card."""
    config: Any = copy.copy(model.adapted.peft_config[ADAPTER])
    config.base_model_name_or_path, config.revision = files.id, files.commit
    config.inference_mode, lora = True, plan.published
    config.r, config.lora_alpha = lora.rank, lora.alpha
    config.target_modules = set(lora.target_modules)
    config.save_pretrained(str(folder))
    tokenizer.save_pretrained(folder)

    generation = model.base.generation_config.to_diff_dict()
    generation["eos_token_id"] = list(plan.stop_token_ids)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    (folder / PLAN_FILE).write_bytes(plan.to_json())
    (folder / "README.md").write_text(_model_card(plan, files, facts), encoding="utf-8")
    (folder / WEIGHTS_FILE).write_bytes(weights)
    return sha256(weights)


def _model_card(plan: Plan, files: ModelFiles, facts: dict[str, str]) -> str:
    lora, parent = plan.published, plan.parent
    rows = {
        "Base model": f"`{files.id}` at `{plan.base_model.revision}`",
        "LoRA": f"rank {lora.rank}, alpha {lora.alpha:g}, dropout {lora.dropout:g}",
        "Target modules": ", ".join(lora.target_modules),
        "Training data": f"{plan.train.rows:,} rows, tokens hashing to `{plan.train.sha256}`",
        "Learning rate": f"{plan.optimizer.learning_rate:g}",
        **({"Parent": f"rank {parent.rank}, by `{parent.mode}`"} if parent else {}),
        **facts,
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items())
    # The Hub refuses a card whose base_model is a path.
    base_model = f"base_model: {json.dumps(files.id)}\n" if files.commit else ""
    return f"""---
{base_model}library_name: peft
pipeline_tag: text-generation
tags: [lora, sft, millpond]
---

# LoRA adapter

Trained with Millpond. `millpond_plan.json` holds every setting that defines it.

| | |
|---|---|
{table}

```python
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

folder = "path/to/adapter"
model = AutoPeftModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
{_prompt_example(plan)}
config = GenerationConfig.from_pretrained(folder, max_new_tokens=256)
print(tokenizer.decode(model.generate(**prompt, generation_config=config)[0]))
```
"""


def _prompt_example(plan: Plan) -> str:
    if plan.base_model.chat_template_hash == sha256(b""):
        return 'prompt = tokenizer("Once upon a time", return_tensors="pt")'
    variables = f", **{plan.template_kwargs!r}" if plan.template_kwargs else ""
    return (
        'chat = [{"role": "user", "content": "Hello"}]\n'
        "prompt = tokenizer.apply_chat_template(\n"
        f'    chat, add_generation_prompt=True, return_tensors="pt"{variables}\n'
        ")"
    )
