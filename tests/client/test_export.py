"""Folders to ship, from adapters that were really trained."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from millpond_train.step.model import load_base
from support.models import save_model
from support.rows import user
from support.runs import make_run, train_all
from support.tokenizers import template_file

TOKENS = torch.arange(3, 43)[None]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model, sums):
    root = tmp_path_factory.mktemp("to-export")
    tied = save_model(root / "tied", "qwen2", "qwen3")
    AutoModelForCausalLM.from_pretrained(tied, dtype=torch.bfloat16).save_pretrained(tied)
    gemma = save_model(root / "gemma", "gpt2", "gemma")
    options = {
        "tied bf16": (tied, {"rank": 12}),
        "own template": (gemma, {"template": template_file("gemma3")}),
        "head": (tiny_model, {"target_modules": ["lm_head", "q_proj"]}),
        "nf4": (save_model(root / "wide", hidden_size=64), {"quantize": "nf4"}),
    }
    made = {
        name: make_run(root / name / "run", model, sums, epochs=1, lr=0.02, **more)
        for name, (model, more) in options.items()
    }
    train_all(made.values())
    return made


@pytest.fixture
def export(millpond, tmp_path):
    def call(source, *flags, out="out"):
        status, printed, _ = millpond("export", source, "--out", tmp_path / out, *flags, "--json")
        return status, json.loads(printed)

    return call


@pytest.mark.parametrize("name", ["tied bf16", "own template", "head", "nf4"])
@torch.no_grad()
def test_merged_logits_match_the_adapters(name, runs, export):
    folder, plan = runs[name], runs[name].run().plan
    status, said = export(folder, "--merged")
    assert status == 0
    nf4_on = torch.device("cpu") if plan.quantize else None
    base, _ = load_base(Path(plan.base_model.id), torch.float32, nf4_on=nf4_on)
    untuned = base(TOKENS).logits
    wanted = PeftModel.from_pretrained(base, f"{folder}/adapter")(TOKENS).logits
    merged = AutoModelForCausalLM.from_pretrained(said["path"])
    assert (wanted - untuned).abs().max() > 0.1
    torch.testing.assert_close(merged(TOKENS).logits, wanted, atol=1e-4, rtol=1e-4)
    assert not list(Path(said["path"]).glob("adapter*"))
    assert merged.generation_config.eos_token_id == list(plan.stop_token_ids)


def test_a_merged_folder_alone_prompts_as_in_training_and_can_be_halved(runs, export):
    folder = runs["own template"]
    out = Path(export(folder, "--merged", "--precision", "bf16")[1]["path"])
    prompts = (
        AutoTokenizer.from_pretrained(one).apply_chat_template([user("Hi")])
        for one in (out, f"{folder}/adapter")
    )
    assert next(prompts) == next(prompts)
    assert (out / "chat_template.jinja").read_text() == template_file("gemma3").read_text()
    assert {one.dtype for one in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
    card, result = (out / "README.md").read_text(), folder.result()
    assert "AutoModelForCausalLM.from_pretrained" in card
    assert f"| Loss | {result.baseline_loss:.4f} | {result.final_loss:.4f} |" in card


def test_the_adapter_is_copied_whole_with_the_command_that_serves_it(runs, export):
    folder = runs["tied bf16"]
    _, said = export(f"{folder}/adapter", out="it's new")
    out = Path(said["path"])
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {
        path.name: path.read_bytes() for path in Path(f"{folder}/adapter").iterdir()
    }
    assert shlex.split(said["vllmCommand"]) == [
        *("vllm", "serve", folder.run().plan.base_model.id, "--enable-lora"),
        *("--lora-modules", f"it-s-new={out}", "--max-lora-rank", "16"),
        *("--tokenizer", str(out), "--generation-config", str(out)),
        *("--chat-template", f"{out}/chat_template.jinja"),
        *("--default-chat-template-kwargs", '{"enable_thinking": false}'),
    ]
    assert "not an empty folder" in export(folder, out="it's new")[1]["error"]["message"]


def test_a_base_that_has_moved_must_be_the_same(runs, export, tiny_model, tmp_path):
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert export(runs["head"], "--model", moved, "--merged")[0] == 0
    status, said = export(runs["tied bf16"], "--model", moved, "--merged", out="other")
    assert (status, "have changed" in said["error"]["message"]) == (2, True)


@pytest.mark.parametrize(
    "name", ["adapter_model.safetensors", "millpond_plan.json", "chat_template.jinja"]
)
def test_a_damaged_adapter_is_not_shipped(name, runs, export, tmp_path):
    copy = shutil.copytree(f"{runs['head']}/adapter", tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    status, said = export(copy)
    assert (status, name in said["error"]["message"]) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def test_an_adapter_whose_scaling_was_changed_is_not_shipped_with_its_scores(
    runs, export, tmp_path
):
    config = shutil.copytree(f"{runs['head']}/adapter", tmp_path / "copy") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    status, said = export(config.parent)
    assert (status, config.name in said["error"]["message"]) == (2, True)
