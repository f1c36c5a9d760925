"""What a new stage takes over from its parent, by whichever door it comes."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from millpond.parents import adapter_folder
from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.errors import ModelError, ParentError
from millpond_platform.common.progress import Observer
from millpond_platform.planning.check import check_with_parent
from millpond_platform.planning.prepare import make_plan
from millpond_platform.runs.adapter_files import read_folder
from millpond_platform.spec.recipe_input import complete_recipe
from millpond_platform.system.settings import Settings
from support.adapters import save_random_adapter
from support.openpond import bundle, digest, submission
from support.runs import prepare

RANK = "The adapter will have rank 20: the parent's 4, and 16 more."
TAKEN = "Taken over from the parent: chat template, template variables, stop tokens, 4-bit base"


@pytest.fixture(scope="module")
def template(tiny_model):
    return "{{ tone }}\n" + (tiny_model / "chat_template.jinja").read_text()


@pytest.fixture(scope="module")
def parent(tmp_path_factory, tiny_model, sums, template):
    """Its folder and its plan, which differs from the model's own set-up in all four ways."""
    flags = {"chat_template": template, "template_kwargs": {"tone": "dry"}, "quantize": "nf4"}
    plan = prepare(tiny_model, sums, rank=4, **flags)[1].plan
    plan = plan.model_copy(update={"stop_token_ids": (*plan.stop_token_ids, 77)})
    return save_random_adapter(tmp_path_factory.mktemp("parent"), plan, template, 0), plan


def setup_of(plan):
    return (
        plan.base_model.chat_template_hash,
        plan.template_kwargs,
        plan.stop_token_ids,
        plan.quantize,
    )


@pytest.fixture
def stage(tiny_model, sums):
    def plan(folder, recipe=None, **flags):
        asked = complete_recipe(recipe, "recipe", {"model": str(tiny_model)} | flags, print)
        adapter = read_folder(adapter_folder(str(folder)))
        checked = check_with_parent(asked, DataPaths([sums]), adapter, Settings(), Observer())
        return make_plan(checked, observer=Observer(), parent=adapter).plan

    return plan


def test_the_rows_are_tokenised_as_the_parents_were(parent, stage):
    folder, plan = parent
    assert (setup_of(stage(folder)), stage(folder).train) == (setup_of(plan), plan.train)


def test_a_value_head_goes_only_to_ppo_and_into_no_merged_model(
    tiny_model, sums, stage, millpond, tmp_path
):
    plan = prepare(tiny_model, sums, rank=4)[1].plan
    template = (tiny_model / "chat_template.jinja").read_text()
    folder = save_random_adapter(tmp_path / "ppo", plan, template, 0)
    ppo = {"method": "ppo", "answer_regex": r"\d+", "max_new_tokens": 8}
    before = [stage(folder, **flags).parent for flags in ({}, ppo)]
    width = json.loads((tiny_model / "config.json").read_text())["hidden_size"]
    head = {"value_head.weight": np.ones((1, width), np.float32)}
    save_file(head, folder / "value_head.safetensors")
    assert stage(folder).parent == before[0]
    assert stage(folder, **ppo).parent.sha256 != before[1].sha256

    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": plan.stop_token_ids})
    )
    shutil.copy(tiny_model / "tokenizer_config.json", folder)
    for name, flags in (("adapter", []), ("merged", ["--merged"])):
        status, _, said = millpond("export", folder, "--out", tmp_path / name, *flags)
        assert status == 0, said
        assert (tmp_path / name / "value_head.safetensors").exists() == (name == "adapter")


def test_what_the_user_gives_comes_first(parent, stage, tiny_model, sums):
    folder, plan = parent
    own = stage(folder, template_kwargs={"tone": "warm", "day": 1}, quantize="none")
    assert setup_of(own)[1:] == ({"tone": "warm", "day": 1}, plan.stop_token_ids, None)
    models = (tiny_model / "chat_template.jinja").read_text()
    plain = prepare(tiny_model, sums, quantize="nf4")[1].plan
    assert setup_of(stage(folder, chat_template=models)) == setup_of(plain)


def test_a_pin_may_be_the_parents_or_the_models_but_no_other(parent, stage, tiny_model, template):
    def pinned(text):
        pin = {"id": str(tiny_model), "chatTemplateHash": digest(text)[:12]}
        return stage(parent[0], {"baseModel": pin}).base_model.chat_template_hash

    assert pinned(template) == pinned((tiny_model / "chat_template.jinja").read_text())
    assert pinned(template) == digest(template)
    with pytest.raises(ModelError, match="the parent's template hashes to"):
        pinned("another")


def test_a_template_is_found_where_other_trainers_keep_it(parent, stage, template, tmp_path):
    folder = shutil.copytree(parent[0], tmp_path / "parent")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ParentError, match=r"lost its chat_template\.jinja"):
        stage(folder)
    (folder / "millpond_plan.json").unlink()
    named = [{"name": "rag", "template": "x"}, {"name": "default", "template": template}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (folder / "generation_config.json").write_text('{"eos_token_id": [78, 999999]}')
    plan = stage(folder)
    assert plan.base_model.chat_template_hash == digest(template)
    assert (78 in plan.stop_token_ids, 999999 in plan.stop_token_ids) == (True, False)
    (folder / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(ParentError, match="stop tokens cannot be read"):
        stage(folder)


def test_the_command_line_says_what_it_takes_over(parent, millpond, tiny_model, sums, tmp_path):
    flags = ["--model", tiny_model, "--from", parent[0], "--json"]
    status, out, said = millpond("check", sums, *flags)
    assert (status, json.loads(out)["templateKwargs"]) == (0, {"tone": "dry"})
    # What `train` says before it looks for workers. This flag then has it refused.
    no_run = ["--out", tmp_path / "run", "--answer-regex", "x"]
    for told in (said, millpond("train", sums, *flags, *no_run)[2]):
        assert RANK in told
        assert TAKEN in " ".join(told.split())


@pytest.mark.filterwarnings("ignore:deprecated")  # as the openai package calls these routes
def test_every_door_of_the_service_inherits(parent, pond, sums, tiny):
    folder, plan = parent
    ann = pond.ann

    def planned(job_id):
        pond.tick()
        attempt = pond.ray.attempts[f"{job_id}-1"]
        attempt.train(1, steps := attempt.run.plan.schedule.steps)
        attempt.publish(steps)
        for file in folder.iterdir():
            attempt.folder.storage.write(f"adapter/{file.name}", file.read_bytes())
        attempt.end()
        pond.tick()
        return setup_of(attempt.run.plan)

    asked = {"model": "tiny", "max_usd": 1, "resume_from": str(folder)}
    assert RANK in ann.client.quote(sums, **asked).notes
    first = ann.client.submit(sums, **asked)
    assert planned(first.id) == setup_of(plan)

    tuned = ann.openai.fine_tuning.jobs.retrieve(first.id).fine_tuned_model
    file = ann.client.upload(sums).id
    second = ann.openai.fine_tuning.jobs.create(model=tuned, training_file=file)
    assert planned(second.id) == setup_of(plan)

    adapter = next(one for one in ann.client.outputs(first.id).outputs if one.kind == "adapter")
    named = {"job.resumeFrom": {"id": adapter.id, "contentHash": adapter.content_hash}}
    ann.ponder.training.stage_artifact(staged := bundle(tiny))
    third = ann.ponder.training.create_job(submission(tiny, staged, named))
    assert planned(third["id"]) == setup_of(plan)
