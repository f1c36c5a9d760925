"""`millpond train` with no cluster: its own Ray comes and goes, whatever ends the run."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import psutil
import pytest
from safetensors.numpy import load_file, save_file

from millpond_platform.runs.folder import RunFolder
from millpond_train.cluster.gpu_driver import SIMULATED_GPUS
from support.cluster import BIN, GONE, is_alive, kill_tree, ray_head, wait_until
from support.listeners import listeners_of
from support.rows import read_jsonl, sum_chats, write_jsonl
from support.runs import make_run

LONG = ["--epochs", 100, "--batch-size", 3, "--dropout", 0.1, "--checkpoint-every", 10]


class Command:
    def __init__(self, arguments, **options):
        self.process = subprocess.Popen(
            [BIN / "millpond", *map(str, arguments), "--json"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )
        self.descendants = set()

    def look(self):
        with suppress(psutil.NoSuchProcess):
            self.descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        return self.descendants

    def wait_for(self, condition):
        wait_until(lambda: (self.look(), condition())[1] or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.communicate()

    def finish(self):
        wait_until(lambda: (self.look(), self.process.poll() is not None)[1], seconds=300)
        out, self.said = self.process.communicate()
        wait_until(lambda: not [member for member in self.descendants if is_alive(member)], GONE)
        return self.process.returncode, json.loads(out or "null")


def named(processes, name):
    found = []
    for one in filter(is_alive, processes):
        with suppress(psutil.NoSuchProcess):
            found += [one] if name in " ".join(one.cmdline()[:1]) else []
    return found


@pytest.fixture(scope="module")
def start():
    started = []

    def start(*arguments, **options):
        started.append(Command(arguments, **options))
        return started[-1]

    yield start
    for command in started:
        if command.process.poll() is None:
            kill_tree(command.process)


@pytest.fixture(scope="module")
def train(start, tiny_model, sums):
    return lambda out, *flags, **options: start(
        "train", sums, "--model", tiny_model, "--out", out, *flags, **options
    )


def has_checkpoint(out):
    return lambda: any(out.glob("checkpoints/*/manifest.json"))


@pytest.fixture(scope="module")
def watched(train, tmp_path_factory):
    """A whole run beside someone else's Ray, and what was seen of it while it trained."""
    folder = tmp_path_factory.mktemp("unbroken")
    out, home = folder / "run", folder / "home"
    home.mkdir()
    (folder / "deepspeed.py").write_text("raise SystemExit('taken from the working directory')")
    with ray_head("--num-cpus=1") as other:
        environment = os.environ | {"RAY_ADDRESS": other.url, "HOME": str(home)}
        environment["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "2"
        command = train(out, *LONG, "--eval-every", 10, env=environment, cwd=folder)
        command.wait_for(has_checkpoint(out))
        ray_home = Path(named(command.look(), "raylet")[0].environ()["HOME"])
        seen = SimpleNamespace(
            out=out,
            home=home,
            listeners=listeners_of(command.process),
            ray_home=ray_home,
            in_ray_home={path.name for path in ray_home.iterdir()},
            mode=ray_home.stat().st_mode & 0o777,
        )
        status, result = command.finish()
        assert status == 0, command.said
        assert result == json.loads((out / "result.json").read_text())
        assert other.is_ready()
        seen.others_jobs = other.get("/api/jobs/")
    return seen


@pytest.fixture(scope="module")
def unbroken(watched):
    return RunFolder(str(watched.out))


def test_every_port_of_every_process_is_on_loopback(watched):
    for name in ("gcs_server", "raylet", "TrainController", "RayTrainWorker"):
        assert any(name in one.process for one in watched.listeners), name
    assert [one for one in watched.listeners if not one.is_on_loopback] == []


def test_it_is_private_and_leaves_another_ray_alone(watched):
    assert (watched.mode, watched.others_jobs) == (0o700, [])
    assert {"ray_bootstrap_config.yaml", "ray"} <= watched.in_ray_home
    assert not watched.ray_home.exists()
    assert not list(watched.home.glob("*ray*"))


def test_training_does_not_wait_for_trains_controller_to_fetch_each_report(unbroken):
    history = unbroken.history()
    steps = history.steps
    pauses = [
        steps[at + 1].ended_at - steps[at + 1].seconds - steps[at].ended_at - evaluated.seconds
        for at, evaluated in history.evaluations.items()
        if at in steps and at + 1 in steps
    ]
    assert len(pauses) > 20
    assert median(pauses) < 1  # the controller looks every two seconds


def test_ctrl_c_then_a_killed_worker_then_kill_9_and_still_the_same_bytes(
    start, train, unbroken, tmp_path
):
    command = train(tmp_path, *LONG)
    command.wait_for(has_checkpoint(tmp_path))
    os.killpg(command.process.pid, signal.SIGINT)
    status, result = command.finish()
    assert (status, result["error"]["code"]) == (130, "interrupted")
    assert any(tmp_path.glob(f"checkpoints/step-{result['steps']:07}-*"))

    command = start("resume", tmp_path)
    command.wait_for(lambda: any(tmp_path.glob("checkpoints/*-002/manifest.json")))
    named(command.look(), "RayTrainWorker")[0].kill()
    status, result = command.finish()
    assert (status, result["error"]["code"]) == (1, "worker_failed")
    assert "millpond resume" in command.said

    command = start("resume", tmp_path)
    command.wait_for(lambda: any(tmp_path.glob("checkpoints/*-003/manifest.json")))
    command.process.kill()
    command.finish()

    status, result = start("resume", tmp_path).finish()
    assert (status, result["adapterSha256"]) == (0, unbroken.result().adapter_sha256)
    steps = [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl")]
    assert steps == list(range(1, unbroken.result().steps + 1))
    assert start("resume", tmp_path).finish() == (0, result)


def test_ctrl_c_while_ray_is_starting(train, tmp_path):
    command = train(tmp_path, *LONG)
    command.wait_for(lambda: named(command.look(), "gcs_server"))
    os.killpg(command.process.pid, signal.SIGINT)
    status, result = command.finish()
    assert (status, result["steps"]) == (130, 0)


@pytest.mark.slow
def test_a_hung_worker_is_ended_at_the_time_limit(start, tiny_model, sums, tmp_path):
    # `train` would refuse so short a limit, and a stored run must still go on.
    limit = {"resourceLimits": {"wallTimeMs": 8000}}
    command = start(
        "resume", make_run(tmp_path / "run", tiny_model, sums, epochs=100, recipe=limit)
    )
    command.wait_for((tmp_path / "run/attempts/1/events/000001.jsonl").exists)
    named(command.look(), "RayTrainWorker")[0].suspend()
    status, result = command.finish()
    assert (status, result["error"]["code"]) == (1, "wall_time_exceeded")


@pytest.mark.alone
def test_a_cap_in_dollars_holds_for_the_whole_command(start, train, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", sum_chats(2_000))
    began = time.time()
    command = train(tmp_path / "run", rows, *LONG, "--max-usd", 0.08, "--hourly-usd", 3.6)
    status, result = command.finish()
    assert (tmp_path / "run/result.json").stat().st_mtime < began + 80
    assert (status, result["error"]["code"]) == (1, "spend_cap_reached")
    assert re.search(r"Estimate: .*\$.*\n.*may stop early", command.said)
    assert result["adapterSha256"]
    status, result = start("resume", tmp_path / "run", "--max-seconds", 1).finish()
    assert (status, result["error"]["code"]) == (2, "cap_below_minimum")


def test_a_workers_named_error_reaches_the_user(train, tiny_model, tmp_path):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * float("nan")
    save_file(weights, broken / "model.safetensors", {"format": "pt"})
    command = train(tmp_path / "run", "--model", broken)
    status, result = command.finish()
    assert (status, result["error"]["code"]) == (1, "non_finite_loss")
    assert "Traceback" not in command.said


@pytest.mark.slow
def test_more_workers_than_the_machine_or_the_cluster_has(train, tiny_model, sums, tmp_path):
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), BIN / "millpond"]
    arguments = ["train", sums, "--model", tiny_model, "--out", tmp_path / "run", "--workers", "2"]
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*one_core, *arguments], capture_output=True, text=True, env=no_gpu)
    assert (done.returncode, "Use --workers 1" in done.stderr) == (2, True)
    with ray_head("--num-cpus=4", "--num-gpus=1") as head:
        output = head.submit(*arguments).stdout
        assert "has 1 GPU" in output
        assert "exit code 2" in output
        assert not (tmp_path / "run").exists()
        real = ["--runtime-env-json", json.dumps({"env_vars": {SIMULATED_GPUS: "0"}})]
        assert "torch cannot use the GPU" in head.submit(*arguments[:-2], options=real).stdout
        assert not (tmp_path / "run").exists()
        assert head.submit(*arguments[:-2], "--max-steps", 1).returncode == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["placement"] == {"resource": "GPU"}


@pytest.mark.slow
def test_an_evaluation_starts_a_ray_for_each_subject(tiny_model, sums):
    command = Command(["eval", tiny_model, tiny_model, sums, "--max-new-tokens", 2])
    status, board = command.finish()
    assert (status, board["rows"]) == (0, 12), command.said
    assert board["subjects"][1]["figures"]["loss"]["difference"]["value"] == 0
