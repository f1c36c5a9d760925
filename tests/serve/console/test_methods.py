"""The preference methods and full tuning, in the console's form and on its pages."""

import json

import pytest

from millpond_platform.common.errors import NonFiniteError
from millpond_platform.spec.methods import METHODS
from millpond_serve.console.chart import Point, draw
from support.console import MARKUP, NEW, REVIEW
from support.rows import pair, sum_labels, sum_pairs, write_jsonl


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def charts(page):
    return [has["id"] for tag, has in page.tags if tag == "figure"]


def test_the_form_marks_where_each_setting_and_default_applies(pond, visit):
    page = visit(pond.ann).get(NEW)
    marks, around = {}, {}
    for tag, has in page.tags:
        if tag == "div" and "class" not in has:
            around = has
        elif tag in ("input", "select"):
            marks[has["name"]] = around.get("data-methods"), around.get("data-weights")
    assert [marks[name] for name in ("beta", "tieWeight", "rank", "dropout", "seed")] == [
        ("dpo kto", None),
        ("reward_model", None),
        (None, "lora"),
        ("sft", "lora"),
        (None, None),
    ]
    assert '<span data-methods="dpo" data-weights="full">1e-6</span>' in page.response.text
    style = visit(pond.ann).http.get("/console/assets/base.css").text
    assert all(f':not([data-methods~="{name}"])' in style for name in METHODS)


def test_hidden_fields_are_ignored_and_a_failed_job_refills_its_form(pond, visit):
    ann = visit(pond.ann)
    rows = [pair(MARKUP, "Yes.", "No."), pair("Same?", "So.", "So."), *sum_pairs(11)]
    hidden = {"rank": "zero", "dropout": "0.1", "quantize": "nf4", "tieWeight": "3"}
    typed = {"method": "dpo", "full": "on", "beta": "0.3", "dpoLoss": "ipo"}
    order = ann.upload(lines(rows), **typed, **hidden)
    for shown in (
        "Pairs 12 of 13 read",
        "Nothing to learn 1 left out 1 equal",
        MARKUP,
        "Chosen",
        "Show 2 more",
        "Method DPO Full tuning",
        "Beta 0.3 DPO loss ipo",
        "Learning rate 1e-06",
        "more for the reference",
    ):
        assert shown in order.text
    assert ("LoRA" in order.text, "adapter" in order.text) == (False, False)
    assert ann.send(order, f"{NEW}/back").fields["tieWeight"] == "3"
    assert ann.upload(lines(rows), method="dpo", beta="0").faulty_fields == ["beta"]
    as_sft = ann.upload(lines(rows), beta="0.3")
    assert ("“Method” dpo" in as_sft.text, "--method" in as_sft.text) == (True, False)

    path = ann.send(order, REVIEW, maximumSpendUsd="4").url.path
    pond.tick()
    attempt = pond.ray.attempts[f"{path.rpartition('/')[2]}-1"]
    attempt.train(1, 1)
    attempt.end(NonFiniteError("The loss was not finite."))
    pond.tick()
    failed = ann.get(path)
    assert "It left no model." in failed.text
    again = ann.get(next(link for link in failed.links if link.startswith(f"{NEW}?"))).fields
    assert {name: again[name] for name in typed} == typed
    assert [again[name] for name in ("lr", "epochs", "rank", "alpha")] == [""] * 4


@pytest.mark.parametrize(
    ("method", "rows", "last_chart", "words"),
    [
        (
            "dpo",
            sum_pairs,
            "log-probabilities",
            ["Chosen 0.5000", "Rejected -12.0000", "Reference pass and baseline"],
        ),
        ("kto", sum_labels, "kl-divergence", ["False -1.0000", "KL divergence 0.2500 at step 2"]),
        ("reward_model", sum_pairs, "rewards", ["Rejected -1.0000", "Tie weight 0.1"]),
    ],
)
def test_a_job_shows_its_methods_figures(pond, visit, tmp_path, method, rows, last_chart, words):
    ann = visit(pond.ann)
    job = finished(pond, tmp_path, rows, 15, method=method)
    page = ann.get(f"/console/jobs/{job.id}")
    assert charts(page)[2:5] == ["training-accuracy", "held-out-accuracy", "reward-margin"]
    assert charts(page)[-1] == last_chart
    for shown in (
        f"on 20 {METHODS[method].row}s",
        "Held-out accuracy 75% at step 2 From 50% 95%: 53% to 89%",
        "Training accuracy 100% at step 2",
        "Held-out accuracy 75% at step 2 0% 25%",
        "Reward margin 1.5000 at step 2",
        *words,
    ):
        assert shown in page.text
    assert ("Replies to compare" in page.text) == (method != "reward_model")
    assert f"{METHODS[method].title} · tiny · {job.id}" in ann.get("/console").text


def finished(pond, folder, rows, right, **settings):
    """Ends a job of two steps, with that many of its 20 held-out rows right."""
    train, held_out = (
        write_jsonl(folder / name, part)
        for name, part in [("train.jsonl", rows(24)[:4]), ("held-out.jsonl", rows(24)[4:])]
    )
    options = {"model": "tiny", "max_usd": 1, "batch_size": 2} | settings
    job = pond.ann.client.submit(train, held_out=held_out, **options)
    pond.tick()
    pond.attempt(job).succeed_with_preferences(lambda _: right / 40, lambda row: int(row < right))
    pond.tick()
    return job


def test_runs_with_unalike_losses_are_ranked_by_accuracy(pond, visit, tmp_path):
    ann = visit(pond.ann)
    poor = finished(pond, tmp_path, sum_pairs, 5, method="dpo")
    good = finished(pond, tmp_path, sum_pairs, 18, method="dpo", beta=0.5, full=True)
    page = ann.get(f"/console/compare?job={poor.id}&job={good.id}")
    assert next(link for link in page.links if "/jobs/" in link).endswith(good.id)
    for shown in ("differ in “Beta”", "90% 70% to 97% Best", "-65 points Worse", "held-out pairs"):
        assert shown in page.text
    assert ("Full tuning Yes" in page.text, "LoRA" in page.text) == (True, False)
    assert charts(page)[-1] == "held-out-accuracy"
    by_loss = ann.get(next(link for link in page.links if link.endswith("by=loss")))
    assert ("Rank them by accuracy." in by_loss.text, "Best" in by_loss.text) == (True, False)

    other = finished(pond, tmp_path, sum_pairs, 20, method="reward_model")
    mixed = ann.get(f"/console/compare?job={poor.id}&job={other.id}")
    assert ("different methods" in mixed.text, "Best" in mixed.text) == (True, False)

    whole = ann.get(f"/console/jobs/{good.id}")
    shard = next(link for link in whole.links if link.endswith("model.safetensors"))
    assert (ann.http.get(shard).content, "adapter" in whole.text) == (b"weights", False)


@pytest.mark.parametrize("values", [[-3.0, -3.0], [-80.0, 0.001], [0.0, 2.0], [-1e-9, -2e-9]])
def test_rewards_of_any_sign_are_drawn_on_a_linear_axis(values):
    chart = draw([[Point(*one) for one in enumerate(values, 1)]], len(values), "linear")
    first, last = chart.traces[0].markers
    assert not chart.is_logarithmic
    assert (min(first.y, last.y) >= 0, max(first.y, last.y) <= 100) == (True, True)
    assert (first.y > last.y) == (values[0] < values[1])
