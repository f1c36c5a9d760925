"""Whole runs under real DeepSpeed, on one and two gloo workers."""

import hashlib
import json
import shutil
import time
from importlib.metadata import version
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

from millpond_platform.common.hashes import sha256
from millpond_platform.planning.order import rows_of
from millpond_platform.planning.passes import pack_for
from millpond_platform.results.events import Evaluated, Note, Started
from millpond_platform.results.result import Failure
from millpond_platform.runs.adapter_files import adapter_file
from millpond_platform.runs.event_log import EventReader
from millpond_platform.runs.folder import Cap, RunFolder
from support.models import save_model
from support.oracle import losses_in_stock_peft, train_plainly
from support.rows import read_jsonl, sum_chats, user, write_jsonl
from support.runs import make_run, train_all
from support.tokenizers import template_file

# Eleven rows in steps of five: the last step has one row, fewer than there are workers.
PLAN = {"epochs": 1, "batch_size": 5, "lr": 0.01, "rank": 4}
DROPOUT = {
    "epochs": 2,
    "batch_size": 4,
    "lr": 0.01,
    "rank": 4,
    "dropout": 0.2,
    "checkpoint_every": 1,
}


def extension(**settings):
    return {"recipe": {"millpond": settings}}


EXECUTIONS = {
    **{f"{n} x zero {z}": {"workers": n, "zero": z} for n in (1, 2) for z in (1, 2, 3)},
    **{
        f"budget 60, zero {z}": {"workers": 2, "zero": z, **extension(tokenBudget=60)}
        for z in (1, 2, 3)
    },
    "budget 1": extension(tokenBudget=1),
    "reference": {"reference": True},
    "reference, zero 3": {"reference": True, "workers": 2, "zero": 3},
    "checkpointing": extension(activationCheckpointing=True),
    "checkpointing, zero 3": {"workers": 2, "zero": 3, **extension(activationCheckpointing=True)},
    "accumulation": {"batch_size": 1, "grad_accum": 5},
}
RESUMED = {
    f"{precision}, {workers} x zero {zero}": {
        "precision": precision,
        "workers": workers,
        "zero": zero,
    }
    for precision, workers, zero in [
        *(("fp32", 1, 2), ("fp32", 2, 3), ("bf16", 2, 1), ("bf16", 2, 2), ("bf16", 2, 3)),
    ]
}
OTHER_MODELS = {"gpt2": {}, "qwen2": {"workers": 2, "zero": 3}, "lfm2": {"workers": 2}}
NO_TIME = dict.fromkeys(
    [f"{part}_seconds" for part in ("release", "publication", "checkpoint", "evaluation", "step")],
    0,
)
CAPS = {
    "ample": {},
    "long evaluation": {"evaluation_seconds": 5_000},
    "long steps": {"step_seconds": 9_000},
    "no time": {"release_seconds": 10_000},
}
# Eleven steps: once ten have been quick, the base model is measured in the middle of the run.
PUT_OFF = {"epochs": 4, "checkpoint_every": 12, "precision": "bf16", "samples": 1, "workers": 2}
# The name of its folder says how many tokens the last worker has room for: see gloo_worker.py.
CRAMPED = {
    "room for 1000": {"zero": 3, "precision": "bf16"},
    "room for 100": {"zero": 1},
    "room for 100 going back": {"zero": 3},
    "room for 20 going back": {"zero": 2, "precision": "bf16"},
    "room for 20": {"zero": 3},
}
NO_ROOM = "room for 4"
CURVE = {"epochs": 8, "max_steps": 20, "batch_size": 4, "lr": 0.005, "rank": 4}


def put_under_a_cap(folder, hints):
    failure = Failure(code="cap", message="")
    cap = Cap(deadline=time.time() + 10_000, failure=failure, **NO_TIME | hints)
    folder.storage.write("run.json", folder.run().model_copy(update={"cap": cap}).to_json())


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model, sums):
    root = tmp_path_factory.mktemp("runs")
    made = {}

    def add(name, options, model=tiny_model, data=sums):
        made[name] = make_run(root / f"run {len(made)}", model, data, **options)

    for name, options in EXECUTIONS.items():
        add(name, PLAN | options)
    # A random model's reply runs on until its context is full.
    terse = save_model(root / "terse", max_position_embeddings=96)
    for name, options in RESUMED.items():
        add(name, DROPOUT | options | {"samples": 1}, terse)
    for architecture, options in OTHER_MODELS.items():
        add(architecture, PLAN | options, save_model(root / architecture, architecture))
    add("curve", CURVE)
    add("portable", PLAN | {"workers": 2, "zero": 3, "checkpoint_every": 1})
    add("head", PLAN | {"target_modules": ["lm_head", "q_proj"]})
    lopsided = [
        {"system": "Add them. " * 6, "prompt": f"{n}+1", "completion": "2"} for n in range(4)
    ]
    lopsided += [{"system": word, "prompt": word * 9, "completion": "2"} for word in ("ab", "cd")]
    one_stem = {"workers": 2, "epochs": 3, "batch_size": 6, **extension(tokenBudget=60)}
    one_stem["held_out"] = [sums]
    add("one stem", PLAN | one_stem, data=write_jsonl(root / "lopsided.jsonl", lopsided))
    add("diverging", PLAN | {"lr": 1, "workers": 2})
    stored = made["diverging"].storage  # only a plan from an older release can have such a rate
    run = json.loads(stored.read("run.json"))
    run["plan"]["optimizer"]["learningRate"] = 1e30
    stored.write("run.json", json.dumps(run).encode())
    add("memory", PLAN | {"workers": 2, "recipe": {"resourceLimits": {"memoryBytes": 1 << 20}}})
    endless = {"epochs": 100, "batch_size": 1, "workers": 2}
    limit = {"resourceLimits": {"wallTimeMs": 10_000}}
    made["time"] = make_run(root / "evenly paced", tiny_model, sums, **endless, recipe=limit)
    for name, hints in CAPS.items():
        add(name, PLAN | {"workers": 2, "samples": 1}, terse)
        put_under_a_cap(made[name], hints)
    for name in ("measured first", "put off"):
        add(name, DROPOUT | PUT_OFF | {"zero": 3}, terse)
    put_under_a_cap(made["put off"], CAPS["long steps"])
    more = write_jsonl(root / "more.jsonl", sum_chats(24)[12:])  # held-out rows are not trained on
    late = {"held_out": [sums], "workers": 2, "zero": 3, "recipe": {"millpond": {"tokenBudget": 1}}}
    made["late"] = make_run(root / "late on one", tiny_model, more, **PLAN | late)
    stems = {"workers": 2, "held_out": [sums], **extension(tokenBudget=60)}
    add("rows in stems", PLAN | stems, data=more)
    add("padded rows", PLAN | {"held_out": [sums], "reference": True}, data=more)
    add("frozen", DROPOUT | {"recipe": {"dataset": {"validationSplit": "frozen_eval"}}})
    ping = write_jsonl(root / "ping.jsonl", [{"prompt": "ping", "completion": "pong"}])
    gemma = save_model(root / "gemma", "llama", "gemma")
    alike = write_jsonl(root / "alike.jsonl", [{"prompt": "king", "completion": "pong"}])
    overfit = {"epochs": 60, "lr": 0.02, "held_out": [alike], "samples": 1}
    add("ping", overfit | {"template": template_file("gemma3")}, gemma, ping)
    # It learns the form of a reply first, and then words that the held-out rows do not have.
    others = [{"prompt": "ping", "completion": f"[1,{n}]"} for n in ("3", "45", "678")]
    others.append({"prompt": "pong", "completion": "Oslo is the capital. What is the answer? " * 9})
    overfitting = {
        "epochs": 40,
        "batch_size": 1,
        "lr": 0.01,
        "target_modules": ["lm_head", "down_proj", "v_proj"],
        "held_out": [write_jsonl(root / "others.jsonl", others)],
        "samples": 3,
        "answer_regex": r"\[(\d),",
        "eval_every": 2,
    }
    pong = write_jsonl(root / "pong.jsonl", [{"prompt": "ping", "completion": "[1,2,9,8,7,6,5,4]"}])
    add("best", overfitting | {"publish": "best"}, data=pong)
    add("last", overfitting, data=pong)
    add("early", overfitting | {"early_stopping": 3, "samples": 0, "answer_regex": None}, data=pong)
    made["hurried"] = make_run(
        root / "no time to validate", tiny_model, pong, **overfitting, publish="best"
    )
    for name, options in (CRAMPED | {NO_ROOM: {}}).items():
        few_steps = {"workers": 2, "epochs": 2, "batch_size": 11}
        made[name] = make_run(root / name, tiny_model, sums, **DROPOUT | few_steps | options)
    train_all(made.values())
    return made


@pytest.fixture(scope="module")
def resumed(runs, tmp_path_factory):
    """Copies of finished runs, as a kill would have left them, and then trained to the end."""
    root = tmp_path_factory.mktemp("resumed")
    made = {}

    def rewind(name, source, step, **changes):
        path = Path(shutil.copytree(str(runs[source]), root / f"run {len(made)}"))
        shutil.rmtree(path / "adapter")
        for checkpoint in (path / "checkpoints").iterdir():
            if json.loads((checkpoint / "manifest.json").read_text())["step"] > step:
                shutil.rmtree(checkpoint)
        run = json.loads((path / "run.json").read_text())
        run["execution"] |= changes
        (path / "run.json").write_text(json.dumps(run))
        made[name] = RunFolder(str(path))
        return path

    for name in RESUMED:
        rewind(name, name, 4)
    for name in CRAMPED:  # in another folder, and so with no trial
        rewind(name, name, 0)
    rewind("on one worker", "portable", 1, workers=1, zero=1)
    for manifest in rewind("another torch", "portable", 1).glob("checkpoints/*/manifest.json"):
        saved = json.loads(manifest.read_text())
        saved["execution"]["environment"] |= {"torch": "2.0.0", "processor": "Z80"}
        manifest.write_text(json.dumps(saved))
    rewind("best", "best", 39)
    rewind("hurried", "hurried", 40)
    rewind("early", "early", runs["early"].result().best_step)
    rewind("early, at the end", "early", 40)
    rewind("at the end", "fp32, 1 x zero 2", 6)
    rewind("no checkpoint", "fp32, 1 x zero 2", 0)
    newest = max((rewind("cut short", "fp32, 1 x zero 2", 5) / "checkpoints").iterdir())
    (newest / "state.safetensors").write_bytes((newest / "state.safetensors").read_bytes()[:999])
    train_all(made.values())
    return made


def metrics(folder, key):
    return [line[key] for line in read_jsonl(Path(f"{folder}/metrics.jsonl"))]


def events(folder, kind, attempt=1):
    return [e for e in EventReader(folder.storage, attempt).read_new() if isinstance(e, kind)]


def weights(folder):
    return load_file(f"{folder}/adapter/adapter_model.safetensors")


@pytest.mark.parametrize("name", [*EXECUTIONS, *OTHER_MODELS, "head", "one stem"])
def test_every_execution_trains_as_plain_pytorch_does(name, runs):
    folder = runs[name]
    _, _, losses, norms, (before, after) = train_plainly(folder)
    result = folder.result()
    assert (result.status, result.steps) == ("succeeded", 3)
    assert metrics(folder, "loss") == pytest.approx(losses, rel=1e-4)
    assert metrics(folder, "gradientNorm") == pytest.approx(norms, rel=1e-4)
    assert (result.baseline_loss, result.final_loss) == pytest.approx((before, after), rel=1e-4)
    assert max(norms) > 1, "clipping was never tried"


def test_only_one_worker_of_that_run_had_a_stem(runs):
    run = runs["one stem"].run()
    examples = runs["one stem"].train_tokens(run.plan).examples_of(rows_of(run.plan.schedule, 1))
    assert {any(one.is_stem for one in share) for share in pack_for(run.execution, examples)} == {
        0,
        1,
    }


def test_the_fast_paths_are_on_unless_something_is_in_the_way(runs):
    def paths(name):
        return set(runs[name].result().execution.fast_paths)

    usual = {"forest", "fusedLora", "chunkedLoss"}
    assert paths("1 x zero 2") == usual | {"sharedStem", "fusedBlock"}
    for name in ("2 x zero 3", "bf16, 2 x zero 3", "qwen2"):
        assert paths(name) == usual | {"fusedBlock"}
    assert paths("gpt2") == usual | {"sharedStem"}
    assert paths("lfm2") == {"fusedLora", "chunkedLoss"}
    assert paths("head") == {"forest", "fusedLora", "sharedStem", "fusedBlock"}
    assert paths("reference") == set()


def test_under_stage_3_each_worker_holds_half_of_the_base(runs):
    [whole], [shard] = (events(runs[name], Started) for name in ("2 x zero 2", "2 x zero 3"))
    assert shard.base_weight_bytes == pytest.approx(whole.base_weight_bytes / 2, rel=0.02)


def test_stock_peft_finds_the_held_out_loss_that_was_reported(runs, tmp_path):
    folders = [
        runs[name] for name in ("1 x zero 2", "2 x zero 3", "head", "time", "best", *OTHER_MODELS)
    ]
    reported = [folder.result().final_loss for folder in folders]
    assert losses_in_stock_peft(folders, tmp_path) == pytest.approx(reported, rel=1e-5)


def test_the_run_folder(runs):
    folder = runs["fp32, 1 x zero 2"]
    path, plan = Path(str(folder)), folder.run().plan
    lines = read_jsonl(path / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert set(lines[0]) == {"step", "loss", "gradientNorm", "learningRate", "tokens", "seconds"}
    assert sum(line["tokens"] for line in lines) == 2 * plan.train.tokens
    content = (path / "adapter/adapter_model.safetensors").read_bytes()
    assert folder.result().adapter_sha256 == hashlib.sha256(content).hexdigest()
    saved = sorted((path / "checkpoints").iterdir())
    validated_then_the_last = [f"step-000000{n}" for n in (3, 4, 5, 6)]
    assert [checkpoint.name[:12] for checkpoint in saved] == validated_then_the_last
    assert (saved[-1] / "state.safetensors").stat().st_size < 3.1 * len(content)


def test_validation_rows_are_scored_each_epoch_and_frozen_ones_only_at_the_ends(runs):
    def scored(name):
        return [point.step for point in runs[name].result().held_out_losses]

    assert scored("fp32, 1 x zero 2") == [0, 3, 6]
    assert scored("frozen") == [0, 6]


def test_each_held_out_row_has_the_loss_that_it_has_alone(runs):
    def alone(folder, row):
        examples = folder.held_out_tokens(folder.run().plan).examples_of([row])
        model = AutoPeftModelForCausalLM.from_pretrained(f"{folder}/adapter")
        [(ids, trained)] = [(torch.tensor(e.tokens).long(), e.trained) for e in examples]
        labels = ids.where(torch.tensor(trained), -100)
        return model(ids[None], labels=labels[None]).loss.item() * trained.sum()

    for folder in (runs["rows in stems"], runs["padded rows"]):
        losses = folder.result().held_out_rows.losses
        assert len(losses) == 12
        assert losses[::3] == pytest.approx([alone(folder, row) for row in (0, 3, 6, 9)], rel=1e-4)


def test_the_best_checkpoint_is_kept_and_can_be_published(runs, resumed):
    best, last = runs["best"].result(), runs["last"].result()
    least = min(best.held_out_losses[1:], key=lambda point: point.loss)
    assert 0 < least.step < best.steps - 8
    assert (best.published_step, best.final_loss) == (least.step, least.loss)
    assert (last.published_step, last.best_step, last.best_loss) == (40, least.step, least.loss)
    assert last.final_loss > least.loss
    plan = runs["last"].run().plan
    kept = runs["last"].checkpoints(plan).find(last.best_checkpoint)
    assert sha256(adapter_file(plan, kept.weights(), {})) == best.adapter_sha256
    assert [one.after for one in best.samples] != [one.after for one in last.samples]
    again = resumed["best"].result()
    assert (again.adapter_sha256, again.samples) == (best.adapter_sha256, best.samples)


def test_early_stopping_publishes_the_best_step_however_often_it_is_resumed(runs, resumed):
    early, best = runs["early"].result(), runs["best"].result()
    assert (early.status, early.steps) == ("succeeded", best.published_step + 3 * 2)
    assert early.adapter_sha256 == best.adapter_sha256
    assert f"3 validations since step {best.published_step}," in early.early_stop
    assert best.early_stop is None
    for name in ("early", "early, at the end"):
        assert resumed[name].result() == early.model_copy(update={"peak_memory_bytes": ANY})


def test_a_cap_cannot_make_a_run_pass_over_what_may_be_its_best_step(runs, resumed):
    published = runs["hurried"].history().published
    assert (published.step, published.out_of_time) == (2, True)
    again, unbroken = resumed["hurried"].result(), runs["best"].result()
    assert again.held_out_losses == unbroken.held_out_losses
    assert again.adapter_sha256 == unbroken.adapter_sha256


@pytest.mark.parametrize("lost", ["last", "best"])
def test_a_finished_run_that_has_lost_a_checkpoint_stays_as_it_is(lost, runs, millpond, tmp_path):
    path, result = shutil.copytree(str(runs["last"]), tmp_path / "run"), runs["last"].result()
    name = result.best_checkpoint if lost == "best" else "step-0000040-attempt-001"
    shutil.rmtree(path / "checkpoints" / name)
    status, _, said = millpond("resume", path, "--publish", "best")
    assert (status, f"its {lost} checkpoint" in said) == (2, True)
    assert RunFolder(str(path)).result() == result


def test_replies_are_scored_before_and_after(runs):
    result = runs["last"].result()
    assert [one.after for one in result.samples] == ["[1,2,9,8,7,6,5,4]"] * 3
    assert [
        (one.metric, one.samples, one.before.value, one.after.value) for one in result.scores
    ] == [
        ("answer", 3, 0, 1),
        ("json", 3, 0, 1),
        ("exact", 3, 0, 0),
    ]
    assert result.loss_change.value == pytest.approx(result.final_loss - result.baseline_loss)
    card = Path(f"{runs['last']}/adapter/README.md").read_text()
    assert "| Valid JSON, of 3 | 0% (0% to 56%) | 100% (44% to 100%) |" in card
    assert runs["last"].run().plan.train.sha256 in card
    assert f"torch {version('torch')}" in card


def test_a_wordy_base_model_has_room_and_its_cut_replies_are_counted(runs):
    result = runs["last"].result()
    assert result.cut_replies.model_dump() == {"samples": 3, "before": 3, "after": 0}
    assert all(len(one.before) > 128 > 10 * len(one.expected) for one in result.samples)
    card = Path(f"{runs['last']}/adapter/README.md").read_text()
    assert "| Replies cut short, of 3 | 3 | 0 | -3 |" in card


def test_bf16_keeps_fp32_master_weights(runs):
    for name, weight in weights(runs["bf16, 2 x zero 2"]).items():
        assert weight.dtype == torch.float32
        assert not torch.equal(weight, weight.bfloat16().float()), name


def test_bf16_gives_the_same_gradients_under_each_stage(runs):
    first, *others = (metrics(runs[f"bf16, 2 x zero {z}"], "gradientNorm")[0] for z in (1, 2, 3))
    assert others == pytest.approx([first, first], rel=1e-4)


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_gives_the_same_bytes_with_dropout_on(name, runs, resumed):
    assert events(resumed[name], Started, attempt=2)[0].from_step == 4
    assert resumed[name].result().adapter_sha256 == runs[name].result().adapter_sha256
    assert metrics(resumed[name], "step") == [1, 2, 3, 4, 5, 6]
    assert metrics(resumed[name], "loss") == metrics(runs[name], "loss")
    assert resumed[name].result().samples == runs[name].result().samples != ()


@pytest.mark.parametrize(
    ("name", "step"), [("at the end", 6), ("no checkpoint", 0), ("cut short", 4)]
)
def test_resuming_from_whatever_is_left(name, step, runs, resumed):
    unbroken = runs["fp32, 1 x zero 2"].result()
    assert events(resumed[name], Started, attempt=2)[0].from_step == step
    assert resumed[name].result().adapter_sha256 == unbroken.adapter_sha256
    assert resumed[name].result().held_out_losses == unbroken.held_out_losses


@pytest.mark.parametrize(
    ("name", "recomputes"), [(name, " 20" in name) for name in CRAMPED if "1000" not in name]
)
def test_both_workers_step_down_when_one_has_no_room(name, recomputes, runs):
    folder = runs[name]
    planned, result = folder.run().execution, folder.result()
    used, longest = result.execution, folder.run().plan.train.longest_example
    assert (result.status, used.activation_checkpointing) == ("succeeded", recomputes)
    assert used.token_budget < planned.token_budget
    assert recomputes or used.token_budget >= longest
    assert folder.checkpoints(folder.run().plan).latest(print).manifest.execution == used
    [note] = events(folder, Note)
    assert f"goes on with a budget of {used.token_budget} tokens" in note.text


@pytest.mark.parametrize("name", CRAMPED)
def test_the_trial_leaves_no_trace_and_a_resume_keeps_what_it_chose(name, runs, resumed):
    tried, untried = runs[name].result(), resumed[name].result()
    assert (untried.execution, untried.adapter_sha256) == (tried.execution, tried.adapter_sha256)
    assert events(resumed[name], Note, attempt=2) == []
    plan = runs[name].run().plan
    states = [one[name].checkpoints(plan).latest(print).manifest.files for one in (runs, resumed)]
    assert states[0] == states[1]


def test_a_run_that_fits_is_left_alone_and_one_that_cannot_ends_before_a_step(runs):
    roomy, hopeless = runs["room for 1000"], runs[NO_ROOM].result()
    assert (roomy.effective_run(), events(roomy, Note)) == (roomy.run(), [])
    assert (hopeless.error.code, hopeless.steps) == ("too_large", 0)
    assert "and activation checkpointing. Stop whatever" in hopeless.error.message


def test_a_damaged_checkpoint_is_named_in_an_event(resumed):
    [note] = events(resumed["cut short"], Note, attempt=2)
    assert "step-0000005" in note.text


def test_a_resume_on_another_processor_or_torch_says_so(resumed):
    [note] = events(resumed["another torch"], Note, attempt=2)
    assert note.kind == "execution_changed"
    assert f"torch 2.0.0 to {version('torch')}, processor Z80 to " in note.text
    assert events(resumed["at the end"], Note, attempt=2) == []


def test_a_checkpoint_loads_under_another_worker_count_and_stage(runs, resumed):
    folder = resumed["on one worker"]
    torch.testing.assert_close(weights(folder), weights(runs["portable"]), atol=1e-5, rtol=1e-3)
    assert "within rounding" in events(folder, Note, attempt=2)[0].text


@pytest.mark.parametrize(
    ("name", "code"), [("diverging", "non_finite_loss"), ("memory", "memory_limit_exceeded")]
)
def test_a_failed_run_names_its_error_and_publishes_nothing(name, code, runs):
    result = runs[name].result()
    assert (result.status, result.error.code, result.adapter_sha256) == ("failed", code, None)
    assert not runs[name].storage.exists("adapter")


def test_at_the_time_limit_both_workers_stop_with_a_checkpoint_and_an_adapter(runs):
    folder = runs["time"]
    published = folder.history().published
    assert published.out_of_time
    assert 0 < published.step < folder.run().plan.schedule.steps
    assert folder.checkpoints(folder.run().plan).latest(print).manifest.step == published.step


def test_under_a_cap_steps_come_before_measurements(runs):
    ample = runs["ample"].result()
    for name, measured in [("ample", [0, 3]), ("long evaluation", [3, 0]), ("long steps", [3, 0])]:
        result = runs[name].result()
        assert (result.steps, result.adapter_sha256) == (3, ample.adapter_sha256)
        assert [event.step for event in events(runs[name], Evaluated)] == measured
    assert ample.adapter_sha256
    spent = runs["no time"].result()
    assert (spent.error.code, spent.steps, spent.adapter_sha256) == ("wall_time_exceeded", 0, None)


@pytest.mark.parametrize(
    ("name", "usual"), [("long steps", "ample"), ("put off", "measured first")]
)
def test_a_base_model_that_is_measured_late_changes_nothing(name, usual, runs):
    late, early = runs[name].result(), runs[usual].result()
    assert events(runs[name], Evaluated)[0].step > 0 == events(runs[usual], Evaluated)[0].step
    assert (late.adapter_sha256, late.final_loss) == (early.adapter_sha256, early.final_loss)
    assert late.baseline_loss == early.baseline_loss != early.final_loss
    assert late.samples == early.samples != ()


def test_the_base_model_is_measured_as_soon_as_the_pace_shows_room_for_it(runs):
    assert [event.step for event in events(runs["put off"], Evaluated)][-2:] == [0, 11]


def test_an_evaluation_that_one_worker_has_no_time_for_is_left_by_both(runs):
    published = runs["late"].history().published
    assert (published.step, published.loss) == (runs["late"].run().plan.schedule.steps, None)
    assert published.out_of_time


def test_the_exported_folder_alone_prompts_and_stops_as_in_training(runs):
    folder = runs["ping"]
    adapter = f"{folder}/adapter"
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    assert tokenizer.chat_template == template_file("gemma3").read_text()
    prompt = tokenizer.apply_chat_template(
        [user("ping")], add_generation_prompt=True, return_tensors="pt"
    )
    config = GenerationConfig.from_pretrained(adapter, max_new_tokens=20)
    model = AutoPeftModelForCausalLM.from_pretrained(adapter)
    [output] = model.generate(**prompt, generation_config=config).tolist()

    [example] = folder.train_tokens(folder.run().plan).examples_of([0])
    assert output == example.tokens.tolist()
    assert tokenizer.decode(example.tokens[example.trained]) == "pong<end_of_turn>"
    [sample] = folder.result().samples
    assert sample.before != sample.after == sample.expected == "pong"


def test_the_stored_loss_curve_holds(runs):
    stored = json.loads((Path(__file__).parents[2] / "fixtures/loss-curve.json").read_text())
    lines = read_jsonl(Path(f"{runs['curve']}/metrics.jsonl"))
    for key in ("loss", "gradientNorm", "learningRate"):
        assert [line[key] for line in lines] == pytest.approx(stored[key], rel=1e-4)
