import csv
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from millpond_platform.chat.comparison import MAX_CANDIDATES, Comparison, Side
from millpond_platform.chat.messages import Chat
from millpond_platform.common.data_files import Columns
from millpond_platform.common.errors import BadRowError, DataError
from millpond_platform.common.progress import Observer
from millpond_platform.data.preferences.reader import LeftOut, PreferenceReader
from millpond_platform.data.readers.files import ReadOptions
from millpond_platform.data.shapes import RowReader, UnknownShapeError
from millpond_platform.data.source import open_source
from millpond_platform.packing.forest import CHOSEN, REJECTED
from support.rows import (
    TOOLS,
    assistant,
    chat,
    labelled,
    openai_pair,
    pair,
    reward_group,
    system,
    tool_call,
    user,
    write_jsonl,
)
from support.sources import one_source

HI, HELLO, NO = user("Hi"), assistant("Hello"), assistant("No")
MORE, BYE = user("More"), assistant("Bye")
GREETING = Comparison(
    [Side(Chat([HI, HELLO], [1]), CHOSEN), Side(Chat([HI, NO], [1]), REJECTED)], 1
)


def read(row, method="dpo", prompts=None, completion=None, numbers=None):
    return PreferenceReader(Columns(prompts, completion, method), numbers=numbers).read(row)[1]


def labels(row, method="reward_model", **options):
    return [side.label for one in read(row, method, **options) for side in one.sides]


def opened(file, method="dpo"):
    options = ReadOptions(Columns(method=method), None, 1 << 24)
    return open_source(one_source(file), options, seed=0, split="train", observer=Observer())


def arena(winner, **more):
    return {"prompt": "Hi", "response_a": "No", "response_b": "Hello", "winner": winner, **more}


def scored(**scores):
    return {"prompt": "Hi", "responses": list(scores), "scores": list(scores.values())}


def gpt(text):
    return {"from": "gpt", "value": text}


def bedrock(text, label):
    return {"content": [{"text": text}], "preferenceLabel": label}


SHAPES = [
    pair("Hi", "Hello", "No"),
    pair([HI], [HELLO], [NO]),
    pair("Hi", [HI, HELLO], [HI, NO], messages=[HI, HELLO], score_chosen=8, score_rejected=0),
    pair("Hi ", [HI, HELLO], [HI, NO]),
    {"chosen": [HI, HELLO], "rejected": [HI, NO]},
    {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
    pair("\n\nHuman: Hi\n\nAssistant:", " Hello", " No"),
    openai_pair([HI], HELLO, NO, parallel_tool_calls=True),
    {
        "conversations": [{"from": "human", "value": "Hi"}],
        "chosen": gpt("Hello"),
        "rejected": gpt("No"),
    },
    {"instruction": "Hi", "input": "", "output": "Go", "chosen": "Hello", "rejected": "No"},
    {"system": "", "question": "Hi", "chosen": "Hello", "rejected": "No"},
    chat(HI, HELLO, rejected_response="No"),
    chat(HI, HELLO, rejected_messages=[HI, NO]),
    chat(
        HI,
        {
            "role": "assistant",
            "candidates": [bedrock("No", "non-preferred"), bedrock("Hello", "preferred")],
        },
    ),
    {"question": "Hi", "response_j": "Hello", "response_k": "No"},
    arena("model_b"),
    arena("B"),
    {"conversation_a": [HI, HELLO], "conversation_b": [HI, NO], "winner": "model_a"},
    {
        "prompt": "Hi",
        "response_a": "No",
        "response_b": "Hello",
        "winner_model_a": 0,
        "winner_model_b": 1,
        "winner_tie": 0,
    },
    {
        "prompt": "Hi",
        "response_0": "No",
        "response_1": "Hello",
        "better_response_id": 1,
        "safer_response_id": 0,
    },
    {"prompt": "Hi", "response_a": "No", "response_b": "Hello", "score_a": 2, "score_b": 10},
    scored(Meh=0.5, No=-1, Hello=10),
    {"prompt": "Hi", "answers": [{"answer": "No", "rank": 2}, {"answer": "Hello", "rank": 1}]},
    {
        "instruction": "Hi",
        "completions": [
            {"response": "No", "fine-grained_score": 5, "overall_score": 1},
            {"response": "Hello", "fine-grained_score": 1, "overall_score": 7.5},
        ],
    },
]


def save(file, row):
    cells = [value if isinstance(value, str | int) else json.dumps(value) for value in row.values()]
    if file.suffix == ".csv":
        with file.open("w", newline="") as text:
            csv.writer(text, delimiter=";").writerows([["Our ratings"], [], list(row), cells])
    elif file.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for line in (["Our ratings"], list(row), cells):
            workbook.active.append(line)
        workbook.save(file)
    elif file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([row]), file)
    else:
        file.write_text(json.dumps([row] if file.suffix == ".json" else row))
    return file


@pytest.mark.parametrize("row", SHAPES)
def test_every_shape_gives_the_same_pair_in_every_format(row, tmp_path):
    for suffix in ("jsonl", "json", "csv", "xlsx", "parquet"):
        with opened(save(tmp_path / f"rows.{suffix}", row)) as source:
            assert source.problems.first == []
            assert list(map(source.comparison, source.rows)) == [GREETING], suffix


def test_named_columns_make_the_prompt_and_the_chosen_reply():
    row = {"ticket": "Hi", "edited": "Hello", "rejected": "No"}
    assert read(row, prompts="ticket", completion="edited") == [GREETING]
    row = {"context": "A", "question": "Hi", "chosen": "Hello", "rejected": "No"}
    with pytest.raises(UnknownShapeError, match=r"column 'context' --prompt-column 'question'\.$"):
        read(row)
    [found] = read(row, prompts=("context", "question"))
    assert found.sides[1].chat.messages == [user("A\n\nHi"), NO]


@pytest.mark.parametrize("method", ["dpo", "reward_model"])
def test_an_unknown_prompt_column_is_never_dropped(method):
    with pytest.raises(UnknownShapeError, match="Choose --prompt-column from: 'ticket'"):
        read({"ticket": "Hi", "chosen": "Hello", "rejected": "No"}, method)


def test_openais_row_keeps_its_tools_and_a_reply_that_calls_one():
    calling = assistant(None, tool_calls=[tool_call()])
    [found] = read(openai_pair([system("Be brief."), HI], calling, NO, tools=TOOLS))
    as_sft = RowReader(Columns()).read(chat(system("Be brief."), HI, calling, tools=TOOLS))[1]
    assert (found.shared, found.sides[0].chat, found.sides[1].chat.tools) == (2, as_sft, TOOLS)


@pytest.mark.parametrize(
    ("chosen", "rejected", "shared", "replies"),
    [
        ([HI, HELLO, MORE, BYE], [HI, HELLO, MORE, NO], 3, [[3], [3]]),
        ([HI, HELLO, MORE, BYE], [HI, NO, MORE, BYE], 1, [[1, 3], [1, 3]]),
        ([HI, HELLO], [HI, HELLO, MORE, NO], 1, [[1], [1, 3]]),
        ([HI, assistant("It is red")], [HI, assistant("It is raw")], 1, [[1], [1]]),
    ],
)
def test_an_implicit_prompt_ends_between_messages(chosen, rejected, shared, replies):
    def transcript(messages):
        speakers = {"user": "Human", "assistant": "Assistant"}
        return "".join(f"\n\n{speakers[one['role']]}: {one['content']}" for one in messages)

    for form in (list, transcript):
        [found] = read({"chosen": form(chosen), "rejected": form(rejected)})
        assert [side.chat.messages for side in found.sides] == [chosen, rejected]
        assert (found.shared, [side.chat.replies for side in found.sides]) == (shared, replies)


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (pair("Hi", "Hello", " "), "rejected is empty"),
        (pair("", "Hello", "No"), "prompt is empty"),
        (pair("Other", [HI, HELLO], [HI, NO]), "whole chat, and prompt is not in it"),
        (pair([HI, BYE], "Hello", "No"), "prompt ends with a reply"),
        ({"chosen": [HI, HELLO], "rejected": [MORE, NO]}, "share no prompt"),
        ({"chosen": [HI, HELLO], "rejected": "No"}, "a text that has no prompt"),
        ({"chosen": [HI, HELLO, MORE], "rejected": [HI, NO]}, "does not end with a reply"),
        (arena("gpt-4"), "does not say for certain"),
        (arena(1), "does not say for certain"),
        (scored(Hello=1, No=None), r"scores\[1\] is empty, not a number"),
        (scored(Hello=1, No=0) | {"scores": [1]}, "Score each reply"),
        (scored(**{f"r{n}": n for n in range(MAX_CANDIDATES + 1)}), "from 2 to 64 replies"),
        (pair("Hi", "Hello", "No", sample_weight=2), "may weight or mask the row"),
    ],
)
def test_a_row_that_cannot_be_read_in_full_is_bad(row, fault):
    with pytest.raises(BadRowError, match=fault):
        read(row)


def test_a_row_that_lost_its_prompt_is_not_scored_as_plain_text(tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [SHAPES[0], {"chosen": "a", "rejected": "b"}])
    with opened(file, "reward_model") as source:
        [problem] = source.problems.first
        assert (len(source.rows), problem.line, "has no prompt" in problem.message) == (1, 2, True)


def test_a_reply_may_write_a_dialogue():
    dialogue = "Human: Who?\n\nAssistant: Me."
    [found] = read(pair("Hi", dialogue, "No"))
    assert found.sides[0].chat.messages == [HI, assistant(dialogue)]


def test_a_scale_is_not_taken_for_a_replys_number():
    row = {"prompt": "Hi", "response1": "Hello", "response2": "No", "overall_preference": 1}
    assert read(row, numbers=lambda name: {1.0, 2.0}) == [GREETING]
    with pytest.raises(BadRowError, match="does not say for certain"):
        read(row, numbers=lambda name: {1.0, -2.0})


@pytest.mark.parametrize(
    ("winner", "label"), [("tie", 1), ("tie (bothbad)", REJECTED), ("Both good", CHOSEN)]
)
def test_a_tie_is_kept_for_a_reward_model_and_left_out_of_dpo(winner, label):
    assert (labels(arena(winner)), read(arena(winner))) == ([label, label], LeftOut.TIED)
    as_kto = read(arena(winner), "kto")
    assert as_kto == LeftOut.TIED if label == 1 else labels(arena(winner), "kto") == [label, label]


def test_a_reward_model_ranks_all_the_scored_replies():
    assert labels(scored(a=9, b=2, c=5, d=5, e=7)) == [CHOSEN, REJECTED, 1, 1, 2]
    assert labels(scored(a=3, b=3)) == [1, 1]


def test_a_staged_group_is_plain_text_whatever_it_looks_like():
    texts = [json.dumps([HI, HELLO]), "Human: a\n\nAssistant: b", " c ", "d"]
    row = reward_group("g", love=texts[0], like=texts[1:3], reject=texts[3])
    [found] = read(row, "reward_model")
    assert [side.chat.text for side in found.sides] == texts
    assert labels(row) == [CHOSEN, 1, 1, REJECTED]


def test_replies_that_differ_only_in_space_or_a_calls_id_are_equal():
    calls = [assistant("", tool_calls=[tool_call(id=id)]) for id in ("aaaaaaaaa", "bbbbbbbbb")]
    assert read(pair("Hi", "Hello", " Hello\n")) == read(openai_pair([HI], *calls)) == LeftOut.EQUAL


@pytest.mark.parametrize(
    ("true", "false"),
    [
        (True, False),
        ("TRUE", "false"),
        ("1", "0"),
        (1.0, -1),
        ("Yes", "no "),
        ("👍🏽", "👎"),
        ("thumbs_up", "Thumbs down"),
    ],
)
def test_labels_are_read_as_people_write_them(true, false):
    found = [labels(labelled("Hi", "Hello", label), "kto") for label in (true, false)]
    assert found == [[CHOSEN], [REJECTED]]


def test_a_grade_or_a_missing_label_is_no_label():
    with pytest.raises(BadRowError, match="may be a grade"):
        read(labelled("Hi", "Hello", 1), "kto", numbers=lambda name: {1.0, 4.0, 5.0})
    for label, fault in [("maybe", "is no label"), (None, "label is empty")]:
        with pytest.raises(BadRowError, match=fault):
            read(labelled("Hi", "Hello", label), "kto")


def test_kto_trains_only_the_last_reply_and_takes_a_pair_as_two_rows():
    [found] = read(chat(HI, HELLO, MORE, NO, kto_tag=False), "kto")
    assert found == Comparison([Side(Chat([HI, HELLO, MORE, NO], [3]), REJECTED)], 3)
    assert read(SHAPES[0], "kto") == [Comparison([side], 1) for side in GREETING.sides]
    assert labels({"prompt": "Hi", "completion": "No", "rejected": True}, "kto") == [REJECTED]


@pytest.mark.parametrize(
    ("row", "method", "advice"),
    [
        (pair("Hi", "Hello", "No"), "sft", "--method dpo"),
        (reward_group("g", love="a", reject="b"), "sft", "--method reward_model"),
        (reward_group("g", love="a", reject="b"), "dpo", "--method reward_model"),
        (chat(HI, HELLO), "dpo", "--method sft"),
        ({"prompt": "Hi", "completion": "Hello"}, "kto", "--method sft"),
        (labelled("Hi", "Hello", True), "dpo", "--method kto"),
        ({"prompt": "Hi", "completion": "No", "rejected": "true"}, "dpo", "--method kto"),
        (chat(HI, HELLO, kto_tag=False), "reward_model", "--method kto"),
    ],
)
def test_another_methods_file_is_refused_by_its_first_rows(row, method, advice, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [row] * 1_000)
    # Were it read to its end, this line would be one bad row among many.
    file.write_text(file.read_text() + "{broken\n")
    with pytest.raises(DataError, match=advice), opened(file, method):
        pass
