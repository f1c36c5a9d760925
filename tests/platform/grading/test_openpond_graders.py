import json

import pytest

from millpond_platform.common.errors import GraderError, RecipeError
from millpond_platform.common.tasks import Task
from millpond_platform.grading import openpond
from millpond_platform.grading.grades import Completion, Grade
from millpond_platform.grading.runner import Graders
from millpond_platform.spec.graders import OpenPondGraders
from support.judges import named_judge

FINAL = {"operator": "final_answer_equals_expected"}
EXACT = {"operator": "exact_equals", "expectedValue": "é"}
LENIENT = EXACT | {"normalizeUnicode": True, "trimWhitespace": True}
SUBSET = {"operator": "json_schema_subset", "schema": {"type": "object", "required": ["a"]}}
FIELD = {"operator": "output_field_equals", "outputField": "n", "expectedValue": 1}
VERIFIER = {"id": "v", "kind": "custom_verifier", "module": "v.js", "rewardEligible": True}
JUDGE = {"id": "j", "kind": "model_judge", "rubric": "Be kind.", "calibrationStatus": "passed"}
COMPARES = """export function verify({ output, expectedOutput }) {
  const passed = output.text === expectedOutput.text;
  return { score: passed ? 1 : 0.25, passed, feedback: "" };
}"""


def check(kind="content", id="c", config=None, **rest):
    return {"id": id, "kind": kind, "config": config or {}, "rewardEligible": True} | rest


def has(word, **rest):
    return check(id=word, config={"includes": [word]}, **rest)


def spec(*graders, module=None, binding=None, **rest):
    definition, modules = {"graders": list(graders), **rest}, {"v.js": module} if module else {}
    return OpenPondGraders(name="set", definition=definition, modules=modules, binding=binding)


def bound(*sources, assets=()):
    """Binds each grader, with the settings that come beside it."""
    listed = [
        {"graderId": one["id"], "reward": {"id": one["id"], "revision": 1}, "role": "training"}
        | own
        for one, own in sources
    ]
    rewards = [{"id": one["id"], "revision": 1, "implementation": one} for one, _ in sources]
    return spec(
        binding={"binding": {"sources": listed}, "rewards": rewards, "assets": list(assets)}
    )


def task(expected="42", id="t1"):
    output = {"text": expected} if isinstance(expected, str) else expected
    return Task(messages=[], columns={"id": id, "input": {"prompt": "?"}, "expectedOutput": output})


def grade(graders, reply, row=None, judge=None):
    return openpond.build(graders, judge)([Completion(row or task(), reply)])[0]


@pytest.mark.parametrize(
    ("kind", "config", "expected", "right", "wrong"),
    [
        ("content", {}, "1,000 Cats", " \uff11000  Cats. ", "1000 cats"),
        ("content", {"expectedValue": "a"}, "b", "<think>b</think>a", "b"),
        ("content", {"expectedField": "city"}, {"city": "Oslo"}, "Oslo", "Bern"),
        ("content", {"includes": ["a", "b"], "excludes": ["c"]}, None, "ab", "abc"),
        ("content", FINAL, "So #### 2", r"\boxed{1} #### 3 \boxed{2}", r"\boxed{2.0}"),
        ("content", FINAL, "2", "#### 2\n#### 3", "answer: 2\n#### 3"),
        ("content", FINAL, "2", r"The ANSWER is $\(2\)$", "It is 2"),
        ("content", EXACT, None, "é", "é "),
        ("content", LENIENT, None, " e\u0301", "e"),
        ("schema", SUBSET, None, '```json\n{"a": 1}\n```', '{"b": 1}'),
        ("schema", SUBSET, None, '{"a": 1}', '{"a": NaN}'),
        ("schema", {"jsonSchema": {"properties": {"text": {"maxLength": 2}}}}, None, "ab", "abc"),
        ("schema", {"jsonSchema": {"required": ["a"]}}, None, '{"a": 1}', "a"),
        ("schema", {"requiredKeys": ["text", "a"]}, None, '{"a": 1}', "a"),
        ("state", {}, "42", "42", "42."),
        ("state", {"fields": ["n"]}, {"n": [1], "m": 2}, '{"n": [1.0]}', '{"n": [true]}'),
        ("state", {}, {"testsPassed": True}, None, '{"testsPassed": true}'),
        ("state", FIELD, None, '{"n": 1}', '{"n": "1"}'),
    ],
)
def test_the_built_in_kinds(kind, config, expected, right, wrong):
    graders, row = spec(check(kind, config=config)), task(expected)
    assert right is None or grade(graders, right, row) == Grade(1, {"c": 1}, passed=True)
    assert grade(graders, wrong, row) == Grade(0, {"c": 0}, passed=False)


def test_a_plain_rows_reply_is_its_expected_output_and_none_is_unscorable():
    graders = spec(check(config=FINAL))
    assert grade(graders, "Answer: 7", Task(messages=[], expected="#### 7")).reward == 1
    unscorable = grade(graders, "", Task(messages=[]))
    assert unscorable == Grade(None, {}, "c: the task has no text in expectedOutput.text")


def test_a_plain_rows_state_is_its_fields_however_they_are_written():
    graders, row = spec(check("state")), Task(messages=[], expected='{"a": 1, "b": 2}')
    texts = ('{"b":2,"a":1}', '{"a": 1}')
    assert [grade(graders, text, row).reward for text in texts] == [1, 0]


@pytest.mark.parametrize(("schema", "count"), [({"uniqueItems": True}, 1), ({}, 101)])
def test_fixtures_that_may_be_slow_wait_for_a_process_with_a_time_limit(schema, count):
    checks = [check("schema", f"c{n}", {"jsonSchema": schema}) for n in range(count)]
    graders = spec(*checks, fixtures=[{"output": {}, "expectedPassed": False}] * count)
    openpond.validate(graders)
    with pytest.raises(RecipeError, match="should fail, and passes"):
        openpond.check_fixtures(graders, openpond.build(graders, None))


def test_without_a_binding_the_reward_is_the_weighted_mean_behind_the_gates():
    graders = spec(
        has("a", weight=3), has("b", rewardEligible=False), has("g", weight=0, hardGate=True)
    )
    assert grade(graders, "ag") == Grade(0.75, {"a": 1, "b": 0, "g": 1}, passed=False)
    assert grade(graders, "ab") == Grade(0, {"a": 1, "b": 1, "g": 0}, passed=False)
    assert grade(graders, "abg").passed
    assert grade(spec(has("a"), check()), "a", task(None)).reward is None


def test_a_grader_applies_only_to_its_tasks():
    graders = spec(has("a", taskIds=["t1"]), has("b", taskIds=["t1", "t2"], rewardEligible=False))
    assert grade(graders, "a").reward == 0.5
    assert grade(graders, "b", task(id="t2")) == Grade(None, {"b": 1})
    assert grade(graders, "a", task(id="t3")) == Grade(None)


def test_a_binding_keeps_roles_apart_and_leaves_out_optional_sources():
    lower = {"normalization": {"kind": "linear", "minimum": 0, "maximum": 1, "direction": "lower"}}
    graders = bound(
        (has("a"), {"weight": 3}),
        (has("b"), lower),
        (check(), {"required": False, "weight": 4}),
        (check(id="unknown", config={"operator": "new"}), {"required": False}),
        (has("e"), {"role": "evaluation", "hardGate": True}),
        ({"id": "h", "kind": "human"}, {"role": "evaluation"}),
    )
    assert grade(graders, "a") == Grade(0.5, {"a": 1, "b": 1, "c": 0, "e": 0}, passed=False)
    without_expected = grade(graders, "ab", task(None))
    assert without_expected.reward == 0.75
    assert without_expected.error.startswith("c: ")


def test_graders_that_may_only_evaluate_score_but_cannot_train():
    graders = spec(has("a", rewardEligible=False))
    assert grade(graders, "a").reward == 1
    with pytest.raises(RecipeError, match='"rewardEligible": true'):
        openpond.require_training_reward(graders)
    openpond.require_training_reward(spec(has("a")))


def test_a_verifier_is_a_module_that_may_be_async_and_keeps_nothing_between_replies():
    module = """let calls = await Promise.resolve(0);
    export const score = async ({ task, input, attempt, evaluatorContext }) => {
      console.log(await Promise.resolve(++calls));
      const passed = task.id === "t1" && input.prompt === "?" && attempt.output.text === "é";
      return { score: calls / evaluatorContext.parts, passed, feedback: "" };
    };"""
    verifier = {
        "id": "v",
        "kind": "custom_verifier",
        "verifierRef": {"id": "m"},
        "exportName": "score",
    }
    assets = [
        {"asset": {"id": "m"}, "text": module},
        {"asset": {"id": "p"}, "text": '{"parts": 4}'},
    ]
    graders = bound((verifier, {}), assets=assets)
    row = Task(messages=[], columns=task().columns | {"privilegedContextRef": "p"})
    grades = openpond.build(graders, None)([Completion(row, "é")] * 2)
    assert grades == [Grade(0.25, {"v": 0.25}, passed=True)] * 2
    assert openpond.needs_sandbox(graders)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("throw new Error('no')", "Error: no"),
        ("for (;;) {}", "more than its timeoutMs"),
        ("for (;;) { try { await null; } catch {} }", "more than its timeoutMs"),
        ("/(a+)+$/.test('a'.repeat(99) + 'b')", "more than its timeoutMs"),
        ("await new Promise(() => {})", "never settles"),
        ("new ArrayBuffer(2 ** 28)", "out of memory"),
        ("const deep = () => deep() + 1; deep()", "stack"),
        ("await import('node:fs')", "could not load module"),
        ("throw [typeof fetch, typeof require, typeof std, typeof os].join('')", "undefined" * 4),
        ("return { score: 2, passed: true }", "a score from 0 to 1"),
        ("return true", "a score from 0 to 1"),
    ],
)
def test_a_verifier_that_fails_gives_no_reward(body, error):
    limit = {"timeoutMs": 100} if "timeoutMs" in error else {}
    graders = spec(VERIFIER | limit, module=f"export default async () => {{ {body} }}")
    given = grade(graders, "")
    assert given.reward is None
    assert error in given.error


@pytest.mark.parametrize(
    ("module", "error"),
    [
        ("export const = 1", "SyntaxError"),
        ("export const other = 1", "no export verify"),
        ("import fs from 'node:fs'", "could not load module"),
        (f"throw new Error('early'); {COMPARES}", "early"),
    ],
)
def test_a_verifier_that_cannot_load_stops_the_graders(module, error):
    with pytest.raises(GraderError, match=error):
        openpond.build(spec(VERIFIER, module=module), None)


def test_a_model_judge_that_gives_no_score_is_unscorable():
    assert grade(spec(JUDGE), "", judge=lambda *_: "0.75") == Grade(0.75, {"j": 0.75}, passed=True)
    assert grade(spec(JUDGE), "", judge=lambda *_: "7").reward is None


def test_only_graders_that_may_train_give_feedback():
    module = "export default () => ({ score: 0, passed: false, feedback: 'Test 2 fails.' })"

    def feedback(**of_judge):
        graders = spec(VERIFIER, JUDGE | of_judge, module=module)
        return grade(graders, "", judge=lambda *_: 'It is too curt. {"score": 0}').feedback

    assert feedback(rewardEligible=True) == "Test 2 fails.\n\nIt is too curt."
    assert feedback(rewardEligible=False) == "Test 2 fails."


def fixture(text, passed, **rest):
    given = {"id": "f", "taskId": "t1", "output": {"text": text}, "expectedPassed": passed}
    return given | {"expectedRewardEligible": True} | rest


def test_validating_runs_the_fixtures_that_need_no_code():
    outage = fixture("a", False, infrastructureError="lost", expectedRewardEligible=False)
    openpond.validate(spec(has("a"), fixtures=[fixture("a", True), fixture("b", False), outage]))
    openpond.validate(spec(VERIFIER, module="for (;;) {}", fixtures=[fixture("a", True)]))
    for graders, fault in [
        (spec(has("a"), fixtures=[fixture("b", True)]), "should pass"),
        (spec(check(), fixtures=[fixture("42", False)], tasks=[task().columns]), "should fail"),
        (spec(has("a", rewardEligible=False), fixtures=[fixture("a", True)]), "should be eligible"),
    ]:
        with pytest.raises(RecipeError, match=f"their own fixture 'f': its output {fault}"):
            openpond.validate(graders)


def test_a_verifier_that_crashes_has_not_rejected_a_fixture():
    negative = fixture("7", False, expectedRewardEligible=None)
    graders = spec(VERIFIER, module="export default () => absent", fixtures=[negative])
    with pytest.raises(RecipeError, match=r"cannot be scored .*absent is not defined"):
        openpond.check_fixtures(graders, openpond.build(graders, None), [task()])


def test_a_verifier_and_a_judge_meet_their_fixtures_in_the_sandbox(monkeypatch):
    fixtures = [fixture("42", True), fixture("7", False), fixture("", True, id="far", taskId="t9")]
    judge = JUDGE | {"model": {"providerId": "openai", "modelId": "gpt-4o"}}
    graders = spec(VERIFIER, judge, module=COMPARES, fixtures=fixtures)
    with named_judge(monkeypatch) as server, Graders([graders], is_sandboxed=True) as running:
        server.answer = lambda _: '{"score": 0.25, "passed": true}'
        assert openpond.check_fixtures(graders, running.grade, [task()]) == ["far"]
        with pytest.raises(RecipeError, match="should pass"):
            openpond.check_fixtures(graders, running.grade, [task("41")])
        [given] = running.grade([Completion(task(), "42")])
    assert (given.reward, given.passed) == (0.625, True)
    rubric, case = (message["content"] for message in server.requests[-1]["messages"])
    assert rubric.endswith("Be kind.")
    assert json.loads(case)["output"] == {"text": "42"}


@pytest.mark.parametrize(
    ("graders", "message"),
    [
        *[
            (spec(check(kind)), rf"kind {kind}\) needs a tool-using environment")
            for kind in ("artifact", "file", "runtime_event", "test", "diff")
        ],
        (spec(check("state", config=FIELD | {"outputField": "testsPassed"})), "tool-using"),
        (spec(check("human")), "human grader, which cannot give a training reward"),
        (spec(check("learned_model")), "use --reward-model"),
        (spec(check("regex")), "unknown kind 'regex'"),
        (spec(), "no grader that can score"),
        (spec(has("a", weight=0)), "no grader that can score"),
        (spec(has("a"), has("a")), "listed twice"),
        (spec(has("a", weight=-1)), r"graders\.0\.weight"),
        (spec(check(config={"includes": []})), "list no text"),
        (spec(check(config={"operator": "near"})), "no operator 'near'"),
        (spec(check("schema", config={"jsonSchema": {"type": "whole"}})), "schema is not valid"),
        (spec(check("schema", config={"jsonSchema": {"$ref": "other.json"}})), "another document"),
        (spec(VERIFIER), "needs the file 'v.js'"),
        (spec(JUDGE | {"calibrationStatus": "pending"}), "calibrationStatus is not passed"),
        (spec(JUDGE), "No judge is named 'default'"),
        (bound((has("a"), {"hardGate": True, "required": False})), "must be required"),
        (bound((has("a"), {"reward": {"id": "gone"}})), "not in rewards"),
        (bound((has("a"), {"normalization": {"kind": "linear", "maximum": 5}})), "from 0 to 1"),
    ],
)
def test_refusals(graders, message, monkeypatch):
    monkeypatch.delenv("MILLPOND_JUDGES", raising=False)
    with pytest.raises(RecipeError, match=message):
        openpond.validate(graders)
