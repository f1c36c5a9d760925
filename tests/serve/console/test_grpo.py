"""GRPO and its qualifications, in the console's form and on its pages."""

import json

import pytest

from millpond_platform.common.errors import NoSignalError
from support.console import MARKUP, NEW, REVIEW
from support.graded_runs import SOURCE, qualify, succeed_with_rewards, train_steps, write_prompts
from support.graders import require_sandbox

CHECK = {"type": "string_check", "name": MARKUP, "operation": "like"}
CHECK |= {"input": "{{sample.output_text}}", "reference": "{{item.total}}"}
TYPED = {"method": "grpo", "maxNewTokens": "32", "batchSize": "2", "kl": "0.1"}


@pytest.fixture
def prompts(tmp_path):
    return write_prompts(tmp_path)[0].read_bytes()


def attempt_of(pond, page):
    pond.tick()
    return pond.ray.attempts[f"{page.url.path.rpartition('/')[2]}-1"]


def charts(page):
    return [has["id"] for tag, has in page.tags if tag == "figure"]


def is_only_text(page):
    return not [has for _, has in page.tags if has.get("src") == "x"]


def test_a_faulty_grader_is_refused_at_its_field(pond, visit, prompts):
    ann = visit(pond.ann)
    reward = {"rewardFileUpload": ("rewards.py", SOURCE)}
    for files, functions, field, words in [
        ({}, "", "rewardFile", "Give “Reward functions”, “Grader file”, “Answer pattern” or “Rew"),
        ({}, "short", "rewardFile", "Choose the Python file"),
        ({"rewardFileUpload": ("a.py", "def f(:")}, "", "rewardFile", "a.py is not valid Python"),
        ({"rewardFileUpload": ("a.py", "")}, "", "rewardFile", "a.py is empty"),
        ({"rewardFileUpload": ("a.json", "{}")}, "", "rewardFile", "is not a .py file"),
        ({"graderFileUpload": ("a.py", SOURCE)}, "", "graderFile", "a.py is Python"),
        ({"graderFileUpload": ("a.json", "{}")}, "", "graderFile", "a.json holds no grader"),
        (reward, "", "rewardFunctions", "It has 'short', 'polite'"),
        (reward, "long", "rewardFunctions", "rewards.py has no function 'long'"),
        (reward, "short=much", "rewardFunctions", "is not a number"),
        (reward, "short\r\nshort", "rewardFunctions", "is given twice"),
    ]:
        page = ann.upload(prompts, files=files, rewardFunctions=functions, **TYPED)
        assert (page.faulty_fields, words in page.text) == ([field], True), words
        assert "trainingFile" in page.fields
    unknown = ann.upload(prompts, rewardModel="job-0123456789abcdef", **TYPED)
    assert unknown.faulty_fields == ["rewardModel"]


def test_the_review_shows_the_teachers_prompt_as_text(pond, visit):
    rows = [{"prompt": f"{n}?", "solution": MARKUP} for n in range(4)]
    data = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    order = visit(pond.ann).upload(data, method="opsd", maxNewTokens="32", batchSize="2")
    for shown in ("What the teacher sees", "Teacher's prompt tokens", f"solution: {MARKUP}"):
        assert shown in order.text
    assert is_only_text(order)


def test_a_form_is_qualified_and_then_trained_with_the_same_graders(pond, visit, prompts):
    require_sandbox()  # the check of the data tries them
    ann = visit(pond.ann)
    files = {
        "rewardFileUpload": ("my.rewards.py", SOURCE.replace("\n", "\r\n").encode("utf-8-sig")),
        "graderFileUpload": ("check.json", json.dumps(CHECK, indent="\t")),
    }
    order = ann.upload(prompts, files=files, rewardFunctions="short = 0.5\r\n\r\npolite", **TYPED)
    for shown in ("What the graders see", "column total 2", "Python function, weight 0.5", MARKUP):
        assert shown in order.text
    assert ("Replies to compare 100" in order.text, "SECRET" in order.text) == (True, False)

    page = ann.send(order, REVIEW, maximumSpendUsd="4", qualify="")
    first = attempt_of(pond, page)
    assert (first.run.settings.qualify_groups, first.run.plan.graders[0].source) == (8, SOURCE)
    qualify(first, [[1, 1], [0, 2], [None, -1]], MARKUP)
    pond.tick()
    page = ann.get(page.url.path)
    for shown in (
        "This run can learn.",
        "Mean reward 0.600",
        "Groups with no signal 2 of 3",
        "Grader errors 1 of 6",
        f"KeyError: {MARKUP}1",
        f"Best of 2 Reward 2 Cut off 6 tokens reply 0.1.1 {MARKUP}",
    ):
        assert shown in page.text
    assert (is_only_text(page), charts(page), "Stopped early" in page.text) == (True, [], False)
    assert "Qualification" in ann.get("/console").text

    priced = ann.get(next(link for link in page.links if link.startswith(REVIEW)))
    second = attempt_of(pond, ann.send(priced, REVIEW, maximumSpendUsd="4")).run
    assert second.plan == first.run.plan
    assert (second.settings.qualify_groups, second.settings.reply_tokens) == (None, 6)
    stranger = visit(pond.member("blue", "bo"))
    borrowed = stranger.upload(prompts, gradersOf=priced.fields["gradersOf"], **TYPED)
    assert (borrowed.status, "polite" in borrowed.text) == (404, False)


def test_a_job_shows_its_rewards_and_any_steps_replies(pond, visit, prompts):
    ann = visit(pond.ann)
    order = ann.upload(prompts, files={"graderFileUpload": ("a.json", json.dumps(CHECK))}, **TYPED)
    page = ann.send(order, REVIEW, maximumSpendUsd="4")
    path, attempt = page.url.path, attempt_of(pond, page)
    train_steps(attempt, 2, MARKUP)
    pond.tick()
    page = ann.get(path)
    assert charts(page) == [
        *("mean-reward", "held-out-reward", "groups-with-no-signal", "entropy"),
        *("reply-length-in-tokens", "replies-cut-off", "grader-errors", "kl-divergence"),
        "score-by-grader",
    ]
    assert ("Mean reward 0.500 at step 2" in page.text, "loss 0" in page.text) == (True, False)
    # The step's best reply comes first, then its worst, and a group with no signal last.
    places = [page.text.index(f"reply 2.{reply} ") for reply in ("1.1", "1.0", "2.1", "0.0")]
    assert (places == sorted(places), is_only_text(page)) == (True, True)

    earlier = ann.get(next(link for link in page.links if "step=1" in link))
    assert ("reply 1.1.1" in earlier.text, "reply 2." in earlier.text) == (True, False)
    assert f'data-source="{path}?step=1"' in earlier.response.text
    for asked in ("0", "3", "-1", "x", "²", "9" * 5_000):
        assert "Give a step from 1 to 2." in ann.get(f"{path}?step={asked}").text

    attempt.end(NoSignalError("No rewards differed."))
    pond.tick()
    failed = ann.get(path)
    again = ann.get(next(link for link in failed.links if link.startswith(f"{NEW}?"))).fields
    assert {name: again[name] for name in TYPED} == TYPED
    assert (path.endswith(again["gradersOf"]), again["samples"]) == (True, "")


def test_jobs_are_ranked_by_held_out_reward(pond, visit, tmp_path):
    def finished(rewards, **more):
        options = {"method": "grpo", "grader": CHECK, "max_new_tokens": 32, "batch_size": 2} | more
        job = pond.ann.client.submit(train, held_out=held_out, model="tiny", max_usd=1, **options)
        pond.tick()
        succeed_with_rewards(pond.attempt(job), rewards, MARKUP)
        pond.tick()
        return job.id

    ann, (train, held_out) = visit(pond.ann), write_prompts(tmp_path)
    poor, good = finished([0.25, 0.5] * 6), finished([0.75, 1] * 6, temperature=0.7)
    page = ann.get(f"/console/compare?job={poor}&job={good}")
    assert next(link for link in page.links if "/jobs/" in link).endswith(good)
    for shown in ("Temperature 0.7", "-0.500 Worse", "ranked by reward on the same 12 held-out"):
        assert shown in page.text
    assert ("Held-out loss" in page.text, "Accuracy" in page.text) == (False, False)

    own = ann.get(f"/console/jobs/{good}")
    assert "Held-out reward 0.875 at step 3 From 0.000, on 12 prompts Change: +0.875" in own.text
    assert (f"After Reward 0.75 at 3 {MARKUP}" in own.text, is_only_text(own)) == (True, True)

    private = finished([1] * 12, export_approved=False)
    borrowed = ann.upload(train.read_bytes(), gradersOf=private, **TYPED)
    assert (borrowed.faulty_fields, "exportApproved" in borrowed.text) == (["rewardFile"], True)
    kept_in = ann.get(f"/console/jobs/{private}?step=1")
    assert ("Mean reward" in kept_in.text, "reply 1." in kept_in.text) == (True, False)
