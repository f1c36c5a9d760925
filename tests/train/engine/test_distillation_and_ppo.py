"""The distillations and PPO under real DeepSpeed, against TRL's losses and plain autograd."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from millpond_platform.data.tokens import token_counts
from millpond_platform.methods.engine import Row
from millpond_platform.packing.forest import Example
from millpond_platform.packing.lessons import Lesson
from millpond_platform.runs.folder import RunFolder
from support.models import save_model
from support.oracle import mean_loss
from support.rows import assistant, read_jsonl, system, user, write_jsonl
from support.runs import create_run, make_run, prepare, train_all
from support.sampling_oracles import distill_plainly, ppo_plainly

GRADER = """
def by_ids(completion_ids, number, **_):
    return [{reward} for ids, n in zip(completion_ids, number)]
"""
REWARDS = {
    "ppo": "None if ids[0] % 7 == 0 else sum(ids) % 5 / 4",
    "sdpo": "{'score': n % 3 and sum(ids) % 5 / 4, 'feedback': 'Too long.' * (n == 3)}",
    "ppo, flat": "1",
}
RUN = {"epochs": 2, "batch_size": 3, "max_new_tokens": 10, "samples": 2, "checkpoint_every": 2}
RUN |= {"lr": 0.003, "adam_epsilon": 1e-4}
TWO, FULL = {"workers": 2}, {"full": True}
PPO = {"group_size": 2, "value_lr": 0.02, "value_clip": 0.05, "lr": 0.01}
RUNS = {
    "opd, zero 3": TWO | {"zero": 3, "group_size": 2, "temperature": 0.7},
    "opd, plain": {"reference": True, "divergence": 0.3, "top_k": 20},
    "opsd, full": TWO | FULL | {"divergence_cap": 1e-5},
    "sdft, zero 1": TWO | {"zero": 1, "teacher_rate": 0.3},
    "sdft, zero 3, full": TWO | FULL | {"zero": 3, "teacher_rate": 0.3},
    "sdpo, adapted head": {"group_size": 3, "top_k": 20, "target_modules": ["lm_head", "v_proj"]},
    "ppo, zero 2": TWO | PPO | {"gamma": 0.9, "minibatch_size": 4},
    "ppo, zero 3, full, plain": TWO | FULL | PPO | {"zero": 3, "reference": True, "lr": 0.002},
}
OTHERS = {"sdpo, bf16": {"precision": "bf16", "group_size": 3}, "ppo, flat": {}}
KILLED = ["sdft, zero 1", "sdft, zero 3, full", "sdpo, bf16", "ppo, zero 2"]
ROWS = [
    {"messages": [system("Add them up. " * 6), user(f"{n} and 1?"), assistant("So.")], "number": n}
    for n in range(8)
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("distillation")
    train, held = write_jsonl(root / "a.jsonl", ROWS[:6]), write_jsonl(root / "b.jsonl", ROWS[6:])
    # Of another family and width, with a soft cap, and with spare rows in its head.
    teacher = save_model(root / "teacher", "gemma2", hidden_size=48, vocab_size=520)

    def make(name, options):
        method, own = name.partition(",")[0], {"tokenBudget": 110}
        options = RUN | ({} if "full" in options else {"rank": 4}) | options
        options["teacher"] = str(teacher) if method == "opd" else None
        if reward := REWARDS.get(name, REWARDS.get(method)):
            source = GRADER.format(reward=reward)
            own["graders"] = [
                {"kind": "function", "name": "by_ids", "function": "by_ids", "source": source}
            ]
        options |= {"method": method, "held_out": [held], "recipe": {"millpond": own}}
        run = (folder := make_run(root / name, tiny_model, train, **options)).run()
        # So that replies end, and on any of several tokens.
        plan = run.plan.model_copy(update={"stop_token_ids": tuple(range(0, 512, 8))})
        folder.storage.write("run.json", run.model_copy(update={"plan": plan}).to_json())
        Path(f"{folder} samples").touch()
        return folder

    made = {name: make(name, options) for name, options in (RUNS | OTHERS).items()}
    made["unaided"] = unaided(root / "unaided", tiny_model, train)
    killed = {
        f"{name}, killed": RunFolder(str(shutil.copytree(root / name, root / f"{name}, killed")))
        for name in KILLED
    }
    train_all((made | killed).values())
    train_all(killed.values())
    return made | killed


def unaided(path, model, data):
    """Makes a run whose teacher reads just what the student does."""
    checked, inputs = prepare(model, data, method="sdft", **RUN | {"max_steps": 1, "samples": 0})
    prompts = [one.tokens for one in inputs.train.examples_of(range(inputs.train.rows))]
    train = replace(inputs.train, lessons=[Lesson(one, one[:0]).to_bytes() for one in prompts])
    plan = inputs.plan.model_copy(update={"train": token_counts(train)})
    return create_run(RunFolder(str(path)), checked, replace(inputs, plan=plan, train=train))


def metrics_of(folder):
    lines = read_jsonl(Path(f"{folder}/metrics.jsonl"))
    return {key: [line.get(key) for line in lines] for key in {key for one in lines for key in one}}


@pytest.mark.parametrize("name", RUNS)
def test_losses_gradients_and_weights_are_the_oracles(name, runs):
    folder, plan = runs[name], runs[name].run().plan
    assert folder.result().error is None
    plain = (ppo_plainly if plan.method == "ppo" else distill_plainly)(folder)
    found = metrics_of(folder)
    assert found["gradientNorm"] == pytest.approx(plain.norms, rel=3e-3)
    assert found["loss"] == pytest.approx(plain.losses, rel=3e-3, abs=1e-6)
    assert min(found["gradientNorm"]) > 0
    published = Path(str(folder), plan.published_folder)
    if plan.method == "ppo":
        assert min(max(found["clipFraction"]), max(found["valueClipFraction"])) > 0
        [head] = load_file(published / "value_head.safetensors").values()
        torch.testing.assert_close(head[0], plain.metrics["head"], rtol=1e-2, atol=2e-4)
    if not plan.is_full:
        weights = get_peft_model_state_dict(
            AutoPeftModelForCausalLM.from_pretrained(published), save_embedding_layers=False
        )
        wanted = get_peft_model_state_dict(plain.model, save_embedding_layers=False)
        torch.testing.assert_close(weights, wanted, rtol=1e-2, atol=2e-4)


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_run_resumes_to_the_same_bytes(name, runs):
    whole, killed = runs[name], runs[f"{name}, killed"]
    assert killed.result().adapter_sha256 == whole.result().adapter_sha256 is not None
    assert metrics_of(killed)["loss"] == metrics_of(whole)["loss"]


def test_the_student_comes_closer_to_its_teacher_on_held_out_prompts(runs):
    result = runs["opd, zero 3"].result()
    assert result.final_loss < result.baseline_loss
    assert [score.metric for score in result.scores] == ["exact"]


def test_with_no_extra_context_a_self_teachers_first_loss_is_0(runs):
    assert metrics_of(runs["unaided"])["loss"] == [pytest.approx(0, abs=1e-7)]
    assert metrics_of(runs["sdft, zero 1"])["loss"][0] > 1e-5


def test_ppo_is_stopped_if_every_reward_is_the_same(runs):
    error = runs["ppo, flat"].result().error
    assert (error.code, "every reply got a reward of 1" in error.message) == ("no_signal", True)


def test_feedback_is_stored_with_its_reply(runs):
    steps = map(runs["sdpo, adapted head"].rollouts().of_step, (1, 2))
    assert {one.feedback for step in steps for one in step.replies} == {None, "Too long."}


@torch.no_grad()
def test_the_held_out_loss_of_an_expected_reply_is_not_at_the_sampling_temperature(
    runs, tiny_model
):
    folder = runs["opsd, full"]
    plan = folder.run().plan
    assert plan.method_options.temperature != 1
    rows = [Row.of(plan, folder.held_out_tokens(plan), row) for row in range(plan.held_out.rows)]
    examples = [Example.of_reply(row.examples[0].tokens, row.lesson.answer) for row in rows]
    expected = mean_loss(AutoModelForCausalLM.from_pretrained(tiny_model), examples).item()
    assert folder.result().baseline_loss == pytest.approx(expected, rel=1e-5)


def test_a_reply_with_no_help_gets_no_loss(runs):
    assert 0 < sum(metrics_of(runs["sdpo, adapted head"])["noSignalShare"]) < 4
