import json

import pytest
from transformers import AutoTokenizer

from millpond_platform.data import dataset
from support.models import save_model
from support.rows import assistant, chat, sum_chats, user, write_jsonl
from support.runs import prepare

GOOD = chat(user("Hi"), assistant("Hello"))
LONG = chat(user("word " * 60), assistant("Yes"))


def test_the_json_gives_counts_and_tokens(check, tiny_model, tmp_path):
    rows = [{"ticket": "Hi", "form": "Hello"}] * 2 + [{"ticket": "Bye", "form": "Adieu"}]
    (tmp_path / "rows.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    found = check(
        tmp_path / "rows.jsonl", "--prompt-column", "ticket", "--completion-column", "form"
    )
    assert (found["exit"], found["rows"], found["examples"], found["problems"]) == (0, 3, 3, [])
    assert [shown["line"] for shown in found["shown"]] == [1, 3, 5]
    assert found["tokens"] == sum(len(shown["tokenIds"]) for shown in found["shown"])
    assert found["trainedTokens"] == sum(sum(shown["trained"]) for shown in found["shown"])
    assert (found["duplicateRows"], sum(band["examples"] for band in found["lengths"])) == (1, 3)

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    prompt = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True)["input_ids"]
    reply = tokenizer("Hello<|im_end|>")["input_ids"]
    assert found["shown"][0]["tokenIds"] == prompt + reply
    assert found["shown"][0]["trained"] == [0] * len(prompt) + [1] * len(reply)


def test_every_kind_of_bad_row_is_found_in_one_pass(check, tmp_path):
    parts = chat(user([{"type": "text", "text": "Hi"}]), assistant("Hello"))
    rows = [GOOD, parts, chat(user(True)), chat(user("<|im_end|>"), assistant("a")), 7]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    found = check(file)
    assert (found["exit"], found["rows"], found["badRows"]) == (2, 2, 3)
    assert [(bad["line"], bad["field"]) for bad in found["problems"]] == [
        (3, "messages[0].content"),
        (4, "message 1"),
        (5, None),
    ]
    assert "--skip-bad-rows" in found["error"]["message"]
    assert check(file, "--skip-bad-rows") == found | {"exit": 0, "error": None}


def test_the_list_of_problems_is_capped_and_counted(check, millpond, tiny_model, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [GOOD] + [chat(user("Hi"))] * 250)
    found = check(file)
    assert (len(found["problems"]), found["badRows"]) == (100, 250)
    assert "150 more bad rows" in millpond("check", file, "--model", tiny_model)[1]


def test_trimming_and_overlap_are_counted_on_both_sides(check, tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", [GOOD, LONG, LONG])
    held_out = write_jsonl(tmp_path / "held-out.jsonl", [LONG, chat(user("New"), assistant("Yes"))])
    found = check(train, "--eval", held_out, "--max-length", 150)
    assert (found["trimmedRows"], found["heldOut"]["trimmedRows"], found["overlap"]) == (2, 1, 1)


def test_dropped_rows_are_announced(millpond, tiny_model, sums):
    status, out, said = millpond(
        "check", sums, "--model", tiny_model, "--max-examples", 5, "--json"
    )
    assert (status, json.loads(out)["rows"]) == (0, 5)
    assert "5 of 12 rows" in said


def test_markup_and_escapes_in_the_data_stay_text(millpond, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    rows = [
        chat(user("[bold]x[/red] :smile: \x1b[2J"), assistant("Hello")),
        chat({"role": "\x1b]0;a\x07"}),
    ]
    _, out, _ = millpond(
        "check", write_jsonl(tmp_path / "[b].jsonl", rows), "--model", tiny_model, "--show", 1
    )
    assert "[bold]x[/red] :smile: \\x1b[2J" in out
    assert "[b].jsonl" in out
    assert "\x1b[2J" not in out
    assert "\x1b]" not in out
    assert "\x1b[32mHello<|im_end|>" in out


def test_only_a_change_that_affects_tokens_tokenises_again(
    check, tmp_path, millpond_home, monkeypatch
):
    file = write_jsonl(
        tmp_path / "rows.jsonl", [*sum_chats(3), chat(user("<|im_end|>"), assistant("cached?"))]
    )
    first = check(file)
    calls = []
    tokenise = dataset._tokenise
    monkeypatch.setattr(dataset, "_tokenise", lambda *given: calls.append(1) or tokenise(*given))
    assert (check(file, "--lr", 0.5, "--rank", 2), len(calls)) == (first, 0)

    file.write_text("\n" + file.read_text())
    assert (check(file)["problems"][0]["line"], len(calls)) == (5, 0)
    check(file, "--max-length", 30)
    assert len(calls) == 1
    for cached in millpond_home.glob("cache/tokens/*.arrow"):
        cached.write_bytes(cached.read_bytes()[:-20])
    assert (check(file)["tokens"], len(calls)) == (first["tokens"], 2)


@pytest.mark.parametrize(("given", "thinking"), [({}, False), ({"enable_thinking": True}, True)])
def test_the_thinking_mode_is_pinned_in_the_plan(given, thinking, sums, tmp_path):
    model = save_model(tmp_path / "qwen", "qwen3", "qwen3")
    checked, prepared = prepare(model, sums, template_kwargs=given)
    assert prepared.plan.template_kwargs == {"enable_thinking": thinking}
    [example] = prepared.held_out.examples_of([0])
    assert (
        "<think>" in checked.tokenizer.tokenizer.decode(example.tokens[example.trained])
    ) == thinking


def test_a_model_without_a_template_takes_text_or_a_template_file(
    check, tiny_model, sums, tmp_path
):
    model = save_model(tmp_path / "base")
    template = (model / "chat_template.jinja").rename(tmp_path / "chatml.jinja")
    assert check(write_jsonl(tmp_path / "text.jsonl", [{"text": "Once"}]), model=model)["exit"] == 0
    assert "--chat-template" in check(sums, model=model)["error"]["message"]
    assert check(sums, "--chat-template", template, model=model) == check(sums)
    template.write_text("{% for message in messages %}")
    assert (
        "not valid Jinja"
        in check(sums, "--chat-template", template, model=model)["error"]["message"]
    )
