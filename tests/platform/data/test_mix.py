"""Weights and row limits, from the sources to the plan's tokens."""

from collections import Counter
from contextlib import ExitStack

import pytest

from millpond.sources.arguments import Source, parsed
from millpond.sources.locate import Sides, locate
from millpond_platform.common.errors import DataError
from millpond_platform.data import source as reading
from millpond_platform.planning import prepare
from millpond_platform.runs.history import History
from millpond_platform.runs.model_card import gguf_card
from millpond_platform.spec.recipe_input import build_recipe
from millpond_platform.system.settings import Settings
from support.rows import assistant, chat, user, write_jsonl
from support.sources import Notes


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = [{"id": n, "prompt": f"Pair {n}?", "completion": "No. " * (n + 1)} for n in range(40)]
    chats = [chat(user(f"Chat {n}?"), assistant("Yes.")) for n in range(60)]
    ranked = [{"prompt": f"Rank {n}?", "chosen": "Up.", "rejected": "Down."} for n in range(20)]
    for name, rows in {"pairs": pairs, "chats": chats, "a": ranked[:10], "b": ranked[10:]}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", rows)


@pytest.fixture
def planned(tiny_model, files):
    def call(*train, held_out=(), **flags):
        call.notes = (notes := Notes()).texts
        recipe = build_recipe(None, {"model": str(tiny_model), **flags}, print, is_check=True)
        sides = Sides(*([parsed(Source(one)) for one in side] for side in (train, held_out)))
        with ExitStack() as stack:
            call.checked = prepare.check(recipe, locate(sides, notes, stack), Settings(), notes)
        return prepare.make_plan(call.checked, observer=notes)

    return call


def texts(planned, tokens):
    """How many times each row is there, by its text."""
    decode = planned.checked.tokenizer.tokenizer.decode
    return Counter(decode(tokens.examples_of([row])[0].tokens) for row in range(tokens.rows))


def of(word, counts):
    return {text: count for text, count in counts.items() if word in text}


def test_rows_are_repeated_after_the_split_and_counted_exactly(planned):
    plain = planned("pairs.jsonl", "chats.jsonl")
    once = texts(planned, plain.train)
    mixed = planned("pairs.jsonl#weight=2.5", "chats.jsonl#weight=0.25")
    seen, plan = texts(planned, mixed.train), mixed.plan

    assert plan.held_out == plain.plan.held_out
    assert seen.keys().isdisjoint(texts(planned, mixed.held_out))
    pairs, chats = of("Pair", seen), of("Chat", seen)
    assert pairs.keys() == of("Pair", once).keys()
    assert (set(pairs.values()), set(chats.values())) == ({2, 3}, {1})
    assert sum(pairs.values()) == pytest.approx(2.5 * len(pairs), abs=0.5)
    assert len(chats) == pytest.approx(len(of("Chat", once)) / 4, abs=0.5)

    assert [one.trained_rows for one in plan.sources] == [sum(pairs.values()), len(chats)]
    assert sum(one.held_out_rows for one in plan.sources) == plan.held_out.rows == 5
    assert sum(one.tokens for one in plan.sources) == plan.train.tokens
    assert sum(one.trained_tokens for one in plan.sources) == plan.train.trained_tokens
    assert not [note for note in planned.notes if "duplicate" in note]
    assert planned("pairs.jsonl#weight=2.5", "chats.jsonl#weight=0.25").plan == plan


def test_the_counts_are_shown_and_recorded(planned):
    plan = planned(
        "chats.jsonl#rows=10,weight=3", "pairs.jsonl", held_out=["pairs.jsonl#rows=4"]
    ).plan
    first, second = (one.trained_tokens for one in plan.sources[:2])
    chats = f"10 rows from the 60 read; at weight 3, an epoch has 30 rows and {first:,} trained"
    assert [note for note in planned.notes if ".jsonl: " in note] == [
        f"chats.jsonl: {chats} tokens ({first / (first + second):.1%} of all).",
        f"pairs.jsonl: 36 rows from the 40 read; an epoch has 36 rows and {second:,} trained "
        f"tokens ({second / (first + second):.1%} of all).",
        "pairs.jsonl: 4 rows from the 40 read, held out.",
    ]
    assert f"| Source 1 | `chats.jsonl`: {chats} tokens |" in gguf_card(plan, None, [])
    named = (plan.sources[0].model_copy(update={"name": "hf://datasets/a/b@c#split=train"}),)
    assert 'datasets: ["a/b"]' in gguf_card(plan.model_copy(update={"sources": named}), None, [])
    result = History([]).result(plan, planned.checked.recipe.millpond, None)
    assert result.sources == plan.sources


def test_sources_without_weights_give_the_plan_of_one_file(planned, tmp_path):
    parts = [tmp_path / "pairs.jsonl", tmp_path / "chats.jsonl"]
    (tmp_path / "all.jsonl").write_bytes(b"".join(part.read_bytes() for part in parts))
    whole = planned("all.jsonl").plan
    assert "sources" not in whole.model_dump()
    assert planned(*parts).plan.sha256 == whole.sha256
    assert planned("pairs.jsonl#weight=1", "chats.jsonl#rows=60").plan.sha256 == whole.sha256
    assert planned("pairs.jsonl#weight=2", "chats.jsonl").plan.sha256 != whole.sha256


def test_a_row_limit_takes_the_same_rows_in_any_mix(planned):
    def chats(*sources, **flags):
        planned(*sources, **flags)
        return of("Chat", texts(planned, planned.checked.train.tokens))

    alone = chats("chats.jsonl", max_examples=7)
    assert len(alone) == 7
    assert chats("pairs.jsonl#rows=3", "chats.jsonl#rows=7") == alone


@pytest.mark.parametrize(
    ("flags", "examples"),
    [
        ({"method": "dpo"}, 2),
        ({"method": "reward_model"}, 2),
        ({"method": "kto"}, 2),
        ({"method": "grpo"}, 1),
    ],
)
def test_every_method_takes_weights(planned, flags, examples):
    once = planned("a.jsonl", "b.jsonl", **flags).plan
    made = planned("a.jsonl#weight=3", "b.jsonl", **flags)
    first, second = (one.trained_rows for one in once.sources)
    assert [one.trained_rows for one in made.plan.sources] == [3 * first, second]
    assert made.train.rows == 3 * first + second == made.plan.train.examples / examples
    assert made.plan.held_out == once.held_out
    assert len(made.train.tasks) == made.train.rows * (flags["method"] == "grpo")
    assert len(made.train.labels) == made.plan.train.examples * (flags["method"] != "grpo")


def test_kto_balances_the_weighted_rows(planned, tmp_path):
    for label in (True, False):
        rows = [{"prompt": f"{label} {n}?", "completion": "A.", "label": label} for n in range(4)]
        write_jsonl(tmp_path / f"{label}.jsonl", rows)
    planned("True.jsonl", "False.jsonl#weight=5", held_out=["a.jsonl"], method="kto")
    assert any("4 true rows and 20 false rows. To weigh" in note for note in planned.notes)


def test_a_source_with_other_columns_is_named_and_can_name_them(planned, tmp_path):
    write_jsonl(tmp_path / "own.jsonl", [{"p": "A text.", "q": f"{n}?", "a": "B."} for n in (1, 2)])
    planned("chats.jsonl", "own.jsonl", skip_bad_rows=True)
    assert any(note.startswith("No row of own.jsonl is used") for note in planned.notes)
    planned("chats.jsonl", "own.jsonl#prompt=p,prompt=q,completion=a")
    assert len(of("A text.\n\n", texts(planned, planned.checked.train.tokens))) == 2
    with pytest.raises(DataError, match=r"own\.jsonl: prompt= needs completion="):
        planned("chats.jsonl", "own.jsonl#prompt=q")


def test_the_limit_on_rows_counts_what_is_left_and_what_is_repeated(planned, monkeypatch):
    for module in (reading, prepare):
        monkeypatch.setattr(module, "MAX_EXAMPLES", 50)
    assert planned("pairs.jsonl", "chats.jsonl#rows=10").plan.train.rows == 48
    with pytest.raises(DataError, match="has more than 50 rows"):
        planned("pairs.jsonl", "chats.jsonl#rows=11")
    with pytest.raises(DataError, match="give 76 rows in an epoch"):
        planned("pairs.jsonl#weight=2")
