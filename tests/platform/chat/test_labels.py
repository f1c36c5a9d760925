import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from millpond_platform.chat.messages import Chat
from millpond_platform.common.data_files import Columns
from millpond_platform.common.errors import BadRowError
from millpond_platform.common.progress import Observer
from millpond_platform.data.readers.files import ReadOptions
from millpond_platform.data.shapes import RowReader, UnknownShapeError
from millpond_platform.data.source import open_source
from support.rows import assistant, chat, user, write_jsonl
from support.sources import one_source

HI, HELLO, NO = user("Hi"), assistant("Hello"), assistant("No")
PAIR = {"prompt": "Hi", "completion": "Hello"}


def read(row, prompts=(), completion=None):
    return RowReader(Columns(prompts, completion)).read(row)[1]


@pytest.mark.parametrize(
    ("column", "bad", "good"),
    [
        ("label", False, True),
        ("Label", "FALSE", "billing"),
        ("label", 0, 1),
        ("label", "undesirable", "negative"),
        ("kto_tag", False, True),
        ("is_correct", "no", "yes"),
        ("desirable", 0.0, 1.0),
        ("rejected", True, False),
        ("user_feedback", "negative", "positive"),
        ("rating", "thumbs_down", 2),
        ("score", -1, 0.2),
        ("reward", 0.0, 0.5),
        ("weight", 0, 2.5),
        ("sample_weight", 0.5, 1),
        ("train", False, "IC 512"),
        ("exclude", "true", "false"),
        ("loss_mask", "[0, 1, 0]", [1, 1]),
        ("mask", "Assistant", "User"),
        ("train_on_turns", [1], None),
    ],
)
def test_no_ignored_column_reverses_a_row(column, bad, good):
    for row in (PAIR, chat(HI, HELLO)):
        assert read(row | {column: good}) == Chat([HI, HELLO], [1])
        with pytest.raises(BadRowError, match="remove the column") as raised:
            read(row | {column: bad})
        assert raised.value.field == column


def test_a_label_inside_the_metadata_counts():
    with pytest.raises(BadRowError) as raised:
        read(PAIR | {"metadata": {"label": 0, "is_correct": False}})
    assert raised.value.field == "metadata.is_correct"


def test_harmless_columns_pass():
    about = {"masked_text": "a", "attention_mask": [1, 0], "loss": 0.3, "is_synthetic": False}
    assert read(PAIR | about | {"rejected_reason": "-", "toxicity_score": 0}).replies == [1]
    assert read({"text": "Hi", "label": 0, "label_text": "sad"}, ("text",), "label_text").replies
    assert read({"text": "Dull.", "label": 0}, (), "text").text == "Dull."


@pytest.mark.parametrize(
    ("column", "numbers", "bad_lines"),
    [
        ("label", [0, 1, 0], [1, 3]),
        ("label", [0, 1, 2], []),
        ("label", [-1, 0, 1], []),
        ("score", [0, 1, 1], [1]),
        ("score", [0, 1, 0.5], []),
    ],
)
def test_a_zero_is_a_no_only_in_a_column_of_two_values(tmp_path, column, numbers, bad_lines):
    file = write_jsonl(tmp_path / "a.jsonl", [PAIR | {column: number} for number in numbers])
    with open_source(
        one_source(file),
        ReadOptions(Columns(), None, 1 << 20),
        seed=0,
        split="train",
        observer=Observer(),
    ) as source:
        assert [problem.place.line for problem in source.problems.first] == bad_lines


@pytest.mark.parametrize("column", ["label", "score"])
def test_looking_ahead_for_labels_takes_no_rows_from_a_pipe(tmp_path, column):
    file = write_jsonl(tmp_path / "a.jsonl", [PAIR | {column: n % 2} for n in range(5_000)])
    with subprocess.Popen(["cat", file], stdout=subprocess.PIPE) as cat:
        pipe = Path(f"/dev/fd/{cat.stdout.fileno()}")
        options = ReadOptions(Columns(), None, 1 << 20)
        with open_source(
            one_source(pipe), options, seed=0, split="train", observer=Observer()
        ) as source:
            assert (len(source.rows), source.problems.count) == (2_500, 2_500)


def gpt(text):
    return {"from": "gpt", "value": text}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Yes"},
        {"prompt": [HI], "chosen": [HELLO], "rejected": [NO]},
        {"chosen": [HI, HELLO], "rejected": [HI, NO]},
        {"chosen_messages": [HI, HELLO], "rejected_messages": [HI, NO]},
        chat(HI, HELLO, prompt="Hi", chosen=[HI, HELLO], rejected=[HI, NO], score_rejected=0),
        chat(HI, HELLO, rejected_response="No"),
        {"input": chat(HI), "preferred_output": [HELLO], "non_preferred_output": [NO]},
        {"conversations": [HI], "chosen": gpt("Hello"), "rejected": gpt("No")},
        {"instruction": "Hi", "input": "", "output": "Go", "chosen": "Hello", "rejected": "Go"},
        {"instruction": "Hi", "output": "1", "chosen": "Hello", "rejected": "1"},
        {"system": "", "question": "Hi", "chosen": "Hello", "rejected": "Wrong"},
    ],
)
@pytest.mark.parametrize("cell", [lambda value: value, json.dumps, repr])
def test_pairs_are_named_and_the_advised_flags_train_the_better_reply(row, cell):
    row = {key: value if isinstance(value, str) else cell(value) for key, value in row.items()}
    with pytest.raises(UnknownShapeError, match="preference pairs") as raised:
        read(row)
    *prompts, completion = shlex.split(re.search(r"give (.*)\.$", raised.value.reason)[1])[1::2]
    assert read(row, tuple(prompts), completion) == Chat([HI, HELLO], [1])


@pytest.mark.parametrize(
    "row",
    [
        {
            "chosen": "\n\nHuman: Hi\n\nAssistant: Hello",
            "rejected": "\n\nHuman: Hi\n\nAssistant: No",
        },
        {"prompt": "Hi", "response_a": "Hello", "response_b": "No", "winner": "model_a"},
        {"question": "Hi", "response_j": "Hello", "response_k": "No"},
        {"instruction": "Hi", "completions": [{"response": "a", "overall_score": 1}] * 2},
        {"prompt": "Hi", "responses": ["Hello", "No"], "scores": [1, 0]},
        chat(HI, {"role": "assistant", "candidates": [{"preferenceLabel": "preferred"}]}),
    ],
)
def test_other_pairs_are_named(row):
    with pytest.raises(BadRowError, match=r"preference pair.*save each"):
        read(row)


@pytest.mark.parametrize("cell", [list, json.dumps])
def test_a_prompt_that_the_chosen_chat_repeats_is_used_once(cell):
    row = {"prompt": "Hi", "chosen": cell([HI, HELLO]), "rejected": cell([HI, NO])}
    assert read(row, ("prompt",), "chosen") == Chat([HI, HELLO], [1])


def test_the_advised_flags_keep_a_passage():
    with pytest.raises(UnknownShapeError, match="column 'context' --prompt-column 'question' --c"):
        read({"question": "Hi", "context": "A", "chosen": "Hello", "rejected": "No"})
