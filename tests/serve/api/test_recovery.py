"""Retries, recovery and continuation at the service's door. ponder-sdk validates the replies."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model

from millpond import ConflictError, InputError
from millpond.job_requests import recovery_request
from millpond_platform.admission.recovery import price_recovery, recoveries_of
from millpond_platform.common import errors
from millpond_platform.results import events
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import JobRow
from support.models import build_model
from support.openpond import changed, sealed
from support.service import refusal

SIMULATED = Path(__file__).parents[3] / "examples/simulated-cluster.yaml"
CAPS = {"maximumSpendUsd": 2, "maximumWallSeconds": 900, "idempotencyKey": "recovery-number-1"}


def start(pond, sums, **options):
    usual = {"model": "tiny", "max_usd": 5, "epochs": 1, "batch_size": 2, "max_seconds": 200}
    job = pond.ann.client.submit(sums, **usual | options)
    pond.tick()
    return job


def cancelled_after(pond, job, first, last):
    attempt = pond.attempt(job)
    attempt.train(first, last)
    for step in range(first, last + 1):
        attempt.save(step)
    pond.ann.client.cancel(job.id)
    attempt.die()
    pond.tick(10)
    return pond.ann.client.job(job.id)


@pytest.fixture
def source(pond, sums):
    """Of six steps, cancelled after the third."""
    return cancelled_after(pond, start(pond, sums), 1, 3)


@pytest.fixture
def asked(pond, source):
    return recovery_request(source, pond.ann.client.outputs(source.id), CAPS, None)


def post(member, job, body):
    return member.http.post(f"/v1/training/jobs/{job.id}/recover", json=body)


def reapproved(asked, **changes):
    return asked | {"resourceApproval": sealed(asked["resourceApproval"] | changes, "approvalHash")}


def test_a_recovery_goes_on_from_the_checkpoint_under_its_own_caps(pond, source, asked, tmp_path):
    made = pond.ann.ponder.training.recover_checkpoint(source.id, asked)
    assert made["recovery"] == {
        "resourceApproval": asked["resourceApproval"],
        "trainingWorkloadComplete": False,
        "sourceJobId": source.id,
        "checkpointId": "step-0000003-attempt-001",
        "policyVersion": 3,
        "completedGroups": 3,
        "optimizerMode": "continue",
    }
    assert (made["version"], made["progress"]) == (1, 0.5)
    pond.service.storage("red").remove_folder(f"jobs/{source.id}")  # as retention would
    pond.tick()
    job = pond.ann.client.job(made["id"])
    attempt = pond.attempt(job)
    assert attempt.run.limits.wall_time_ms == 900_000
    assert attempt.run.cap.deadline == pytest.approx(pond.now + 900)
    assert attempt.folder.checkpoints(attempt.run.plan).latest(print).manifest.step == 3

    attempt.train(4, 6)
    attempt.publish(6)
    attempt.end()
    pond.tick()
    pond.ann.client.download(job.id, tmp_path / "out")
    metrics = (tmp_path / "out/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert pond.ann.client.job(source.id) == source
    with pytest.raises(ConflictError, match="all its steps"):
        pond.ann.client.recover(job.id, max_usd=1)


def test_the_published_hashes_are_of_the_stored_bytes(pond, source, asked):
    folder = pond.attempt(source).folder
    manifest = folder.storage.read(f"checkpoints/{asked['checkpointId']}/manifest.json")
    approval = asked["resourceApproval"]
    assert approval["resumeSha256"] == hashlib.sha256(manifest).hexdigest()
    assert approval["sourceInputManifestSha256"] == folder.run().plan.sha256


def test_the_same_request_gives_the_same_job_and_leaves_no_folder(pond, source, asked):
    with ThreadPoolExecutor(6) as pool:
        made = {
            reply.json()["id"]
            for reply in pool.map(lambda _: post(pond.ann, source, asked), range(6))
        }
    assert {*pond.service.storage("red").names_in("jobs")} == made | {source.id}
    assert len(made) == 1
    other = {key: value for key, value in asked.items() if key != "resourceApproval"}
    assert refusal(post(pond.ann, source, other))[:2] == (409, "idempotency_conflict")


def test_who_may_recover_what(pond, source, asked, sums):
    assert refusal(post(pond.member("red", "bo"), source, asked))[:2] == (403, "not_job_owner")
    assert refusal(post(pond.member("blue", "ann"), source, asked))[:2] == (404, "job_not_found")
    plain = CAPS | {"expectedVersion": source.version, "checkpointId": asked["checkpointId"]}
    for change, status, code, field in [
        ({"expectedVersion": 1}, 409, "stale_version", "expectedVersion"),
        ({"checkpointId": "../../tokens"}, 404, "checkpoint_not_found", "checkpointId"),
        ({"maximumSpendUsd": 0.000001}, 422, "cap_below_minimum", "maximumSpendUsd"),
    ]:
        assert refusal(post(pond.ann, source, plain | change)) == (status, code, field)
    assert pond.service.storage("red").names_in("jobs") == [source.id]
    running = pond.ann.client.job(start(pond, sums).id)
    early = post(pond.ann, running, plain | {"expectedVersion": running.version})
    assert refusal(early)[1] == "job_not_finished"


def test_every_field_of_the_approval_is_verified(pond, source, asked):
    for key, value, code in [
        ("ownerUserId", "bo", "approval_owner_mismatch"),
        ("teamId", "blue", "team_mismatch"),
        ("sourceJobId", "job-0", "approval_job_mismatch"),
        ("sourceInputManifestSha256", "0" * 64, "approval_manifest_mismatch"),
        ("adapterSha256", "0" * 64, "approval_adapter_mismatch"),
        ("resumeSha256", "0" * 64, "approval_resume_mismatch"),
        ("sourceJobVersion", 1, "invalid_request"),
    ]:
        reply = post(pond.ann, source, reapproved(asked, **{key: value}))
        assert refusal(reply)[1:] == (code, f"resourceApproval.{key}")


def test_a_damaged_checkpoint_is_refused_and_the_one_before_it_is_named(pond, source, asked):
    path = f"checkpoints/{asked['checkpointId']}/state.safetensors"
    pond.attempt(source).folder.storage.write(path, b"altered")
    reply = post(pond.ann, source, asked)
    assert refusal(reply)[1] == "checkpoint_damaged"
    assert "step-0000002-attempt-001" in reply.text
    job = pond.ann.client.recover(source.id, max_usd=1, checkpoint="step-0000002-attempt-001")
    assert job.recovery.completed_groups == 2


def test_a_recovery_that_reaches_its_cap_is_recovered_in_turn(pond, source):
    second = pond.ann.client.recover(source.id, max_usd=0.1)
    pond.tick()
    attempt = pond.attempt(second)
    assert attempt.run.cap.deadline == pytest.approx(pond.now + 100)
    attempt.train(4, 5)
    attempt.publish(5, out_of_time=True)
    attempt.end(errors.CapError("spend_cap_reached", "The cap."))
    pond.tick()
    third = pond.ann.client.recover(second.id, max_usd=31)
    assert (third.recovery.completed_groups, third.recovery.resource_approval) == (5, None)
    assert second.recovery.resource_approval.maximum_wall_seconds == 21_600


def test_the_steps_left_are_priced_with_a_cap_that_covers_them(pond, sums):
    client, long = pond.ann.client, {"epochs": 100, "batch_size": 1}
    source = cancelled_after(pond, start(pond, sums, **long), 999, 1_000)
    whole = client.estimate(sums, model="tiny", **long)
    ann = Caller("red", "ann", False)
    price = price_recovery(pond.service, ann, source.id)
    earlier = price_recovery(pond.service, ann, source.id, "step-0000999-attempt-001")
    assert (price.checkpoint_id, price.steps_left) == ("step-0001000-attempt-001", 100)
    assert earlier.steps_left == 101
    assert price.expected_usd < whole.cost.expected_usd
    assert price.expected_seconds < earlier.expected_seconds
    caps = {"max_usd": price.recommended_usd, "max_seconds": price.recommended_seconds}
    target = client.recover(source.id, **caps)
    assert client.describe(target.id).estimated_usd == price.expected_usd
    assert not [line for line in client.logs(target.id) if "may stop early" in line.message]
    with pytest.raises(InputError, match="least that is accepted"):
        client.recover(source.id, max_usd=price.least_usd - 1e-4)
    other = client.recover(source.id, max_usd=price.least_usd)
    with pond.service.database.reading() as session:
        found = [
            [one.id for one in recoveries_of(session, owned.find(session, JobRow, "red", job.id))]
            for job in (source, target)
        ]
    assert found == [[target.id, other.id], []]


@pytest.mark.parametrize("publishes", [False, True])
def test_a_recovery_that_adds_nothing_to_its_inheritance_is_free(publishes, pond, source):
    target = pond.ann.client.recover(source.id, max_usd=1)
    pond.tick()
    attempt = pond.attempt(target)
    attempt.train(4, 3 if publishes else 4)
    if publishes:
        attempt.publish(3, out_of_time=True)
    pond.tick(10)
    attempt.end(errors.CapError("spend_cap_reached", "The cap."))
    pond.tick()
    listed = pond.ann.client.outputs(target.id)
    assert [one.kind for one in listed.outputs[:2]] == [
        "checkpoint",
        "adapter" if publishes else "metrics",
    ]
    assert listed.receipt.spend_usd == 0


def test_a_job_that_stopped_early_says_why_and_has_nothing_to_recover(pond, sums):
    job = start(pond, sums, early_stopping=1, eval_every=1)
    attempt = pond.attempt(job)
    attempt.train(1, 2)
    attempt.emit(*(events.Evaluated(step=step, loss=step, seconds=1) for step in (1, 2)))
    attempt.publish(2)
    attempt.end()
    pond.tick()
    ended = pond.ann.ponder.training.get_job(job.id)
    assert ended["state"] == "succeeded"
    assert ended["terminalReason"].startswith("early_stopping: The held-out loss has not improved")
    with pytest.raises(errors.ConflictError, match="Early stopping would end it again"):
        pond.ann.client.recover(job.id, max_usd=1)
    assert pond.ann.client.recover(job.id, max_usd=1, evaluation_only=True).state == "queued"


def test_gpu_seconds_and_the_gpu_type(start_pond, sums):
    pond = start_pond(cluster=SIMULATED)
    for pool in ("sim-h100-2", "sim-a100-1"):
        pond.ray.cloud.launch(pool)
    source = cancelled_after(pond, start(pond, sums, workers=2), 1, 1)
    listed = pond.ann.client.outputs(source.id)
    listed.outputs[0].metadata["gpuCount"] = 1  # so that the client builds an approval
    asked = reapproved(recovery_request(source, listed, CAPS, None), maximumGpuSeconds=600)
    pair = pond.ann.client.job(post(pond.ann, source, asked).json()["id"])
    options = {"max_usd": 1, "evaluation_gpu": "NVIDIA A100-SXM4-80GB"}
    other = pond.ann.client.recover(source.id, evaluation_only=True, **options)
    pond.tick()

    run = pond.attempt(pair).run
    assert (run.cap.deadline, run.execution.workers) == (pytest.approx(pond.now + 300), 2)
    run = pond.attempt(other).run
    assert (run.placement.offering, run.execution.workers) == ("sim-a100-1", 1)
    assert run.evaluation_only
    pond.attempt(other).end()
    pond.tick()
    with pytest.raises(ConflictError, match=f"To train further, recover {source.id}"):
        pond.ann.client.recover(other.id, max_usd=1)
    with pytest.raises(InputError, match="only with the mode evaluation_only"):
        pond.ann.client.recover(source.id, **options)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (8_000, [(8_000, False), (4_000, False), (2_000, False), (1_000, False)]),
        (20, [(20, False), (10, True)]),  # below the longest example, a third try would be the same
    ],
)
def test_running_out_of_memory_is_retried_only_while_less_can_be_used(budget, expected, pond, sums):
    job, tried = start(pond, sums, recipe={"millpond": {"tokenBudget": budget}}), []
    while not pond.ann.client.job(job.id).state.is_terminal:
        attempt = pond.attempt(job, len(tried) + 1)
        execution = attempt.run.execution
        tried.append((execution.token_budget, execution.activation_checkpointing))
        attempt.end(errors.OutOfMemoryError.of(execution.token_budget))
        pond.tick()
    assert tried == expected
    assert pond.ann.client.job(job.id).terminal_reason.startswith("out_of_memory")


@pytest.mark.parametrize(
    ("error", "budget"),
    [(errors.WorkerLostError("Lost."), 1_000), (errors.OutOfMemoryError.of(1_000), 500)],
)
def test_a_retry_goes_on_from_the_budget_that_the_workers_chose(error, budget, pond, sums):
    job = start(pond, sums, recipe={"millpond": {"tokenBudget": 8_000}})
    attempt = pond.attempt(job)
    fitted = attempt.run.execution.model_copy(update={"token_budget": 1_000})
    attempt.run = attempt.run.model_copy(update={"execution": fitted})
    attempt.train(1, 1)
    attempt.end(error)
    pond.tick()
    assert pond.attempt(job, 2).run.execution.token_budget == budget


def test_a_run_that_nothing_would_fit_is_not_retried(pond, sums):
    job = start(pond, sums)
    pond.attempt(job).end(errors.TooLargeError("It does not fit."))
    pond.tick()
    assert pond.ann.client.job(job.id).terminal_reason.startswith("out_of_memory")


def test_a_frozen_driver_is_ended(pond, sums):
    job = start(pond, sums, max_seconds=5_000)
    attempt = pond.attempt(job)
    attempt.folder.storage.write("attempts/1/heartbeat", str(pond.now).encode())
    pond.tick(119)
    assert not attempt.was_told_to_end
    pond.tick(2)
    assert attempt.was_told_to_end


def test_continuing_from_a_folder_and_from_a_job(pond, sums, millpond, monkeypatch, tmp_path):
    lora = LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj"])
    get_peft_model(build_model("llama"), lora).save_pretrained(tmp_path / "parent")
    monkeypatch.setenv("MILLPOND_URL", pond.url)
    monkeypatch.setenv("MILLPOND_API_KEY", pond.ann.key)

    def estimate(parent, *flags):
        _, out, _ = millpond(
            "estimate", sums, "--model", "tiny", "--from", parent, "--json", *flags
        )
        plan = json.loads(out).get("configuration")
        return (plan["adapterMode"], plan["loraRank"]) if plan else json.loads(out)["error"]["code"]

    assert estimate(tmp_path / "parent") == ("residual_append", 16)
    job = start(pond, sums, resume_from=str(tmp_path / "parent"), adapter_mode="shared")
    attempt = pond.attempt(job)
    assert (attempt.run.plan.lora.alpha, len(attempt.folder.parent(attempt.run.plan))) == (6, 4)
    assert estimate(job.id) == "parent_has_no_adapter"

    attempt.train(1, 6)
    attempt.publish(6)
    for file in (tmp_path / "parent").iterdir():
        attempt.folder.storage.write(f"adapter/{file.name}", file.read_bytes())
    attempt.end()
    pond.tick()
    assert estimate(job.id, "--adapter-mode", "sequential_merge") == ("sequential_merge", 4)
    assert estimate(job.id, "--adapter-mode", "shared", "--rank", 8) == "invalid_parent"

    draft = {"trainingFile": pond.ann.client.upload(sums).id, "model": "tiny", "resumeFrom": job.id}
    built = pond.ann.http.post("/v1/millpond/submissions", json=draft).json()
    assert built["job"]["resumeFrom"]["id"] == f"{job.id}:adapter"
    altered = sealed(changed(built, {"job.resumeFrom.contentHash": "0" * 64}))
    assert (
        refusal(pond.ann.http.post("/v1/training/jobs", json=altered))[1] == "content_hash_mismatch"
    )
    blue = pond.member("blue", "cy").client
    with pytest.raises(InputError, match="no job"):
        blue.estimate(sums, model="tiny", resume_from=job.id)
