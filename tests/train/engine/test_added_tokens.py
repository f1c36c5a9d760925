"""Added tokens, and embeddings or heads that are trained whole, under real DeepSpeed."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from millpond_platform.chat.inference import Limits
from millpond_platform.common.errors import ModelError
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.runs.worker_group import group_kind
from millpond_platform.wire.openai.chat import ChatRequest
from millpond_train.model.tuned import read_tuned
from support.chatting import chatter_for, greedy_ids
from support.models import save_model
from support.oracle import held_out, mean_loss
from support.rows import assistant, chat, pair, user, write_jsonl
from support.runs import broken_off, make_run, train_all

TOKENS = ["<sum>", "</sum>"]
SIZE = 390  # of the tokenizer
SHORT = {"max_steps": 2, "batch_size": 4, "lr": 0.02, "checkpoint_every": 1, "weight_decay": 0.5}
LORA = SHORT | {"rank": 2, "target_modules": ["q_proj"]}
ADDING = LORA | {"add_tokens": TOKENS}
EMBEDDING = "base_model.model.model.embed_tokens"
ROWS = f"{EMBEDDING}.token_adapter.trainable_tokens_delta"
OUTSIDE = {
    "saved modules": ("grows", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "came untied": ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "trainable tokens": ("grows", {"trainable_token_indices": [SIZE, SIZE + 1]}),
}
ADAPTERS = ["spare rows", "tied", "whole, tied", "head", "zero 3", "stage", *OUTSIDE]


def outside_adapter(folder, base, settings):
    """As another trainer leaves it: with a resized vocabulary, and in bf16."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(base),
        AutoModelForCausalLM.from_pretrained(base),
    )
    tokenizer.add_tokens(TOKENS)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["v_proj"], **settings)
    adapted = get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data = (weight + 0.1 * torch.randn_like(weight)).bfloat16()
    adapted.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("tokens")
    models = {
        "grows": save_model(root / "grows", vocab_size=SIZE),
        "tied": save_model(root / "gemma", "gemma2", vocab_size=SIZE),
    }
    questions = {f"<sum>{n} + {n % 3}</sum>?": f"<sum>{n + n % 3}</sum>" for n in range(12)}
    data = write_jsonl(
        root / "chats.jsonl", [chat(user(q), assistant(a)) for q, a in questions.items()]
    )
    pairs = write_jsonl(root / "pairs.jsonl", [pair(q, a, "No") for q, a in questions.items()])
    grows, tied = models.values()
    # As some makers publish a tied model, which ZeRO 3 would load with a head of its own.
    copied = shutil.copytree(tied, root / "copied")
    weights = load_file(file := copied / "model.safetensors")
    head = {"lm_head.weight": weights["model.embed_tokens.weight"]}
    save_file(weights | head, file, {"format": "pt"})
    sharded = {"workers": 2, "zero": 3}
    wanted = {
        "spare rows": (tiny_model, data, ADDING | {"samples": 1}),
        "tied": (tied, data, ADDING | {"zero": 1}),
        "whole, tied": (tied, data, ADDING | {"train_embeddings": True}),
        "head": (grows, data, ADDING | {"train_head": True} | sharded),
        "zero 3": (tied, data, ADDING | sharded),
        "full": (copied, data, SHORT | {"add_tokens": TOKENS, "full": True} | sharded),
        "dpo": (grows, pairs, ADDING | {"method": "dpo", "workers": 2}),
    }
    with warnings.catch_warnings(action="ignore"):
        for name, (model, settings) in OUTSIDE.items():
            parent = outside_adapter(root / f"{name} parent", models[model], settings)
            wanted[name] = (models[model], data, LORA | {"after": parent})
    made = {
        name: make_run(root / f"{name} run", *one[:2], **one[2]) for name, one in wanted.items()
    }
    train_all([*made.values()])
    after = LORA | {"after": made["tied"]}
    later = {
        "stage": make_run(root / "stage", tied, data, **after),
        "reward": make_run(root / "reward", tied, pairs, **after, method="reward_model"),
        "tied again": broken_off(made["tied"], root / "tied again"),
        "whole, tied again": broken_off(made["whole, tied"], root / "whole again"),
    }
    train_all([*later.values()])
    return made | later


def in_stock_peft(folder):
    with warnings.catch_warnings(action="ignore"):
        return AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


@torch.no_grad()
def loss_of(model, run):
    return mean_loss(model, held_out(run)).item()


@pytest.mark.parametrize("name", ADAPTERS)
def test_stock_peft_gives_the_runs_loss_before_and_after_merging(name, runs):
    result, model = runs[name].result(), in_stock_peft(f"{runs[name]}/adapter")
    assert result.final_loss < result.baseline_loss
    assert FastPath.CHUNKED_LOSS in result.execution.fast_paths
    assert loss_of(model, runs[name]) == pytest.approx(result.final_loss, rel=1e-5)
    with warnings.catch_warnings(action="ignore"):
        merged = model.merge_and_unload()
    assert loss_of(merged, runs[name]) == pytest.approx(result.final_loss, rel=1e-5)


@pytest.mark.parametrize("name", ["spare rows", "tied", "zero 3", "dpo"])
def test_only_the_new_rows_are_saved_and_changed(name, runs):
    saved = load_file(f"{runs[name]}/adapter/adapter_model.safetensors")
    assert {one.shape for key, one in saved.items() if "lora_" not in key} == {(2, 32)}
    base = AutoModelForCausalLM.from_pretrained(runs[name].run().plan.base_model.id)
    merged = in_stock_peft(f"{runs[name]}/adapter").merge_and_unload()
    for side in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, side)().weight for model in (base, merged))
        assert torch.equal(old[:SIZE], new[:SIZE])
        assert torch.equal(old[SIZE + 2 :], new[SIZE + 2 :])


@pytest.mark.parametrize("name", ["spare rows", "whole, tied", "head", "zero 3", "full"])
def test_a_new_row_starts_at_the_mean_of_the_tokens_old_pieces(name, runs):
    base = runs[name].run().plan.base_model.id
    model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    model.resize_token_embeddings(max(SIZE + 2, model.config.vocab_size), mean_resizing=False)
    for number, pieces in enumerate(AutoTokenizer.from_pretrained(base)(TOKENS).input_ids, SIZE):
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[number] = layer.weight[pieces].mean(0)
    assert loss_of(model, runs[name]) == pytest.approx(runs[name].result().baseline_loss, rel=1e-5)


def test_dpos_reference_has_the_new_rows(runs):
    assert runs["dpo"].result().baseline_loss == pytest.approx(np.log(2), abs=1e-5)


@pytest.mark.parametrize("name", [*OUTSIDE, "stage"])
def test_a_stage_starts_at_its_parents_loss_with_its_parents_tokens(name, runs):
    parent = f"{runs['tied']}/adapter" if name == "stage" else f"{runs[name]}"[:-3] + "parent"
    expected = loss_of(in_stock_peft(parent), runs[name])
    assert runs[name].result().baseline_loss == pytest.approx(expected, rel=1e-5)
    assert {SIZE, SIZE + 1} <= {*held_out(runs[name])[0].tokens.tolist()}


@pytest.mark.parametrize("name", ["tied", "whole, tied"])
def test_a_killed_run_resumes_to_the_same_bytes(name, runs):
    assert runs[f"{name} again"].result().adapter_sha256 == runs[name].result().adapter_sha256


@pytest.mark.parametrize("name", ["tied", "came untied", "head", "full"])
def test_a_whole_export_loads_in_stock_transformers(name, runs, millpond, tmp_path):
    status, said, errors = millpond("export", runs[name], "--merged", "--out", tmp_path / "out")
    assert (status, "vllm serve" in said) == (0, True), errors
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", attn_implementation="eager")
    assert loss_of(model, runs[name]) == pytest.approx(runs[name].result().final_loss, rel=1e-5)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(TOKENS).input_ids == [[SIZE], [SIZE + 1]]


def test_an_exported_adapter_has_code_that_runs_and_no_command_for_vllm(runs, millpond, tmp_path):
    status, said, _ = millpond("export", runs["head"], "--out", tmp_path / "out", "--json")
    facts, card = json.loads(said), (tmp_path / "out/README.md").read_text()
    assert (status, facts["vllmCommand"], "--merged" in facts["notes"][0]) == (0, None, True)
    assert "2 rows of the embeddings, and all of the head" in card
    code = card.partition("```python\n")[2].partition("chat = ")[0]
    exec(code.replace("path/to/this/folder", str(tmp_path / "out")), found := {})
    expected = runs["head"].result().final_loss
    assert loss_of(found["model"], runs["head"]) == pytest.approx(expected, rel=1e-5)


def test_a_reward_model_keeps_training_its_parents_rows(runs, millpond, tmp_path):
    folder, plan = f"{runs['reward']}/adapter", runs["reward"].run().plan
    old, new = (
        load_file(f"{runs[one]}/adapter/adapter_model.safetensors") for one in ("tied", "reward")
    )
    assert 0 < np.abs(new[ROWS] - old[ROWS]).max() < 0.05
    assert millpond("export", folder, "--merged", "--out", tmp_path / "out")[0] == 0
    base = AutoModelForSequenceClassification.from_pretrained(plan.base_model.id, num_labels=1)
    base.resize_token_embeddings(SIZE + 2, mean_resizing=False)
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    ids = torch.tensor([[5, SIZE, 7, SIZE + 1]])
    torch.testing.assert_close(
        PeftModel.from_pretrained(base, folder)(ids).logits, merged(ids).logits
    )


@pytest.mark.parametrize("name", ["tied", "saved modules"])
def test_chat_reads_and_writes_as_stock_peft_does(name, runs):
    tuned, request = read_tuned(str(runs[name])), ChatRequest(model="m", messages=[user("<sum>1")])
    prompt, chatter = tuned.prompter().prompt(request, Limits(100, 10)).ids, chatter_for(tuned)
    stock = in_stock_peft(f"{runs[name]}/adapter")
    expected = stock.generate(
        torch.tensor([prompt]), max_new_tokens=4, eos_token_id=[], pad_token_id=0
    )
    assert SIZE in prompt
    assert greedy_ids(chatter, tuned, prompt, 4) == expected[0, len(prompt) :].tolist()
    other = read_tuned(str(runs["stage"]))
    assert read_tuned(str(runs[name])).base_key == tuned.base_key != other.base_key
    with pytest.raises(ModelError, match="cannot share"):
        chatter.name_of(other)


def test_a_service_takes_an_outside_parent_with_its_tokens(runs, start_pond):
    local = runs["saved modules"].run().plan
    pond, root = start_pond(local_models={"grows": local.base_model.id}), f"{runs['dpo']}/.."
    asked = {"model": "grows", "max_usd": 1, "resume_from": f"{root}/saved modules parent"}
    job = pond.ann.client.submit(f"{root}/chats.jsonl", **asked)
    pond.tick()
    plan = pond.ray.attempts[f"{job.id}-1"].run.plan
    assert (plan.vocabulary, plan.parent) == (local.vocabulary, local.parent)


def test_workers_stay_warm_only_where_the_base_keeps_its_matrices(runs):
    names = ("spare rows", "tied", "whole, tied")
    assert [bool(group_kind(runs[name].run())) for name in names] == [True, False, False]
