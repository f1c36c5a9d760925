"""How the commands show, rank and track runs of the preference methods and of full tuning."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from millpond.cli.local.run_view import LocalCaps, RunView
from millpond.cli.terminal import Terminal
from millpond_platform.common.errors import InputError
from millpond_platform.results import events
from millpond_platform.results.comparison import ComparedRun, compare
from millpond_platform.results.result import evaluations_of
from millpond_platform.results.scores import share_change
from millpond_platform.runs.tensorboard_log import TensorBoardWriter
from millpond_platform.spec.plan import Parent
from millpond_platform.system.settings import Settings
from millpond_platform.system.storage import Storage
from support.rows import sum_labels, sum_pairs, write_jsonl
from support.runs import CPU


@pytest.fixture
def files(tmp_path):
    rows = sum_pairs(24)
    return write_jsonl(tmp_path / "a.jsonl", rows[:4]), write_jsonl(tmp_path / "b.jsonl", rows[4:])


@pytest.fixture
def finished(pond, files):
    def run(loss, right, **settings):
        """Ends a job with that loss, and with that many of its 20 held-out pairs right."""
        options = {"model": "tiny", "method": "dpo", "batch_size": 2} | settings
        job = pond.ann.client.submit(files[0], held_out=files[1], max_usd=1, **options)
        pond.tick()
        pond.attempt(job).succeed_with_preferences(lambda _: loss, lambda row: int(row < right))
        pond.tick()
        return job

    return run


def test_losses_are_ranked_only_where_they_are_alike(pond, finished, command, millpond, sums):
    client = pond.ann.client
    jobs = finished(0.5, 18), finished(0.4, 15, sft_weight=1), finished(0.1, 5, beta=0.5)
    plain, weighted, other_beta = (job.id for job in jobs)

    alike = client.compare([plain, weighted])
    assert (alike.by, alike.note, alike.runs[0].name) == ("loss", None, weighted)
    assert client.compare([weighted, plain], "accuracy").runs[0].name == plain

    first, second = (unalike := client.compare([other_beta, plain])).runs
    assert (unalike.by, first.name, first.accuracy.value) == ("accuracy", plain, 0.9)
    assert (second.behind_first.value, second.behind_first.high < 0) == (pytest.approx(-0.65), True)
    shown = millpond("compare", other_beta, plain)[1]
    assert "90% (70% to 97%)" in shown
    assert "Ranked by preference accuracy, on the same 20 held-out pairs." in shown
    assert "differ in --beta, so their losses cannot be compared." in shown
    folders = [pond.attempt(job).folder for job in jobs[::2]]
    runs = command("compare", *folders)[1]["runs"]
    assert [run["settings"] for run in runs] == [{"beta": 0.1}, {"beta": 0.5}]

    sft = client.submit(sums, model="tiny", max_usd=1)
    pond.tick()
    pond.attempt(sft).succeed_with_scores(lambda _: 0)
    pond.tick()
    for arguments, message in [
        ([plain, other_beta, "--by", "loss"], "Rank them --by accuracy."),
        ([plain, sft.id], f"(DPO) and {sft.id} (SFT) were trained by different methods"),
        ([sft.id, "--by", "accuracy"], "--method dpo"),
    ]:
        status, said = command("compare", *arguments)
        assert (status, message in said["error"]["message"]) == (2, True)
    listed = [line.split()[2] for line in millpond("jobs")[1].splitlines()]
    assert listed == ["Method", "SFT", "DPO", "DPO", "DPO"]


def test_losses_against_different_references_are_not_ranked(pond, finished):
    def compared(name, plan):
        return ComparedRun(name, "succeeded", history.result(plan, run.settings, None), {})

    folder = pond.attempt(finished(0.5, 18)).folder
    run, history = folder.run(), folder.history()
    parent = Parent(sha256="b" * 64, mode="shared", rank=16, target_modules=("q_proj",))
    runs = [compared("a", run.plan), compared("b", run.plan.model_copy(update={"parent": parent}))]
    assert compare(runs).by == "accuracy"
    with pytest.raises(InputError, match="a and b have different references"):
        compare(runs, "loss")
    renamed = compared("c", run.plan.with_base_named("another name for the same files"))
    assert compare([runs[0], renamed]).by == "loss"


def test_a_tie_counts_as_half_a_row_in_a_paired_change():
    change = share_change([0.5] * 20, [1] * 15 + [0.5] * 5)
    assert 0 < change.low < change.value == 0.375 < change.high


@pytest.mark.parametrize(
    ("flags", "rows", "count"),
    [
        (["--method", "dpo", "--beta", 0.3], sum_pairs, "11 pairs"),
        (["--method", "kto"], sum_labels, "11 rows"),
        (["--method", "reward_model", "--full"], sum_pairs, "11 rows"),
    ],
)
def test_each_method_can_be_swept(pond, command, millpond, tmp_path, flags, rows, count):
    data = write_jsonl(tmp_path / "data.jsonl", rows(12))
    job = [data, "--model", "tiny", *flags, "--lr", "1e-6,3e-6"]
    _, out, _ = millpond("estimate", *job)
    assert (f"tiny: {count}" in out, "Estimate for 2 jobs" in out) == (True, True)
    jobs = command("submit", *job, "--max-usd", 2)[1]["jobs"]
    details = [pond.ann.client.describe(one["id"]) for one in jobs]
    assert [one.recipe["optimizer"]["learningRate"] for one in details] == [1e-6, 3e-6]
    assert {(one.method, one.is_full) for one in details} == {(flags[1], "--full" in flags)}


def test_trackers_and_evaluations_get_the_methods_metrics(pond, finished, command, tmp_path):
    job = finished(0.5, 15)
    folder = pond.attempt(job).folder
    with TensorBoardWriter(Storage.at(tmp_path / "live"), 1) as board:
        for event in folder.history().until(2):
            board.add(event)
    assert command("download", job.id, "--out", tmp_path / "out", "--tensorboard")[0] == 0
    for name in ("live", "out"):
        read = EventAccumulator(str(tmp_path / name / "tensorboard")).Reload()
        for tag, points in {
            "train/preference_accuracy": [(1, 0.5), (2, 1)],
            "train/rejected_reward": [(1, -0.5), (2, -1)],
            "held_out/preference_accuracy": [(0, 0.5), (2, 0.75)],
        }.items():
            assert [(one.step, one.value) for one in read.Scalars(tag)] == points
    assert [one.score for one in evaluations_of(folder.result())] == [0.5, 0.75]


def test_a_local_run_shows_its_method_and_what_it_published(pond, finished, capfd):
    folder = pond.attempt(finished(0.5, 15, full=True)).folder
    reference = events.Timed(part="reference", seconds=3, ended_at=0)
    with Terminal(as_json=False) as terminal:
        view = RunView(terminal, folder, LocalCaps(terminal, Settings(), None, None), mlflow=False)
        view.begin(folder.run(), CPU)
        for event in (reference, *folder.history().until(2)):
            view.event(event)
        view.finish(folder.result())
    out, err = capfd.readouterr()
    for shown in (
        "(DPO, full): 4 pairs, 20 held out, 2 steps",
        "The reference pass took 3.0 s.",
        "loss 0.5000  accuracy 75%  margin +1.125",
        "Held-out loss at step 2: 0.5000, accuracy 75% (53% to 89%)",
    ):
        assert shown in err
    assert "Preference accuracy, of 20" in out
    assert out.endswith(f"Model: {folder}/model\n")
