"""The memory trial in full tuning. A folder's name says what fits: see gloo_worker.py."""

import pytest

from support.runs import make_run, train_all

RUN = {"full": True, "max_steps": 2, "batch_size": 8}
ROOMS = {"untried": {"zero": 3}, "room for 1000": {"zero": 3}, "room for 100": {}, "room for 4": {}}
SAMPLING = {"max_new_tokens": 8, "samples": 0, "max_steps": 1}
SDFT, PPO = SAMPLING | {"method": "sdft", "zero": 3}, SAMPLING | {"method": "ppo", "full": False}
ROOMS |= {"sdft, untried": SDFT, "sdft, room for 1000": SDFT}
ROOMS["ppo, room for 100"] = PPO | {"answer_regex": "."}


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny_model, sums):
    root = tmp_path_factory.mktemp("trial")
    made = {name: make_run(root / name, tiny_model, sums, **RUN | ROOMS[name]) for name in ROOMS}
    train_all(made.values())
    return {name: folder.result() for name, folder in made.items()}


def test_the_trial_leaves_no_trace_in_a_whole_model(results):
    assert results["room for 1000"].adapter_sha256 == results["untried"].adapter_sha256 is not None


def test_a_teachers_and_a_value_heads_passes_are_tried_too(results):
    tried, untried = results["sdft, room for 1000"], results["sdft, untried"]
    assert tried.adapter_sha256 == untried.adapter_sha256 is not None
    assert results["ppo, room for 100"].execution.token_budget < 1024


def test_full_tuning_steps_down_or_names_what_would_fit(results):
    smaller, hopeless = results["room for 100"], results["room for 4"]
    assert (smaller.status, smaller.execution.token_budget < 1024) == ("succeeded", True)
    assert hopeless.error.code == "too_large"
    assert hopeless.error.message.endswith("with LoRA in place of --full.")
