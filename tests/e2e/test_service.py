"""One real service, on its own Ray, training real jobs.

The tests share it. Each passes alone, or after those above it.
"""

import hashlib
import io
import json
import math
import os
import re
import signal
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
from ponder_sdk import wire
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from millpond.cli.local.folders import chat_locally
from millpond_platform.runs.folder import RunFolder
from millpond_platform.spec.methods import METHODS
from millpond_platform.wire.openai.chat import ChatRequest, Completion
from support import openpond
from support.cluster import BIN, GONE, is_alive, ray_head, wait_until
from support.listeners import answer_to_a_call, listeners_of
from support.oracle import train_plainly
from support.rows import read_jsonl, sum_pairs, user, write_jsonl
from support.runs import free_port
from support.service import Member, half_sent, refusal
from support.serving import COMMIT, Serving, hub_cache, ray_jobs_of

ROOT = Path(__file__).parents[2]
LONG = {"model": "tiny", "max_usd": 1, "epochs": 100, "batch_size": 2, "dropout": 0.1}
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"  # as in the docs, but here it is the tiny model
SERVE_ON_A_DEAD_RAY = """
import os, signal
from millpond.cli.app import main
from millpond_serve.launch import head

wait = head._wait_until_started

def wait_and_kill(started):
    wait(started)
    os.killpg(started.process.pid, signal.SIGKILL)

head._wait_until_started = wait_and_kill
main()
"""


@pytest.fixture(scope="module")
def serving(tiny_model, tmp_path_factory, millpond_home):
    folder = tmp_path_factory.mktemp("service")
    hub_cache(millpond_home / "hub", HUB_NAME, tiny_model)
    flags = ["--hourly-usd", 3.6, "--local-model", f"tiny={tiny_model}"]
    with ExitStack() as stack:
        with ray_head("--num-cpus=1"):  # someone else's, which it must not take for its own
            environment = os.environ | {"MILLPOND_CHAT_IDLE_SECONDS": "10"}
            serving = stack.enter_context(Serving(folder / "home", *flags, environment=environment))
        yield serving


@pytest.fixture(scope="module")
def ann(serving):
    with closing(Member(serving.url, serving.key, "default")) as member:
        yield member


def has_made(ann, job_id, steps):
    job = ann.client.job(job_id)
    assert not job.state.is_terminal, job
    return job.rollout_progress.groups_completed >= steps


def replicas(serving, deployment):
    deployments = serving.ask_ray("/api/serve/applications/")["applications"]["millpond"]
    return deployments["deployments"][deployment]["replicas"]


def result_of(ann, job_id):
    ended = ann.client.wait(job_id, timeout=300)
    assert ended.state == "succeeded", ended
    return ann.http.get(f"/v1/millpond/jobs/{job_id}/outputs/result").json()


def test_it_says_that_it_is_starting_and_keeps_keys_out_of_its_log(serving):
    assert re.search("is starting.*is ready.*millpond keys create", serving.said, re.DOTALL)
    assert "MILLPOND_API_KEY" not in serving.said


def test_rays_folder_is_private_and_has_no_client_server(serving):
    folder = serving.ray_folder()
    assert folder.stat().st_mode & 0o777 == 0o700
    logs = [path.name for path in (folder / "ray/session_latest/logs").iterdir()]
    assert "raylet.out" in logs
    assert not [name for name in logs if "client_server" in name]
    [api] = replicas(serving, "Api")
    assert Path(psutil.Process(api["pid"]).cwd()) == folder


def test_the_proxy_reads_no_more_of_an_upload_than_the_service_asks_for(serving):
    size, beginning = 1 << 30, bytes(32 << 20)
    with half_sent(serving.url, serving.key, size) as first:
        first.sendall(beginning)
        with half_sent(serving.url, serving.key, size) as waiting:
            waiting.settimeout(2)
            with pytest.raises(TimeoutError):
                waiting.sendall(beginning)


def test_ponder_sdk_goes_from_a_bundle_to_an_adapter_and_its_receipt(serving, ann, tiny_model):
    training = ann.ponder.training
    assert training.capabilities()["methods"] == [*METHODS]
    assert training.gpu_catalog()["offerings"][0]["totalHourlyUsd"] == 3.6
    model = openpond.base_model(HUB_NAME, tiny_model, "managed", COMMIT)
    bundle = openpond.bundle(model)
    assert training.stage_artifact(bundle)["sourceManifest"] == bundle["sourceManifest"]
    job = training.create_job(openpond.submission(model, bundle))
    result = result_of(ann, job["id"])
    job = training.get_job(job["id"])
    assert training.list_jobs()["jobs"] == [job]

    points = [e["data"] for e in training.events(job["id"]) if "metricKind" in e["data"]]
    assert [point["step"] for point in points] == [1, 2, 3, 4, 5]
    assert result["finalLoss"] < result["baselineLoss"]
    assert any(line["message"].startswith("Step 5/5") for line in training.logs(job["id"]))

    listed = training.outputs(job["id"])
    fetched = {one["kind"]: ann.http.get(one["artifactRef"]).content for one in listed["outputs"]}
    for kind, content in fetched.items():
        hashes = [one["contentHash"] for one in listed["outputs"] if one["kind"] == kind]
        assert hashlib.sha256(content).hexdigest() == hashes[-1]
    with tarfile.open(fileobj=io.BytesIO(fetched["adapter"])) as archive:
        weights = archive.extractfile("adapter/adapter_model.safetensors").read()
    assert hashlib.sha256(weights).hexdigest() == result["adapterSha256"]
    receipt = listed["receipt"]
    assert wire.canonical_json(receipt).encode() == fetched["receipt"]
    assert (receipt["cleanupComplete"], receipt["submissionHash"]) == (True, job["submissionHash"])
    assert 0 < receipt["spendUsd"] == job["accruedSpendUsd"]
    assert receipt["spendUsd"] == pytest.approx(receipt["durationSeconds"] / 1000, abs=2e-6)

    in_ray = serving.ask_ray(f"/api/jobs/{job['id']}-1")
    assert (in_ray["metadata"]["name"], in_ray["metadata"]["team"]) == (
        "Sums <b>& more</b>",
        "default",
    )
    assert serving.key not in json.dumps(serving.ask_ray("/api/jobs/"))


@pytest.mark.slow
def test_ponder_sdk_goes_from_a_configuration_to_an_adapter(serving, ann, tiny, sums, tmp_path):
    models, training = ann.ponder.models, ann.ponder.training
    assert "tiny" in [candidate["id"] for candidate in models.configuration_candidates()]
    synced = models.upsert("team/sums:1", openpond.project_sync(tiny))
    assert models.get("team/sums:1")["project"] == synced
    recipe = openpond.recipe(tiny) | {"millpond": {"precision": "fp32"}}
    save = openpond.project_save(tiny, recipe=recipe)
    assert models.check_configuration(save)["canSave"]
    project = models.save_configuration(save)
    assert models.list() == [synced, project]

    upload = ann.client.upload(sums)
    unwanted, wanted = (
        training.prepare_run(openpond.preparation(project, upload, n)) for n in "12"
    )
    training.cancel_preparation(unwanted["plan"]["id"], openpond.control(unwanted))
    assert training.list_preparations({"state": "prepared"})["items"] == [wanted]
    started = training.start_preparation(wanted["plan"]["id"], openpond.control(wanted))
    assert training.get_preparation(wanted["plan"]["id"]) == started
    result_of(ann, started["jobId"])

    ann.client.download(started["jobId"], tmp_path)
    folder = RunFolder(f"{serving.home}/storage/teams/default/jobs/{started['jobId']}")
    losses = train_plainly(folder).losses
    assert [step["loss"] for step in read_jsonl(tmp_path / "metrics.jsonl")] == pytest.approx(
        losses, rel=1e-4
    )


def test_a_job_on_warm_workers_gives_the_bytes_that_it_gives_on_new_ones(serving, ann, sums):
    own = LONG | {"max_steps": 3, "precision": "bf16", "deterministic": True}  # like no other job
    cold, other, warm = (ann.client.submit(sums, **own, rank=rank) for rank in (4, 8, 4))
    hashes = [result_of(ann, job.id)["adapterSha256"] for job in (cold, other, warm)]
    assert hashes[0] == hashes[2] != hashes[1]
    assert [ray_jobs_of(ann.client, job) for job in (cold, other, warm)] == [[f"{cold.id}-1"]] * 3
    assert ann.client.outputs(warm.id).receipt.cleanup_complete
    folder = serving.home / f"storage/teams/default/jobs/{warm.id}"
    assert list(folder.rglob("events.out.tfevents*"))
    assert other.id not in (folder / "attempts/1/ray.log").read_text()


@pytest.mark.slow
def test_opd_and_then_ppo_reach_their_receipts_on_one_worker(ann, sums, tmp_path):
    client, training = ann.client, ann.ponder.training
    own = {"model": "tiny", "max_usd": 1, "max_steps": 2, "batch_size": 4, "rank": 4}
    own |= {"max_new_tokens": 8, "samples": 2, "precision": "fp32"}
    teacher = client.submit(sums, model="tiny", max_usd=1, max_steps=3, lr=0.02, precision="fp32")
    result_of(ann, teacher.id)
    opd = client.submit(sums, **own, method="opd", teacher=teacher.id)
    short = {"type": "text_similarity", "input": "{{ sample.output_text }}"}
    short |= {"reference": "etaoin shrdlu 0123456789", "evaluation_metric": "fuzzy_match"}
    own |= {"method": "ppo", "graders": [short]}
    ppo = client.submit(sums, **own, value_lr=0.01)
    assert result_of(ann, opd.id)["baselineLoss"] > 0
    assert result_of(ann, ppo.id)["heldOutReward"]
    assert ray_jobs_of(client, opd) == ray_jobs_of(client, ppo)
    for job, key in ((opd, "held_out_loss"), (ppo, "explainedVariance")):
        listed = training.outputs(job.id)
        assert listed["receipt"]["cleanupComplete"]
        assert {"adapter", "checkpoint", "trace"} <= {one["kind"] for one in listed["outputs"]}
        assert training.get_job(job.id)["rolloutProgress"]["optimizerUpdatesApplied"] == 2
        assert key in json.dumps(training.events(job.id))
        assert ann.openai.fine_tuning.jobs.retrieve(job.id).result_files

    # Its value head all but stands still, so it ends with the one that it took over.
    child = client.submit(sums, **own, resume_from=ppo.id, value_lr=1e-9)
    result_of(ann, child.id)
    heads = []
    for job in (ppo, child):
        client.download(job.id, tmp_path / job.id)
        folder = tmp_path / job.id / "adapter"
        assert all("lora_" in name for name in load_file(folder / "adapter_model.safetensors"))
        heads.append(load_file(folder / "value_head.safetensors")["value_head.weight"])
    assert abs(heads[0]).max() > 1e-3
    assert heads[1] == pytest.approx(heads[0], abs=1e-6)


def test_the_curl_lines_in_the_docs(serving, sums, tmp_path):
    section = (ROOT / "docs/api.md").read_text().partition("## With curl")[2]
    script = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    (tmp_path / "chats.jsonl").write_bytes(sums.read_bytes())
    environment = serving.environment | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=tmp_path,
        env=environment,
        check=True,
        timeout=300,
    )
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


def test_a_script_for_openai_trains_and_chats(serving, ann, sums):
    wait_until(lambda: not replicas(serving, "Chat"))
    command = [sys.executable, ROOT / "examples/openai_script.py", sums]
    done = subprocess.run(command, env=serving.environment, capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr
    newest = ann.openai.models.list().data[0].id
    assert newest.startswith(f"ft:{HUB_NAME}:default:first:")
    assert b"Step 2/2: training loss=" in done.stdout
    assert f"{newest} says:".encode() in done.stdout
    [api] = replicas(serving, "Api")
    assert not [one for one in psutil.Process(api["pid"]).memory_maps() if "libtorch" in one.path]


@pytest.fixture(scope="module")
def tuned(ann, sums):
    """The name of a tuned model. An earlier test has one, unless it was left out."""

    def names():
        return [one.id for one in ann.openai.models.list() if one.id.startswith(f"ft:{HUB_NAME}:")]

    if not names():
        result_of(ann, ann.client.submit(sums, model=HUB_NAME, max_usd=1, max_steps=2).id)
    return names()[0]


@pytest.fixture(scope="module")
def chat_replica(serving, ann, tuned):
    """The process that has answered a chat."""

    def chat():
        ann.openai.chat.completions.create(model=tuned, messages=[user("Hi")], max_tokens=1)

    def examined():
        wait_until(lambda: [one["state"] for one in replicas(serving, "Chat")] == ["RUNNING"])
        assert_open_ports_demand_the_token(serving, ":Chat")
        return psutil.Process(replicas(serving, "Chat")[0]["pid"])

    chat()
    with ThreadPoolExecutor() as pool:
        replica = pool.submit(examined)
        while not replica.done():  # left idle, it would go while its port is tried
            chat()
            time.sleep(0.2)
    return replica.result()


def assert_open_ports_demand_the_token(serving, running):
    listeners, token = listeners_of(serving.process), (serving.home / "ray-token").read_text()
    for name in ("gcs_server", "raylet", "ProxyActor", ":Api", ":Reconciler", running):
        assert any(name in one.process for one in listeners), name
    for one in listeners:
        if not one.is_on_loopback:
            assert one.process.startswith("ray::ServeReplica:"), one
            assert answer_to_a_call(one) == "UNAUTHENTICATED", one
            assert answer_to_a_call(one, "0" * 64) == "UNAUTHENTICATED", one
            assert answer_to_a_call(one, token) not in ("UNAUTHENTICATED", "UNAVAILABLE"), one


@pytest.mark.usefixtures("chat_replica")
def test_serve_streams_what_the_downloaded_folder_says(ann, tuned, tiny_model, tmp_path):
    name = tuned
    asked = {"model": name, "messages": [user("What is 2 + 2?")], "temperature": 0, "max_tokens": 8}
    forged = {"serve_multiplexed_model_id": "default/job-0000000000000000/"}
    chunks = ann.openai.chat.completions.create(**asked, stream=True, extra_headers=forged)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    ann.client.download(name.rpartition(":")[2], tmp_path)
    replying = chat_locally(str(tmp_path), str(tiny_model), is_a_name=False)
    local = Completion.of(name, replying(ChatRequest(**asked)))
    assert streamed == local.choices[0].message.content != ""
    too_long = asked | {"messages": [user("x" * 3_000)]}
    refused = refusal(ann.http.post("/v1/chat/completions", json=too_long))
    assert refused == (400, "context_length_exceeded", "messages")


def test_a_stopped_job_of_full_dpo_gives_a_model_for_stock_transformers(
    serving, ann, tiny_model, tmp_path
):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", sum_pairs(120))  # minutes of steps
    settings = {"method": "dpo", "full": True, "precision": "fp32", "dropout": 0, "batch_size": 1}
    job = ann.client.submit(pairs, **LONG | settings, lr=1e-4, warmup_ratio=0)
    wait_until(lambda: has_made(ann, job.id, 1))
    wait_until(lambda: not replicas(serving, "Chat"))  # or its port could close while it is tried
    assert_open_ports_demand_the_token(serving, "RayTrainWorker")
    ann.ponder.training.stop_after_group(
        job.id, {"expectedVersion": ann.client.job(job.id).version}
    )
    ended, listed = ann.client.wait(job.id, timeout=120), ann.client.outputs(job.id)
    assert (ended.state, listed.receipt.cleanup_complete) == ("succeeded", True)
    assert [output.kind for output in listed.outputs[:2]] == ["checkpoint", "adapter"]
    assert 0 < ended.rollout_progress.groups_completed < ended.rollout_progress.groups_target
    groups = partial(serving.listed, "placement_groups")
    wait_until(lambda: {group["state"] for group in groups()} == {"REMOVED"}, GONE)
    wait_until(lambda: not serving.training_processes(), GONE)

    ann.client.download(job.id, tmp_path)
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    model, faults = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(faults.values()), faults
    before = AutoModelForCausalLM.from_pretrained(tiny_model).state_dict()
    assert not [name for name, weight in model.state_dict().items() if weight.equal(before[name])]


def test_a_seeded_schemathesis_run_finds_no_server_error(serving, tmp_path):
    command = [BIN / "schemathesis", "run", f"{serving.url}/openapi.json", "--seed", "1"]
    command += ["--checks", "not_a_server_error", "--max-examples", "10", "--phases", "fuzzing"]
    command += ["--header", f"Authorization: Bearer {serving.key}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-5000:]
    assert int(re.search(r"Tested: (\d+)", done.stdout)[1]) > 30


@pytest.mark.usefixtures("tuned")
def test_no_file_of_rays_holds_the_key(serving):
    key = serving.key.encode()
    files = [one for one in serving.ray_folder().rglob("*.*") if one.is_file()]
    assert any(file.name.startswith("job-driver") for file in files)
    for file in files:
        with suppress(FileNotFoundError):
            assert key not in file.read_bytes(), file


def test_an_idle_chat_scales_to_zero(serving, chat_replica):
    wait_until(lambda: not is_alive(chat_replica) and not replicas(serving, "Chat"))
    assert replicas(serving, "Api")


@pytest.mark.slow
def test_jobs_survive_a_restart_and_give_the_same_bytes(serving, ann, sums):
    broken, queued = (ann.client.submit(sums, **LONG) for _ in "12")
    wait_until(lambda: has_made(ann, broken.id, 20))
    with ThreadPoolExecutor() as pool:
        restarted = pool.submit(lambda: (serving.stop(signal.SIGTERM), serving.start()))
        answers = set()
        while not restarted.done():
            with suppress(httpx.TransportError):
                page = httpx.get(f"{serving.url}/console", timeout=2)
                answers.add((page.status_code, "Millpond is starting" in page.text))
            time.sleep(0.2)
    assert restarted.result()[0] == 0
    assert (503, True) in answers
    assert (404, False) not in answers
    assert result_of(ann, broken.id)["adapterSha256"] == result_of(ann, queued.id)["adapterSha256"]
    assert any(line.message.startswith("Resuming from step") for line in ann.client.logs(broken.id))
    steps = [e.data["step"] for e in ann.client.events(broken.id) if "metricKind" in e.data]
    assert steps == list(range(1, 551))


def test_not_even_kill_9_leaves_its_ray_behind(serving):
    folder = serving.ray_folder()
    assert serving.stop(signal.SIGKILL) == -signal.SIGKILL
    wait_until(lambda: not folder.exists(), GONE)


@pytest.mark.slow
def test_a_ray_that_ends_as_it_is_joined_is_reported_at_the_first_attempt(tmp_path):
    environment = os.environ | {"MILLPOND_HOME": str(tmp_path)}
    environment["RAY_py_gcs_connect_timeout_s"] = "1"  # only to shorten the attempt
    command = [sys.executable, "-c", SERVE_ON_A_DEAD_RAY, "serve", "--port", str(free_port())]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    said = done.stdout + done.stderr
    assert done.returncode == 1, said
    assert said.count("Failed to get cluster ID") == 1
    assert re.search("Ray has ended.*Its log ends with", said, re.DOTALL)
