"""Evaluations on the service: their cap, their bills, and how they read everywhere."""

import json
import shutil

import pytest

from millpond import InputError
from millpond.cli import job_view
from millpond_platform.common.errors import WallTimeError
from millpond_platform.common.hashes import sha256
from millpond_platform.results import events
from millpond_platform.results.adapter import ARCHIVE
from millpond_platform.results.scoring import ScoredRow
from support.adapters import save_random_adapter
from support.console import Visitor

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as OpenAI's package calls its routes
SECRET = "<b>a secret reply</b>"


def score(pond, job, loss=1.0, rows=None):
    """Scores the first rows, or all of them. Returns the attempt's run."""
    pond.tick()
    pond.tick(10)
    attempt = pond.attempt(job)
    total = attempt.run.plan.held_out.rows
    texts = {"prompt": "Why?", "expected": "So.", "generated": SECRET, "passed": {"exact": False}}
    found = [
        ScoredRow(file="a", line=n, sha256="", loss=loss * 2, tokens=2, text_bytes=5, **texts)
        for n in range(rows or total)
    ]
    attempt.train(1, 0)
    attempt.emit(events.Scored(done=len(found), total=total, seconds=1, rows=found))
    attempt.end(WallTimeError.of(1) if rows else None)
    pond.tick()
    return attempt.run


def test_the_command_prices_caps_and_pairs(pond, command, millpond, sums, monkeypatch, tmp_path):
    client, losses, runs = pond.ann.client, iter([2, 1.5]), []

    def follow(terminal, _, job_id):
        runs.append(score(pond, client.job(job_id), next(losses)))

    monkeypatch.setattr(job_view, "follow", follow)
    flags = "--submit", "--max-usd", 3, "--max-new-tokens", 8, "--out", tmp_path
    status, out, err = millpond("eval", "tiny", "tiny", sums, *flags)
    assert status == 0, err
    assert err.index("tiny: Estimate") < err.index("Submitted")
    assert "-0.5000 (-0.5000 to -0.5000)" in out
    assert [(run.plan.held_out.rows, run.settings.reply_limit) for run in runs] == [(12, 8)] * 2
    board = json.loads((tmp_path / "scores.json").read_text())
    ids = [one["jobId"] for one in board["subjects"]]
    sweep = client.describe(ids[0]).sweep_id
    assert command("compare", sweep) == (0, board)
    assert 0 < sum(client.job(one).accrued_spend_usd for one in ids) <= 3

    shown = " ".join(millpond("status", ids[1])[1].split())
    assert "Method Evaluation State succeeded Rows 12/12" in shown
    assert "Loss per token, of 12 tiny 1.5000" in shown
    assert "12/12 rows" in millpond("jobs")[1]
    assert "is an evaluation" in millpond("download", ids[0], "--out", tmp_path / "got")[2]
    assert command("compare", tmp_path / "got")[1]["rows"] == 12
    assert not [*pond.ann.openai.fine_tuning.jobs.list()]

    visitor = Visitor(pond.url)
    with visitor.http:
        assert "12 of 12 rows" in visitor.sign_in(pond.ann.key).text
        page = visitor.get(f"/console/jobs/{ids[1]}").text
        assert SECRET in page
        assert "Rows scored 12 of 12" in page
        assert "Learning rate" not in page
        assert "Run again" not in page
        assert "-0.5000 (-0.5000 to -0.5000)" in visitor.get(f"/console/sweeps/{sweep}").text

    pond.ann.openai.files.delete(client.upload(sums).id)
    assert {row.generated for row in client.scores(sweep).subjects[0].rows} == {"[deleted]"}


def test_jobs_and_uploaded_adapters_keep_their_own_templates(pond, sums, tmp_path, tiny_model):
    client, runs = pond.ann.client, []
    job = client.submit(sums, model="tiny", max_usd=3, name="first try")
    pond.tick()
    attempt = pond.attempt(job)
    template = "Ahoy. " + (tiny_model / "chat_template.jinja").read_text()
    folder = save_random_adapter(tmp_path / "adapter", attempt.run.plan, template, seed=1)
    steps = attempt.run.plan.schedule.steps
    attempt.train(1, steps)
    attempt.publish(steps)
    shutil.copytree(folder, f"{attempt.folder}/adapter", dirs_exist_ok=True)
    attempt.end()
    pond.tick()

    def run(jobs):
        with pytest.raises(InputError, match=f"is needed by {jobs[1].id}"):
            client.delete_model(job)
        runs.extend(score(pond, one) for one in jobs)

    subjects = ["tiny", "first try", folder]
    board = client.evaluate(subjects, sums, max_usd=3, model="tiny", on_queued=run)
    assert [one.name for one in board.subjects] == [*map(str, subjects)]
    base, named, uploaded = (run.plan for run in runs)
    assert (base.parent, named.parent.rank, named.parent) == (None, 16, uploaded.parent)
    assert named.base_model.chat_template_hash == sha256(template.encode())
    assert named.held_out == uploaded.held_out != base.held_out

    # A deleted adapter leaves no copy with its evaluation, which keeps its scores.
    scored, storage = board.subjects[1].job_id, pond.service.storage("red")
    assert client.delete_model(job).derived_jobs == []
    client.delete_file(next(one.id for one in client.files().uploads if one.name == ARCHIVE))
    assert [path for path in storage.files_in("") if path.endswith(".safetensors")] == []
    assert client.scores([scored]).subjects[0].rows


def test_an_evaluation_keeps_a_model_past_its_retention_only_while_it_runs(pond, sums, tiny_model):
    client, storage = pond.ann.client, pond.service.storage("red")
    job = client.submit(sums, model="tiny", full=True, max_usd=3, retention_days=1)
    pond.tick()
    pond.attempt(job).succeed_with_model(tiny_model)
    pond.tick(1)

    def run(jobs):
        pond.tick(2 * 24 * 3600)
        assert storage.exists(f"jobs/{job.id}/model")
        score(pond, jobs[0])

    client.evaluate([job.id], sums, max_usd=3, on_queued=run)
    assert storage.files_in(f"jobs/{job.id}") == {}


def test_an_upload_that_may_not_be_exported_is_not_scored(pond, sums):
    client = pond.ann.client
    client.submit(upload := client.upload(sums), model="tiny", max_usd=3, export_approved=False)
    with pytest.raises(InputError, match="`export_approved` false"):
        client.evaluate(["tiny"], upload, max_usd=3, on_queued=pytest.fail)


def test_a_capped_evaluation_keeps_and_pays_for_its_first_rows(pond, sums):
    def run(jobs):
        score(pond, jobs[0])
        score(pond, jobs[1], rows=5)

    client = pond.ann.client
    board = client.evaluate(["tiny", "tiny"], sums, max_usd=3, on_queued=run)
    whole, part = board.subjects
    assert (board.rows, len(whole.rows), whole.figures["loss"].rows) == (5, 12, 5)
    assert "tiny was scored on 5 of 12 rows." in " ".join(board.notes)
    assert client.job(part.job_id).accrued_spend_usd > 0


@pytest.mark.parametrize(
    ("second", "max_usd", "message"),
    [("no/such-model", 3, "Cannot score no/such-model"), ("tiny", 0.001, "least that is accepted")],
)
def test_a_refusal_queues_nothing(pond, sums, second, max_usd, message):
    with pytest.raises(InputError, match=message):
        pond.ann.client.evaluate(["tiny", second], sums, max_usd=max_usd)
    assert not [*pond.ann.client.jobs()]
