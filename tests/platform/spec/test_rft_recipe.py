"""OpenPond's recipe for GRPO, whose own values and defaults win."""

import json
import re
from pathlib import Path

import pytest

from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.recipe_input import build_recipe, complete_recipe
from support.openpond import base_model, changed, digest, ref
from support.openpond_rft import rft_recipe, shared_block

MODEL = base_model()
SHARED = "policyOptimization"
SOURCE = {"jobId": "j", "artifactId": "a", "checkpointId": "c", "contentHash": digest("a")}
CONTINUATION = {
    "schemaVersion": "openpond.crossJobContinuationRequest.v1",
    "parentArtifact": ref("a"),
    "sourceArtifact": SOURCE,
    "optimizerMode": "reset",
}


def read(changes=None, **flags):
    notes = []
    return complete_recipe(rft_recipe(MODEL, changes), "r", flags, notes.append), " ".join(notes)


def test_its_defaults_win_over_millponds():
    recipe, notes = read()
    own, optimizer, rows = recipe.millpond, recipe.optimizer, recipe.dataset
    assert (own.grpo_loss, own.iterations, own.ratio_bounds("grpo"), own.kl) == (
        "grpo",
        2,
        (0.8, 1.2),
        0,
    )
    assert (own.group_size, own.max_new_tokens, own.temperature, own.top_p) == (2, 8, 0.8, 0.95)
    assert (own.lr_schedule, own.warmup_ratio, optimizer.learning_rate) == ("constant", 0, 1e-4)
    assert (optimizer.rows_per_step, optimizer.max_steps, optimizer.seed) == (1, 25, 5)
    assert (rows.max_examples, rows.selection_seed, rows.max_sequence_length) == (1_000, 5, 208)
    limits = recipe.resource_limits
    assert [limits.on(gpus).wall_time_ms for gpus in (1, 2)] == [500_000, 250_000]
    assert "rollout.concurrency, resourceLimits.maxPayloadBytes." in notes


def test_its_values_win_and_its_limits_end_the_run():
    recipe, notes = read(
        {
            "loss": {"method": "gspo-token", "klBeta": 0.04},
            "optimizer.adamw": {"weightDecay": 0.1, "beta1": 0.8, "beta2": 0.9, "epsilon": 1e-6},
            "optimizer.microbatchSize": 4,
            "resourceLimits.maxRollouts": 50,
            "millpond": {"promptsPerStep": 4, "lrSchedule": "cosine"},
        }
    )
    own = recipe.millpond
    assert (own.grpo_loss, own.kl, own.lr_schedule) == ("gspo", 0.04, "cosine")
    assert (own.weight_decay, own.adam_beta1, own.adam_beta2) == (0.1, 0.8, 0.9)
    assert (own.adam_epsilon, recipe.optimizer.rows_per_step) == (1e-6, 4)
    assert recipe.optimizer.max_steps == 6
    for words in ("maxRollouts allows only 6 steps", "microbatchSize", "hardly ever clip"):
        assert words in notes

    recipe, _ = read({SHARED: shared_block(MODEL, maxOptimizerSteps=9, wallTimeMs=70_000)})
    assert (recipe.optimizer.max_steps, recipe.millpond.checkpoint_every) == (4, 3)
    assert recipe.resource_limits.wall_time_ms == 70_000


def test_the_exact_answer_is_the_reward_only_where_no_other_is_given():
    pattern = {"kind": "pattern", "name": "own", "pattern": "a"}
    for changes, flags, name in [
        ({}, {}, "dataset-exact-answer"),
        ({}, {"answer_regex": "a"}, "answer"),
        ({}, {"graders": [pattern]}, "own"),
        ({"millpond": {"graders": [pattern]}}, {}, "own"),
    ]:
        assert [grader.name for grader in read(changes, **flags)[0].graders] == [name]
    with pytest.raises(RecipeError, match="needs a grader"):
        read({"reward.environmentId": "chess"})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rollout.maxTurns", 2),
        ("rollout.temperature", 0),
        ("dataset.selectionStrategy", "rft_easy_curriculum_v1"),
        ("reward.toolContractHash", digest("tools")),
        ("reward.learnedPreference", {"id": "taste"}),
        ("resourceLimits.maxRollouts", 1),
        ("optimizer.iterations", 1),
        ("lora.alpha", 8),
        ("continuation", CONTINUATION),
        ("millpond.groupSize", 4),
        ("millpond.grpoLoss", "dapo"),
        ("millpond.promptsPerStep", 0),
        (f"{SHARED}.sampler.temperature", 1),
        (f"{SHARED}.kl.coefficient", 0.1),
        (f"{SHARED}.optimizer.clipRange", 0.1),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(key, value):
    shared = shared_block(MODEL) if key.startswith(SHARED) else None
    given = changed(rft_recipe(MODEL, {"millpond": {}, SHARED: shared}), {key: value})
    with pytest.raises(RecipeError) as refused:
        complete_recipe(given, "r", {}, print)
    assert refused.value.field == f"recipe.{key}"


def test_the_manuals_recipe_works_as_a_file(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/api.md").read_text()
    [text] = re.findall(
        r'```json\n(\{\s*"schemaVersion": "openpond.rftRecipe.v1".*?)```', manual, re.S
    )
    (file := tmp_path / "rft.json").write_text(text)
    recipe = build_recipe(file, {}, print)
    assert recipe.optimizer.max_steps == json.loads(text)["optimizer"]["maxSteps"]
    assert recipe.optimizer.rows_per_step == 8
