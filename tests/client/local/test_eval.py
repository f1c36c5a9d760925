"""`millpond eval` on this machine, with the real worker but without Ray, against transformers."""

import json
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from millpond_platform.runs.folder import RunFolder
from millpond_train.cluster import launch
from support.adapters import whole_reply
from support.models import save_model
from support.rows import read_jsonl, sum_chats, sum_labels, sum_pairs, write_jsonl
from support.runs import create_run, make_run, train_all

SHORT = "def short(completions, n, **_):\n    return [m - len(c) for c, m in zip(completions, n)]\n"


@pytest.fixture
def evaluate(millpond, monkeypatch):
    def start(checked, prepared, folder, *_):
        train_all([create_run(folder, checked, prepared)])
        return folder.result()

    def call(*arguments):
        status, out, _ = millpond("eval", *arguments, "--json")
        return status, json.loads(out)

    monkeypatch.setattr(launch, "start", start)
    monkeypatch.setattr("millpond.cli.local.evaluate.find_cluster", lambda *_: None)
    return call


@pytest.fixture(scope="module")
def stock(tmp_path_factory, tiny_model):
    """An adapter as PEFT saves it, of the highest rank, and the model with it."""
    config = LoraConfig(r=256, lora_alpha=64, target_modules=["v_proj"], init_lora_weights=False)
    torch.manual_seed(1)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("stock"), save_embedding_layers=False)
    return folder, model


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model, sums):
    root = tmp_path_factory.mktemp("trained")
    pairs = write_jsonl(root / "pairs.jsonl", sum_pairs(8))
    held = write_jsonl(root / "held.jsonl", sum_pairs(14)[8:])
    (template := root / "own.jinja").write_text(
        "Ahoy. " + AutoTokenizer.from_pretrained(tiny_model).chat_template
    )
    few = {"held_out": [held], "max_steps": 1, "lr": 0.02}
    chats = write_jsonl(root / "chats.jsonl", sum_chats(20)[12:])
    runs = {
        "reward_model": make_run(root / "rm", tiny_model, pairs, method="reward_model", **few),
        "dpo": make_run(root / "dpo", tiny_model, pairs, method="dpo", **few),
        "full": make_run(
            root / "full",
            tiny_model,
            chats,
            full=True,
            template=template,
            **few | {"held_out": [sums]},
        ),
    }
    train_all(runs.values())
    return runs, held


def reply_loss(model, tokenizer, messages):
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode(messages[-1]["content"] + "<|im_end|>", add_special_tokens=False)
    ids, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])
    with torch.no_grad():
        return model(input_ids=ids, labels=labels).loss.item() * len(reply)


def test_every_row_is_scored_as_transformers_does(evaluate, tiny_model, stock, sums, tmp_path):
    other, out = save_model(tmp_path / "other", template="llama3"), tmp_path / "out"
    status, board = evaluate(tiny_model, stock[0], other, sums, "--max-new-tokens", 4, "--out", out)
    assert (status, board["rows"]) == (0, 12)
    assert board == json.loads((out / "scores.json").read_text())
    base, adapter, _ = board["subjects"]
    tokenizer, chats = AutoTokenizer.from_pretrained(tiny_model), read_jsonl(sums)
    for subject, model in (
        (base, AutoModelForCausalLM.from_pretrained(tiny_model)),
        (adapter, stock[1]),
    ):
        losses = [reply_loss(model, tokenizer, chat["messages"]) for chat in chats]
        assert [row["loss"] for row in subject["rows"]] == pytest.approx(losses, rel=1e-5)
    size = sum(len(chat["messages"][-1]["content"]) for chat in chats)
    bits = adapter["figures"]["bitsPerByte"]["value"]["value"]
    assert bits == pytest.approx(sum(losses) / size / math.log(2), rel=1e-5)
    assert base["rows"][5]["generated"] == whole_reply(tiny_model, chats[5]["messages"][:-1], 4)
    assert [row["line"] for row in base["rows"]] == [*range(1, 13)]
    assert not base["figures"]["loss"]["difference"]
    assert adapter["figures"]["loss"]["difference"]["value"] != 0
    assert not RunFolder(str(out / "runs/2")).storage.exists("adapter")
    assert evaluate(tiny_model, sums, "--out", out)[0] == 2


def test_a_tuned_model_is_scored_with_its_own_template(evaluate, trained, sums):
    run = trained[0]["full"]
    _, board = evaluate(run, sums, "--samples", 1, "--max-new-tokens", 1)
    [subject] = board["subjects"]
    assert subject["figures"]["loss"]["value"]["value"] == pytest.approx(run.result().final_loss)
    assert subject["rows"][0]["prompt"].startswith("Ahoy. ")
    assert board["notes"] == ["Replies were generated to only 1 of the 12 rows."]


def test_pairs_give_the_accuracies_of_training(evaluate, trained, tiny_model):
    runs, held = trained
    base, dpo, scorer = evaluate(tiny_model, runs["dpo"], runs["reward_model"], held)[1]["subjects"]
    for row in base["rows"]:
        chosen, rejected = (one["logProbability"] / one["tokens"] for one in row["replies"])
        assert row["accuracy"] == (chosen > rejected)
    found = dpo["figures"]["referenceAccuracy"]["value"]["value"]
    assert found == runs["dpo"].result().held_out_accuracy.value
    scores = [one["score"] for row in scorer["rows"] for one in row["replies"]]
    rewards = runs["reward_model"].result().held_out_rows.rewards
    assert scores == pytest.approx([one for row in rewards for one in row], abs=1e-5)
    assert scorer["figures"]["accuracy"]["difference"]


def test_a_reward_model_scores_lone_replies(evaluate, trained, tmp_path):
    run, [pair] = trained[0]["reward_model"], read_jsonl(trained[1])[:1]
    good, bad = (
        {"prompt": pair["prompt"], "completion": pair[key]} for key in ("chosen", "rejected")
    )
    data = write_jsonl(tmp_path / "replies.jsonl", [good, bad | {"label": False}])
    [subject] = evaluate(run, data)[1]["subjects"]
    replies = [row["replies"][0] for row in subject["rows"]]
    scores = run.result().held_out_rows.rewards[0]
    assert [one["score"] for one in replies] == pytest.approx(scores, abs=1e-5)
    assert [one.get("label") for one in replies] == [None, "rejected"]
    assert subject["figures"].keys() == {"score"}


def test_prompts_are_graded_in_groups_and_resumed(evaluate, tiny_model, tmp_path):
    (reward := tmp_path / "rewards.py").write_text(SHORT)
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{n}?", "n": n} for n in range(260)])
    flags = "--reward", f"{reward}:short", "--max-new-tokens", 1, "--out", tmp_path
    [subject] = evaluate(tiny_model, data, *flags)[1]["subjects"]
    assert [row["reward"] + len(row["generated"]) for row in subject["rows"]] == [*range(260)]
    folder = RunFolder(str(tmp_path / "runs/1"))
    whole = folder.result()
    max((tmp_path / "runs/1/attempts/1/events").iterdir()).unlink()
    assert len(folder.history().scored_rows) == 256
    train_all([folder])
    assert folder.result().scoring == whole.scoring
    assert (tmp_path / "runs/1/attempts/2/events").is_dir()


def test_labelled_rows_are_judged_against_the_first(evaluate, tiny_model, tmp_path):
    data = write_jsonl(tmp_path / "labels.jsonl", sum_labels(6))
    _, same = evaluate(tiny_model, tiny_model, data)[1]["subjects"]
    assert (same["figures"]["loss"]["rows"], len(same["rows"])) == (3, 6)
    assert same["figures"]["referenceAccuracy"]["value"]["value"] == 0.5


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        ([{"prompt": "Why?"}], [], "only a grader can score"),
        ([*sum_chats(2), {"messages": []}], [], "1 row is bad"),
        (sum_chats(2), ["--model", "other"], "no subject is one"),
        (sum_chats(2), ["--objective", "fast"], "Add --submit"),
        (sum_chats(2), ["--samples", 0, "--answer-regex", "."], "--samples is 0"),
    ],
)
def test_a_refusal_runs_nothing(evaluate, monkeypatch, tiny_model, tmp_path, rows, more, message):
    monkeypatch.delattr(launch, "start")
    status, refusal = evaluate(tiny_model, write_jsonl(tmp_path / "a.jsonl", rows), *more)
    assert status == 2
    assert message in refusal["error"]["message"]
