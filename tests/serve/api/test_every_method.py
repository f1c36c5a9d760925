"""Every method of the protocol by its real client, and the events of PPO and the distillations."""

import csv
import json
from typing import get_args

import pytest
from openai.types.fine_tuning import FineTuningJob
from ponder_sdk import wire

from millpond_platform.common.errors import RunError
from millpond_platform.results import events
from millpond_platform.spec.methods import DISTILLING
from millpond_platform.wire.openpond.submission import _Upstreams
from support.openpond import changed, control, preparation, project_save, recipe, task
from support.openpond_preferences import dpo_recipe
from support.openpond_rft import (
    capabilities,
    graded_bundle,
    graded_submission,
    ppo_recipe,
    rft_recipe,
    rollout,
    score_held_out,
)
from support.service import refusal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls its routes
FROZEN = [task(number, "frozen_eval") for number in range(2)]
BUDGETS = "policyOptimization.budgets"


def distilling_recipe(model, method):
    """Millpond's recipe, under the one version that ponder-sdk sends for these methods."""
    own = {"maxNewTokens": 8} | ({"teacher": "tiny"} if method == "opd" else {})
    changes = {"schemaVersion": "openpond.unsupportedRecipe.v1", "method": method, "millpond": own}
    changes |= {"unsupportedReason": "None upstream.", "dataset.maxSequenceLength": 1_024}
    return changed(recipe(model, epochs=1), changes)


def recipe_for(model, method):
    upstreams = {"sft": recipe, "dpo": dpo_recipe, "grpo": rft_recipe, "ppo": ppo_recipe}
    return upstreams[method](model) if method in upstreams else distilling_recipe(model, method)


def signals(*listed):
    return {f"evidence/signals/{number}.json": one for number, one in enumerate(listed)}


def sent(pond, model, given, files=None, held_out=FROZEN, key="one", **more):
    staged = graded_bundle(model, given, files=files, held_out=held_out, key=key, **more)
    pond.ann.ponder.training.stage_artifact(staged)
    is_policy = given["method"] not in ("sft", "dpo")
    asked = capabilities("rollouts.remote", *[f"policy.{given['method']}"] * is_policy)
    return graded_submission(model, staged, {"requestedCapabilities": asked}, key=key)


def started(pond, submission):
    job = pond.ann.client.job(pond.ann.ponder.training.create_job(submission)["id"])
    pond.tick()
    return job, pond.attempt(job)


def metrics_of(pond, job):
    return [
        one["data"] for one in pond.ann.ponder.training.events(job.id) if one["type"] == "metric"
    ]


def result_rows(pond, job):
    shown = pond.ann.openai.fine_tuning.jobs.retrieve(job.id).to_dict()
    [result] = FineTuningJob.model_validate(shown).result_files
    return list(csv.DictReader(pond.ann.openai.files.content(result).text.splitlines()))


@pytest.mark.parametrize("parameterization", ["lora", "full"])
@pytest.mark.parametrize("method", get_args(_Upstreams))
def test_no_method_or_parameterization_is_refused(pond, tiny, method, parameterization):
    training, given = pond.ann.ponder.training, recipe_for(tiny, method)
    assert method in training.capabilities()["methods"]
    if parameterization == "full":
        given = changed(given, {"parameterization": "full", "lora": ...})
    pair = {"kind": "preference", "prompt": "Hello?", "chosen": "Good day.", "rejected": "No."}
    pairs = signals(*(pair | {"taskId": name} for name in ("train-0", "train-1")))
    submission = sent(pond, tiny, given, pairs)
    request = {"schemaVersion": "openpond.trainingEstimateRequest.v1", "teamId": "red"}
    request["source"] = {"kind": "submission", "submission": submission}
    estimate = pond.ann.http.post("/v1/training/estimates", json=request).json()
    assert wire.validate("TrainingEstimateSchema", estimate)["configuration"]["method"] == method
    job, attempt = started(pond, submission)
    plan = attempt.run.plan
    assert (plan.method, plan.parameterization) == (method, parameterization)
    assert bool(plan.graders) == (method in ("grpo", "ppo", "sdpo"))
    attempt.succeed()
    pond.tick()
    listed = training.outputs(job.id)
    assert listed["receipt"]["recipeHash"] == plan.sha256
    assert "adapter" in [one["kind"] for one in listed["outputs"]]
    assert [one.status for one in pond.ann.openai.fine_tuning.jobs.list()] == ["succeeded"]


def test_ppo_keeps_its_budgets_reports_its_own_metrics_and_is_recovered(start_pond, tiny):
    pond = start_pond(managed_bounds=True)
    for number, (changes, held_out, field) in enumerate(
        [
            ({f"{BUDGETS}.maxInputTokens": 100}, FROZEN, f"job.recipe.{BUDGETS}.maxInputTokens"),
            ({f"{BUDGETS}.maximumCostUsd": 0}, FROZEN, f"job.recipe.{BUDGETS}.maximumCostUsd"),
            ({"lora.rank": 128}, FROZEN, "job.recipe.lora.rank"),
            ({}, [task(0, "validation")], "source.evaluation"),
        ]
    ):
        body = sent(pond, tiny, ppo_recipe(tiny, changes), held_out=held_out, key=str(number))
        assert refusal(pond.ann.http.post("/v1/training/jobs", json=body))[::2] == (422, field)
    capped = ppo_recipe(tiny, {f"{BUDGETS}.maximumCostUsd": 1.5})
    job, attempt = started(pond, sent(pond, tiny, capped))
    own = {"policyLoss": -0.25, "valueLoss": 2.5, "meanReturn": 0.4, "explainedVariance": 0.1}
    own |= {"valueClipFraction": 0.2, "kl": 0.01, "meanReward": 0.5}
    attempt.folder.rollouts().write(1, rollout(1, [0, 1]))
    more = {"clipFraction": 0.3, "updates": 3, "noSignalShare": 0}
    attempt.train(1, 3, metrics=lambda step: own | more)
    attempt.save(3)
    attempt.end(RunError("It broke."))
    pond.tick()
    told = metrics_of(pond, job)
    step = next(one for one in told if one.get("metricKind") == "policy_optimization")
    assert step.items() >= (own | {"method": "ppo", "loss": 1, "policyClipFraction": 0.3}).items()
    assert [one["reward"] for one in told if "rewardEligible" in one] == [0, 1]
    charts = {one.get("metricId") for one in told}
    assert ("reward.mean" in charts, "reward.constant_group_rate" in charts) == (True, False)
    first = result_rows(pond, job)[0]
    assert (first["train_policy_loss"], first["train_value_loss"]) == ("-0.25", "2.5")

    recovered = pond.ann.client.recover(job.id, max_usd=3)
    stored = pond.ann.client.describe(recovered.id).submission["job"]["recipe"]
    assert stored["policyOptimization"]["budgets"]["maximumCostUsd"] == 3


def test_a_distillation_reads_signals_and_reports_losses_and_no_rewards_of_steps(pond, tiny):
    train = [task(number) | {"expectedOutput": None} for number in range(2)]
    train += [task(number) for number in range(2, 10)]
    files = signals(
        {"kind": "demonstration", "taskId": "train-0", "response": "It is five."},
        {"kind": "demonstration", "taskId": "train-1", "response": "It is sax."},
        {"kind": "correction", "taskId": "train-1", "original": "sax", "corrected": "It is six."},
        {"kind": "demonstration", "taskId": "train-2", "response": "Never.", "approved": False},
        {"kind": "feedback", "taskId": "train-3", "feedback": "Too long.", "polarity": "negative"},
    )
    held_out = [*FROZEN, task(2, "frozen_eval") | {"expectedOutput": None}]
    submission = sent(pond, tiny, distilling_recipe(tiny, "sdft"), files, held_out, train=train)
    job, attempt = started(pond, submission)
    plan = attempt.run.plan
    tasks = [json.loads(one) for one in attempt.folder.train_tokens(plan).tasks]
    expected = {one["messages"][0]["content"]: one["expected"] for one in tasks}
    assert [expected[f"What is {n} + 5?"] for n in range(3)] == ["It is five.", "It is six.", "7"]
    assert (plan.held_out.rows, plan.schedule.steps) == (2, 3)

    attempt.folder.rollouts().write(1, rollout(1, [0]))
    attempt.train(1, 3, tokens=20, metrics=lambda step: {"updates": 1, "replyTokens": 3})
    attempt.emit(events.Evaluated(step=3, loss=0.75, seconds=1))
    score_held_out(attempt, 3, [1, 0])
    attempt.publish(3)
    attempt.end()
    pond.tick()
    notes = " ".join(one.message for one in pond.ann.client.events(job.id) if one.type == "note")
    for words in ("1 feedback signal", "not being approved", "another signal's reply", "2 tasks"):
        assert words in notes
    told = metrics_of(pond, job)
    steps = [one for one in told if "metricKind" in one]
    assert [one["trajectoryCount"] for one in steps] == [4, 4, 2]
    points = {one["metricId"]: one["value"] for one in told if "metricId" in one}
    assert points == {"optimizer.loss": 1 / 3, "held_out_loss": 0.75, "held_out_reward": 0.5}
    assert "Step 1/3  loss 1.0000" in str(pond.ann.ponder.training.logs(job.id))
    last = result_rows(pond, job)[-1]
    assert (last["valid_loss"], "train_policy_loss" in last) == ("0.75", False)
    assert "trace" in [one.kind for one in pond.ann.client.outputs(job.id).outputs]


def test_openais_route_takes_a_distillation_by_its_settings(pond, sums):
    settings = {"method": "opd", "teacher": "tiny", "maxNewTokens": 8}
    job = pond.ann.openai.fine_tuning.jobs.create(
        model="tiny",
        training_file=pond.ann.client.upload(sums).id,
        hyperparameters={"learning_rate_multiplier": 2},
        extra_body={"millpond": {"settings": settings}},
    )
    pond.tick()
    plan = pond.attempt(job).run.plan
    assert (job.method, plan.method, plan.optimizer.learning_rate) == (None, "opd", 2e-4)


def test_a_project_keeps_its_settings_from_a_preparation_to_its_job(pond, tiny, sums):
    http, training = pond.ann.http, pond.ann.ponder.training
    for method in ("ppo", *DISTILLING):  # whose graders or teacher a submission may bring
        bare = project_save(tiny, method=method)
        assert http.post("/v1/model-projects/configuration/check", json=bare).json()["canSave"]
    placeholder = changed(distilling_recipe(tiny, "opsd"), {"baseModel": ...})
    saved = http.post(
        "/v1/model-projects/configuration/save", json=project_save(tiny, recipe=placeholder)
    )
    assert refusal(saved)[::2] == (422, "project.trainingSetup.recipe.baseModel")

    changes = {"policyOptimization.kl.coefficient": None, f"{BUDGETS}.maxInputTokens": 9_000}
    body = project_save(None, recipe=ppo_recipe(tiny, changes))
    project = http.post("/v1/model-projects/configuration/save", json=body).json()
    prepared = training.prepare_run(preparation(project, pond.ann.client.upload(sums)))
    route = f"/v1/training/preparations/{prepared['plan']['id']}/start"
    job = pond.ann.client.job(http.post(route, json=control(prepared)).json()["jobId"])
    pond.tick()
    plan = pond.attempt(job).run.plan
    assert (plan.method, plan.method_options.kl, plan.value_gain) == ("ppo", 0, 4)
