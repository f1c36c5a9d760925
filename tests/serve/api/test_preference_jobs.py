"""DPO, KTO and full tuning by each API, through the real clients."""

import csv
import json

import pytest
from openai.types import FileObject
from openai.types.fine_tuning import FineTuningJob

from millpond_platform.results import events
from millpond_platform.results.scores import Accuracy
from millpond_platform.spec.recipe_input import build_recipe
from support.openpond import (
    bundle,
    changed,
    control,
    preparation,
    project_sync,
    recipe,
    submission,
)
from support.openpond_preferences import dpo_bundle, dpo_recipe, signal
from support.rows import write_jsonl
from support.service import refusal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls its routes
METRICS = {"preferenceAccuracy": 0.75, "preferenceMargin": 0.5, "chosenReward": 0.125}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Rows in OpenAI's shape."""
    rows = [
        {
            "input": {"messages": [{"role": "user", "content": f"Greet {number}."}]},
            "preferred_output": [{"role": "assistant", "content": "Good morning."}],
            "non_preferred_output": [{"role": "assistant", "content": "Go away."}],
        }
        for number in range(9)
    ]
    return write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)


def report_a_step(attempt):
    figures = {"gradient_norm": 1, "learning_rate": 1, "tokens": 9, "peak_memory_bytes": 1}
    attempt.emit(
        events.Stepped(step=1, loss=0.5, seconds=1, metrics=METRICS, **figures),
        events.Evaluated(step=1, loss=0.25, seconds=1, accuracy=Accuracy.of([1, 0])),
    )


def test_a_dpo_recipe_trains_a_bundles_signals(pond, tiny):
    training = pond.ann.ponder.training
    offered = training.capabilities()
    assert offered["methods"][:4] == ["sft", "dpo", "kto", "reward_model"]
    assert offered["jobKinds"] == ["policy_optimize", "reward_model_train"]
    unused = [
        signal("train-0", approved=False),
        signal("elsewhere"),
        {"kind": "demonstration", "taskId": "train-0", "prompt": "Hi", "response": "Hello"},
    ]
    training.stage_artifact(staged := dpo_bundle(tiny, unused))
    job = pond.ann.client.job(training.create_job(submission(tiny, staged))["id"])
    notes = " ".join(one.message for one in pond.ann.client.events(job.id) if one.type == "note")
    for words in ("dropout of 0.05 is turned off", "not being approved", "not in the bundle"):
        assert words in notes

    pond.tick()
    attempt = pond.attempt(job)
    plan, dataset = attempt.run.plan, attempt.run.plan.dataset
    assert (plan.method, plan.train.rows, plan.held_out.rows) == ("dpo", 6, 2)
    assert (plan.method_options.beta, plan.method_options.label_smoothing) == (0.25, 0.1)
    assert (dataset.max_prompt_tokens, dataset.max_completion_tokens) == (120, 40)
    assert (dataset.max_examples, dataset.selection_seed, plan.lora.dropout) == (100, 3, 0)
    attempt.train(1, 0)
    attempt.emit(events.Note(text="Scoring 8 pairs.", kind="scoring_reference"))
    pond.tick()
    assert training.get_job(job.id)["phase"] == "Scoring the reference"
    report_a_step(attempt)
    pond.tick()
    step, loss, accuracy = (e["data"] for e in training.events(job.id) if e["type"] == "metric")
    assert step.items() >= ({"metricKind": "dpo_step", "loss": 0.5} | METRICS).items()
    assert loss == {"metricId": "held_out_loss", "step": 1, "value": 0.25}
    assert accuracy.items() >= {"metricId": "held_out_accuracy", "value": 0.5, "rows": 2}.items()


def test_a_dpo_job_that_cannot_be_honoured_is_refused_by_name(pond, tiny):
    def post(route, body):
        return pond.ann.http.post(f"/v1/training/{route}", json=body)

    for key, value in {
        "referenceModel.id": "other/model",
        "referenceModel.tokenizerRevision": "other",
        "referenceModel.chatTemplateHash": "f" * 64,
        "loss.variant": "ipo",
        "loss.beta": 10.5,
        "loss.labelSmoothing": 0.6,
        "dataset.maxPairs": 100_001,
        "dataset.selectionSeed": ...,
        "optimizer.weightDecay": 0.1,
        "optimizer.learningRate": 2e4,
        "referenceLogprobs": ...,
        "lora": ...,
        "millpond.beta": 1,
        "millpond.tieWeight": 1,
    }.items():
        bad = changed(dpo_recipe(tiny) | {"millpond": {}}, {key: value})
        response = post("jobs", submission(tiny, dpo_bundle(tiny, job_recipe=bad)))
        assert refusal(response) == (422, "invalid_recipe", f"job.recipe.{key}")

    same = dpo_bundle(tiny, [signal("train-1", rejected=" Good morning.\n")])
    assert refusal(post("artifacts", same))[2].endswith(".json.rejected")
    response = post("artifacts", bundle(tiny, job_recipe=dpo_recipe(tiny)))
    assert "no approved signal" in response.json()["message"]
    assert post("artifacts", staged := dpo_bundle(tiny, split="validation")).is_success
    expected = (422, "invalid_bundle", "source.evaluation")
    assert refusal(post("jobs", submission(tiny, staged))) == expected


def test_a_dpo_recipe_means_the_same_at_every_door(pond, tiny, pairs, tmp_path):
    client, training, given = pond.ann.client, pond.ann.ponder.training, dpo_recipe(tiny)
    (file := tmp_path / "dpo.json").write_text(json.dumps(given))
    local = build_recipe(file, {}, print)
    synced = project_sync(tiny, "polite", method="dpo", recipe=given)
    project = pond.ann.http.put("/v1/model-projects/polite", json=synced).json()
    body = preparation(project, client.upload(pairs))
    prepared = pond.ann.http.post("/v1/training/preparations", json=body).json()
    route = f"/v1/training/preparations/{prepared['plan']['id']}/start"
    started = pond.ann.http.post(route, json=control(prepared)).json()["jobId"]
    for job in (started, client.submit(pairs, recipe=given, max_usd=1).id):
        ran = client.describe(training.get_job(job)["id"]).recipe
        for part in ("method", "dataset", "optimizer", "millpond"):
            assert ran[part] == local.model_dump(mode="json")[part]
    assert client.estimate(pairs, recipe=given).configuration.method == "dpo"


def test_full_tuning_and_kto_come_as_submissions(pond, tiny, pairs):
    http, training = pond.ann.http, pond.ann.ponder.training
    full = changed(recipe(tiny), {"parameterization": "full", "lora": ...})
    training.stage_artifact(staged := bundle(tiny, job_recipe=full))
    whole = training.create_job(submission(tiny, staged))["id"]
    assert pond.ann.client.describe(whole).is_full

    kto = {
        "schemaVersion": "millpond.recipe.v1",
        "method": "kto",
        "parameterization": "lora",
        "baseModel": full["baseModel"],
        "millpond": {"undesirableWeight": 2},
    }
    training.stage_artifact(staged := dpo_bundle(tiny, job_recipe=kto))
    job = http.post("/v1/training/jobs", json=submission(tiny, staged, key="kto")).json()["id"]
    detail = pond.ann.client.describe(training.get_job(job)["id"])
    assert (detail.training_rows, detail.recipe["millpond"]["undesirableWeight"]) == (12, 2)
    shown = FineTuningJob.model_validate(pond.ann.openai.fine_tuning.jobs.retrieve(job).to_dict())
    assert (shown.method, shown.millpond["method"]) == (None, "kto")
    assert shown.hyperparameters.learning_rate_multiplier == 1

    short = {"trainingFile": pond.ann.client.upload(pairs).id, "model": "tiny"}
    short |= {"maximumSpendUsd": 1, "settings": {"method": "dpo", "full": True, "beta": 0.5}}
    built = http.post("/v1/millpond/submissions", json=short).json()
    assert http.post("/v1/training/jobs", json=built).json()["kind"] == "policy_optimize"
    for key, value in {"method": "orpo", "full": "yes", "rank": 4, "tieWeight": 1}.items():
        response = http.post("/v1/millpond/jobs", json=changed(short, {f"settings.{key}": value}))
        assert refusal(response) == (422, "invalid_recipe", f"settings.{key}")


def test_openais_dpo(pond, pairs):
    client, jobs = pond.ann.openai, pond.ann.openai.fine_tuning.jobs
    asked = {"model": "tiny", "training_file": pond.ann.client.upload(pairs).id}

    def dpo(**hyperparameters):
        return {"type": "dpo", "dpo": {"hyperparameters": hyperparameters}}

    method = dpo(beta=0.5, n_epochs=1, batch_size=8, learning_rate_multiplier=3)
    job = FineTuningJob.model_validate(jobs.create(**asked, method=method).to_dict())
    assert (job.method.to_dict(), job.result_files) == (method, [])
    pond.tick()
    attempt = pond.attempt(job)
    assert attempt.run.plan.optimizer.learning_rate == pytest.approx(3e-5)
    attempt.train(1, 0)
    report_a_step(attempt)
    attempt.publish(1)
    attempt.end()
    pond.tick()
    [checkpoint] = jobs.checkpoints.list(job.id)
    assert checkpoint.metrics.valid_preference_accuracy == 0.5
    told = [one.data for one in jobs.list_events(job.id) if one.type == "metrics"]
    assert (told[-1]["train_loss"], told[-1]["train_preference_accuracy"]) == (0.5, 0.75)
    [result] = jobs.retrieve(job.id).result_files
    text = client.files.content(result).text
    assert FileObject.model_validate(client.files.retrieve(result).to_dict()).bytes == len(text)
    [row] = csv.DictReader(text.splitlines())
    assert (row["valid_loss"], row["train_chosen_reward"]) == ("0.25", "0.125")
    assert pond.member("blue", "cy").http.get(f"/v1/files/{result}/content").status_code == 404

    usual = jobs.create(**asked, method=dpo(beta="auto", learning_rate_multiplier="auto"))
    defaults = dpo(beta=0.1, n_epochs=1, batch_size=8, learning_rate_multiplier=1)
    assert usual.method.to_dict() == defaults
    for more, field in [
        ({"method": dpo(beta=0)}, "method.dpo.hyperparameters.beta"),
        ({"method": dpo(beta=11)}, "method.dpo.hyperparameters.beta"),
        (
            {"method": dpo(), "millpond": {"settings": {"method": "kto"}}},
            "millpond.settings.method",
        ),
        ({}, "training_file"),
    ]:
        response = pond.ann.http.post("/v1/fine_tuning/jobs", json=asked | more)
        assert refusal(response)[::2] == (400, field)
    assert "method.type dpo" in response.json()["error"]["message"]
