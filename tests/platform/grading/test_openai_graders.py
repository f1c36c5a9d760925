import math

import pytest

from millpond_platform.common.errors import GraderError, RecipeError
from millpond_platform.common.tasks import Task
from millpond_platform.grading import openai
from millpond_platform.grading.grades import Completion, Grade
from millpond_platform.spec.graders import OpenAiGrader

TEXTS = {"input": "{{ sample.output_text }}", "reference": "{{item.answer}}"}
EQUAL = {"type": "string_check", "operation": "eq", **TEXTS}
JUDGED = {"model": "gpt-4o", "input": [{"role": "user", "content": "Rate {{sample.output_text}}"}]}
SCORE = {"type": "score_model", **JUDGED}
LABEL = {"type": "label_model", **JUDGED, "labels": ["good", "bad"], "passing_labels": ["good"]}


def python(body):
    return {"type": "python", "source": f"def grade(sample, item):\n    {body}"}


def multi(formula, **graders):
    return {"type": "multi", "graders": graders, "calculate_output": formula}


def spec(definition):
    return OpenAiGrader(name="g", definition=definition)


def grade(definition, reply="", judge=None, **columns):
    task = Task(messages=[{"role": "user", "content": "Well?"}], columns=columns)
    return openai.build(spec(definition), judge)([Completion(task, reply)])[0]


@pytest.mark.parametrize(
    ("operation", "rewards"),
    [
        ("eq", [1, 0, 0, 0]),
        ("ne", [0, 1, 1, 1]),
        ("neq", [0, 1, 1, 1]),
        ("like", [1, 1, 0, 0]),
        ("ilike", [1, 1, 1, 0]),
    ],
)
def test_string_check(operation, rewards):
    replies = ["Oslo", "It is Oslo.", "OSLO", "Os"]
    grades = [grade(EQUAL | {"operation": operation}, one, answer="Oslo") for one in replies]
    assert [(one.reward, one.passed) for one in grades] == [(one, bool(one)) for one in rewards]


@pytest.mark.parametrize(
    ("template", "reply", "filled"),
    [
        ("{{ sample.output_text }}", "<think>7?</think>\n\n42", "42"),
        ("[{{ sample.output_text }}]", "<think>42, or", "[]"),
        ("{{ sample.output_json.a[1].b }}", '{"a": [0, {"b": true}]}', "true"),
        ("{{ sample.choices[0].message.content }}", "hi", "hi"),
        ("{{ item.n }} {{ item['a b'] }} {{ item.messages[-1].content }}", "", '4 ["é"] Well?'),
        ('{{"kept": 1}}', "", '{{"kept": 1}}'),
        (
            "{{sample.output_tools[0].function.name}} "
            "{{sample.output_tools[0].function.arguments.port}}",
            '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>',
            "tide Brest",
        ),
    ],
)
def test_templates(template, reply, filled):
    columns = {"answer": filled, "n": 4, "a b": ["é"]}
    assert grade(EQUAL | {"input": template}, reply, **columns).reward == 1


def test_a_reply_cannot_fetch_the_answer_by_writing_a_template():
    assert grade(EQUAL, "{{item.answer}}", answer="42").reward == 0


def test_a_missing_column_is_an_error_but_a_malformed_reply_scores_0():
    by_key = EQUAL | {"input": "{{ sample.output_json.city }}", "operation": "ne"}
    assert grade(by_key, "not JSON", answer="Oslo") == Grade(0, passed=False)
    lacking = grade(by_key, "not JSON", solution="Oslo")
    assert lacking.reward is None
    assert "item.answer. Its columns are 'messages', 'solution'" in lacking.error


@pytest.mark.parametrize(
    ("metric", "reward"),
    [
        ("fuzzy_match", 2 * 20 / 44),
        ("bleu", (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** (1 / 4)),
        ("gleu", 14 / 18),
        ("meteor", 5 / 6 * (1 - 0.5 / 5**3)),
        ("rouge_1", 5 / 6),
        ("rouge_2", 4 / 5),
        ("rouge_5", 1 / 2),
        ("rouge_l", 5 / 6),
    ],
)
def test_text_similarity(metric, reward):
    similar = {"type": "text_similarity", "evaluation_metric": metric, **TEXTS}
    given = grade(similar, "the cat sat on the rug", answer="the cat sat on the rat")
    assert given.reward == pytest.approx(reward)
    assert grade(similar, "", answer="the cat").reward == 0
    assert grade(similar, "猫坐在垫子上", answer="猫坐在垫子上").reward > 0.99


def test_pass_threshold_decides_passing_and_leaves_the_reward():
    half = python("return 0.5")
    assert grade(half) == Grade(0.5)
    assert grade(half | {"pass_threshold": 0.5}) == Grade(0.5, passed=True)
    assert grade(half | {"pass_threshold": 0.6}) == Grade(0.5, passed=False)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("return 1 / 0", "line 2: ZeroDivisionError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("return '1.0'", "returned '1.0'"),
        ("return float('nan')", "returned nan"),
        ("pass", "returned None"),
    ],
)
def test_a_python_grader_that_fails_scores_0_and_is_counted(body, error):
    given = grade(python(body))
    assert given.reward == 0
    assert error in given.error


def test_a_python_grader_cannot_change_the_row_for_the_next_reply():
    grader = openai.build(spec(python("return item['n'].pop() * sample['output_json']")), None)
    task = Task(messages=[], columns={"n": [1, 2]})
    assert [one.reward for one in grader([Completion(task, "3")] * 2)] == [6, 6]


def test_validating_runs_no_code_and_building_does():
    broken = {"type": "python", "source": "import no_such_package\ngrade = lambda sample, item: 1"}
    openai.validate(spec(broken))
    assert openai.needs_sandbox(spec(multi("a", a=broken)))
    assert not openai.needs_sandbox(spec(EQUAL))
    with pytest.raises(GraderError, match="line 1: ModuleNotFoundError"):
        openai.build(spec(broken), None)


@pytest.mark.parametrize(
    ("said", "reward", "is_error"),
    [('{"result": 3}', 3, False), ("9", 5, False), ("Hard to say.", 0, True), ("", 0, True)],
)
def test_score_model(said, reward, is_error):
    asked = []
    grader = SCORE | {"range": [1, 5], "sampling_params": {"max_completions_tokens": 9}}
    given = grade(grader, "this", lambda *question: asked.append(question) or said)
    assert (given.reward, given.error is not None) == (reward, is_error)
    [(model, [message], sampling)] = asked
    assert (model, sampling) == ("gpt-4o", {"max_completion_tokens": 9})
    assert message["content"].startswith("Rate this\n")
    assert "from 1 to 5" in message["content"]


def test_a_judge_that_is_down_gives_no_reward():
    def down(*_):
        raise GraderError("It is down.")

    given = grade(multi("a + b", a=EQUAL, b=SCORE), "x", down, answer="x")
    assert given == Grade(None, {"a": 1}, "b: The call to the judge failed: It is down.")


@pytest.mark.parametrize(("said", "reward"), [('{"result": "good"}', 1), ("Not good.\nBad.", 0)])
def test_label_model(said, reward):
    wanted = Grade(reward, {"a": reward}, feedback=None if reward else said)
    assert grade(multi("a", a=LABEL), "", lambda *_: said) == wanted


@pytest.mark.parametrize(
    ("formula", "reward"),
    [
        ("0.5 * x + pass", 2),
        ("-x ^ 2", -4),
        ("x^3^2 / 1e2", 5.12),
        ("max(x, pass, 0) -\n min(x, pass)", 1),
        ("abs(floor(-sqrt(x))) + ceil(log(exp(0.5)))", 3),
        ("log(x)", math.log(2)),
        *[(one, None) for one in ("9^9^9^9", "ceil(9)^ceil(9^9^2)", "x/0", "(-x)^0.5", "log(0)")],
    ],
)
def test_formulas(formula, reward):
    given = grade(multi(formula, x=python("return 2"), **{"pass": python("return 1")}))
    assert given.reward == pytest.approx(reward)
    assert given.parts == {"x": 2, "pass": 1}
    assert (given.error is None) == (reward is not None)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ({"type": "regex"}, r"grader\.type should be one of"),
        (EQUAL | {"operation": "contains"}, r"grader\.operation should be 'eq'"),
        (EQUAL | {"pass_treshold": 1}, "pass_treshold is not a known field"),
        (EQUAL | {"input": "{{ sample.text }}"}, "a sample has 'output_text'"),
        (EQUAL | {"input": "{{ item.a | upper }}"}, "no filters"),
        (EQUAL | {"input": "{{ answer }}"}, "not a path such as item.answer"),
        ({"type": "text_similarity", "evaluation_metric": "cosine", **TEXTS}, "is cosine"),
        (python("return ("), "line 2"),
        ({"type": "python", "source": "def grade(sample): ..."}, r"grade\(sample, item\)"),
        (python("#" * 300_000), "256 kB"),
        (SCORE, "No judge is named 'gpt-4o'"),
        (SCORE | {"base_url": "anywhere"}, "base_url is not a known field"),
        (SCORE | {"range": [1, 1]}, r"grader\.range must be"),
        (SCORE | {"input": [{"role": "user", "content": {"type": "input_image"}}]}, "take text"),
        (LABEL, "only inside a multi"),
        (multi("a", a=LABEL | {"passing_labels": ["fine"]}), "among the labels"),
        (multi("a", a=multi("b", b=EQUAL)), "cannot be nested"),
        (multi("a + b", a=EQUAL), "names 'b', but the graders are 'a'"),
        (multi("a.real", a=EQUAL), "may have only"),
        (multi("open(a)", a=EQUAL), "may have only"),
        (multi("sqrt(a, a)", a=EQUAL), "wrong number"),
        (multi("+".join("a" * 500), a=EQUAL), "nested more than"),
    ],
)
def test_refusals(definition, message, monkeypatch):
    monkeypatch.delenv("MILLPOND_JUDGES", raising=False)
    with pytest.raises(RecipeError, match=message):
        openai.validate(spec(definition))
