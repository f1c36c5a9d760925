"""Several settings under one cap, their ranking, and where their metrics go."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from millpond_platform.results import events
from millpond_platform.runs.tensorboard_log import TensorBoardWriter
from millpond_platform.system.storage import Storage
from support.rows import sum_chats, write_jsonl


def finish(pond, job_id, loss, replies=()):
    pond.tick()
    pond.ray.attempts[f"{job_id}-1"].succeed_with_scores(loss, replies)
    pond.tick()


def scalars(folder, tag):
    return [(one.step, one.value) for one in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def test_a_sweep_shares_its_cap_and_is_ranked_row_by_row(pond, command, millpond, sums, tmp_path):
    held_out = write_jsonl(tmp_path / "other-sums.jsonl", sum_chats(24)[12:])
    job = [sums, "--eval", held_out, "--model", "tiny"]
    status, page = command("submit", *job, "--lr", "5e-5, 1e-4,2e-4", "--max-usd", 2)
    slow, good, close = ids = [one["id"] for one in page["jobs"]]
    sent = [pond.ann.client.describe(one).submission for one in ids]
    assert [one["job"]["recipe"]["optimizer"]["learningRate"] for one in sent] == [5e-5, 1e-4, 2e-4]
    assert (status, [one["capUsd"] for one in page["jobs"]]) == (0, [0.666666, 0.666667, 0.666667])
    assert [one["budget"]["maximumSpendUsd"] for one in sent] == [2] * 3  # which a bill may reach

    # The rows differ far more than the runs do, which only a paired interval sees through.
    finish(pond, slow, lambda row: row + 0.2 + row % 2 / 100, ["yes", "yes"])
    finish(pond, good, lambda row: row, ["yes", "no"])
    unfinished = command("compare", *ids)[1]["runs"][-1]
    assert (unfinished["name"], unfinished["place"]) == (close, None)
    finish(pond, close, lambda row: row + (0.5 if row % 2 else -0.4), ["no", "no"])

    pond.ann.client.download(slow, tmp_path / "slow")
    runs = command("compare", tmp_path / "slow", good, close)[1]["runs"]
    assert [one["name"] for one in runs] == [good, close, str(tmp_path / "slow")]
    assert runs[0]["settings"] == {"lr": 1e-4}
    assert runs[1]["behindFirst"]["low"] < 0 < runs[2]["behindFirst"]["low"] < 0.205
    assert [one.name for one in pond.ann.client.compare(ids, "exact").runs] == ids
    assert pond.ann.client.compare(page["id"]) == pond.ann.client.compare(ids)
    assert millpond("compare", page["id"][:12])[1].endswith(
        f"not significantly better than {close}.\n"
    )

    _, other = command("submit", sums, "--model", "tiny", "--max-usd", 1)
    finish(pond, other["id"], lambda _: 0)
    for arguments, message in [
        ([good, other["id"]], "different held-out tokens"),
        ([good, "--by", "answer"], "--answer-regex"),
        ([good, tmp_path], "holds no result.json"),
    ]:
        status, said = command("compare", *arguments)
        assert (status, message in said["error"]["message"]) == (2, True)


def test_a_sweep_that_is_refused_in_part_queues_nothing(pond, command, sums):
    command("balance", "--team", "red", "--set", 1.5)
    status, said = command("submit", sums, "--model", "tiny", "--lr", "1e-4,2e-4", "--max-usd", 2)
    assert (status, said["error"]["code"]) == (2, "insufficient_funds")
    assert "The cap of $2.00 is more than the $1.50" in said["error"]["message"]
    assert list(pond.ann.client.jobs()) == []
    for rates in ("1e-4,1e-4", "1e-4,", "1e-4,0", "1e-4;2e-4"):
        status, said = command("submit", sums, "--model", "tiny", "--lr", rates, "--max-usd", 1)
        assert (status, "--lr" in said["error"]["message"]) == (2, True)
    assert "Only `submit`" in command("check", sums, "--lr", "1,2")[1]["error"]["message"]


def test_each_combination_is_priced_and_has_its_own_defaults(pond, command, millpond, sums):
    job = [sums, "--model", "tiny", "--rank", "4,8", "--epochs", "1,50"]
    _, quote = command("estimate", *job)
    costs = [one["quote"]["estimate"]["cost"]["expectedUsd"] for one in quote["jobs"]]
    alone = pond.ann.client.estimate(sums, model="tiny", rank=8, epochs=50).cost.expected_usd
    assert (costs[0] < costs[1], costs[3]) == (True, alone)
    assert quote["expectedUsd"] == pytest.approx(sum(costs))
    assert "rank=8 epochs=50 " in millpond("estimate", *job)[1]

    _, sweep = command("submit", *job, "--max-usd", quote["recommendedMaximumUsd"])
    details = [pond.ann.client.describe(one["id"]) for one in sweep["jobs"]]
    adapters = [(one.recipe["lora"]["rank"], one.recipe["lora"]["alpha"]) for one in details]
    assert adapters == [(4, 8), (4, 8), (8, 16), (8, 16)]
    assert details[1].name == "sums.jsonl rank=4 epochs=50"
    assert details[0].cap_usd < details[1].cap_usd
    assert sweep["id"] in millpond("status", details[0].job.id)[1]
    assert "rank=8 epochs=1 " in millpond("status", sweep["id"])[1]
    assert {one["state"] for one in command("cancel", sweep["id"])[1]["jobs"]} == {"cancelling"}

    _, sweep = command("submit", *job[:5], "--alpha", 3, "--max-usd", 1)
    recipes = [pond.ann.client.describe(one["id"]).recipe for one in sweep["jobs"]]
    assert [one["lora"]["alpha"] for one in recipes] == [3, 3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-length", "2,048"], "with no comma in it"),
        (["--rank", "8,1.5"], "--rank is '8,1.5'. Give an integer"),
        (["--lr", "1e-4,nan"], "--lr needs one or more numbers"),
        (["--seed", "1,2,3,4,5,6", "--rank", "1,2,3,4,5,6"], "36 combinations"),
    ],
)
def test_a_bad_grid_is_refused_before_any_upload(pond, command, sums, flags, message):
    status, said = command("submit", sums, "--model", "tiny", "--max-usd", 1, *flags)
    assert (status, message in said["error"]["message"]) == (2, True)
    assert pond.ann.http.get("/v1/files").json()["data"] == []


def test_a_download_has_its_metrics_for_tensorboard(pond, command, sums, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = pond.ann.client.submit(sums, model="tiny", max_usd=1, max_steps=2)
    finish(pond, job.id, lambda _: 2, ["yes", "no"])
    for _ in "12":
        assert command("download", job.id, "--out", "out", "--tensorboard")[0] == 0
    assert scalars("out/tensorboard", "train/loss") == [(1, 1), (2, 0.5)]
    assert scalars("out/tensorboard", "held_out/exact") == [(0, 0), (2, 0.5)]


def test_tensorboard_follows_a_run_over_its_attempts(tmp_path):
    def step(number):
        figures = {"gradient_norm": 1, "learning_rate": 1, "tokens": 10, "seconds": 2}
        return events.Stepped(step=number, loss=number / 4, peak_memory_bytes=1, **figures)

    killed = TensorBoardWriter(Storage.at(tmp_path), 1)
    for event in (step(1), step(2), events.Checkpointed(step=2, name=""), step(3)):
        killed.add(event)
    assert scalars(tmp_path / "tensorboard", "train/tokens_per_second") == [(1, 5), (2, 5)]
    with TensorBoardWriter(Storage.at(tmp_path), 2) as board:
        for event in (step(3), events.Evaluated(step=3, loss=1.5, seconds=1)):
            board.add(event)
    assert scalars(tmp_path / "tensorboard", "train/loss") == [(1, 0.25), (2, 0.5), (3, 0.75)]
    assert scalars(tmp_path / "tensorboard", "held_out/loss") == [(3, pytest.approx(1.5))]
