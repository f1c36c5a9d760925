"""`check` and the plan of a method with a teacher, from the file to the packed passes."""

from types import SimpleNamespace

import numpy as np
import pytest

from millpond_platform.common.errors import RecipeError
from millpond_platform.data.tokens import Tokens
from millpond_platform.grading.grades import Grade
from millpond_platform.methods.advice import Adviser
from millpond_platform.methods.distillation import Distillation
from millpond_platform.methods.engine import Row, StepContext
from millpond_platform.packing.forest import pack
from millpond_platform.packing.samples import Sample
from support.rows import assistant, chat, system, user, write_jsonl
from support.runs import prepare

SYSTEM = "Add them up. " * 8
ROWS = [
    {"system": SYSTEM, "problem": f"{n}+1?", "solution": f"SECRET{n}.", "answer": n + 1, "tag": "a"}
    for n in range(6)
]
SHORT = ("--max-new-tokens", 16)


@pytest.fixture
def file(tmp_path):
    return write_jsonl(tmp_path / "sums.jsonl", ROWS)


def test_check_shows_and_counts_both_prompts(millpond, check, tiny_model, file):
    _, out, notes = millpond(
        "check", file, "--model", tiny_model, "--method", "opsd", "--show", 1, *SHORT
    )
    student, teacher = out.split("line 1, teacher: ")
    assert ("0+1?" in student, "SECRET" in student) == (True, False)
    assert "0+1?⟦\n\nThis is a reference solution:\n\nSECRET0." in teacher
    assert "in the teacher's prompts" in teacher
    assert "nor its teacher will see 1 column of the training data: 'tag'" in " ".join(
        notes.split()
    )

    found = check(file, "--method", "opsd", *SHORT)
    sizes = [len(one["teacherTokenIds"]) for one in found["shown"]]
    assert found["teacher"] == {"tokens": sum(sizes), "longest": max(sizes)}
    assert found["tokens"] == sum(len(one["tokenIds"]) for one in found["shown"]) < sum(sizes)
    assert check(file, "--method", "opsd", *SHORT) == found  # from the cache
    assert check(file, "--method", "sdft", *SHORT)["shown"] != found["shown"]
    assert "teacher" not in check(file, "--method", "ppo", *SHORT)


def test_the_cache_follows_the_solution(check, tmp_path):
    def shown(solution):
        rows = [{"prompt": "?", "answer": 4, "solution": solution}]
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        return check(file, "--method", "opsd", *SHORT)["shown"][0]["teacherTokenIds"]

    assert shown("Add.") != shown("Count.")


def test_sdft_says_what_it_leaves_out_of_a_mix_with_added_tokens(millpond, tiny_model, tmp_path):
    talk = [system("Hi"), user("1?"), assistant("One"), user("2?"), assistant("<sum> " * 20)]
    chats = write_jsonl(tmp_path / "chats.jsonl", [chat(*talk), chat(*talk[:2])])
    (table := tmp_path / "trl.csv").write_text("prompt,privileged_context\n3?,SECRET\n")
    flags = ("--method", "sdft", "--add-tokens", "<sum>", "--skip-bad-rows", "--show", 2, *SHORT)
    status, out, notes = millpond(
        "check", chats, f"{table}#weight=2", "--model", tiny_model, *flags
    )
    assert (status, "3?⟦\n\nSECRET⟧" in out, "has no reply to show" in out) == (0, True, True)
    notes = " ".join(notes.split())
    assert "only the last reply in 1 chat" in notes
    assert "In 1 of 2 prompts the teacher is shown a reply of over 16 tokens" in notes
    assert "never holds" not in notes


def test_a_lesson_follows_its_row_and_is_in_no_task(tiny_model, file):
    checked, inputs = prepare(tiny_model, file, method="opsd", max_new_tokens=16)
    decode = checked.tokenizer.tokenizer.decode
    for tokens in (inputs.train.repeated(np.array([2, 0, 1, 3, 1])), inputs.held_out):
        stored = Tokens.from_arrow(tokens.to_arrow(), tokens.sha256)
        assert "SECRET" not in decode(stored.ids)
        for row in range(stored.rows):
            assert stored.task_of(row).columns["solution"] in decode(stored.lesson_of(row).prompt)
            assert b"reference solution" not in stored.tasks[row]
    assert inputs.plan.train.longest_lesson == max(one.length for one in inputs.train.each_lesson())


def test_an_answer_pattern_only_scores_the_held_out_rows_of_a_distillation(tiny_model, tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "?", "privileged_context": "Add."}])
    options = {"method": "sdft", "answer_regex": r"= (\d+)", "max_new_tokens": 16}
    held = write_jsonl(tmp_path / "b.jsonl", ROWS)
    assert not prepare(tiny_model, train, held_out=[held], **options)[1].plan.graders
    with pytest.raises(RecipeError, match="no held-out row has one"):
        prepare(tiny_model, held, held_out=[train], **options)


@pytest.mark.parametrize("method", ["opsd", "sdpo"])
def test_the_teachers_prompts_share_their_system_prompt_and_their_help(tiny_model, file, method):
    options = {"max_new_tokens": 16, "group_size": 4, "answer_regex": r"\d+"}
    checked, inputs = prepare(tiny_model, file, method=method, **options)
    tokenizer, seen = checked.tokenizer.tokenizer, SimpleNamespace()
    texts = ["SECRET win", "a", "b", "c"] * 2
    replies = [np.array(tokenizer.encode(text + "<|im_end|>"), np.int32) for text in texts]
    samples = [Sample(ids, -np.ones(len(ids)), np.ones(len(ids)), False) for ids in replies]

    def distill(examples, shown, weights):
        seen.student, seen.teacher = examples, shown
        return weights

    engine = SimpleNamespace(sample=lambda _: samples, distill=distill, optim_step=lambda _: 0)
    advise = Adviser(tokenizer, checked.tokenizer.source, 16)
    context = StepContext(1, None, lambda _: [Grade(float("win" in one)) for one in texts], advise)
    rows = [Row.of(inputs.plan, inputs.train, row) for row in (0, 1)]
    Distillation(inputs.plan).step(engine, rows, context)

    assert len(seen.student) == (6 if method == "sdpo" else 8)  # a lone success has no advice
    for student, teacher in zip(seen.student, seen.teacher, strict=True):
        assert "SECRET" not in tokenizer.decode(student.tokens[~student.trained])
        assert "SECRET" in tokenizer.decode(teacher.tokens[~teacher.trained])
    [[batch]] = pack(seen.teacher, budget=4_096)
    packed = tokenizer.decode(batch.tokens[0])
    help_once = "SECRET win\n\nNow" if method == "sdpo" else "reference solution"
    assert (packed.count(SYSTEM), packed.count(help_once)) == (1, 2)
