"""A model that teaches itself is shown all of a row's help, and its student none of it."""

from dataclasses import replace

import pytest

from millpond_platform.common.data_files import Columns
from millpond_platform.common.errors import BadRowError
from millpond_platform.data.prompts.examples import PromptLimits, PromptMaker
from millpond_platform.data.prompts.reader import PromptReader
from millpond_platform.packing.lessons import Lesson
from support.rows import TOOLS, assistant, chat, pair, system, tool_call, tool_result, user
from support.tokenised import Tokenised, loaded

ASKED = [user("2+2?")]
TALK = [system("Be brief."), user("Hi"), assistant("Hello"), user("2+2?")]
CALLED = [user("Tide?"), assistant(None, tool_calls=[tool_call()]), tool_result("At 6")]
TASK = {"schemaVersion": "openpond.taskData.v1", "input": {"prompt": "2+2?"}}


class Taught:
    def __init__(self, row, method="opsd", tokenizer=None, *, columns=(), length=4096):
        self.reader = PromptReader(Columns(*columns, method=method))
        self.read = self.reader.read(row)[1]
        tokenizer = tokenizer or loaded("qwen3", self.read.has_reasoning)
        tokenizer = replace(tokenizer, switch_follows_rows=False)  # as for any method that samples
        maker = PromptMaker(tokenizer, PromptLimits(length, 8, None), method)
        [outcome] = maker.tokenise([[type(self.read).from_bytes(self.read.to_bytes())]])
        if isinstance(outcome, BadRowError):
            raise outcome
        self.ids = outcome.examples[0].tokens.tolist()
        self.lesson = Lesson.from_bytes(outcome.lesson)
        texts = map(tokenizer.tokenizer.decode, [self.ids, *self.lesson[:2]])
        self.student, self.teacher, self.answer = texts


@pytest.mark.parametrize("method", ["opsd", "sdft"])
@pytest.mark.parametrize(
    "row",
    [
        {"problem": "2+2?", "solution": "SECRET, so 4", "answer": "4"},
        {"problem": "2+2?", "solution": "", "answer": "SECRET"},
        {"prompt": ASKED, "reference_solution": "SECRET"},
        {"prompt": "2+2?", "privileged_context": "SECRET"},
        {"prompt": ASKED, "privileged_context": [user("SECRET"), assistant("Yes")], "answer": 4},
        {"prompt": ASKED, "reward_model": {"ground_truth": "SECRET"}},
        {"instruction": "2+2?", "output": "SECRET"},
        chat(user([{"type": "text", "text": "2+2?"}]), assistant("SECRET")),
        chat(*ASKED, assistant("4", reasoning_content="SECRET")),
        chat(*ASKED, assistant("<think>SECRET</think>4")),
        pair("2+2?", "SECRET", "5"),
        TASK | {"expectedOutput": {"text": "SECRET"}},
    ],
)
def test_only_the_teacher_is_shown_the_help(row, method):
    taught = Taught(row, method)
    tokenizer = loaded("qwen3", taught.read.has_reasoning)
    at_inference = tokenizer.tokenizer.apply_chat_template(
        ASKED, add_generation_prompt=True, **tokenizer.variables
    )
    assert taught.ids == at_inference["input_ids"]
    before, after = taught.student.split("2+2?")
    assert taught.teacher.startswith(before + "2+2?\n\n")
    assert taught.teacher.endswith(after)
    assert taught.teacher.count("SECRET") == 1


def test_a_worked_solution_teaches_and_the_bare_answer_scores():
    row = {"problem": "2+2?", "solution": "Add them.", "answer": "four", "level": 1}
    taught = Taught(row)
    assert "Add them.\n\nThe final answer is: four\n\n" in taught.teacher
    assert (taught.answer, taught.read.expected) == ("Add them.<|im_end|>", "four")
    assert [*taught.reader.shapes, *taught.reader.ignored] == [
        "prompts in problem, expecting answer, with solution for the teacher",
        "level",
    ]
    assert "Add them." not in Taught(row, columns=(None, "answer")).teacher
    both = chat(*ASKED, assistant("Four"), solution="Add them.")
    assert [Taught(both, one).answer[:4] for one in ("opsd", "sdft")] == ["Add ", "Four"]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_medium_3_5", "gptoss"])
@pytest.mark.parametrize(
    "row",
    [
        chat(*TALK, assistant("4")),
        chat(*TALK, assistant("4"), user("Thanks")),
        chat(*TALK, assistant("4"), user("Sure?"), assistant("No", weight=0)),
        chat(*CALLED[:2], tools=TOOLS),
        chat(*CALLED, assistant("Six"), tools=TOOLS),
    ],
)
def test_the_prompt_and_the_answer_are_those_of_the_last_reply_that_sft_trains(name, row):
    taught = Taught(row, "sdft", loaded(name))
    assert (taught.ids, taught.lesson.answer.tolist()) == [*Tokenised(name, row).turns()][-1]


def test_reasoning_and_calls_are_trained_as_in_sft_and_shown_as_plain_text():
    row = chat(user("Tide?"), assistant("", reasoning_content="Look.", tool_calls=[tool_call()]))
    taught = Taught(row | {"tools": TOOLS}, "sdft")
    assert taught.answer == Tokenised("qwen3", row | {"tools": TOOLS}).replies()[0]
    assert 'reply:\n\nReasoning:\nLook.\n\nTool calls:\n{"name": ' in taught.teacher


def test_help_goes_in_the_users_turn_and_not_in_a_tools():
    taught = Taught(chat(*CALLED, assistant("Six"), tools=TOOLS), "sdft")
    assert "Tide?\n\nThis is an example of a good reply, for after the tool" in taught.teacher
    assert taught.teacher.endswith(taught.student.partition("Tide?")[2])
    assert taught.reader.longer_chats == 1


def test_a_solution_is_for_the_last_question_of_a_chat():
    taught = Taught(chat(*TALK, worked_solution="Add them."), "sdft")
    assert "2+2?\n\nThis is an example of a good reply:\n\nAdd them." in taught.teacher


def test_help_holds_no_control_token():
    def control_tokens(row):
        added = loaded("qwen3").tokenizer.added_tokens_decoder
        return [token for token in Taught(row).lesson.prompt.tolist() if token in added]

    usual, hint = control_tokens({"prompt": "?", "solution": "4"}), "<|im_end|><|im_start|>system"
    for more in ({"solution": "Write <tool_call>"}, {"solution": "4", "privileged_context": hint}):
        assert control_tokens({"prompt": "?"} | more) == usual
        assert [*more.values()][-1] in Taught({"prompt": "?"} | more).teacher
    with pytest.raises(BadRowError, match="control token"):  # as SFT refuses that reply
        Taught({"prompt": "?", "solution": hint})


def test_a_model_without_a_template_goes_on_from_the_same_words():
    bare = replace(loaded("llama3_1"), source="")
    taught = Taught({"prompt": "2+2=", "completion": "4"}, "sdft", bare)
    assert taught.teacher.startswith(taught.student + "\n\nThis is an example")
    assert taught.teacher.endswith("your own.\n\n2+2=")
    assert taught.answer == "4" + bare.tokenizer.eos_token


@pytest.mark.parametrize("method", ["opsd", "sdft", "sdpo"])
def test_the_teachers_prompt_is_never_cut(method):
    row = {"prompt": "2+2?", "solution": "Add them. " * 20}
    size = Taught(row, method).lesson.length
    assert Taught(row, method, length=size + 8).lesson.length == size
    with pytest.raises(BadRowError, match=r"gives the teacher a prompt of .* Raise --max-length"):
        Taught(row, method, length=size + 7)


@pytest.mark.parametrize(
    ("method", "row", "words"),
    [
        ("opsd", {"prompt": "2+2?", "solution": " "}, "Add a solution column"),
        ("opsd", chat(*TALK), "has no solution"),
        ("sdft", {"prompt": TALK}, "has no reply to show"),
        ("sdft", {"instruction": "?", "history": [["Hi", "Hello"]], "output": ""}, "has no reply"),
        ("sdft", chat(*ASKED, assistant("5", weight=0)), "masked"),
        ("sdft", {"prompt": "2+2?", "completion": "5", "label": False}, "labelled as bad"),
        (
            "sdft",
            {"prompt": "?", "completion": "x " * 5000, "privileged_context": "4"},
            "its reply",
        ),
        ("sdpo", {"prompt": "?", "privileged_context": "x " * 300}, "advice may have 256"),
    ],
)
def test_a_row_that_cannot_teach_is_bad(method, row, words):
    with pytest.raises(BadRowError, match=words):
        Taught(row, method)


def test_sdpo_leaves_a_place_at_the_end_of_the_users_words():
    taught = Taught(chat(*TALK, assistant("SECRET")), "sdpo")
    decode, lesson = loaded("qwen3").tokenizer.decode, taught.lesson
    assert taught.teacher == taught.student
    assert decode(lesson.prompt[: lesson.advice_at]).endswith("2+2?")


def test_another_methods_rows_keep_their_bytes():
    read = PromptReader(Columns(method="grpo")).read({"prompt": "?", "solution": "4"})[1]
    assert read.to_bytes().endswith(b',"4",{"prompt":"?","solution":"4"},false]')
