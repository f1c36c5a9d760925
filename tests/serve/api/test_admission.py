"""What a submission may ask for, and how the rest is refused before anything is spent."""

import dataclasses
import gzip
import json

import pytest

from millpond import InputError
from millpond_platform.admission import admit
from millpond_platform.data.selection import Ranking
from support.openpond import (
    base_model,
    bundle,
    changed,
    digest,
    origin,
    recipe,
    ref,
    sealed,
    submission,
    task,
)
from support.rows import sum_chats, write_jsonl
from support.runs import prepare
from support.service import refusal

PLACEMENT = {
    "mode": "reuse_only",
    "workerImageDigest": f"sha256:{digest('image')}",
    "deadlineAt": "2036-01-01T00:00:00Z",
    **dict.fromkeys(["baseProfileSha256", "sourceInputManifestSha256"], digest("x")),
    **dict.fromkeys(["physicalWorkerId", "providerPodId", "gpuType", "sourceJobId"], "x"),
    "ownerTeamId": "red",
}
MANUAL = {"mode": "manual", "availabilityId": "local-cpu", "gpuType": "CPU"}


def capability(name, **more):
    return {"requestedCapabilities.1": {"id": name, "version": "1", "required": True, **more}}


def post(pond, model, staged, changes=None, **options):
    pond.ann.ponder.training.stage_artifact(staged)
    return pond.ann.http.post(
        "/v1/training/jobs", json=submission(model, staged, changes, **options)
    )


def started(pond, job_id):
    pond.tick()
    return pond.ray.attempts[f"{job_id}-1"]


def test_each_field_that_cannot_be_honoured_is_refused_by_name(pond, tiny):
    staged = bundle(tiny)
    pond.ann.ponder.training.stage_artifact(staged)
    automatic = {"mode": "automatic", "objective": "fast"}
    huge = {"budget.maximumSpendUsd": 1e300, "approval.maximumSpendUsd": 1e300}
    for changes, *expected in [
        ({"job.recipe.lora.rank": -1}, 422, "invalid_recipe", "job.recipe.lora.rank"),
        ({"job.recipe.millpond": {"zeroo": 1}}, 422, "invalid_recipe", "job.recipe.millpond.zeroo"),
        ({"job.baseModel.revision": None}, 422, "invalid_request", "job.baseModel.revision"),
        ({"job.baseModel.modelId": "other/one"}, 422, "invalid_request", "job.baseModel.modelId"),
        ({"job.recipe.method": "dpo"}, 422, "invalid_recipe", "job.recipe.method"),
        ({"job.recipe.method": "ppo"}, 422, "invalid_recipe", "job.recipe.method"),
        ({"job.recipe.parameterization": "full"}, 422, "invalid_recipe", "job.recipe.lora.rank"),
        ({"job.recipe.millpond": {"beta": 1}}, 422, "invalid_recipe", "job.recipe.millpond.beta"),
        (
            {"job.executionMode": "qualification"},
            422,
            "unsupported_execution_mode",
            "job.executionMode",
        ),
        ({"job.resumeFrom": ref("adapter")}, 404, "job_not_found", "job.resumeFrom"),
        ({"physicalPlacement": PLACEMENT}, 404, "job_not_found", "physicalPlacement.sourceJobId"),
        (capability("teleport"), 422, "unsupported_capability", "requestedCapabilities.1"),
        (
            capability("managed_training.sft", version="2"),
            422,
            "unsupported_capability",
            "requestedCapabilities.1",
        ),
        (
            capability("managed_rl.gpu.h100_hbm3"),
            422,
            "no_matching_offering",
            "requestedCapabilities",
        ),
        (
            {"gpuSelection": automatic | {"gpuCount": 2}},
            422,
            "no_matching_offering",
            "gpuSelection.gpuCount",
        ),
        (
            {"gpuSelection": MANUAL | {"gpuType": "L4"}},
            422,
            "no_matching_offering",
            "gpuSelection.gpuType",
        ),
        ({"approval.region": "eu"}, 422, "no_matching_offering", "approval.region"),
        ({"source.origin": origin("blue")}, 403, "team_mismatch", "source.origin.teamId"),
        (huge, 422, "limit_exceeded", "budget.maximumSpendUsd"),
        ({"source.harnessRunManifest": ref("other")}, 404, "dataset_not_found", "source.dataset"),
        ({"source.dataset": ref("other")}, 422, "bundle_mismatch", "source.dataset"),
        ({"source.taskset.revision": 4}, 422, "bundle_mismatch", "source.taskset"),
        ({"source.evaluation.dataset": ref("other")}, 422, "bundle_mismatch", "source.evaluation"),
        ({"job.recipe.lora.rank": 5}, 422, "bundle_mismatch", "job.recipe"),
        ({"approval.approvalHash": digest("x")}, 422, "bundle_mismatch", "approval.approvalHash"),
        ({"job.baseModel.modelAssetId": "other"}, 422, "model_not_registered", "job.baseModel"),
    ]:
        response = pond.ann.http.post("/v1/training/jobs", json=submission(tiny, staged, changes))
        assert list(refusal(response)) == expected, changes
    assert list(pond.ann.client.jobs()) == []


def test_what_is_accepted_is_stored_and_echoed(pond, tiny):
    changes = {"source.origin": origin("red"), "gpuSelection": MANUAL}
    changes |= capability("teleport", required=False)
    job = post(pond, tiny, bundle(tiny), changes).json()
    assert (job["modelProjectId"], job["sourceProjectRevision"]) == ("project-1", 2)
    assert pond.ann.client.describe(job["id"]).submission == submission(tiny, bundle(tiny), changes)
    started(pond, job["id"]).succeed()
    pond.tick()
    inputs = [one.id for one in pond.ann.client.outputs(job["id"]).receipt.inputs]
    assert inputs[:-1] == ["manifest-1", "harness", "taskset", "dataset", "grader", "held-out"]


def test_an_h100_meets_the_capability_that_asks_for_one(start_pond, tiny):
    pond = start_pond(gpus=1)
    pond.ray.hardware = dataclasses.replace(
        pond.ray.hardware, device="cuda", name="NVIDIA H100 80GB HBM3"
    )
    pond.tick()
    assert post(pond, tiny, bundle(tiny), capability("managed_rl.gpu.h100_hbm3")).is_success


def test_a_bundles_rows_are_chosen_by_its_own_hash_and_held_out_apart(
    pond, tiny, tiny_model, tmp_path
):
    few = changed(recipe(tiny), {"dataset.maxExamples": 4})
    held_out = [task(number, "frozen_eval") for number in range(3)]
    job = post(pond, tiny, bundle(tiny, held_out=held_out, job_recipe=few)).json()
    plan = started(pond, job["id"]).run.plan
    chosen = Ranking(digest("dataset"), 17, "train").first([f"train-{n}" for n in range(10)], 4)
    rows = write_jsonl(tmp_path / "chosen.jsonl", map(task, sorted(chosen)))
    _, local = prepare(tiny_model, rows, held_out=[write_jsonl(tmp_path / "held.jsonl", held_out)])
    assert (plan.train, plan.held_out) == (local.plan.train, local.plan.held_out)
    assert plan.dataset.validation_split == "frozen_eval"


def test_a_bad_row_of_a_bundle_is_named_as_its_author_knows_it(pond, tiny):
    rows = [task(1), task(2) | {"input": {"prompt": "Say <|im_end|>"}}]
    response = post(pond, tiny, bundle(tiny, train=rows))
    assert refusal(response) == (422, "invalid_data", "source.dataset")
    assert "\n  dataset/train.json, task 2: " in response.json()["message"]


def test_a_corrected_bundle_takes_the_place_of_the_first(pond, tiny):
    pond.ann.ponder.training.stage_artifact(
        sealed(changed(bundle(tiny), {"payload.sourceTaskset.revision": 9}))
    )
    assert post(pond, tiny, bundle(tiny, key="corrected")).is_success


def test_staging_is_idempotent_and_verified(pond, tiny):
    stage = pond.ann.ponder.training.stage_artifact
    assert stage(bundle(tiny)) == stage(bundle(tiny))
    for upload, *expected in [
        (bundle(tiny, train=[task(1)]), 409, "idempotency_conflict", "idempotencyKey"),
        (bundle(tiny) | {"idempotencyKey": "2"}, 422, "content_hash_mismatch", "contentHash"),
        (sealed(bundle(tiny) | {"payload": {}}), 422, "invalid_bundle", "payload.schemaVersion"),
        (
            sealed(bundle(tiny) | {"kind": "reward_model_dataset"}),
            422,
            "invalid_bundle",
            "payload.schemaVersion",
        ),
    ]:
        assert list(refusal(pond.ann.http.post("/v1/training/artifacts", json=upload))) == expected
    other = pond.member("blue", "cy").http.post(
        "/v1/training/jobs", json=submission(tiny, bundle(tiny))
    )
    assert refusal(other)[0] == 404


def test_uploads_give_the_plan_that_train_would_make(pond, tiny_model, tmp_path):
    rows = sum_chats(12)
    halves = [
        write_jsonl(tmp_path / name, part)
        for name, part in [("a.jsonl", rows[:5]), ("b", rows[5:9])]
    ]
    held_out = tmp_path / "held.csv.gz"
    held_out.write_bytes(gzip.compress("question;answer\r\nCafé?;007\r\n".encode()))
    job = pond.ann.client.submit(
        halves, held_out=held_out, model="tiny", max_usd=1, lr=0.01, rank=2
    )
    whole = write_jsonl(tmp_path / "whole.jsonl", rows[:9])
    _, local = prepare(tiny_model, whole, held_out=[held_out], lr=0.01, rank=2)
    plan = started(pond, job.id).run.plan
    assert [one.rows for one in plan.sources] == [5, 4, 1]  # which only describe the data
    assert (plan.sha256, plan.model_copy(update={"sources": ()})) == (local.plan.sha256, local.plan)


def test_bad_rows_refuse_a_job_in_the_users_own_names_unless_skipped(pond, tmp_path):
    data = tmp_path / "my rows.csv"
    data.write_bytes("Frage,Antwort\nCafé?,Ja\nragged\nTee?,Nein\n".encode("cp1252"))
    options = {
        "model": "tiny",
        "max_usd": 1,
        "prompt_column": "Frage",
        "completion_column": "Antwort",
    }
    with pytest.raises(InputError, match=r"^my rows.csv is not UTF-8.*`encoding`"):
        pond.ann.client.submit(data, **options)
    with pytest.raises(InputError, match=r"1 row is bad.*\n  my rows.csv, line 3: has 1 cell"):
        pond.ann.client.submit(data, encoding="cp1252", **options)
    job = pond.ann.client.submit(data, encoding="cp1252", skip_bad_rows=True, **options)
    assert "Dropped 1 bad row." in [line.message for line in pond.ann.client.logs(job.id)]


def test_the_short_request_is_checked(start_pond, sums, tiny_model, tmp_path):
    pond = start_pond(allowed_models="allowed/*")
    (tmp_path / "ragged.csv").write_text("question,answer\na,b\nc\n")
    ragged = pond.ann.client.upload(tmp_path / "ragged.csv")
    draft = {"trainingFile": pond.ann.client.upload(sums).id, "model": "tiny", "maximumSpendUsd": 1}
    escape = {"baseModel": {"id": "allowed/one", "revision": "../../x"}}
    for changes, *expected in [
        ({"model": str(tiny_model)}, 422, "model_not_allowed", "model"),
        ({"model": "https://127.0.0.1/model"}, 422, "model_not_allowed", "model"),
        ({"model": "allowed/../x"}, 422, "model_not_allowed", "model"),
        ({"model": "other/one"}, 422, "model_not_allowed", "model"),
        ({"model": "allowed/absent"}, 422, "invalid_model", "model"),
        ({"model": None, "recipe": escape}, 422, "invalid_model", "model"),
        ({"model": None}, 422, "invalid_request", "model"),
        ({"settings": {"rank": 0}}, 422, "invalid_recipe", "settings.rank"),
        ({"settings": {"rnak": 1}}, 422, "invalid_request", "settings.rnak"),
        ({"settings": {"targetModules": ["dwon_proj"]}}, 422, "invalid_recipe", "settings"),
        (
            {"settings": {"chatTemplate": "{% messages"}},
            422,
            "invalid_model",
            "settings.chatTemplate",
        ),
        (
            {"settings": {"templateKwargs": {"a": "\ud800"}}},
            422,
            "invalid_recipe",
            "recipe.millpond",
        ),
        (
            {"model": None, "recipe": {"baseModel": {"id": "\ufeff"}}},
            422,
            "invalid_recipe",
            "recipe.baseModel.id",
        ),
        ({"recipe": {"packing": True}}, 422, "invalid_recipe", "recipe.packing"),
        ({"name": "a\0b"}, 422, "invalid_request", "name"),
        ({"validationFile": ragged.id}, 422, "invalid_data", "validationFile"),
        ({"settings": {"workers": 2}}, 422, "no_matching_offering", "gpuSelection.gpuCount"),
        ({"validationFile": "file-0"}, 404, "file_not_found", "validationFile"),
    ]:
        response = pond.ann.http.post("/v1/millpond/jobs", content=json.dumps(draft | changes))
        assert list(refusal(response)) == expected, changes
    for route in ("jobs", "quotes", "checks", "submissions"):
        for changes, field in [({"settings": {"rank": 0}}, "settings.rank"), ({"gpu": 1}, "gpu")]:
            response = pond.ann.http.post(f"/v1/millpond/{route}", json=draft | changes)
            assert refusal(response)[2] == field, route
    response = pond.ann.http.post("/v1/millpond/jobs", json=draft | {"maximumSpendUsd": 2e6})
    assert refusal(response) == (422, "limit_exceeded", "maximumSpendUsd")
    assert response.json()["message"].startswith("maximumSpendUsd may be at most 1,000,000")

    draft |= {"idempotencyKey": "monday"}
    built, again = (pond.ann.http.post("/v1/millpond/submissions", json=draft).json() for _ in "12")
    assert built == again
    assert str(tiny_model) not in json.dumps(built)
    wrong = sealed(changed(built, {"source.dataset.contentHash": digest("x")}))
    assert (
        refusal(pond.ann.http.post("/v1/training/jobs", json=wrong))[2]
        == "source.dataset.contentHash"
    )


def test_the_short_request_is_validated_once_and_makes_the_job_of_its_submission(
    pond, tmp_path, monkeypatch
):
    (data := tmp_path / "rows.csv").write_text("question,answer,mood\n" + "a,b,c\nd,e,f\n" * 4)
    http, planned, plan_job = pond.ann.http, [], admit.plan_job
    monkeypatch.setattr(admit, "plan_job", lambda *given: planned.append(1) or plan_job(*given))
    draft = {"trainingFile": pond.ann.client.upload(data).id, "model": "tiny"}
    draft |= {"maximumSpendUsd": 1, "idempotencyKey": "monday"}
    made = http.post("/v1/millpond/jobs", json=draft).json()
    assert len(planned) == 1
    assert any("mood" in note for note in made["notes"])
    assert http.post("/v1/millpond/quotes", json=draft).json()["notes"] == made["notes"]

    built = http.post("/v1/millpond/submissions", json=draft).json()
    assert pond.ann.client.describe(made["job"]["id"]).submission == built
    assert http.post("/v1/training/jobs", json=built).json()["id"] == made["job"]["id"]
    assert http.post("/v1/millpond/jobs", json=draft).json()["job"]["id"] == made["job"]["id"]
    other = http.post("/v1/millpond/jobs", json=draft | {"maximumSpendUsd": 2})
    assert refusal(other) == (409, "idempotency_conflict", "idempotencyKey")


def test_a_repeated_short_request_finds_its_job_after_its_data_is_deleted(pond, sums):
    http, upload = pond.ann.http, pond.ann.client.upload(sums)
    draft = {"trainingFile": upload.id, "model": "tiny", "maximumSpendUsd": 1}
    draft |= {"idempotencyKey": "monday", "settings": {"rank": 2, "epochs": 1}}
    made = http.post("/v1/millpond/jobs", json=draft).json()["job"]["id"]
    http.delete(f"/v1/files/{upload.id}").raise_for_status()
    reordered = draft | {"settings": {"epochs": 1.0, "rank": 2}, "name": None}
    assert http.post("/v1/millpond/jobs", json=reordered).json()["job"]["id"] == made
    assert refusal(http.post("/v1/millpond/jobs", json=draft | {"name": "other"}))[0] == 404
    assert refusal(pond.member("blue", "cy").http.post("/v1/millpond/jobs", json=draft))[0] == 404


def test_a_check_lists_bad_rows_and_shows_no_row_that_may_not_be_exported(pond, tmp_path):
    (data := tmp_path / "rows.csv").write_text("question,answer\nTea?,Yes\nragged\nJam?,No\n")
    http, draft = pond.ann.http, {"trainingFile": pond.ann.client.upload(data).id, "model": "tiny"}
    found = http.post("/v1/millpond/checks?show=1", json=draft).json()
    [problem], [example] = found["report"]["problems"], found["examples"]
    assert (problem["file"], problem["line"], example["place"]) == (
        "rows.csv",
        3,
        "rows.csv, line 2",
    )
    assert "".join(text for text, is_trained in example["stretches"] if is_trained).startswith(
        "Yes"
    )
    assert len(found["report"]["shown"]) == 1

    draft |= {"settings": {"skipBadRows": True}, "maximumSpendUsd": 1, "exportApproved": False}
    assert http.post("/v1/millpond/jobs", json=draft).is_success
    found = http.post("/v1/millpond/checks?show=1", json=draft).json()
    assert (found["examples"], found["report"]["shown"], found["report"]["rows"]) == ([], [], 2)


def test_a_run_that_does_not_fit_is_refused(pond, sums):
    pond.ray.hardware = dataclasses.replace(pond.ray.hardware, memory_bytes=1 << 20)
    pond.tick()
    with pytest.raises(InputError, match=r"needs about .* lower `max_length`"):
        pond.ann.client.submit(sums, model="tiny", max_usd=1)


def test_the_operator_can_switch_the_managed_bounds_on(start_pond, tiny):
    staged = bundle(tiny, job_recipe=recipe(tiny, learningRate=0.01))
    expected = (422, "outside_managed_bounds", "job.recipe.optimizer.learningRate")
    assert refusal(post(pond := start_pond(managed_bounds=True), tiny, staged)) == expected
    full = changed(recipe(tiny), {"parameterization": "full", "lora": ...})
    expected = (422, "outside_managed_bounds", "job.recipe.parameterization")
    assert refusal(post(pond, tiny, bundle(tiny, key="full", job_recipe=full))) == expected


def test_a_wrong_template_hash_is_refused(pond):
    assert refusal(post(pond, base_model(), bundle(base_model())))[1] == "invalid_model"


@pytest.mark.parametrize(
    ("template", "limit", "setting"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            {"check_seconds": 3},
            "SECONDS",
        ),
        (
            "{% for a in range(300) %}{{ 'x' * 10000000 }}{{ a }}{% endfor %}",
            {"check_memory_bytes": 1 << 30},
            "MEMORY_BYTES",
        ),
    ],
    ids=["time", "memory"],
)
def test_a_template_cannot_take_the_service_with_it(template, limit, setting, start_pond, sums):
    pond = start_pond(**limit)
    with pytest.raises(InputError, match=f"MILLPOND_CHECK_{setting}"):
        pond.ann.client.submit(
            sums, model="tiny", max_usd=1, chat_template=template + "{{ messages }}"
        )
