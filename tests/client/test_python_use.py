"""`Client` as a Python user calls it: with paths, numpy's numbers, and other trainers' names."""

from pathlib import Path

import numpy as np
import pytest

from millpond import Client, InputError
from millpond.keywords import in_python_words
from support.console import MARKUP, finish_with_replies

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.mark.parametrize(
    ("keywords", "meant"),
    [
        ({"learning_rate": 1}, "`lr`"),
        ({"num_train_epochs": 1}, "`epochs`"),
        ({"max_lenght": 1}, "`max_length`"),
        ({"maxLength": 1}, "`max_length`"),
        ({"lora_r": 1}, "`rank`"),
        ({"eval_dataset": 1}, "`held_out`"),
        ({"gradient_accumulation_steps": 1}, "`grad_accum`"),
        ({"loss_type": 1, "method": "grpo"}, "`grpo_loss`"),
        ({"gradient_checkpointing": 1}, "millpond.activationCheckpointing, in `recipe`"),
        ({"zzz": 1}, "`millpond.Options`"),
    ],
)
def test_an_unknown_keyword_is_refused_before_any_file_or_service_is_needed(keywords, meant):
    with Client("http://127.0.0.1:1", "key") as client, pytest.raises(TypeError) as refused:
        client.submit("missing.jsonl", max_usd=1, **keywords)
    assert (meant in str(refused.value), isinstance(refused.value, InputError)) == (True, True)


def test_only_millponds_own_words_are_reworded():
    kept = "--lr.csv, my--lr and a row's '--eval' or \"trainingFile\": `millpond submit --lr`"
    assert in_python_words(f"{kept}. Give --eval, or --max-length.") == (
        f"{kept}. Give `held_out`, or `max_length`."
    )


def test_every_spelling_gives_the_same_job(pond, sums, tmp_path, monkeypatch):
    def recipe_of(**options):
        return client.describe(client.submit("~/sums.jsonl", **{"max_usd": 1} | options)).recipe

    client = pond.ann.client
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "sums.jsonl").write_bytes(sums.read_bytes())
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    (tmp_path / "recipe.yaml").write_text("baseModel: {id: tiny}\noptimizer: {learningRate: 3e-4}")
    own = {"template_kwargs": {"enable_thinking": False}, "rslora": True, "rank": 4}
    plain = recipe_of(model="tiny", lr=3e-4, chat_template=TEMPLATE, **own)
    assert plain["millpond"]["templateKwargs"] == own["template_kwargs"]
    for kind in (str, Path):
        files = {"recipe": kind("~/recipe.yaml"), "chat_template": kind("~/chat.jinja")}
        assert recipe_of(**files, **own) == plain
    snake_case = {
        "base_model": {"id": Path("tiny")},
        "optimizer": {"learning_rate": np.float32(3e-4)},
        "millpond": {"template_kwargs": {"enable_thinking": np.False_}, "chat_template": TEMPLATE},
    }
    numbers = {"rank": np.int64(4), "rslora": np.True_, "max_usd": np.float32(1)}
    assert recipe_of(recipe=snake_case, **numbers) == plain

    for options, start in [
        ({"max_length": 0}, "`max_length` is 0"),
        ({"lr": np.nan}, "`lr` is nan"),
        ({"lr": print}, "`lr` is <built-in"),
        ({"max_usd": -1}, "`max_usd` should be"),
        ({"retention_days": -1}, "`retention_days` should be"),
        ({"beta": 0.2}, "`beta` has no effect under `method` sft"),
        ({"chat_template": "missing.jinja"}, "Cannot read `chat_template` missing.jinja"),
        ({"model": tmp_path}, f"{tmp_path} is a folder on this machine"),
        ({"recipe": {"base_model": {}, "baseModel": {}}}, "recipe has both"),
    ]:
        with pytest.raises(InputError) as refused:
            recipe_of(**{"model": "tiny"} | options)
        assert str(refused.value).startswith(start)


def test_jobs_and_their_results_are_readable(pond, command, millpond, sums):
    client, name = pond.ann.client, f"{MARKUP}\x1b[2J"
    job = client.submit(sums, model="tiny", max_usd=1, name=name, samples=8)
    assert repr(job).startswith(f"<Job Id: {job.id}; State: queued")
    pond.tick()
    finish_with_replies(pond.attempt(job))
    pond.tick()
    named, ranking = next(client.jobs()), client.compare([job])
    assert (named.model, named.loss, ranking.runs[0].job_name) == ("tiny", 1, name)
    for shown in (named, client.describe(job), ranking):
        html = shown._repr_html_()
        assert ("&lt;img" in html, "<img" in html, "\x1b" in repr(shown)) == (True, False, False)
    assert ">2.5000</td>" in client.result(job)._repr_html_()
    assert "Recommended cap: $" in str(client.estimate(sums, model="tiny", samples=8))

    header, row = millpond("jobs")[1].splitlines()
    for column, value in (("Method", "SFT"), ("Model", "tiny"), ("Loss", "1.0000")):
        assert row[header.index(column) :].startswith(value)
    assert MARKUP in millpond("compare", job.id[:12])[1]
    assert (
        "--max-length is 0" in millpond("estimate", sums, "--model", "tiny", "--max-length", 0)[2]
    )
    refused = command("estimate", sums, "--model", "tiny", "--max-length", 2)[1]
    assert "--max-length" in refused["error"]["message"]
