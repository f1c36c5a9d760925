"""Qualifications, which succeed with no adapter."""

import json

import pytest
from ponder_sdk import wire

from support.openpond import changed, sealed, task
from support.openpond_rft import (
    SECRET,
    capabilities,
    graded_bundle,
    graded_submission,
    ppo_recipe,
    qualify,
    rft_recipe,
)
from support.service import refusal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls its routes
MODE = {
    "job.executionMode": "qualification",
    "source.evaluation": ...,
    "requestedCapabilities": capabilities("policy.grpo", "policy.qualification"),
}


def qualification_bundle(model, recipe=rft_recipe):
    files = {
        "dataset/qualification.json": {"selectedTaskId": "train-3", "tasks": [task(3)]},
        "dataset/train.json": None,
        "evaluation-source.json": None,
    }
    staged = graded_bundle(model, recipe(model), files=files, key="one task")
    return sealed(changed(staged, {"payload.executionMode": "qualification"}))


def test_ppo_is_qualified_without_the_frozen_split_that_it_trains_with(pond, tiny):
    model, training = (
        tiny | {"revision": "c" * 40, "tokenizerRevision": "c" * 40},
        pond.ann.ponder.training,
    )
    training.stage_artifact(staged := qualification_bundle(model, ppo_recipe))
    job = training.create_job(graded_submission(model, staged, MODE))
    assert job["executionMode"] == "qualification"


def test_the_protocols_qualification_has_evidence_that_its_trace_bears_out(pond, tiny):
    training, http = pond.ann.ponder.training, pond.ann.http
    assert "qualification" in training.capabilities()["executionModes"]
    model = tiny | {"revision": "c" * 40, "tokenizerRevision": "c" * 40}
    training.stage_artifact(staged := qualification_bundle(model))
    for changes, field in [
        ({"source.evaluation": ...}, "job.executionMode"),
        (MODE | {"requestedCapabilities": []}, "requestedCapabilities"),
        (MODE | {"job.baseModel.revision": "main"}, "job.baseModel.revision"),
    ]:
        response = http.post("/v1/training/jobs", json=graded_submission(model, staged, changes))
        assert refusal(response)[::2] == (422, field)

    job = pond.ann.client.job(training.create_job(graded_submission(model, staged, MODE))["id"])
    pond.tick()
    run = pond.attempt(job).run
    assert (run.settings.qualify_groups, run.plan.train.rows, run.plan.held_out.rows) == (1, 1, 0)
    qualify(pond.attempt(job))
    pond.tick()
    shown = training.get_job(job.id)
    assert (shown["state"], shown["executionMode"]) == ("succeeded", "qualification")
    assert list(shown["rolloutProgress"].values()) == [1, 1, 0, 0]
    listed = training.outputs(job.id)
    outputs = {one["kind"]: one for one in listed["outputs"]}
    assert outputs.keys() == {"metrics", "trace", "receipt"}
    assert outputs["receipt"]["contentHash"] == wire.canonical_sha256(listed["receipt"])
    [group] = json.loads(http.get(outputs["trace"]["artifactRef"]).content)["groups"]
    evidence = listed["receipt"]["qualification"]
    assert evidence["baseModel"] == model
    assert evidence["group"]["contentHash"] == wire.canonical_sha256(group)
    hashes = [one["contentHash"] for one in evidence["rolloutReceipts"]]
    assert hashes == list(map(wire.canonical_sha256, group["replies"]))


def test_a_short_requests_qualification_is_charged_and_is_no_model(pond, sums):
    client, http, upload = pond.ann.client, pond.ann.http, pond.ann.client.upload(sums).id
    short = {"trainingFile": upload, "model": "tiny", "maximumSpendUsd": 1}
    settings = {"method": "grpo", "answerRegex": r"\d+", "maxNewTokens": 8}
    asked = short | {"settings": settings, "recipe": {"millpond": {"qualifyGroups": 3}}}
    job = client.job(http.post("/v1/millpond/jobs", json=asked).json()["job"]["id"])
    assert (job.progress, job.rollout_progress.groups_target) == (0, 3)
    pond.tick()
    pond.tick(10)
    qualify(pond.attempt(job))
    pond.tick()
    job = client.job(job.id)
    assert (job.state, job.accrued_spend_usd > 0) == ("succeeded", True)
    assert client.result(job.id).qualification.rollout.groups[0].prompt == SECRET
    assert not client.outputs(job.id).receipt.qualification
    assert [model.id for model in pond.ann.openai.models.list()] == ["tiny"]  # only its base
    assert not [*pond.ann.openai.fine_tuning.jobs.list()]
    assert pond.ann.openai.fine_tuning.jobs.retrieve(job.id).fine_tuned_model is None
    response = http.post("/v1/millpond/jobs", json=short | {"resumeFrom": job.id})
    assert refusal(response) == (409, "parent_has_no_adapter", "resumeFrom")
    recovery = {"expectedVersion": job.version, "checkpointId": "c", "idempotencyKey": "k" * 16}
    recovery |= {"maximumSpendUsd": 1, "maximumWallSeconds": 60}
    response = http.post(f"/v1/training/jobs/{job.id}/recover", json=recovery)
    assert refusal(response)[:2] == (409, "nothing_to_recover")
    pond.ann.openai.files.delete(upload)
    assert client.result(job.id).qualification.rollout.groups[0].prompt == "[deleted]"


def test_a_qualification_tightens_its_own_teams_estimates_alone(start_pond, sums):
    pond = start_pond(shared_calibration=True)
    client, job = pond.ann.client, {"model": "tiny", "method": "grpo", "answer_regex": r"\d+"}
    before = client.estimate(sums, **job)
    qualifying = client.submit(sums, max_usd=5, recipe={"millpond": {"qualifyGroups": 3}}, **job)
    pond.tick()
    pond.tick(10)
    qualify(pond.attempt(qualifying))
    pond.tick()
    after, theirs = (
        one.estimate(sums, **job) for one in (client, pond.member("blue", "cy").client)
    )
    assert "your team's last job on this model and data" in " ".join(after.assumptions)
    assert "rollouts" in [one.phase for one in after.cost.components if one.evidence == "measured"]
    assert after.input_hash == before.input_hash  # so an earlier review still holds
    for unknown in (before, theirs):
        assert "average 256 tokens (32 to 512), which is half" in " ".join(unknown.assumptions)
