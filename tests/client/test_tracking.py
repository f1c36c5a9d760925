"""MLflow and W&B get a run's metrics while it goes, each of them once, and never hold it up."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from millpond.cli.local.folder_feed import FolderFeed
from millpond.cli.local.run_view import LocalCaps, RunView
from millpond.cli.terminal import Terminal
from millpond.tracking.job_feed import JobFeed
from millpond.tracking.mlflow_runs import MlflowRuns
from millpond.tracking.sender import Backlog
from millpond.tracking.trackers import Trackers
from millpond.tracking.updates import TrackedRun, Update
from millpond_platform.common.errors import InputError, RunInterruptedError
from millpond_platform.results import events
from millpond_platform.results.tracking import Point
from millpond_platform.system.settings import Settings
from support import wandb_server
from support.cluster import wait_until
from support.runs import CPU


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mlflow(database, monkeypatch, request):
    """The real store, with an experiment for this test."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    from mlflow import MlflowClient

    class Reader(MlflowClient):
        def runs(self):
            found = self.get_experiment_by_name(request.node.name)
            return self.search_runs([found.experiment_id]) if found else []

        def curve(self, key):
            stored = (self.get_metric_history(run.info.run_id, key) for run in self.runs())
            return sorted((one.step, one.value) for history in stored for one in history)

    return Reader()


def losses(last):
    return [(step, 1 / step) for step in range(1, last + 1)]


def started(pond, sums, steps):
    job = pond.ann.client.submit(sums, model="tiny", max_usd=1, max_steps=steps, batch_size=1)
    pond.tick()
    return job, pond.attempt(job)


def test_both_follow_a_job_and_a_later_command_adds_only_the_rest(
    pond, command, sums, mlflow, monkeypatch, tmp_path
):
    with wandb_server.running_wandb() as wandb:
        wandb_server.point_at(monkeypatch, wandb.url, tmp_path)
        job, attempt = started(pond, sums, 4)
        wandb.refusals, notes = 1, []
        first = Trackers(notes.append, mlflow=True, wandb=True)
        first.follow(JobFeed(pond.ann.client, job.id))
        attempt.train(1, 2)
        pond.tick()
        wait_until(lambda: mlflow.curve("train/loss") == losses(2))
        wait_until(lambda: any("W&B is not taking" in note for note in notes))
        assert first.close(120) is None
        assert wandb.runs[job.id].curve("train/loss") == losses(2)
        assert mlflow.runs()[0].info.status == "RUNNING"

        attempt.succeed_with_scores(lambda _: 2, ["yes", "no"])  # which makes steps 1 and 2 again
        pond.tick()
        status, places = command("track", job.id[:12], "--mlflow", "--wandb")

    name = f"{sums.name} ({job.id})"
    assert (status, places["wandb"]) == (0, {name: f"{wandb.url}/ann/millpond/runs/{job.id}"})
    [run], [theirs] = mlflow.runs(), wandb.runs.values()
    assert (run.info.run_name, run.info.status) == (name, "FINISHED")
    assert (run.data.params["lr"], run.data.tags["publishedStep"]) == ("0.0002", "4")
    assert (theirs.fields["displayName"], theirs.exit_code) == (name, 0)
    for tracker in (mlflow, theirs):
        assert tracker.curve("train/loss") == losses(4)
        assert tracker.curve("held_out/loss") == [(0, 9), (4, 2)]
        assert tracker.curve("held_out/exact") == [(0, 0), (4, 0.5)]
    stored = (path.read_bytes() for path in pond.service.settings.home.rglob("*") if path.is_file())
    assert not any(wandb_server.KEY.encode() in content for content in stored)


def test_a_hung_tracker_neither_fails_nor_holds_a_sweep(pond, millpond, command, sums, monkeypatch):
    def finish(job):
        pond.tick()
        pond.attempt(job).succeed()
        pond.tick()

    monkeypatch.setattr("millpond.cli.trackers.SECONDS_TO_CLOSE", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "100000")
        sweep = ["submit", sums, "--model", "tiny", "--lr", "1e-4,2e-4", "--max-usd", 2]
        assert "millpond track" in command(*sweep, "--mlflow")[1]["error"]["message"]
        running = pool.submit(millpond, *sweep, "--wait", "--mlflow")
        wait_until(lambda: len(list(pond.ann.client.jobs())) == 2)
        jobs = [named.job for named in pond.ann.client.jobs()][::-1]
        silent.settimeout(180)
        finish(jobs[0])
        with silent.accept()[0]:  # the tracker has a request, and never answers it
            finish(jobs[1])
            status, _, said = running.result()
    assert status == 0
    assert f"`millpond track {jobs[0].id} {jobs[1].id} --mlflow` sends the rest." in said


def test_a_request_that_fails_after_it_was_stored_is_not_doubled(mlflow, monkeypatch):
    from mlflow import MlflowClient

    def send(first, last, at):
        points = [Point(step, at, {"train/loss": 1 / step}) for step in range(first, last + 1)]
        backlog.add(Update(run=TrackedRun("job-1", "one", {"lr": 1}), points=points))
        return backlog.send()

    def store_and_fail(*arguments, **more):
        store(*arguments, **more)
        raise OSError("http://ann:secret@tracker timed out")

    store, reports = MlflowClient.log_batch, []
    backlog = Backlog(MlflowRuns(), reports.append)
    with monkeypatch.context() as outage:
        outage.setattr(MlflowClient, "log_batch", store_and_fail)
        assert not send(1, 1, at=1)
    assert send(2, 2, at=2)
    with monkeypatch.context() as outage:
        outage.setattr(MlflowClient, "log_batch", store_and_fail)
        assert (send(3, 4, at=3), send(5, 5, at=4)) == (False, False)
    assert send(3, 6, at=5)
    assert (len(mlflow.runs()), mlflow.curve("train/loss")) == (1, losses(6))
    assert [one.kind for one in reports] == ["failed", "opened", "failed"]
    assert reports[0].text == "http://tracker timed out"


def test_a_resumed_local_run_is_the_same_run(pond, sums, mlflow):
    def send(feed, is_last):
        for update in feed.updates(is_last=is_last):
            backlog.add(update)
        assert backlog.send()

    _, attempt = started(pond, sums, 4)
    attempt.train(1, 3)
    attempt.end(RunInterruptedError("It was paused."))
    backlog = Backlog(MlflowRuns(), print)
    send(FolderFeed(attempt.folder), is_last=True)
    assert mlflow.runs()[0].info.status == "KILLED"

    backlog, feed = Backlog(MlflowRuns(), print), FolderFeed(attempt.folder)
    attempt.folder.begin_attempt(attempt.run)
    figures = {"gradient_norm": 1, "learning_rate": 1, "tokens": 1, "seconds": 1}
    for step in (3, 4):
        feed.add(events.Stepped(step=step, loss=1 / step, peak_memory_bytes=1, **figures))
    send(feed, is_last=False)
    assert mlflow.curve("train/loss") == losses(4)
    assert [run.info.status for run in mlflow.runs()] == ["RUNNING"]
    send(feed, is_last=True)  # with no result, as when its storage has failed
    assert [run.info.status for run in mlflow.runs()] == ["FAILED"]


def test_a_local_run_is_sent_with_its_settings_and_no_buckets_key(pond, sums, monkeypatch):
    asked = {"max_steps": 4, "batch_size": 1, "eval_every": 1, "early_stopping": 2}
    job = pond.ann.client.submit(sums, model="tiny", max_usd=1, **asked)
    pond.tick()
    run = next(FolderFeed(folder := pond.attempt(job).folder).updates(is_last=False)).run
    assert (run.name, run.settings["earlyStopping"]) == (str(folder), 2)

    url = "s3://id:hunter2@runs/first?endpoint_override=127.0.0.1:1&region=us-east-1"
    folder.storage = replace(folder.storage, location=url)
    monkeypatch.setattr("millpond.cli.local.folders.RunFolder", lambda _: folder)  # no connection
    assert next(FolderFeed(folder).updates(is_last=False)).run.name == "s3://runs/first"


def test_a_local_run_waits_for_no_tracker_past_its_cap(pond, sums, monkeypatch):
    waits = []
    monkeypatch.setattr(Trackers, "close", lambda _, seconds: waits.append(seconds))
    _, attempt = started(pond, sums, 1)
    with Terminal(as_json=False) as terminal:
        caps = LocalCaps(terminal, Settings(), None, 1_000)
        RunView(terminal, attempt.folder, caps).begin(attempt.run, CPU)
        monkeypatch.setattr("time.time", lambda: terminal.began_at + 995)
    assert waits == [pytest.approx(3)]


def test_a_tracker_that_is_not_set_up_is_refused_before_any_work(
    command, sums, mlflow, monkeypatch, tmp_path
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://")
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
        MlflowRuns()
    with wandb_server.running_wandb() as wandb:
        wandb_server.point_at(monkeypatch, wandb.url, tmp_path)
        monkeypatch.delenv("WANDB_API_KEY")
        status, said = command("train", sums, "--model", "m", "--out", tmp_path / "new", "--wandb")
    assert (status, "WANDB_API_KEY" in said["error"]["message"]) == (2, True)
    assert not (tmp_path / "new").exists()
