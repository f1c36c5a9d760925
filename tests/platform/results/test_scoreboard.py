"""Pairs the rows of evaluations, whatever their tokenizers."""

import math

import pytest

from millpond_platform.common.errors import InputError
from millpond_platform.results.scoreboard import Entry, scoreboard
from millpond_platform.results.scores import loss_change, share_change
from millpond_platform.results.scoring import ScoredRow, Scoring

LOSSES, LOWER, TOKENS = [4.0, 9.0, 2.0, 7.0], [3.0, 8.5, 2.5, 4.0], [2, 5, 1, 3]


def entry(graders=None, **columns):
    columns = {"line": range(4), "sha256": "abcd"} | columns
    rows = [dict(zip(columns, row, strict=False)) for row in zip(*columns.values(), strict=False)]
    own = {"planned_rows": 4, "graders_sha256": graders}
    rows = [ScoredRow(file="a.jsonl", **row) for row in rows]
    return Entry("a model", Scoring(subject="a model", method="sft", rows=rows, **own))


def test_differences_are_those_that_a_run_reports():
    passes = [True, False, False, False], [True, True, True, False]
    entries = [
        entry(loss=losses, tokens=TOKENS, passed=[{"exact": one} for one in passed])
        for losses, passed in zip((LOSSES, LOWER), passes, strict=True)
    ]
    figures = scoreboard(entries).subjects[1].figures
    assert dict(figures["loss"].difference) == pytest.approx(
        dict(loss_change(LOSSES, LOWER, TOKENS))
    )
    assert figures["exact"].difference == share_change(*passes)


def test_other_tokens_are_compared_by_the_byte_alone():
    first = entry(loss=LOSSES, tokens=TOKENS, text_bytes=[10] * 4)
    board = scoreboard([first, entry(loss=LOSSES, tokens=[9] * 4, text_bytes=[10] * 4)])
    figures = board.subjects[1].figures
    assert figures["loss"].difference is None
    assert "cannot be compared" in board.notes[0]
    assert figures["bitsPerByte"].value.value == pytest.approx(22 / 40 / math.log(2))
    assert dict(figures["bitsPerByte"].difference) == {"value": 0, "low": 0, "high": 0}


def test_rows_are_paired_by_their_place_when_one_lacks_some():
    first = entry(reward=[1, 2, None, 8], grader_error=[None, None, "KeyError", None])
    board = scoreboard([first, entry(line=[1, 2, 3], sha256="bcd", reward=[2.5, 100, 8.5])])
    before, after = (one.figures["reward"] for one in board.subjects)
    assert (board.rows, after.rows, before.value.value) == (3, 2, 5)
    assert dict(after.difference) == {"value": 0.5, "low": 0.5, "high": 0.5}
    assert "failed on 1 row" in " ".join(board.notes)


@pytest.mark.parametrize("other", [{"sha256": "abcx"}, {"line": [7]}, {"graders": "other"}])
def test_other_data_or_graders_are_refused(other):
    with pytest.raises(InputError, match="cannot be paired"):
        scoreboard([entry("own"), entry(**other)])
