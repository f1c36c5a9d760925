"""Builds what OpenPond's own tools would send for GRPO, and scripts a trainer that samples."""

from ponder_sdk import wire

from millpond_platform.results import events
from millpond_platform.results.rollouts import GradedReply, Group, Qualification, Rollout
from support.openpond import bundle, changed, digest, recipe, submission

SUM = {"id": "sum", "version": "1", "kind": "content", "rewardEligible": True, "config": {}}
SECRET = "What is the password?"  # the prompt of every scripted group


def rft_recipe(model, changes=None):
    given = {
        "schemaVersion": "openpond.rftRecipe.v1",
        "method": "grpo",
        "parameterization": "lora",
        "baseModel": recipe(model)["baseModel"],
        "lora": {"rank": 4},
        "dataset": {
            "trainSplit": "train",
            "validationSplit": "frozen_eval",
            "maxPromptTokens": 200,
        },
        "rollout": {"groupSize": 2, "seed": 5} | _sampler(),
        "optimizer": {"learningRate": 1e-4, "maxSteps": 25},
        "reward": {
            "graderId": "sum",
            "graderHash": "placeholder",
            "environmentId": "dataset-exact-answer",
            "environmentVersion": "dataset-exact-answer-v1",
            "toolContractHash": "no-tools-v1",
        },
        "resourceLimits": {
            "wallTimeMs": 600_000,
            "maxRollouts": 1_000,
            "maxPayloadBytes": 1_000_000,
            "maxGpuSeconds": 500,
        },
    }
    return changed(given, changes or {})


def _sampler():
    return {"concurrency": 4, "maxTurns": 1, "maxOutputTokens": 8, "temperature": 0.8, "topP": 0.95}


def shared_block(model, **budgets):
    """The block that agrees with `rft_recipe`."""
    own = rft_recipe(model)
    counts = ("maxRollouts", "maxEnvironmentExecutions", "maxOptimizerSteps", "maxInputTokens")
    return {
        "schemaVersion": "openpond.policyOptimization.v1",
        "policyModel": own["baseModel"],
        "referenceModel": dict(own["baseModel"]),
        "dataset": {"tasksetId": "taskset", "tasksetHash": digest("taskset"), "split": "train"}
        | {"selectionStrategy": "stable_hash_top_n", "selectionSeed": 5, "maxExamples": 1_000},
        "sampler": _sampler(),
        "environment": {"id": "dataset-exact-answer", "version": "dataset-exact-answer-v1"}
        | {"toolContractHash": "no-tools-v1"},
        "reward": {"graderId": "sum", "graderHash": "placeholder"},
        "kl": {"coefficient": None, "referenceConstraint": "fixed_reference"},
        "budgets": dict.fromkeys(counts, 1_000)
        | {"maxOutputTokens": 1, "wallTimeMs": 600_000, "maximumCostUsd": None}
        | budgets,
        "optimizer": {"method": "grpo", "groupSize": 2, "loss": "grpo"}
        | {"normalization": "group_standardized"},
        "checkpointEverySteps": 3,
        "seed": 5,
        "evaluationSplit": "frozen_eval",
    }


def ppo_recipe(model, changes=None):
    """Its placeholders and the name of its value model are those of OpenPond's builder."""
    shared, sft = shared_block(model, maxOptimizerSteps=6, maxOutputTokens=1_000), recipe(model)
    shared["kl"]["coefficient"] = 0.04
    shared["optimizer"] = {
        "method": "ppo",
        "valueModel": sft["baseModel"] | {"id": f"{model['modelId']}:value-head-v1"},
        **{"gamma": 0.99, "gaeLambda": 0.9, "policyClip": 0.1, "valueClip": 0.3},
        **{"valueLossCoefficient": 0.25, "ppoEpochs": 3, "minibatchSize": 2},
    }
    given = {
        "schemaVersion": "openpond.ppoRecipe.v1",
        "method": "ppo",
        "parameterization": "lora",
        "policyOptimization": shared,
        "lora": sft["lora"],
        "policyLearningRate": 1e-4,
        "valueHead": {
            "initialization": "policy_hidden_state_linear",
            "optimizerLearningRate": 4e-4,
            "artifactName": "value_head.safetensors",
        },
        "resume": dict.fromkeys(["checkpointId", "optimizerStateHash"])
        | dict.fromkeys(["policyHash", "referenceHash", "valueModelHash"], "placeholder"),
        "resourceLimits": sft["resourceLimits"],
    }
    return changed(given, changes or {})


def graded_bundle(model, job_recipe, graders=(SUM,), files=None, **more):
    listed = {"schemaVersion": "openpond.harnessGraders.v1", "graders": [*graders], "fixtures": []}
    files = {"graders.json": listed} | (files or {})
    return bundle(model, more_files=files, job_recipe=job_recipe, **more)


def capabilities(*names):
    return [{"id": f"managed_rl.{name}", "version": "1", "required": True} for name in names]


def graded_submission(model, staged, changes=None, graders=(SUM,), key="graded"):
    whole = {"schemaVersion": "openpond.trainingGraderSet.v1", "graders": [*graders]}
    hashed = wire.canonical_sha256(whole)
    own = {
        "job.rewardSource.grader": {"id": f"training-graders-{hashed[:32]}", "contentHash": hashed},
        "requestedCapabilities": capabilities("policy.grpo", "rollouts.remote"),
    }
    return submission(model, staged, own | (changes or {}), key)


def rollout(step, rewards):
    replies = [
        GradedReply(text="swordfish", tokens=3, is_cut=False, reward=one, parts={"sum": one})
        for one in rewards
    ]
    group = Group(row=0, prompt=SECRET, prompt_tokens=7, replies=replies)
    return Rollout(step=step, sha256=digest(str(step)), groups=[group])


def sample_steps(attempt, first, last):
    """Every third step has no signal."""

    def metrics(step):
        has_signal = step % 3 > 0
        own = {"meanReward": has_signal / 2, "rewardStd": has_signal / 2, "updates": 2 * has_signal}
        return own | {"noSignalShare": 1 - has_signal, "replyTokens": 3, "graderErrors": 0}

    for step in range(first, last + 1):
        attempt.folder.rollouts().write(attempt.number, rollout(step, [0, int(step % 3 > 0)]))
    attempt.train(first, last, tokens=20, metrics=metrics)


def score_held_out(attempt, step, rewards):
    replies = [
        events.Reply(prompt=SECRET, expected="", generated="swordfish", is_cut=False, reward=one)
        for one in rewards
    ]
    mean = sum(rewards) / len(rewards)
    attempt.emit(events.Sampled(step=step, replies=replies))
    if attempt.run.plan.is_graded:
        attempt.emit(events.Evaluated(step=step, loss=-mean, seconds=1, reward=mean))


def qualify(attempt):
    counts = dict.fromkeys(["groups_without_signal", "cut_replies", "grader_errors"], 0)
    figures = dict.fromkeys(
        ["mean_reward", "pass_rate", "sampling_seconds", "grading_seconds"], 0.5
    )
    found = Qualification(
        can_learn=True,
        verdict="It can learn.",
        groups=1,
        replies=2,
        mean_reply_tokens=3,
        rollout=rollout(0, [0, 1]),
        **counts | figures,
    )
    attempt.train(1, 0)
    attempt.emit(events.Qualified(qualification=found))
    attempt.end()
