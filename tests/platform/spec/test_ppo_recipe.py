"""OpenPond's recipe for PPO, of which each field is honoured or refused by name."""

import re
from pathlib import Path

import pytest

from millpond_platform.common.errors import RecipeError
from millpond_platform.common.hashes import release_hash
from millpond_platform.spec.methods import METHODS, SAMPLING
from millpond_platform.spec.recipe_input import build_recipe, complete_recipe
from millpond_platform.spec.settings import SETTINGS
from support.openpond import base_model, digest, recipe
from support.openpond_rft import ppo_recipe

MODEL = base_model()
SHARED = "policyOptimization"


def read(changes=None):
    notes = []
    return complete_recipe(ppo_recipe(MODEL, changes), "r", {}, notes.append), " ".join(notes)


def test_each_field_becomes_its_setting():
    pinned = release_hash(recipe(MODEL)["baseModel"])
    found, notes = read(
        {"resume.policyHash": pinned, "lora.dropout": 0.05, f"{SHARED}.dataset.selectionSeed": 9}
    )
    own, optimizer, rows = found.millpond, found.optimizer, found.dataset
    assert (own.gamma, own.gae_lambda, own.value_clip, own.value_weight) == (0.99, 0.9, 0.3, 0.25)
    assert (own.ratio_bounds("ppo"), own.kl, own.value_lr) == ((0.9, 1.1), 0.04, 4e-4)
    assert (own.iterations, own.minibatch_size, own.checkpoint_every) == (3, 2, 3)
    assert (own.group_size, own.max_new_tokens, own.temperature, own.top_p) == (1, 8, 0.8, 0.95)
    assert (own.lr_schedule, own.warmup_ratio, optimizer.learning_rate) == ("constant", 0, 1e-4)
    assert (optimizer.rows_per_step, optimizer.max_steps, optimizer.seed) == (2, 6, 5)
    assert (rows.selection_seed, rows.validation_split) == (9, "frozen_eval")
    assert (found.lora.alpha, found.lora.dropout, found.resource_limits.cpu_threads) == (8, 0, 2)
    assert [grader.name for grader in found.graders] == ["dataset-exact-answer"]
    assert re.search("concurrency is unused.*dropout of 0.05 is turned off", notes)
    assert read({f"{SHARED}.kl.coefficient": None})[0].millpond.kl == 0
    assert read({f"{SHARED}.budgets.wallTimeMs": 9})[0].resource_limits.wall_time_ms == 9
    assert read({"millpond": {"groupSize": 2}})[0].optimizer.rows_per_step == 1


@pytest.mark.parametrize(
    ("key", "budget"),
    [("maxRollouts", 15), ("maxEnvironmentExecutions", 15), ("maxOutputTokens", 127)],
)
def test_each_budget_ends_the_run(key, budget):
    found, notes = read({f"{SHARED}.budgets.{key}": budget, "millpond": {"promptsPerStep": 4}})
    assert found.optimizer.max_steps == 3
    assert f"{key} allows only 3 steps of the 6" in notes


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("resume.checkpointId", "step-2"),
        ("resume.optimizerStateHash", digest("state")),
        ("resume.valueModelHash", digest("another model")),
        ("valueHead.artifactName", "critic.pt"),
        ("valueHead.optimizerLearningRate", 2),
        ("lora", None),
        ("millpond.kl", 0.1),
        (f"{SHARED}.referenceModel.revision", "other"),
        (f"{SHARED}.optimizer.valueModel.id", "tiny-critic"),
        (f"{SHARED}.optimizer.minibatchSize", 3),
        (f"{SHARED}.optimizer.groupSize", 2),
        (f"{SHARED}.sampler.maxTurns", 2),
        (f"{SHARED}.sampler.temperature", 0),
        (f"{SHARED}.dataset.selectionStrategy", "rft_easy_curriculum_v1"),
        (f"{SHARED}.environment.toolContractHash", digest("tools")),
        (f"{SHARED}.reward.learnedPreference", {"id": "taste"}),
        (f"{SHARED}.budgets.maxOutputTokens", 15),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(key, value):
    with pytest.raises(RecipeError) as refused:
        read({"millpond": {"promptsPerStep": 2}, key: value})
    assert refused.value.field == f"recipe.{key}"


@pytest.mark.parametrize("method", SAMPLING)
def test_a_setting_that_overrides_its_methods_default_survives_being_sent(method):
    keys = METHODS[method].defaults
    flags = {name: one.default for name, one in SETTINGS.items() if one.key in keys}
    flags |= {"model": "tiny", "method": method, "samples": 0}
    asked = complete_recipe(None, "r", flags, print, is_check=True)
    for sent in (asked.model_dump(mode="json"), asked.for_submission()):
        assert complete_recipe(sent, "r", {}, print, is_check=True) == asked


@pytest.mark.parametrize("method", ["ppo", "opd"])
def test_the_manuals_recipes_work_as_files(tmp_path, method):
    manual = (Path(__file__).parents[3] / "docs/api.md").read_text()
    [text] = re.findall(rf'```json\n(\{{[^`]*?"method": "{method}".*?)```', manual, re.S)
    (file := tmp_path / "recipe.json").write_text(text)
    found = build_recipe(file, {}, print)
    assert (found.method, found.optimizer.max_steps) == (method, 100)
