"""The console's form for a new job, over HTTP."""

import json
import re
from pathlib import Path

from millpond_platform.common.messages import Slot, say
from millpond_platform.common.text import quoted
from millpond_serve.console.job_fields import with_form_names
from support.console import MARKUP, NEW, REVIEW, SIGN_IN
from support.rows import assistant, chat, user, write_jsonl

SIMULATED = Path(__file__).parents[3] / "examples/simulated-cluster.yaml"


def test_a_form_keeps_what_was_typed_and_makes_one_job(start_pond, visit, sums):
    pond = start_pond(cluster=SIMULATED, max_upload_bytes=10_000)
    ann = visit(pond.ann)
    for content, name, status in [(b" " * 10_001, "a.csv", 413), (b"x", "a.docx", 422)]:
        page = ann.upload(content, name, lr="1e-3")
        assert (page.status, page.faulty_fields) == (status, ["trainingFile"])
        assert page.fields["lr"] == "1e-3"
    assert ann.upload(b" " * 200_000).status == 413

    bad = [chat(user(MARKUP), assistant("Fine.")), chat(user("No reply."))]
    rows = "".join(json.dumps(row) + "\n" for row in bad).encode() + sums.read_bytes()
    page = ann.upload(rows, rank="0", epochs="1")
    assert page.faulty_fields == ["rank"]
    assert "“LoRA rank” is 0" in page.text
    wrong = [("lr", "fast"), ("lr", "nan"), ("model", "/etc"), ("samples", "1.5")]
    for field, typed in [*wrong, ("answerRegex", "("), ("encoding", "e" * 4_000)]:
        refused = ann.send(page, NEW, **{"rank": "4", "skipBadRows": "on", field: typed})
        assert (refused.faulty_fields, refused.fields[field]) == ([field], typed)

    checked = ann.send(page, NEW, rank="4")
    for shown in ("1 row is bad", "with “Leave out bad rows”", "sums.jsonl, line 2", MARKUP):
        assert shown in checked.text
    assert "maximumSpendUsd" not in checked.fields
    priced = ann.send(page, NEW, rank="4", skipBadRows="on", answerRegex=r"\d+ ")
    assert "Rows 13 of 14 read" in priced.text
    offerings = pond.ray.inventory().offerings
    assert all(one.id in priced.text for one in offerings)
    assert float(priced.fields["maximumSpendUsd"]) > 0
    assert not list(pond.ann.client.jobs())

    two = next(one.id for one in offerings if one.gpu_count == 2)
    low = ann.send(priced, REVIEW, maximumSpendUsd="0.000001", name="Monday", gpu=two)
    assert low.faulty_fields == ["maximumSpendUsd"]
    back = ann.send(low, f"{NEW}/back").fields
    assert (back["name"], back["gpu"], back["rank"]) == ("Monday", two, "4")
    assert "maximumSpendUsd" not in ann.send(priced, f"{NEW}/back").fields

    first, second = (ann.send(low, REVIEW, maximumSpendUsd="$4") for _ in range(2))
    [named] = pond.ann.client.jobs()
    assert first.url.path == second.url.path == f"/console/jobs/{named.job.id}"
    submission = pond.ann.client.describe(named.job.id).submission
    assert (named.name, submission["budget"]["maximumSpendUsd"]) == ("Monday", 4)
    assert submission["job"]["recipe"]["lora"]["rank"] == 4
    assert submission["job"]["recipe"]["millpond"]["answerRegex"] == r"\d+ "
    assert submission["gpuSelection"]["availabilityId"] == two
    assert ann.send(low, REVIEW, maximumSpendUsd="5").status == 409


def test_a_chat_template_is_used_and_runs_only_in_the_sandbox(start_pond, visit, sums):
    def with_template(pond, source):
        files = {"chatTemplateUpload": ("mine.jinja", source)}
        return visit(pond.ann).upload(sums.read_bytes(), files=files)

    pond = start_pond()
    turns = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    assert "<user>What is 0 + 0?<|im_end|><assistant>0" in with_template(pond, turns).text
    refused = with_template(pond, b"messages\xff")
    assert refused.faulty_fields == ["chatTemplate"]
    assert "Use sums.jsonl" in refused.text
    endless = "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3 + turns
    assert "took over 0.3 seconds" in with_template(start_pond(check_seconds=0.3), endless).text


def test_an_error_leads_to_the_field_that_mends_it(pond, visit):
    ann = visit(pond.ann)
    table = "Frage,Antwort\n" + "".join(f"Größe {n}?,{n}\n" for n in range(4))
    page = ann.upload(table.encode("cp1252"), "sizes.csv")
    assert (page.faulty_fields, "Name its encoding with “Encoding”" in page.text) == (
        ["encoding"],
        True,
    )
    folds = ["open" in has for tag, has in page.tags if tag == "details"]
    assert (folds[0], any(folds[1:])) == (True, False)
    for typed, field in [
        ({"encoding": "klingon"}, "encoding"),
        ({}, "promptColumn"),
        ({"promptColumn": "Frage"}, "completionColumn"),
        ({"promptColumn": "Frage", "completionColumn": "Reply"}, "completionColumn"),
        ({"promptColumn": "Query", "completionColumn": "Antwort"}, "promptColumn"),
    ]:
        refused = ann.send(page, NEW, **{"encoding": "cp1252"} | typed)
        assert (refused.faulty_fields, "--" in refused.text) == ([field], False), typed
    named = {"encoding": "cp1252", "promptColumn": "Frage", "completionColumn": "Antwort"}
    assert ann.send(page, NEW, **named, maxLength="2").faulty_fields == ["maxLength"]
    assert "Reply column Antwort Encoding cp1252" in ann.send(page, NEW, **named).text


def test_offered_columns_work_in_the_form_and_the_client(pond, visit, tmp_path):
    names = ["--eval maxLength", "it's $5,\nor less", "回答 " + "x" * 600]
    rows = [dict(zip(names, (f"Tide {n}.", "When?", "Six."), strict=True)) for n in range(4)]
    file = write_jsonl(tmp_path / "tides.jsonl", rows)
    ann = visit(pond.ann)
    page = ann.upload(file.read_bytes())
    shown = [name.replace("\n", " ") for name in names]
    assert ", ".join(f"'{name}'" for name in shown) in page.text
    typed = {"promptColumn": f"{shown[0]}\r\n\r\n{shown[1]}", "completionColumn": shown[2]}
    slip = ann.send(page, NEW, **typed | {"promptColumn": f"{shown[0]}\r\nit's"})
    assert slip.faulty_fields == ["promptColumn"]
    order = ann.send(page, NEW, **typed)
    assert "Tide 0. When?<|im_end|>" in order.text
    assert ann.send(order, f"{NEW}/back").fields["promptColumn"] == typed["promptColumn"]

    job = ann.send(order, REVIEW, maximumSpendUsd="4").url.path.rpartition("/")[2]
    client = pond.ann.client
    columns = {"prompt_column": tuple(shown[:2]), "completion_column": shown[2]}
    for one in (job, client.submit(file, model="tiny", max_usd=4, **columns).id):
        recipe = client.describe(one).submission["job"]["recipe"]
        assert recipe["millpond"]["promptColumn"] == shown[:2]


def test_the_order_repeats_the_settings_and_is_refused_in_the_forms_words(start_pond, visit, sums):
    pond = start_pond(hourly_usd=None)
    ann = visit(pond.ann)
    slip = ann.upload(sums.read_bytes(), lr="2e4")
    assert (slip.faulty_fields, "“Learning rate” is 20000" in slip.text) == (["lr"], True)
    tuned = {"lrSchedule": "cosine", "warmupRatio": "0", "weightDecay": "0.1", "rslora": "on"}
    order = ann.send(slip, NEW, lr="3e-4", maxSteps="2", batchSize="2", **tuned)
    for shown in (
        "Training data sums.jsonl 11 rows",
        "Learning rate 0.0003 Cosine, warm-up ratio 0",
        "Weight decay 0.1",
        "Alpha 32, rsLoRA",
        "Epochs planned 0.364 The step limit cuts 3 short",
        "Max steps 2",
        "an hour. What the estimate assumes",  # that it is at a going rate is not folded away
    ):
        assert shown in order.text
    for field, typed, start in [
        ("maximumSpendUsd", "1e30", "“Cap” "),
        ("maximumSpendUsd", "0.000001", "The cap of $0.000001"),
        ("retentionDays", "-1", "“Days to keep” "),
        ("retentionDays", "1.5", "“Days to keep” "),
        ("name", "\0", "“Name” "),
    ]:
        refused = ann.send(order, REVIEW, **{field: typed})
        assert (refused.faulty_fields, start in refused.text) == ([field], True), typed
        assert not {"maximumSpendUsd", "retentionDays"} & set(re.findall(r"\w+", refused.text))
    assert ann.get(refused.address).fields["lr"] == "3e-4"
    assert not list(pond.ann.client.jobs())


def test_only_slots_become_labels():
    message = say(
        "{file} has no column {name}. Try {--max-steps}, {--out} or {cap}.",
        file="--max-steps.csv",
        name=quoted("--eval"),
        cap=Slot("field", "caps.maxUsd"),
    )
    shown = "--max-steps.csv has no column '--eval'. Try “Max steps”, --out or “Cap”."
    assert with_form_names(message) == shown


def test_signing_in_again_brings_back_what_was_typed(pond, visit, sums):
    def send_too_late(page, path, files=None, **typed):
        ann.http.cookies.clear()
        asked = ann.send(page, path, files, **typed)
        assert (asked.url.path, page.fields["csrf"] in str(asked.url)) == (SIGN_IN, False)
        return ann.send(asked, SIGN_IN, key=pond.ann.key)

    ann = visit(pond.ann)
    file = {"trainingFileUpload": ("sums.jsonl", sums.read_bytes())}
    first = send_too_late(ann.get(NEW), NEW, file, model="tiny", lr="3e-4")
    assert (first.url.path, first.fields["model"], first.fields["lr"]) == (NEW, "tiny", "3e-4")
    order = ann.send(first, NEW, file)
    for path in (REVIEW, f"{NEW}/back"):
        order = send_too_late(order, path, maximumSpendUsd="7", name="Monday")
        typed = [order.fields[name] for name in ("maximumSpendUsd", "name", "lr")]
        assert (order.url.path, typed) == (REVIEW, ["7", "Monday", "3e-4"])
    assert not list(pond.ann.client.jobs())

    large = {"trainingFileUpload": ("large.jsonl", b" " * (1 << 20))}  # which is left unread
    assert send_too_late(order, NEW, large, model="tiny").fields["model"] == ""
