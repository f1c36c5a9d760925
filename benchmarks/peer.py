"""A tuned peer in a process of its own: the best micro-batch, no checkpointing, the best precision.

    python benchmarks/peer.py peft|trl JOB.json RESULT.json

It gets Millpond's own examples, order, first weights and learning rates, so the losses must agree.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from arbitrary_reward import arbitrary

Job = dict[str, Any]
Steps = list[dict[str, float]]

_TRAINERS = {
    "sft": "SFT",
    "dpo": "DPO",
    "reward_model": "Reward",
    "grpo": "GRPO",
    "opd": "Distillation",
}


def load(job: Job) -> Any:
    sys.modules["bitsandbytes"] = None  # or PEFT imports it, and it fetches a kernel from the Hub
    # A model that is trained whole needs fp32 weights, and gets bf16 products by autocast.
    dtype = torch.bfloat16 if job["precision"] == "bf16" and job["lora"] else torch.float32
    if is_scorer := job["method"] == "reward_model":
        model = AutoModelForSequenceClassification.from_pretrained(
            job["model"], dtype=dtype, num_labels=1
        )
        torch.nn.init.zeros_(model.score.weight)
    else:
        model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    if job["lora"]:
        torch.manual_seed(job["seed"])
        task = "SEQ_CLS" if is_scorer else "CAUSAL_LM"
        model = get_peft_model(model, LoraConfig(task_type=task, **job["lora"]))
    return model.to(job["device"])


def optimizer(model: Any, job: Job) -> tuple[torch.optim.AdamW, torch.optim.lr_scheduler.LambdaLR]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adam = torch.optim.AdamW(trained, lr=1.0, weight_decay=0, fused=True)
    return adam, torch.optim.lr_scheduler.LambdaLR(adam, [*job["rates"], 0.0].__getitem__)


def train_with_peft(job: Job) -> Steps:
    model = load(job)
    adam, schedule = optimizer(model, job)
    steps = []
    for examples in job["steps"]:
        began = time.perf_counter()
        trained = sum(label != -100 for example in examples for label in example["labels"])
        total = torch.zeros((), device=job["device"])
        for example in examples:
            batch = {key: torch.tensor([ids], device=job["device"]) for key, ids in example.items()}
            loss = model(**batch, use_cache=False, num_items_in_batch=trained).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(adam.param_groups[0]["params"], 1.0)
        adam.step()
        schedule.step()
        adam.zero_grad()
        loss = total.item()
        steps.append(
            {"loss": loss, "seconds": time.perf_counter() - began, "ended_at": time.time()}
        )
    return steps


def train_with_trl(job: Job) -> Steps:
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    steps: Steps = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                steps.append({"loss": logs["loss"], "seconds": time.perf_counter() - self.began})
                steps[-1]["replyTokens"] = logs.get("completions/mean_length", 0)

    name = _TRAINERS[job["method"]]
    settings, arguments, rows = {"max_length": None}, {}, len(job["steps"][0])
    settings["train_sampling_strategy"] = "sequential"
    if name == "GRPO":
        arguments, rows = {"reward_funcs": arbitrary}, rows * job["group_size"]
        settings = {
            "num_generations": job["group_size"],
            "max_completion_length": job["max_new_tokens"],
            "shuffle_dataset": False,
            "use_transformers_continuous_batching": bool(job["batching"]),
            "transformers_continuous_batching_config": job["batching"],
        }
    if name == "Distillation":
        dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
        teacher = AutoModelForCausalLM.from_pretrained(job["teacher"], dtype=dtype)
        arguments = {"teacher_model": teacher.to(job["device"])}
        settings = {"max_completion_length": job["max_new_tokens"], "shuffle_dataset": False}

    class Trainer(getattr(trl, f"{name}Trainer")):
        def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
            return dataset  # it is tokenised already

    model = load(job)
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{name}Config")(
            output_dir=folder,
            per_device_train_batch_size=job["micro_batch"],
            gradient_accumulation_steps=rows // job["micro_batch"],
            max_steps=len(job["steps"]),
            gradient_checkpointing=False,
            bf16=job["precision"] == "bf16",
            use_cpu=job["device"] == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **settings,
        )
        Trainer(
            model,
            args=config,
            train_dataset=Dataset.from_list([example for step in job["steps"] for example in step]),
            optimizers=optimizer(model, job),
            callbacks=[Timer()],
            **arguments,
        ).train()
    return steps


if __name__ == "__main__":
    name, job_file, result_file = sys.argv[1:]
    job = json.loads(Path(job_file).read_text())
    torch.set_num_threads(job["threads"])
    steps = {"peft": train_with_peft, "trl": train_with_trl}[name](job)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if job["device"] == "cuda":
        peak = torch.cuda.max_memory_reserved()
    Path(result_file).write_text(json.dumps({"steps": steps, "peak_bytes": peak}))
