"""Data from the Hub, from buckets and from memory, as far as files on this machine."""

import datetime
import io
import json
from contextlib import ExitStack

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from huggingface_hub import constants

from millpond import InputError, ServiceError, Source
from millpond.sources import fetching
from millpond.sources.arguments import parsed
from millpond.sources.locate import Sides, locate
from millpond_platform.common.data_parts import find_parts
from millpond_platform.common.progress import Observer
from support.dataset_hub import DatasetHub
from support.hub import point_at, running_hub
from support.rows import write_jsonl

CARD = b"""---
license: mit
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files:
  - {split: train_sft, path: socratic/a.jsonl}
  - {split: test_sft, path: socratic/b.jsonl}
---
"""
SUMS = "hf://datasets/acme/sums"


def pairs(word, count):
    return [{"prompt": f"{word} {n}?", "completion": f"It is {n}."} for n in range(count)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    pd.DataFrame(rows).to_parquet(content := io.BytesIO())
    return content.getvalue()


FILES = {
    "README.md": CARD,
    "main/train-00000-of-00002.parquet": parquet(pairs("one", 12)),
    "main/train-00001-of-00002.parquet": parquet(pairs("two", 8)),
    "main/test-00000-of-00001.parquet": parquet(pairs("test", 5)),
    "socratic/a.jsonl": jsonl(pairs("why", 4)),
    "socratic/b.jsonl": jsonl(pairs("how", 3)),
}
TRAIN, TEST = list(FILES)[1:3], list(FILES)[3:4]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub("hf_right", DatasetHub) as hub:
        point_at(monkeypatch, hub.url, "hf_right", tmp_path / "hub")
        hub.commit = hub.push("acme/sums", FILES)
        yield hub


@pytest.fixture
def located():
    with ExitStack() as stack:

        def call(*train, held_out=()):
            sides = ([parsed(Source(one)) for one in side] for side in (train, held_out))
            return locate(Sides(*sides), Observer(), stack)

        yield call


def only(data, side="train"):
    """The one source's name, and its files as messages call them."""
    [part] = getattr(find_parts(data, print), side)
    return part.source.name, [data.names.get(file, file.name) for file in part.files]


@pytest.mark.parametrize(
    ("asked", "side", "pinned", "files"),
    [
        ("#config=main", "train", "#config=main,split=train", TRAIN),
        ("@main#config=main", "held_out", "#config=main,split=test", TEST),
        ("#split=test_sft,config=socratic", "train", "#config=socratic,split=test_sft", None),
        ("/main", "train", "/main#split=train", TRAIN),
        ("/socratic/b.jsonl#split=train", "train", "/socratic/b.jsonl", None),
        ("/main/train-*", "train", "/main/train-*", TRAIN),
    ],
)
def test_only_the_chosen_split_is_fetched_and_pinned(hub, located, asked, side, pinned, files):
    files = files or ["socratic/b.jsonl"]

    def found(url):
        return only(located(url) if side == "train" else located(held_out=[url]), side)

    name, names = found(SUMS + asked)
    assert (name, names) == (f"{SUMS}@{hub.commit}{pinned}", [f"{SUMS}/{one}" for one in files])
    assert sorted(hub.sent) == ["README.md", *files]
    hub.push("acme/sums", {"train.jsonl": jsonl(pairs("new", 3))})
    assert found(name) == (name, names)


def test_a_dataset_without_a_card_is_split_by_name_and_then_works_offline(
    hub, located, monkeypatch
):
    rows = jsonl(pairs("a", 3))
    commit = hub.push("acme/sums", {"data/train-[1].jsonl": rows, "data/dev.jsonl": rows + rows})
    online = located(SUMS)
    assert only(online) == (f"{SUMS}@{commit}#split=train", [f"{SUMS}/data/train-[1].jsonl"])
    assert online.train[0].read_bytes() == rows
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.is_down = True
    assert located(SUMS) == online == located(f"{SUMS}@{commit}")
    for missing in (f"{SUMS}#split=validation", "hf://datasets/acme/other"):
        with pytest.raises(InputError, match=r"not in the cache.*HF_HUB_OFFLINE"):
            located(missing)


@pytest.mark.parametrize(
    ("url", "files", "words"),
    [
        (SUMS, None, "several configs. Add #config=NAME, with one of: main, socratic"),
        (f"{SUMS}#config=mian", None, "no config 'mian'"),
        (f"{SUMS}#config=socratic", None, "#split=NAME, with one of: train_sft, test_sft"),
        (f"{SUMS}#config=main,split=train[:10%]", None, "It has: train, test. To use a part"),
        (f"{SUMS}@v9", None, "has no revision 'v9'"),
        (f"{SUMS}/nothing", None, "has no such files"),
        (f"{SUMS}/socratic/a.jsonl#split=test", None, "names files, which have no split"),
        ("hf://datasets/acme/none", None, "is not on the Hub"),
        ("hf://acme/sums", None, "Write hf://datasets/ORG/NAME"),
        (SUMS, {"test.jsonl": b"{}"}, "no usual split to train on"),
        (SUMS, {"sums.py": b"raise SystemExit"}, "script is never run"),
        (SUMS, {"README.md": b"---\nconfigs: 3\n---\n", "a.csv": b"a"}, "cannot be told"),
        (SUMS, {"README.md": CARD.replace(b"main/", b"../"), "a.csv": b"a"}, "files outside it"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_refused_before_its_data_is_fetched(
    hub, located, url, files, words
):
    if files:
        hub.push("acme/sums", files)
    with pytest.raises(InputError, match=words):
        located(url)
    assert set(hub.sent) <= {"README.md"}


def test_a_gated_dataset_takes_the_users_token_and_an_outage_is_no_refusal(
    hub, located, monkeypatch
):
    hub.gated.add("acme/sums")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(InputError, match="is gated"):
        located(f"{SUMS}/main")
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    assert len(located(f"{SUMS}/main").train) == 2
    hub.is_down = True
    with pytest.raises(ServiceError, match="Try again later"):
        located("hf://datasets/acme/other")


def test_a_missing_library_is_named_with_its_extra(located, monkeypatch):
    monkeypatch.setattr(fetching, "find_spec", lambda name: None)
    for url, extra in {SUMS: "hub", "s3://data/a.csv": "buckets"}.items():
        with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
            located(url)


def test_a_job_gets_the_same_rows_as_a_local_run_and_records_where_they_came_from(
    hub, command, check, pond, tmp_path
):
    own = write_jsonl(tmp_path / "own.jsonl", [{"q": f"{n}?", "a": "Yes."} for n in range(4)])
    data = [f"{SUMS}#config=main,rows=10", f"{own}#weight=2.5,prompt=q,completion=a"]
    data += ["--eval", f"{SUMS}#config=main,rows=3"]
    here = check(*data)["sources"]
    pinned = f"{SUMS}@{hub.commit}#config=main,split="
    assert [(one["name"], one["rowsRead"], one["rows"], one["trainedRows"]) for one in here] == [
        (f"{pinned}train", 20, 10, 10),
        ("own.jsonl", 4, 4, 10),
        (f"{pinned}test", 5, 3, 0),
    ]
    fetched = list(hub.sent)
    _, estimate = command("estimate", *data, "--model", "tiny")
    assert (estimate["sources"], estimate["configuration"]["trainingRows"]) == (here, 20)
    _, job = command("submit", *data, "--model", "tiny", "--max-usd", 1)
    assert (pond.ann.client.describe(job["id"]).name, job["sources"]) == ("acme/sums", here)
    assert hub.sent == fetched


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("weight=0", "weight should be a number above 0"),
        ("weight=nan", "weight should be"),
        ("weight=1e9", "up to 100"),
        ("rows=1.5", "rows should be a whole number"),
        ("rows=ten", "rows should be a whole number"),
        ("wieght=2", "'wieght=2' is not an option"),
        ("weight", "'weight' is not an option"),
        ("rows=1,rows=2", "rows is given twice"),
        ("split=test", "has no splits"),
        ("config=main", "has no config"),
    ],
)
def test_a_bad_option_is_refused(located, sums, options, words):
    with pytest.raises(InputError, match=words):
        located(f"{sums}#{options}")


def test_other_mistakes_in_naming_a_source(located, sums):
    for source, words in {
        "s3://key:se/cret@data/a.csv": "^A data URL holds a password[^@]*$",
        "ftp://127.0.0.1/a.csv?token=secret": "cannot fetch ftp://127.0.0.1/a.csv. It reads",
        "openai/gsm8k": "write hf://datasets/openai/gsm8k",
        "notes#1.csv": "^notes#1.csv does not exist",
    }.items():
        with pytest.raises(InputError, match=words):
            located(source)
    with pytest.raises(InputError, match="each of its rows counts once"):
        located(sums, held_out=[f"{sums}#weight=2"])
    with pytest.raises(InputError, match="named twice"):
        located(sums, f"{sums}#rows=2")


def test_a_file_that_has_the_whole_name_wins_and_a_folder_has_splits(located, tmp_path):
    for name in ("train.jsonl", "train.jsonl#rows=1", "dev.jsonl"):
        write_jsonl(tmp_path / name, pairs("a", 2))
    [part] = find_parts(located(f"{tmp_path}/train.jsonl#rows=1"), print).train
    assert (part.files, part.source.rows) == ([tmp_path / "train.jsonl#rows=1"], None)
    assert only(located(f"{tmp_path}#split=validation"))[1] == ["dev.jsonl"]
    with pytest.raises(InputError, match="it has: train, validation"):
        located(f"{tmp_path}#split=test")
    train, held_out, _ = find_parts(located(f"{tmp_path}#weight=3,rows=1,completion=a"), print)
    assert [one.source.wire() for one in (*train, *held_out)] == [
        {"name": tmp_path.name, "weight": 3, "rows": 1, "completionColumn": "a"},
        {"name": tmp_path.name, "completionColumn": "a"},
    ]


CHATS = [
    {
        "id": 7,
        "messages": [{"role": "user", "content": "Hé?"}, {"role": "assistant", "content": "A"}],
    },
    {
        "messages": [
            {"role": "user", "content": "2?"},
            {"role": "assistant", "content": "B", "weight": 1},
        ]
    },
]


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        lambda rows: pa.Table.from_pylist(rows).to_pandas(),  # whose cells are numpy arrays
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        pa.Table.from_pylist,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).with_format("pandas"),
    ],
)
def test_a_table_gives_its_rows_without_what_its_schema_added(located, convert):
    [file] = located(convert(CHATS)).train
    assert file.read_bytes() == jsonl([CHATS[0], {"id": None, **CHATS[1]}])


def test_cells_are_written_as_a_file_would_have_them(located):
    cells = {"a": np.float32([0.1]), "b": pd.to_datetime(["2024-02-01"]), "c": [pd.NaT]}
    cells |= {"d": [np.int64(3)], "e": [datetime.datetime(2024, 2, 1, 9, 30)], "f": [True]}
    expected = {"a": 0.1, "b": "2024-02-01", "c": None, "d": 3, "e": "2024-02-01 09:30:00"}
    frame = pd.DataFrame(cells)
    for data in (frame, datasets.Dataset.from_pandas(frame)):
        assert located(data).train[0].read_bytes() == jsonl([expected | {"f": True}])


def test_values_that_are_no_rows_are_refused(located):
    rows = datasets.Dataset.from_list(CHATS)
    for data, words in [
        (datasets.DatasetDict(train=rows, test=rows), r'splits train, test\..*data\["train"\]'),
        (rows.to_iterable_dataset(), "may never end"),
        ({"prompt": ["a"], "completion": ["b"]}, "a dict for each row"),
        ([{"a": "b"}, {"a": b"PNG"}], "row 2: it holds a value of type bytes"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns are named 'a'"),
        (["a.csv", "b.csv"], "each path a Source of its own"),
        (pd.DataFrame(), "is empty"),
    ]:
        with pytest.raises(InputError, match=words):
            located(data)
