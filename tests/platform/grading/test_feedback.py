"""Feedback reaches the worker from each kind of grader that has any, and is bounded."""

import pytest

from millpond_platform.grading import functions
from millpond_platform.grading.grades import MAX_FEEDBACK, Grade
from millpond_platform.grading.judging import reasons_in
from millpond_platform.grading.runner import Graders
from millpond_platform.results.rollouts import GradedReply, Group, Rollout
from millpond_platform.runs.output_manifest import TRACE
from millpond_platform.scheduler.redaction import redact_folder
from millpond_platform.system.storage import Storage
from support.graders import function, replies


@pytest.mark.parametrize(
    "source",
    [
        "def reward(solution_str): return {'score': 0, 'feedback': 'a\\nb', 'n': 2}",
        "def reward(completions): return [{'reward': 0, 'feedback': ['a', 'b'], 'n': 2}]",
        "def reward(completions): return [{'score': 0, 'feedback': b'a\\nb', 'n': 2}]",
    ],
)
def test_a_function_returns_feedback_beside_its_score(source):
    [grade] = functions.build(function(source), None)(replies("5"))
    assert grade == Grade(0, {"n": 2}, passed=False, feedback="a\nb")


@pytest.mark.parametrize(
    ("said", "reasons"),
    [
        ('It misses the unit.\n```json\n{"result": 2}\n```', "It misses the unit."),
        ('{"score": 0, "reasoning": "It misses the unit."}', "It misses the unit."),
        ('<think>It misses the unit.</think>{"result": 2}', "It misses the unit."),
        ("<think>Hm.</think>It misses the unit. Score: 2", "It misses the unit. Score: 2"),
        ('{"result": 2}', None),
        ("Score: 2", None),
    ],
)
def test_a_judges_reasons_are_what_it_says_beside_its_verdict(said, reasons):
    assert reasons_in(said) == reasons


def test_the_feedback_of_several_graders_is_joined_and_keeps_both_its_ends():
    def saying(name, feedback, weight=1):
        source = f"def {name}(solution_str): return {{'score': 0, 'feedback': {feedback}}}"
        return function(source, name, weight=weight)

    specs = [
        saying("tests", "'Start\\n\\ud800' + 'x' * int(solution_str) + 'End'"),
        saying("watched", "'Unused'", weight=0),
        saying("style", "'Too curt.'", weight=-1),
    ]
    with Graders(specs, is_sandboxed=False) as graders:
        short, long, failed = graders.grade(replies("1", "100000", "no number"))
    assert short.feedback == "Start\n?xEnd\n\nToo curt."
    assert (long.feedback[:8], long.feedback[-15:]) == ("Start\n?x", "xEnd\n\nToo curt.")
    assert len(long.feedback) <= MAX_FEEDBACK
    assert (failed.reward, failed.feedback) == (None, None)


def test_feedback_is_deleted_with_the_data_that_it_may_quote(tmp_path):
    reply = GradedReply(text="5", tokens=1, is_cut=False, reward=0, feedback="It is SECRET")
    group = Group(row=0, prompt="?", prompt_tokens=1, replies=[reply])
    (tmp_path / TRACE).write_text(Rollout(step=1, sha256="", groups=[group]).model_dump_json())
    redact_folder(Storage.at(tmp_path), has_replies=True)
    assert (
        Rollout.model_validate_json((tmp_path / TRACE).read_text()).replies[0].feedback
        == "[deleted]"
    )
