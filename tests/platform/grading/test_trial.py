import pytest

from millpond_platform.common.errors import RecipeError
from millpond_platform.grading.trial import try_graders
from millpond_platform.spec.recipe_input import complete_recipe
from support.graders import function, task
from support.judges import named_judge


def notes_on(grader, method="grpo"):
    flags = {"model": "any", "method": method, "graders": [grader]}
    recipe, notes = complete_recipe(None, "", flags, print), []
    tasks = [task(f"{number} + 0?", str(number)).to_json() for number in range(1, 10)]
    try_graders(recipe, tasks, str.encode, notes.append, is_sandboxed=False)
    return notes


def returning(score):
    return function(f"def reward(completions): return [{score} for text in completions]").wire()


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        (function("from absent import reward").wire(), "cannot start: ModuleNotFoundError on line"),
        (returning("text[0]['content']"), "failed on all 8 replies .* TypeError on line 1"),
        ({"id": "has", "kind": "content", "config": {"includes": ["1"]}}, "rewardEligible"),
    ],
)
def test_a_grader_that_cannot_reward_is_refused(grader, message):
    with pytest.raises(RecipeError, match=message) as refusal:
        notes_on(grader)
    assert refusal.value.field == "recipe.millpond.graders.0"


@pytest.mark.parametrize(
    ("score", "note"),
    [("len(text)", ""), ("float(text)", "failed on 4 of the 8"), ("1", "scores no better")],
)
def test_lesser_faults_are_noted(score, note):
    assert [note in each for each in notes_on(returning(score))] == [True] * bool(note)


def test_sdpo_is_told_of_graders_without_feedback():
    assert "gave no feedback" in notes_on(returning("len(text)"), "sdpo")[0]
    assert not notes_on(returning("{'score': len(text), 'feedback': 'Longer.'}"), "sdpo")


def test_a_grader_that_may_only_evaluate_serves_a_method_without_rewards():
    assert not notes_on({"id": "has", "kind": "content", "config": {"includes": ["1"]}}, "sdft")


def test_an_openai_grader_may_raise_on_malformed_replies_but_not_on_every_row():
    def script(score):
        return {"type": "python", "source": f"def grade(sample, item): return {score}"}

    [note] = notes_on(script("sample['output_json']['city'] == 'Oslo'"))
    assert "failed on 8 of the 8" in note
    with pytest.raises(RecipeError, match="KeyError: 'city'"):
        notes_on(script("item['city'] == 'Oslo'"))


def test_a_judges_charges_are_said_to_be_outside_the_cap(monkeypatch):
    asking = [{"role": "user", "content": "{{ sample.output_text }}"}]
    with named_judge(monkeypatch) as judge:
        notes = notes_on({"type": "score_model", "model": "gpt-4o", "input": asking})
    assert "1 call to a judge. What a judge charges is in neither" in notes[0]
    assert len(judge.requests) == 8


def test_a_verifier_must_pass_its_fixtures_whatever_its_weight():
    def graders(passed):
        verifier = {"id": "v", "kind": "custom_verifier", "module": "v.js", "rewardEligible": True}
        fixture = {"id": "good", "taskId": "t", "output": {}, "expectedPassed": True}
        return {
            "kind": "openpond",
            "weight": 0,
            "definition": {"graders": [verifier], "fixtures": [fixture], "tasks": [{"id": "t"}]},
            "modules": {"v.js": f"export default () => ({{ score: 1, passed: {passed} }})"},
        }

    with pytest.raises(RecipeError, match="their own fixture 'good'"):
        notes_on(graders("false"))
    assert not any("fixture" in note for note in notes_on(graders("true")))


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_check_tries_a_function_on_the_rows(millpond, tiny_model, sums, tmp_path, method):
    (file := tmp_path / "rewards.py").write_text("def right(completions, level): ...")
    flags = ["--model", tiny_model, "--method", method, "--reward", f"{file}=2"]
    status, _, errors = millpond("check", sums, *flags)
    assert status == 2
    assert "It takes 'level', but is given only" in " ".join(errors.split())
