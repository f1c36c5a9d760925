"""PPO and the distillations: their defaults on every path, their pages, and their rankings."""

import json
import re

import pytest

from millpond_platform.common.errors import InputError, NonFiniteError
from millpond_platform.results import events
from millpond_platform.results.rollouts import Rollout
from millpond_platform.runs.model_card import gguf_card
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recipe_input import complete_recipe
from millpond_platform.spec.settings import SETTINGS
from support.console import MARKUP, NEW, REVIEW
from support.graded_runs import rollout_of, succeed_with_rewards
from support.rows import write_jsonl

NEEDS = {"ppo": {"answer_regex": r"\d+"}, "sdpo": {"answer_regex": r"\d+"}}
NEEDS["opd"] = {"teacher": "tiny"}
NEW_METHODS = ("ppo", "opd", "opsd", "sdft", "sdpo")
BY_KEY = {one.key: one for one in SETTINGS.values()}


@pytest.fixture
def files(tmp_path):
    rows = [{"prompt": f"What is {n} and 2?", "answer": str(n + 2)} for n in range(18)]
    return write_jsonl(tmp_path / "a.jsonl", rows[:6]), write_jsonl(tmp_path / "b.jsonl", rows[6:])


@pytest.fixture
def start(pond, files):
    def call(method, **more):
        own = NEEDS.get(method, {"answer_regex": r"\d+"} if method == "grpo" else {})
        options = {"method": method, "batch_size": 3, "max_new_tokens": 32} | own | more
        job = pond.ann.client.submit(
            files[0], held_out=files[1], model="tiny", max_usd=1, **options
        )
        pond.tick()
        return job.id, pond.attempt(job)

    return call


def charts(page):
    return [has["id"] for tag, has in page.tags if tag == "figure"]


def distil(pond, attempt, loss, right=0):
    """Ends with this held-out loss, and with so many replies right."""
    plan = attempt.run.plan
    steps, rows = plan.schedule.steps, min(attempt.run.settings.samples, plan.held_out.rows)
    own = {"replyTokens": 6, "cutOffShare": 0.5, "entropy": 1, "updates": 1}
    attempt.folder.rollouts().write(attempt.number, rollout_of(steps, [[None]]))
    attempt.train(1, steps, metrics=lambda step: own)
    for step, mean in ((0, 3), (steps, loss)):
        replies = [
            events.Reply(prompt="?", expected="1", generated="", is_cut=False, passed={"exact": ok})
            for ok in (bool(step) and n < right for n in range(rows))
        ]
        scored = events.Evaluated(step=step, loss=mean, seconds=1, rows=[(mean, 1)] * rows)
        attempt.emit(scored, events.Sampled(step=step, replies=replies))
    attempt.save(steps)
    attempt.folder.storage.write("adapter/adapter_model.safetensors", b"weights")
    published = {"step": steps, "weights_step": steps, "loss": loss, "out_of_time": False}
    attempt.emit(events.Published(adapter_sha256="a" * 64, **published))
    attempt.end()
    pond.tick()


@pytest.mark.parametrize("method", NEW_METHODS)
def test_a_methods_defaults_hold_and_so_does_a_choice_of_the_general_one(method):
    def options(recipe):
        return {key: getattr(recipe.millpond, BY_KEY[key].name) for key in own}

    own, flags = METHODS[method].defaults, {"model": "m"} | NEEDS.get(method, {})
    general = {key: BY_KEY[key].default for key in own}
    for file, more in (({"method": method}, {}), ({"method": "grpo"}, {"method": method})):
        assert options(complete_recipe(file, "f", flags | more, print)) == own
    chosen = complete_recipe({"method": method, "millpond": general}, "f", flags, print)
    for document in (json.loads(chosen.to_json()), chosen.for_submission()):
        assert options(complete_recipe(document, "f", {}, print)) == general


@pytest.mark.parametrize(
    ("method", "chosen", "kept"),
    [
        ("ppo", {"kl": 0, "group_size": 8}, {"iterations": 2}),
        ("opd", {"group_size": 8}, {"divergence": 1}),
        ("sdft", {"divergence": 1, "teacher_rate": 0}, {"group_size": 1}),
    ],
)
def test_a_choice_survives_the_client_the_service_and_a_rerun(
    pond, visit, start, method, chosen, kept
):
    job, attempt = start(method, **chosen)
    options = attempt.run.plan.method_options
    assert {name: getattr(options, name) for name in chosen | kept} == chosen | kept
    attempt.train(1, 0)
    attempt.end(NonFiniteError("The loss was not finite."))
    pond.tick()

    ann = visit(pond.ann)
    links = ann.get(f"/console/jobs/{job}").links
    form = ann.get(next(link for link in links if link.startswith(f"{NEW}?")))
    assert {form.fields[SETTINGS[name].key] for name in kept} == {""}
    order = ann.send(form, NEW)
    assert ("Qualify first" in order.text) == (method == "ppo")
    again = ann.send(order, REVIEW, maximumSpendUsd="4").url.path.rpartition("/")[2]
    pond.tick()
    assert pond.ray.attempts[f"{again}-1"].run.plan == attempt.run.plan


def test_the_form_shows_the_chosen_methods_defaults(pond, visit):
    html = visit(pond.ann).get(NEW).response.text
    for method, info in METHODS.items():
        for key, value in {**info.defaults, "epochs": info.epochs}.items():
            shown = re.search(f'id="{key}-default">(.*?)</div>', html, re.DOTALL)[1]
            assert f'<span data-methods="{method}">{value:g}</span>' in shown


def test_the_form_takes_a_teacher_by_its_jobs_name(pond, visit, start, files):
    job, _ = start("sdft", name="wise")
    page = visit(pond.ann).upload(files[0].read_bytes(), method="opd", teacher="wise")
    assert (page.faulty_fields, page.fields["teacher"]) == (["teacher"], job)  # it has not ended


def test_trls_beta_is_taken_for_the_divergence():
    with pytest.raises(InputError, match="that name is --divergence"):
        complete_recipe(None, "f", {"model": "m", "method": "sdft", "beta": 0.5}, print)
    with pytest.raises(InputError, match=r"beta is not .* millpond\.divergence"):
        complete_recipe({"method": "sdft", "beta": 0.5}, "f", {"model": "m"}, print)


def test_a_distillation_shows_its_divergence_and_no_rewards(pond, visit, start):
    job, attempt = start("opd", samples=10, top_k=20)
    distil(pond, attempt, 0.5)
    page = visit(pond.ann).get(f"/console/jobs/{job}")
    assert charts(page) == [
        *("divergence-from-the-teacher", "held-out-loss", "entropy"),
        *("reply-length-in-tokens", "replies-cut-off"),
    ]
    for shown in ("on 10 prompts", "Replies of step 2", "Teacher tiny", "Reverse KL, top 20"):
        assert shown in page.text
    assert not re.search("(?i)reward|signal", page.text)
    card = gguf_card(attempt.run.plan.for_publication(), None, [])
    assert ("divergence 1 (reverse KL), top k 20 |" in card, "| Teacher |" in card) == (True, True)
    assert "dapo" not in card


def test_sdpo_shows_feedback_and_skips_the_steps_that_taught_nothing(pond, visit, start):
    job, attempt = start("sdpo")
    rollout = rollout_of(2, [[0, 0]]).model_dump()
    rollout["groups"][0]["replies"][0]["feedback"] = MARKUP
    attempt.folder.rollouts().write(1, Rollout.model_validate(rollout))
    attempt.train(1, 2, metrics=lambda step: {"meanReward": 0, "updates": 2 - step})
    pond.tick()
    page = visit(pond.ann).get(f"/console/jobs/{job}")
    for shown in (f"Feedback: {MARKUP}", "Divergence from the teacher 1.0000 at step 1"):
        assert shown in page.text
    assert ("No signal in" in page.text, "held-out-loss" in charts(page)) == (False, False)


def test_losses_are_ranked_only_where_they_measure_the_same(pond, start):
    def finished(method, loss, right=0, **more):
        job, attempt = start(method, **more)
        distil(pond, attempt, loss, right)
        return job

    def ranking(*jobs, by=None):
        found = pond.ann.client.compare(jobs, by)
        return found.by, found.runs[0].name

    usual, lower = finished("opd", 2), finished("opd", 1, group_size=2)
    forward, fewer = finished("opd", 2.5, 9, divergence=0), finished("opd", 1, samples=5)
    assert (ranking(usual, lower), ranking(usual, forward)) == (("loss", lower), ("exact", forward))
    with pytest.raises(InputError, match=r"differ in .*divergence.* exact"):
        ranking(usual, forward, by="loss")
    with pytest.raises(InputError, match=r"differ in .*samples"):
        ranking(usual, fewer)
    # The expected reply's cross-entropy does not depend on how a model taught itself.
    first, second = finished("sdft", 2), finished("sdft", 1, divergence=1, teacher_rate=0.5)
    assert ranking(first, second) == ("loss", second)


def test_ppo_is_ranked_against_grpo_by_reward(pond, visit, start):
    jobs = []
    for method, reward in (("grpo", 0.25), ("ppo", 0.75)):
        job, attempt = start(method)
        succeed_with_rewards(attempt, [reward] * 12)
        pond.tick()
        jobs.append(job)
    ann = visit(pond.ann)
    page = ann.get(f"/console/compare?job={jobs[0]}&job={jobs[1]}")
    assert next(link for link in page.links if "/jobs/" in link).endswith(jobs[1])
    assert ("ranked by reward" in page.text, "different methods" in page.text) == (True, False)
    own = charts(ann.get(f"/console/jobs/{jobs[1]}"))
    assert {"value-loss", "explained-variance", "kl-divergence"} <= set(own)
    assert not {"groups-with-no-signal", "training-loss"} & set(own)
