"""GRPO under real DeepSpeed, with real graders, and against TRL's loss on the same replies."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file

from millpond_platform.runs.event_log import read_events
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.rollouts import Rollouts
from support.rows import assistant, read_jsonl, system, user, write_jsonl
from support.runs import make_run, train_all
from support.trl_oracle import train_with_trl

# It also notes the replies that it is given, which are those that are trained.
GRADER = """
import json

def by_ids(completions, completion_ids, number, **_):
    with open({log!r}, "a") as log:
        print(json.dumps(completion_ids), file=log)
        size = log.tell()
    return [{reward} for ids, n in zip(completion_ids, number)]
"""
# A third of the rows have no signal, and some replies no reward.
MIXED = "0.35 if n % 3 == 0 else None if ids[0] % 7 == 0 else sum(ids) % 5 / 4"
RUN = {
    **{"method": "grpo", "epochs": 2, "batch_size": 3, "group_size": 4, "max_new_tokens": 10},
    **{"lr": 0.003, "adam_epsilon": 1e-4, "checkpoint_every": 2, "samples": 2},
}
TWO, FULL = {"workers": 2}, {"full": True}
RUNS = {
    "dapo, zero 1": TWO | {"zero": 1, "iterations": 2, "temperature": 0.6, "top_p": 0.8},
    "grpo, zero 3, parent": TWO | {"zero": 3, "grpo_loss": "grpo", "kl": 0.5, "parent": True},
    "gspo, zero 2, full": TWO | FULL | {"grpo_loss": "gspo", "iterations": 2, "kl": 0.2},
    "dr_grpo, plain": {"grpo_loss": "dr_grpo", "reference": True, "batch_size": 1, "epochs": 1},
    "cispo": {
        "grpo_loss": "cispo",
        "iterations": 3,
        "lr": 0.02,
        "publish": "best",
        "eval_every": 1,
    },
}
OTHERS = {
    "bf16": {"precision": "bf16", "kl": 0.1},
    "no signal": {"reward": "0.35", "batch_size": 12, "epochs": 9},
    "failing": {"reward": "1 / (n > 99)"},
    "qualified": TWO | {"qualify_groups": 5},
    "late in step 2": TWO,
    "interrupted in replies": RUNS["cispo"],
    # Each call gives other rewards, and no checkpoint comes before the kill.
    "fickle, killed": {"reward": "ids[0] * size % 101", "checkpoint_every": 9, "samples": 0},
    "sft": {"method": "sft", "group_size": None, "max_new_tokens": None},
}
KILLED = ["dapo, zero 1", "grpo, zero 3, parent", "dr_grpo, plain", "bf16"]
ROWS = [
    {"messages": [system("Add them up. " * 6), user(f"{n} and 1?"), assistant("So.")], "number": n}
    for n in range(8)
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("grpo")
    train, held = write_jsonl(root / "a.jsonl", ROWS[:6]), write_jsonl(root / "b.jsonl", ROWS[6:])

    def make(name, options):
        options = RUN | ({} if "full" in options else {"rank": 4}) | options
        options["parent"] = options.get("parent") and made["parent"]
        log, reward = str(root / f"{name}.log"), options.pop("reward", MIXED)
        source = GRADER.format(log=log, reward=reward)
        grader = {"kind": "function", "name": "by_ids", "function": "by_ids", "source": source}
        own = {"tokenBudget": 110, "graders": [grader]}
        own["qualifyGroups"] = options.pop("qualify_groups", None)
        options["recipe"] = {"millpond": own}
        folder = make_run(root / name, tiny_model, train, held_out=[held], **options)
        if (run := folder.run()).plan.samples:  # so that replies end, and on any of several tokens
            plan = run.plan.model_copy(update={"stop_token_ids": tuple(range(0, 512, 8))})
            folder.storage.write("run.json", run.model_copy(update={"plan": plan}).to_json())
        return folder

    made = {"parent": make_run(root / "parent", tiny_model, train, rank=4, lr=0.02, epochs=1)}
    train_all(made.values())
    made |= {name: make(name, options) for name, options in (RUNS | OTHERS).items()}
    for name in KILLED:
        copy = shutil.copytree(root / name, root / f"{name}, killed")
        made[f"{name}, killed"] = RunFolder(str(copy))
    for log in root.glob("*.log"):  # of the check before the run
        log.unlink()
    train_all([folder for name, folder in made.items() if name != "parent"])
    train_all([folder for name, folder in made.items() if name.endswith(("killed", "replies"))])
    return made


def metrics_of(folder):
    lines = read_jsonl(Path(f"{folder}/metrics.jsonl"))
    return {key: [line.get(key) for line in lines] for key in {key for one in lines for key in one}}


def graded_ids(folder):
    """Returns the token ids of each step's replies, from the grader's own log."""
    by_size = len(folder.rollouts().of_step(1).replies)
    return [ids for ids in read_jsonl(Path(f"{folder}.log")) if len(ids) == by_size]


@pytest.mark.parametrize("name", RUNS)
def test_losses_gradients_and_weights_are_trls(name, runs, tmp_path):
    folder, plan = runs[name], runs[name].run().plan
    assert folder.result().error is None
    parent = runs["parent"] if plan.parent else None
    trl = train_with_trl(folder, tmp_path, parent, graded_ids(folder))
    found = metrics_of(folder)
    assert found["gradientNorm"] == pytest.approx(trl.norms, rel=3e-3)
    assert found["loss"] == pytest.approx(trl.losses, rel=3e-3, abs=2e-5)
    # Also after an update, the sampler has the policy's own weights.
    assert max(filter(None, found["samplingLogprobMae"])) < 1e-4
    assert 0 < sum(found["cutOffShare"]) < len(found["loss"])
    if plan.method_options.kl:
        assert found["kl"][0] == pytest.approx(0, abs=1e-9)
        assert found["kl"][-1] > 1e-5
    if plan.method_options.iterations > 1:
        assert max(found["clipFraction"]) > 0
    if not (plan.is_full or plan.parent or folder.run().settings.publish):
        weights = load_file(f"{folder}/adapter/adapter_model.safetensors")
        wanted = get_peft_model_state_dict(trl.model)
        torch.testing.assert_close(weights, wanted, rtol=1e-2, atol=2e-4)


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_run_resumes_to_the_same_bytes_and_rollouts(name, runs):
    whole, killed = runs[name], runs[f"{name}, killed"]
    assert killed.result().adapter_sha256 == whole.result().adapter_sha256 is not None
    for step in range(1, whole.result().steps + 1):
        assert killed.rollouts().of_step(step) == whole.rollouts().of_step(step)
    assert killed.result().held_out_rewards == whole.result().held_out_rewards


def test_an_interruption_ends_the_held_out_replies_and_loses_no_step(runs):
    whole, resumed = runs["cispo"].result(), runs["interrupted in replies"]
    first = [one for one in read_events(resumed.storage, 1) if getattr(one, "step", 0)]
    assert [(one.type, one.step) for one in first] == [("step", 1), ("checkpoint", 1)]
    assert resumed.result().adapter_sha256 == whole.adapter_sha256
    assert resumed.result().held_out_rewards == whole.held_out_rewards


def test_a_step_that_is_made_again_keeps_the_rewards_that_it_had(runs):
    folder = runs["fickle, killed"]
    before, after = (Rollouts(folder.storage, [attempt]) for attempt in (1, 2))
    for step in (1, 2):
        assert after.of_step(step) == before.of_step(step) is not None
    assert len(graded_ids(folder)) == folder.result().steps == 4


def test_a_step_with_no_signal_makes_no_update(runs):
    found = metrics_of(runs["dr_grpo, plain"])
    assert found["updates"] == [1 - share for share in found["noSignalShare"]]
    assert 0 in found["updates"][:2]  # before the checkpoint that the killed copy resumes from


def test_replies_differ_within_a_group_and_from_epoch_to_epoch(runs):
    replies = [tuple(ids) for step in graded_ids(runs["cispo"]) for ids in step if len(ids) > 2]
    assert len(set(replies)) == len(replies) > 30


def test_the_held_out_reward_takes_the_place_of_the_loss(runs):
    result = runs["cispo"].result()
    assert (result.baseline_loss, result.final_loss, result.held_out_losses) == (None, None, ())
    rewards = {one.step: one.reward for one in result.held_out_rewards}
    assert [*rewards] == [0, 1, 2, 3, 4]
    assert rewards[result.published_step] == max(rewards[step] for step in (1, 2, 3, 4))
    after = [one.reward.after for one in result.samples if one.reward.after is not None]
    assert np.mean(after) == pytest.approx(rewards[result.published_step])


def test_the_adapter_names_its_grader_and_keeps_its_source_private(runs):
    folder = Path(f"{runs['cispo']}/adapter")
    assert not any(b"completion_ids" in file.read_bytes() for file in folder.iterdir())
    assert "`by_ids` (Python function)" in (folder / "README.md").read_text()


def test_graders_score_the_held_out_replies_of_another_method(runs):
    result = runs["sft"].result()
    assert result.final_loss < result.baseline_loss
    assert result.samples[0].reward.before == result.samples[0].reward.after == 0.35
    assert result.held_out_reward.samples >= 1


def test_a_run_that_cannot_learn_stops_early_and_says_why(runs):
    flat, failing = runs["no signal"].result(), runs["failing"].result()
    assert (flat.error.code, flat.steps, flat.planned_steps) == ("no_signal", 3, 5)
    assert "every reply got a reward of 0.35" in flat.error.message
    assert (failing.error.code, failing.steps) == ("grader_failed", 3)
    assert "ZeroDivisionError" in failing.error.message
    assert metrics_of(runs["failing"])["graderErrors"] == [12] * 3


def test_a_qualification_grades_groups_and_trains_nothing(runs):
    folder, found = runs["qualified"], runs["qualified"].result().qualification
    assert (folder.result().status, folder.result().steps) == ("succeeded", 0)
    assert not any(map(folder.storage.exists, ["adapter", "checkpoints"]))
    flat = sum(
        folder.train_tokens(folder.run().plan).task_of(group.row).columns["number"] % 3 == 0
        for group in found.rollout.groups
    )
    assert (found.can_learn, found.groups, found.replies) == (True, 5, 20)
    assert found.groups_without_signal == flat > 0


def test_time_that_runs_out_in_a_rollout_on_one_worker_drops_only_that_step(runs):
    folder = runs["late in step 2"]
    result, published = folder.result(), folder.history().published
    assert (result.steps, published.step, published.out_of_time) == (1, 1, True)
    assert folder.rollouts().of_step(2) is None
    assert [*folder.history().checkpoints] == [1]
