"""The form's every setting, its recipe, its parent, and running a job again from it."""

import json
from pathlib import Path

from millpond import Source
from millpond_platform.spec.settings import SETTINGS
from millpond_serve.console.field_values import text_of, value_of
from support.adapters import save_random_adapter
from support.console import MARKUP, NEW, REVIEW
from support.rows import sum_chats, write_jsonl

SIMULATED = Path(__file__).parents[3] / "examples/simulated-cluster.yaml"
CHECK = {"type": "string_check", "input": "{{sample.output_text}}", "operation": "eq"}
TEMPLATE = (
    "{{ tone }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def submitted(pond, visitor, order):
    """The details of the job that the second step makes."""
    page = visitor.send(order, REVIEW, maximumSpendUsd="4")
    assert "/jobs/" in page.url.path, page.text
    return pond.ann.client.describe(page.url.path.rpartition("/")[2])


def plan_of(pond, job_id):
    return pond.ann.client.events(job_id)[0].data["planSha256"]


def test_the_form_has_a_labelled_field_for_every_setting(pond, visit):
    page = visit(pond.ann).get(NEW)
    names = [has["name"] for tag, has in page.tags if tag in ("input", "select", "textarea")]
    for one in SETTINGS.values():
        assert names.count(one.key) + names.count(f"{one.key}Upload") == 1, one.key
        assert one.label in page.text
    assert not any("open" in has for tag, has in page.tags if tag == "details")


def test_a_value_goes_into_a_field_only_if_it_comes_back_the_same():
    for name, value in [
        ("lr", 1e-05),
        ("target_modules", ["q_proj", "v_proj"]),
        ("template_kwargs", {"tone": "é", "n": [1]}),
        ("answer_regex", r" \d+ "),
        ("prompt_column", ["a,b"]),
    ]:
        assert value_of(SETTINGS[name], text_of(SETTINGS[name], value)) == value
    for name, value in [
        ("rank", "8"),
        ("rank", True),
        ("rslora", 1),
        ("offload", False),
        ("completion_column", " a"),
        ("answer_regex", "a\nb"),
        ("target_modules", ["a,b"]),
        ("lr_schedule", "steps"),
        ("target_modules", ["q_proj"] * 100),
    ]:
        assert text_of(SETTINGS[name], value) is None, name


def test_a_recipe_fills_the_empty_fields_and_keeps_the_rest(pond, visit, sums):
    ann = visit(pond.ann)
    recipe = "baseModel: {id: tiny}\nlora: {rank: 4, alpha: 3}\nmillpond: {tokenBudget: 512}\n"
    file = {"recipeFileUpload": ("r.yaml", recipe.replace("\n", "\r\n").encode("utf-8-sig"))}
    pasted = json.dumps({"lora": {"alpha": 5}, "optimizer": {"learningRate": 1e-3}})
    page = ann.upload(sums.read_bytes(), files=file, model="", rank="2", recipeText=pasted, fill="")
    filled = [page.fields[name] for name in ("model", "rank", "alpha", "lr", "recipeText")]
    assert filled == ["tiny", "2", "5", "0.001", "millpond:\n  tokenBudget: 512\n"]

    for text, words in [
        ("lora: {r: 4}", "Did you mean lora.rank?"),
        (f"[{MARKUP}", "not valid JSON or YAML"),
        ("just words", "holds no recipe"),
        ("millpond:\n  beta: 0.3\n", "“Beta” has no effect"),
        ("millpond:\n  tokenBudget: 0\n", "millpond.tokenBudget is 0"),
        ("optimizer:\n  seed: '8'\n", "without quotes"),
    ]:
        refused = ann.send(page, NEW, recipeText=text)
        assert (refused.faulty_fields, words in refused.text) == (["recipeText"], True), text
        assert refused.fields == page.fields | {"recipeText": text}
    refused = ann.send(page, NEW, {"recipeFileUpload": ("r.json", "{")})
    assert (refused.faulty_fields, refused.fields) == (["recipeFile"], page.fields)
    assert ann.send(page, NEW, templateKwargs="[]").faulty_fields == ["templateKwargs"]

    long = {"millpond": {"tokenBudget": 512, "chatTemplate": TEMPLATE + "{# é #}" * 500}}
    order = ann.send(page, NEW, recipeText=json.dumps(long), targetModules="q_proj, v_proj")
    run = submitted(pond, ann, order).recipe
    assert long["millpond"].items() <= run["millpond"].items()
    lora = {"rank": 2, "alpha": 5, "dropout": 0, "targetModules": ["q_proj", "v_proj"]}
    assert run["lora"] == lora


def test_a_job_from_the_client_is_run_again_to_the_same_plan(start_pond, visit, sums, tmp_path):
    pond = start_pond(cluster=SIMULATED)
    ann, client, rows = visit(pond.ann), pond.ann.client, sum_chats(30)
    more, held_out, kept_out = (
        client.upload(write_jsonl(tmp_path / f"{start}.jsonl", rows[start : start + 5]))
        for start in (15, 20, 25)
    )
    job = client.submit(
        [sums, Source(more, weight=2)],
        held_out=held_out,
        kept_out=kept_out,
        recipe={"dataset": {"selection_seed": 3}, "millpond": {"offload": False}},
        **{
            "model": "tiny",
            "max_usd": 4,
            "max_seconds": 9_000,
            "retention_days": 3,
            "name": MARKUP,
        },
        **{"chat_template": TEMPLATE, "template_kwargs": {"tone": "dry"}, "workers": 2},
        **{
            "grader": CHECK | {"reference": "1"},
            "target_modules": "q_proj",
            "add_tokens": ["<a>", "<b,c>"],
            "samples": 0,
        },
    )
    link = f"{NEW}?again={job.id}"
    assert link in ann.get(f"/console/jobs/{job.id}").links
    form = ann.get(link)
    assert "Use sums.jsonl and 1 more" in form.text
    # The length was cut to the model's context, which need not be the next model's.
    assert (form.fields["maxLength"], form.fields["targetModules"]) == ("", "q_proj")
    shown = ann.get(f"/console/jobs/{job.id}").text
    assert ("Workers 2" in shown, 'Template variables {"tone": "dry"}' in shown) == (True, True)
    first, second = client.describe(job), submitted(pond, ann, ann.send(form, NEW))
    assert (second.name, second.recipe) == (MARKUP, first.recipe)
    assert plan_of(pond, second.job.id) == plan_of(pond, job.id)
    for key in ("budget", "gpuSelection"):
        assert second.submission[key] == first.submission[key]
    assert second.submission["approval"]["retentionDays"] == 3

    stranger = visit(pond.member("blue", "bo"))
    assert stranger.get(link).status == 404
    for field in ("trainingFile", "chatTemplate"):
        taken = stranger.upload(
            sums.read_bytes(),
            files={"trainingFileUpload": ("", b"")},
            **{"trainingFile": job.id, field: job.id},
        )
        assert (taken.status, "dry" in taken.text) == (404, False)

    pond.ann.http.delete(f"/v1/files/{held_out.id}").raise_for_status()
    form = ann.get(link)
    assert "The earlier held-out data cannot be used again" in form.text
    assert ("validationFile" in form.fields, "trainingFile" in form.fields) == (False, True)
    for one in (job, second):
        client.cancel(one)
    for seconds in (0, 4 * 24 * 3600, 0, 0):  # past their retention
        pond.tick(seconds)
    form = ann.get(link)
    assert "The earlier training data cannot be used again" in form.text
    assert ("gradersOf" in form.fields, "any graders" in form.text) == (False, True)


def test_a_job_is_continued_by_its_name(pond, visit, sums, tiny_model, tmp_path_factory):
    ann, client = visit(pond.ann), pond.ann.client
    parent = client.submit(sums, model="tiny", max_usd=4, rank=4, alpha=3)
    typed = {"model": "", "resumeFrom": sums.name, "adapterMode": "shared"}
    for name in (sums.name, "nothing"):  # it has published nothing yet
        refused = ann.upload(sums.read_bytes(), **typed | {"resumeFrom": name})
        assert refused.faulty_fields == ["resumeFrom"]
    pond.tick()
    attempt = pond.attempt(parent)
    attempt.train(1, steps := attempt.run.plan.schedule.steps)
    attempt.publish(steps)
    template = (tiny_model / "chat_template.jinja").read_text()
    for file in save_random_adapter(
        tmp_path_factory.mktemp("parent"), attempt.run.plan, template, 0
    ).iterdir():
        attempt.folder.storage.write(f"adapter/{file.name}", file.read_bytes())
    attempt.end()
    pond.tick()
    assert f"{NEW}?resumeFrom={parent.id}" in ann.get(f"/console/jobs/{parent.id}").links

    order = ann.upload(sums.read_bytes(), **typed)
    child, twin = (submitted(pond, ann, order) for _ in range(2))
    assert (child.job.id, child.model, child.recipe["lora"]["alpha"]) == (twin.job.id, "tiny", 3)
    assert child.submission["job"]["resumeFrom"]["id"].startswith(parent.id)
    again = submitted(pond, ann, ann.send(ann.get(f"{NEW}?again={child.job.id}"), NEW))
    assert plan_of(pond, again.job.id) == plan_of(pond, child.job.id)
    ambiguous = ann.upload(sums.read_bytes(), **typed)
    assert (ambiguous.faulty_fields, "matches 3 jobs" in ambiguous.text) == (["resumeFrom"], True)
