"""Rows in memory and weighted sources, through `Client` and the short request."""

import datasets
import pandas as pd
import pytest

from millpond import Source
from support.rows import sum_chats, write_jsonl
from support.service import refusal


@pytest.fixture
def client(pond):
    return pond.ann.client


def test_rows_in_memory_give_the_plan_of_the_same_rows_in_a_file(client, tmp_path):
    rows = sum_chats(12)
    rows[3]["messages"][-1]["weight"] = 1

    def plan(train, held_out):
        job = client.submit(train, held_out=held_out, model="tiny", max_usd=1)
        return next(one.data["planSha256"] for one in client.events(job.id) if one.data)

    sides = rows[:9], rows[9:]
    files = (write_jsonl(tmp_path / f"{n}.jsonl", side) for n, side in enumerate(sides))
    expected = plan(*files)
    assert plan(tmp_path.glob("0.jsonl"), iter(sides[1])) == expected
    assert plan(pd.DataFrame(sides[0]), datasets.Dataset.from_list(sides[1])) == expected
    assert plan([row["messages"] for row in sides[0]], pd.DataFrame(sides[1])) == expected
    assert plan([sides[0][:4], datasets.Dataset.from_list(sides[0][4:])], sides[1]) == expected


def test_a_quote_counts_a_mix_of_rows_uploads_and_files(client, sums, tmp_path):
    def pairs(word):
        return [{"prompt": f"{word} {n}?", "completion": "Yes."} for n in range(6)]

    upload = client.upload(write_jsonl(tmp_path / "up.jsonl", pairs("up")))
    mix = [Source(pairs("own"), weight=2, name="mine"), Source(upload, rows=2), f"{sums}#weight=.5"]
    quote = client.quote(mix, held_out=pairs("other"), model="tiny", epochs=2)
    assert [(one.name, one.trained_rows) for one in quote.sources] == [
        ("mine", 12),
        ("up.jsonl", 2),
        ("sums.jsonl", 6),
        ("held-out-rows.jsonl", 0),
    ]
    assert quote.trained_tokens == 2 * sum(one.trained_tokens for one in quote.sources)
    assert quote.estimate.configuration.training_rows == 20


def test_the_short_request_takes_sources_among_its_ids(pond, client, sums, tmp_path):
    first = client.upload(sums).id
    second = client.upload(write_jsonl(tmp_path / "b.jsonl", sum_chats(15)[12:])).id

    def checked(train, held_out=None, **more):
        body = {"trainingFile": train, "validationFile": held_out, "model": "tiny", **more}
        return pond.ann.http.post("/v1/millpond/checks", json=body)

    weighted = {"files": [second], "weight": 4}
    sources = checked([first, weighted], [{"files": [first], "rows": 2}]).json()["report"][
        "sources"
    ]
    assert [(one["name"], one["trainedRows"], one["heldOutRows"]) for one in sources] == [
        ("sums.jsonl", 10, 0),
        ("b.jsonl", 12, 0),
        ("sums.jsonl", 0, 2),
    ]
    stale = {"millpond": {"sources": {"train": [weighted]}}}
    for response, code, field in [
        (checked([weighted | {"weight": 0}]), "invalid_request", "trainingFile.0.weight"),
        (checked(first, [weighted]), "invalid_data", "validationFile"),
        (checked("hf://datasets/acme/sums"), "file_not_found", "trainingFile"),
        (checked(first, recipe=stale), "invalid_recipe", "recipe.millpond.sources"),
    ]:
        assert refusal(response)[1:] == (code, field)
