"""Folders to ship, from adapters that were really trained."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from millpond_platform.common.errors import FolderError
from millpond_platform.common.hashes import sha256
from millpond_platform.results.adapter import PLAN_FILE, WEIGHTS_FILE
from millpond_train.model.loaded_model import TrainedAdapter
from millpond_train.model.loading import load_base
from support import hub_uploads
from support.hub import point_at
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
    made["registered"] = folder = make_run(root / "registered", tiny_model, sums, max_steps=1)
    named = folder.run().model_copy(update={"model_name": "tiny"})
    folder.storage.write("run.json", named.to_json())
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
    cpu = torch.device("cpu")
    base, _ = load_base(Path(plan.base_model.id), torch.float32, cpu, quantised=plan.quantised)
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
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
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
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--reasoning-parser", "qwen3"),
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


@pytest.mark.parametrize("value", [0.5, float("nan")])
@pytest.mark.parametrize("lost", [[], ["record"], ["record", "result"]], ids=str)
def test_altered_weights_are_refused_whatever_else_is_missing(value, lost, runs, export, tmp_path):
    copy = Path(shutil.copytree(str(runs["head"]), tmp_path / "copy"))
    file, record = (copy / f"adapter/{name}" for name in (WEIGHTS_FILE, "millpond_record.json"))
    published, weights = file.read_bytes(), load_file(file)
    next(iter(weights.values())).fill_(value)
    save_file(weights, file)
    if value != value:  # not even a hash that agrees makes it usable
        for path in (record, copy / "result.json"):
            path.write_text(path.read_text().replace(sha256(published), sha256(file.read_bytes())))
    for name in lost:
        {"record": record, "result": copy / "result.json"}[name].unlink()
    for source in (copy, copy / "adapter"):
        status, said = export(source)
        named = record.name if "result" in lost else WEIGHTS_FILE
        assert (status, named in said["error"]["message"]) == (2, True)
        with pytest.raises(FolderError, match=named):
            TrainedAdapter.at(str(source))
    file.write_bytes(published)
    assert (export(copy)[0] == 0) == (value == 0.5 and "result" not in lost)


def test_a_registered_models_folder_is_not_in_the_adapter(runs, export, tiny_model):
    folder = runs["registered"]
    files = {path.name: path.read_bytes() for path in Path(f"{folder}/adapter").iterdir()}
    assert [name for name in files if tiny_model.name.encode() in files[name]] == []
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "tiny"
    assert "Give --model a folder" in export(folder, "--merged")[1]["error"]["message"]
    assert export(folder, "--merged", "--model", tiny_model)[0] == 0
    assert export(folder, out="plain")[1]["vllmCommand"].startswith("vllm serve /path/to/tiny ")


def test_the_card_says_how_many_epochs_were_trained(runs):
    card = Path(f"{runs['registered']}/adapter/README.md").read_text()
    assert "| Epochs trained | 0.727 |" in card  # 8 rows of 11, though the recipe has 3 epochs
    assert "3 epochs" not in card


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_uploads.running_hub() as hub:
        point_at(monkeypatch, hub.url, hub_uploads.WRITER, tmp_path / "cache")
        yield hub


def test_a_push_is_private_has_no_paths_and_replaces_the_last(
    runs, hub, millpond, export, tmp_path
):
    folder = shutil.copytree(f"{runs['head']}/adapter", tmp_path / "adapter")
    (folder / "customers.jsonl").write_text("{}")
    status, printed, said = millpond("export", folder, "--push", "triage")
    assert (status, printed) == (0, f"Pushed to {hub.url}/ann/triage, which is private.\n")
    assert "not uploaded: customers.jsonl" in said
    repo, base = hub.repos["ann/triage"], Path(runs["head"].run().plan.base_model.id)
    assert (repo.is_private, "customers.jsonl" in repo.files) == (True, False)
    assert repo.files[WEIGHTS_FILE] == (folder / WEIGHTS_FILE).read_bytes()
    assert json.loads(repo.files["adapter_config.json"])["base_model_name_or_path"] == base.name
    assert str(base) in (folder / "README.md").read_text()
    assert not [name for name, one in repo.files.items() if str(base.parent).encode() in one]

    repo.files |= {"LICENSE": b"", "old/model.safetensors": b"", "model-1-of-2.safetensors": b""}
    plan, counts = json.loads((folder / PLAN_FILE).read_text()), {"weight": 1, "isHeldOut": False}
    counts |= dict.fromkeys(("rowsRead", "rows", "heldOutRows", "trainedRows", "rowLimit"), 1)
    counts |= {"tokens": 1, "trainedTokens": 1}
    names = [f"{base.parent}/é|a.jsonl", f"s3:/{base.parent}/b.jsonl", "hf://datasets/acme/c"]
    plan["sources"] = [counts | {"name": name} for name in names]
    (folder / PLAN_FILE).write_text(json.dumps(plan))
    status, said = export(folder, "--merged", "--push", "ann/triage", "--public")
    pushed = [one["name"] for one in json.loads(repo.files[PLAN_FILE])["sources"]]
    assert pushed == ["é|a.jsonl", "b.jsonl", "hf://datasets/acme/c"]
    assert (status, said["hub"]["private"], repo.commits) == (0, True, 2)
    written = {path.name for path in Path(said["path"]).iterdir()}
    assert repo.files.keys() == written - {"customers.jsonl"} | {"LICENSE", "old/model.safetensors"}
    assert not [name for name, one in repo.files.items() if str(base.parent).encode() in one]

    assert export(runs["head"], "--push", "open", "--public", out="open")[0] == 0
    assert not hub.repos["ann/open"].is_private


@pytest.mark.parametrize(
    ("name", "token", "cause"),
    [
        ("ann/open", hub_uploads.WRITER, "is public"),
        ("ann/base", hub_uploads.WRITER, "did not export"),
        ("ann/empty", hub_uploads.READER, "may write"),
        ("ann/new", hub_uploads.READER, "may write"),
        ("ann/new", "expired", "answered 401"),
        ("ann/new", "", "needs a token"),
        ("a/b/c", hub_uploads.WRITER, "OWNER/NAME"),
    ],
)
def test_a_push_is_refused_before_the_merge(name, token, cause, runs, hub, export, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", f"{runs['head']}/no-token")
    monkeypatch.delattr("millpond.cli.local.export.folder.merge")
    hub.repos |= {
        "ann/open": hub_uploads.Repo(is_private=False),
        "ann/base": hub_uploads.Repo(files={"model.safetensors": b""}),
        "ann/empty": hub_uploads.Repo(),
    }
    status, said = export(runs["head"], "--merged", "--push", name)
    assert (status, cause in said["error"]["message"]) == (2, True)
    assert [repo.commits for repo in hub.repos.values()] == [0, 0, 0]


def test_a_failed_upload_keeps_the_folder(runs, hub, export, tmp_path):
    hub.is_full = True
    status, said = export(runs["head"], "--push", "triage")
    assert (status, "no room" in said["error"]["message"]) == (1, True)
    assert (tmp_path / "out" / WEIGHTS_FILE).exists()
