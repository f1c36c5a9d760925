"""Every shape gives the policy its prompt and nothing else, and the graders the whole row."""

import csv
import json
from dataclasses import replace
from datetime import date, datetime, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from millpond_platform.common.data_files import Columns
from millpond_platform.common.errors import BadRowError
from millpond_platform.common.progress import Observer
from millpond_platform.common.tasks import Task
from millpond_platform.data.prompts.examples import PromptLimits, PromptMaker
from millpond_platform.data.prompts.reader import PromptReader
from millpond_platform.data.readers.files import ReadOptions
from millpond_platform.data.shapes import RowReader
from millpond_platform.data.source import open_source
from support.rows import (
    TOOLS,
    assistant,
    chat,
    labelled,
    openai_pair,
    pair,
    system,
    tool_call,
    tool_result,
    user,
    write_jsonl,
)
from support.sources import one_source
from support.tokenised import Tokenised, loaded

ASKED = [user("2+2?")]
TALK = [system("Be brief."), user("Hi"), assistant("Hello"), user("2+2?")]
VERL = {
    "data_source": "sums",
    "prompt": ASKED,
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"answer": "It is 4"},
}
OPENPOND = {
    "schemaVersion": "openpond.taskData.v1",
    "input": {"prompt": "2+2?"},
    "policyVisibleContext": {"instructions": "Be brief."},
    "privilegedContextRef": "secrets/4",
}


def read(row, *columns):
    return PromptReader(Columns(*columns, method="grpo")).read(row)[1]


def tasks_in(file):
    options = ReadOptions(Columns(method="grpo"), None, 1 << 20)
    with open_source(
        one_source(file), options, seed=0, split="train", observer=Observer()
    ) as source:
        assert not source.problems.count
        return [Task.model_validate_json(source.prompt(row).task) for row in source.rows]


@pytest.mark.parametrize(
    ("row", "messages", "expected"),
    [
        ({"prompt": "2+2?"}, ASKED, None),
        ({"prompt": TALK, "answer": 4}, TALK, "4"),
        ({"prompt": "2+2?", "context": "It is 4", "choices": [4], "answer": 0}, ASKED, "0"),
        ({"prompt": ASKED, "question": "Other", "messages": [*TALK, assistant("4")]}, ASKED, None),
        ({"prompt": "2+2?", "completion": [assistant("4")], "answer": "5"}, ASKED, "4"),
        ({"Question": "2+2?", "Answer": "Add.\n#### 4"}, ASKED, "Add.\n#### 4"),
        ({"problem": "2+2?", "solution": "Add them.", "answer": "4"}, ASKED, "4"),
        ({"problem": "2+2?", "solution": "Add them.", "answer": ""}, ASKED, "Add them."),
        ({"query": "2+2?", "ground_truth": [4, "é"]}, ASKED, '[4, "é"]'),
        ({"question": "2+2?", "answer": False}, ASKED, "false"),
        ({"question": "2+2?", "instructions": "Give 1 for a 4", "score": 0}, ASKED, None),
        ({"system": "Be brief.", "history": [["Hi", "Hello"]], "prompt": "2+2?"}, TALK, None),
        ({"instruction": "Add.", "input": "2+2", "output": "4"}, [user("Add.\n\n2+2")], "4"),
        ({"instruction": "Add.", "context": "2+2", "response": "4"}, [user("Add.\n\n2+2")], "4"),
        (chat(*TALK, assistant("4"), answer="5"), TALK, "4"),
        (chat(*TALK, assistant("4", weight=0)), TALK, None),
        (chat(*TALK, assistant("4"), assistant("Four")), TALK, "4"),
        (chat(*TALK, reference_answer="4", instructions="Give 1 for a 4"), TALK, "4"),
        ({"conversations": [{"from": "human", "value": "2+2?"}]}, ASKED, None),
        ({"messages": None, "question": "2+2?", "answer": "4"}, ASKED, "4"),
        (VERL, ASKED, "4"),
        ({key: json.dumps(value) for key, value in VERL.items()}, ASKED, "4"),
        (OPENPOND, [TALK[0], *ASKED], None),
        (OPENPOND | {"expectedOutput": {"text": "4"}}, [TALK[0], *ASKED], "4"),
        (OPENPOND | {"expectedOutput": {"messages": [assistant("4")]}}, [TALK[0], *ASKED], "4"),
        (pair("2+2?", "4", "5"), ASKED, "4"),
        (openai_pair(TALK, assistant("4"), assistant("5")), TALK, "4"),
        ({"prompt": "2+2?", "response_a": "4", "response_b": "5", "winner": "tie"}, ASKED, None),
        (labelled("2+2?", "4", True), ASKED, "4"),
        (labelled("2+2?", "5", False), ASKED, None),
    ],
)
def test_a_row_gives_its_prompt_and_its_answer(row, messages, expected):
    task = Task.model_validate_json(read(row).task)
    assert task == Task(messages=messages, expected=expected, columns=row)


def test_tools_reach_the_policy_and_a_call_is_expected_as_json():
    prompt = read(chat(*ASKED, assistant(None, tool_calls=[tool_call()]), tools=TOOLS))
    assert (prompt.chat.messages, prompt.chat.tools) == (ASKED, TOOLS)
    assert json.loads(prompt.expected) == tool_call()["function"]


def test_named_columns_decide():
    row = {
        "passage": "P",
        "ask": "Q",
        "answer": "A",
        "gold": "G",
        "whole": [*ASKED, assistant("4")],
    }
    assert read(row, ("passage", "ask"))[:2] == (read({"prompt": "P\n\nQ"}).chat, "A")
    assert read(row, "ask", "gold").expected == "G"
    assert read(row, None, "whole")[:2] == (read({"prompt": "2+2?"}).chat, "4")
    assert read(chat(*ASKED, assistant("So 4"), gold="4"), None, "gold").expected == "4"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (
            {"question": "Who?", "context": "Ann", "answer": "Ann"},
            "give --prompt-column 'question'.",
        ),
        ({"instruction": "Who?", "context": "Ann"}, "which the policy may see"),
        ({"text": "Once"}, "Choose --prompt-column from: 'text'"),
        ({"prompt": " ", "answer": "4"}, "prompt is empty"),
        ({"messages": None, "answer": "4"}, "messages is empty"),
        ({"prompt": [*ASKED, assistant("Let me")], "answer": "4"}, "cannot go on from one"),
        (VERL | {"prompt": [*ASKED, assistant("Let me")]}, "cannot go on from one"),
        (chat(system("Be brief.")), "no user turn"),
        (chat(assistant("4")), "no prompt before it"),
        ({"data": [{"prompt": "2+2?", "answer": "4"}]}, "wraps its rows"),
        (OPENPOND | {"split": "frozen_eval"}, "may not be trained"),
    ],
)
def test_a_row_in_doubt_is_bad(row, words):
    with pytest.raises(BadRowError) as raised:
        read(row)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "row", [{"prompt": "2+2?"}, chat(*ASKED), chat(*ASKED, answer="4"), VERL, OPENPOND]
)
def test_sft_sends_a_prompt_file_to_grpo(row):
    with pytest.raises(BadRowError, match="--method grpo"):
        RowReader(Columns()).read(row)


def test_parquets_own_types_reach_the_graders_as_json(tmp_path):
    cells = {
        "day": (date(2024, 2, 29), "2024-02-29"),
        "time": (datetime(2024, 2, 29, 6, 30), "2024-02-29 06:30:00"),
        "span": (timedelta(minutes=1), "0:01:00"),
        "text": ("é".encode(), "é"),
        "blob": (b"\xff\x00", "/wA="),
        "price": (Decimal("1.10"), "1.10"),
        "gaps": ([1.5, float("nan"), float("inf")], [1.5, None, None]),
    }
    row = VERL | {name: given for name, (given, _) in cells.items()}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    [task] = tasks_in(tmp_path / "rows.parquet")
    assert task.columns == VERL | {name: wanted for name, (_, wanted) in cells.items()}


def test_tables_with_a_title_give_the_same_tasks(tmp_path):
    table = [["Sums", "2024"], ["problem ", " solution"], ["2+2?", "4"]]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(table)
    book = openpyxl.Workbook()
    for cells in table:
        book.active.append(cells)
    book.save(tmp_path / "rows.xlsx")
    wanted = tasks_in(write_jsonl(tmp_path / "rows.jsonl", [{"problem": "2+2?", "solution": "4"}]))
    assert tasks_in(tmp_path / "rows.csv") == tasks_in(tmp_path / "rows.xlsx") == wanted


def tokenised(tokenizer, row, limits=PromptLimits(4096, 8, None)):  # noqa: B008
    [outcome] = PromptMaker(tokenizer, limits, "grpo").tokenise([[read(row)]])
    if isinstance(outcome, BadRowError):
        raise outcome
    [example] = outcome.examples
    assert not example.trained.any()
    return example.tokens.tolist()


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_medium_3_5", "gptoss"])
def test_a_prompt_has_the_tokens_of_inference(name):
    called = [user("Tide?"), assistant(None, tool_calls=[tool_call()]), tool_result("At 6")]
    for row in (chat(*TALK, assistant("4")), chat(*called, assistant("Six"), tools=TOOLS)):
        assert tokenised(loaded(name), row) == Tokenised(name, row).prompts_at_inference()[-1]


def test_a_prompt_is_never_cut():
    tokenizer, row = loaded("qwen3"), {"prompt": "2+2?"}
    size = len(tokenised(tokenizer, row))
    assert len(tokenised(tokenizer, row, PromptLimits(size + 8, 8, size))) == size
    with pytest.raises(BadRowError, match="lower --max-new-tokens"):
        tokenised(tokenizer, row, PromptLimits(size + 7, 8, None))
    with pytest.raises(BadRowError, match="maxPromptTokens"):
        tokenised(tokenizer, row, PromptLimits(size + 8, 8, size - 1))


def test_a_model_without_a_template_continues_a_text():
    bare = replace(loaded("llama3_1"), source="")
    assert tokenised(bare, {"prompt": "2+2="}) == bare.tokenizer("2+2=")["input_ids"]
    with pytest.raises(BadRowError, match="--chat-template"):
        tokenised(bare, chat(*TALK))
