"""Puts evaluations side by side, and pairs each with the first, row by row."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

from millpond_platform.common.display import Readable, Rows
from millpond_platform.common.documents import Document
from millpond_platform.common.errors import InputError
from millpond_platform.common.text import counted
from millpond_platform.results.comparison import ComparedRun
from millpond_platform.results.result import REWARD_PART, Failure
from millpond_platform.results.scores import (
    METRIC_NAMES,
    METRICS,
    Interval,
    Metric,
    RewardScore,
    loss_change,
    nats,
    percent,
    points,
    reward,
    reward_change,
    share,
    share_change,
)
from millpond_platform.results.scoring import ScoredRow, Scoring
from millpond_platform.spec.job import JOB_ID

_Key = tuple[str, int, int]  # a file, a line, and how many rows of that line come before
_Rows = dict[_Key, ScoredRow]
_Ratio = tuple[float, float]  # a row's part of a figure's numerator, and of its denominator
_Kind = Literal["ratio", "share", "mean"]

HEADER = ["Figure", "Subject", "Value (95%)", "Against the first (95%)"]
_OTHER_TOKENS = (
    "The subjects split the text into different tokens, so their losses per token cannot be "
    "compared. Bits per byte can."
)


def _loss(one: Interval) -> str:
    return f"{one.value:.4f} ({one.low:.4f} to {one.high:.4f})"


class Figure(Document):
    title: str
    kind: _Kind
    rows: int
    value: Interval
    difference: Interval | None = None  # this subject's value less the first's, on the same rows

    def cells(self) -> list[str]:
        of_value, of_change = {
            "ratio": (_loss, nats),
            "share": (percent, points),
            "mean": (reward, reward_change),
        }[self.kind]
        return [of_value(self.value), of_change(self.difference) if self.difference else ""]


class Subject(Document):
    name: str
    job_id: str | None = None
    error: Failure | None = None
    figures: dict[str, Figure]
    rows: tuple[ScoredRow, ...] = ()


class Scoreboard(Readable, Document):
    format: Literal["millpond.scores.v1"] = "millpond.scores.v1"
    rows: int  # that every subject has, and that the figures are of
    notes: tuple[str, ...]
    subjects: tuple[Subject, ...]

    def table(self) -> list[list[str]]:
        """Returns the rows that go under `HEADER`: each figure, for each subject that has it."""
        lines = []
        for key in dict.fromkeys(key for subject in self.subjects for key in subject.figures):
            found = [(one.name, one.figures[key]) for one in self.subjects if key in one.figures]
            for place, (name, figure) in enumerate(found):
                title = "" if place else f"{figure.title}, of {figure.rows:,}"
                lines.append([title, name, *figure.cells()])
        return lines

    def _facts(self) -> dict[str, object]:
        return {"Rows": f"{self.rows:,}", "Notes": " ".join(self.notes) or None}

    def _rows(self) -> Rows:
        return [HEADER, *self.table()]


class Entry(NamedTuple):
    """A subject's evaluation. One that never ran has no scoring."""

    name: str
    scoring: Scoring | None
    error: Failure | None = None
    job_id: str | None = None


class _Measure(NamedTuple):
    key: str
    title: str
    kind: _Kind
    of: Callable[[ScoredRow], float | None]
    per: Callable[[ScoredRow], float | None] = lambda _: 1

    def parts(self, rows: _Rows) -> dict[_Key, _Ratio]:
        found = ((key, self.of(row), self.per(row)) for key, row in rows.items())
        return {key: (float(top), size) for key, top, size in found if top is not None and size}


def entries_of(runs: Sequence[ComparedRun], by: str | None = None) -> list[Entry]:
    """Returns the evaluations that `compare` was given, or none if it was given runs to rank."""
    scorings = [run.result.scoring for run in runs if run.result]
    if not any(scorings):
        return []
    if by or not all(scorings):
        raise InputError(
            "Evaluations are paired with the first, and not ranked. Name only evaluations, and no "
            "metric to rank by."
        )
    return [*map(_entry_of, runs)]


def _entry_of(run: ComparedRun) -> Entry:
    job_id = run.name if JOB_ID.fullmatch(run.name) else None
    if run.result and (found := run.result.scoring):
        return Entry(found.subject, found, run.result.error, job_id)
    missing = Failure(code="no_result", message=f"It has no result, and its state is {run.state}.")
    return Entry(run.name, None, missing, job_id)


def scoreboard(entries: Sequence[Entry]) -> Scoreboard:
    """Works out every figure on the rows that all the subjects have."""
    keyed = [_by_key(one.scoring.rows if one.scoring else ()) for one in entries]
    shared = _in_all(keyed)
    _require_comparable(entries, keyed, shared)
    tables = [{key: rows[key] for key in shared} if rows else {} for rows in keyed]
    figures: list[dict[str, Figure]] = [{} for _ in entries]
    notes = [*_notes(entries, len(shared))]
    for measure in _measures([row for rows in tables for row in rows.values()]):
        parts = [measure.parts(rows) for rows in tables]
        keys = _in_all(parts)
        first, *_ = columns = [[one[key] for key in keys if one] for one in parts]
        for own, column in zip(figures, columns, strict=True):
            is_paired = bool(first) and column is not first and measure.key != "score"
            if is_paired and column and measure.key == "loss" and _sizes(column) != _sizes(first):
                is_paired = False
                notes.append(_OTHER_TOKENS)
            if column:
                own[measure.key] = _figure(measure, column, first if is_paired else None)
    for own, rows in zip(figures[1:], tables[1:], strict=True):
        if credits := _credits_over(tables[0], rows):
            title = "Accuracy, with the first as reference"
            own["referenceAccuracy"] = Figure(
                title=title, kind="share", rows=len(credits), value=share(credits)
            )
    subjects = (
        Subject(
            name=one.name, job_id=one.job_id, error=one.error, figures=own, rows=[*rows.values()]
        )
        for one, own, rows in zip(entries, figures, keyed, strict=True)
    )
    return Scoreboard(rows=len(shared), notes=[*dict.fromkeys(notes)], subjects=[*subjects])


def _by_key(rows: Sequence[ScoredRow]) -> _Rows:
    seen: Counter[tuple[str, int]] = Counter()
    keyed = {}
    for row in rows:
        keyed[row.file, row.line, seen[row.file, row.line]] = row
        seen[row.file, row.line] += 1
    return keyed


def _in_all(tables: Sequence[dict[_Key, _Ratio] | _Rows]) -> list[_Key]:
    """Returns the keys that every table has, unless it is empty."""
    filled = [*filter(None, tables)]
    return [key for key in (filled[0] if filled else ()) if all(key in one for one in filled)]


def _require_comparable(entries: Sequence[Entry], keyed: list[_Rows], shared: list[_Key]) -> None:
    ran = [(one.scoring, rows) for one, rows in zip(entries, keyed, strict=True) if one.scoring]
    # Each method has its own form of a row, and so its own hash.
    contents = {(one.method, *(rows[key].sha256 for key in shared)) for one, rows in ran if rows}
    if (contents and not shared) or len(contents) > len({method for method, *_ in contents}):
        raise InputError(
            "These were scored on different rows, so they cannot be paired. Give them all to one "
            "`millpond eval`."
        )
    if len({one.graders_sha256 for one, _ in ran} - {None}) > 1:
        raise InputError(
            "These were scored by different graders or answer patterns, so they cannot be paired. "
            "Give them all to one `millpond eval`."
        )


def _notes(entries: Sequence[Entry], shared: int) -> Iterator[str]:
    for name, scoring, error, _ in entries:
        rows = scoring.rows if scoring else ()
        if error:
            of_all = f" of {scoring.planned_rows:,}" if scoring else ""
            yield f"{name} was scored on {len(rows):,}{of_all} rows. {error.message}"
        if len(rows) > shared:
            yield f"The figures are of the {counted(shared, 'row')} that every subject has."
        if 0 < (replied := sum(row.generated is not None for row in rows)) < len(rows):
            yield f"Replies were generated to only {replied:,} of the {len(rows):,} rows."
        if failures := [row.grader_error for row in rows if row.grader_error]:
            count = counted(len(failures), "row")
            yield f"A grader failed on {count} of {name}. The first error: {failures[0]:.300}"


def _measures(rows: Sequence[ScoredRow]) -> Iterator[_Measure]:
    def passed(metric: Metric, row: ScoredRow) -> bool | None:
        return row.passed.get(metric)

    def part(name: str, row: ScoredRow) -> float | None:
        return row.reward_parts.get(name)

    def bits(row: ScoredRow) -> float | None:
        return None if row.loss is None else row.loss / math.log(2)

    def lone_score(row: ScoredRow) -> float | None:
        return row.replies[0].score if len(row.replies) == 1 else None

    yield _Measure("reward", "Reward", "mean", lambda row: row.reward)
    if len(graders := dict.fromkeys(name for row in rows for name in row.reward_parts)) > 1:
        for name in graders:
            yield _Measure(REWARD_PART + name, f"Reward from {name}", "mean", partial(part, name))
    yield _Measure("accuracy", "Preference accuracy", "share", lambda row: row.accuracy)
    yield _Measure("score", "Mean score", "mean", lone_score)  # on each model's own scale
    yield _Measure("loss", "Loss per token", "ratio", lambda row: row.loss, lambda row: row.tokens)
    yield _Measure("bitsPerByte", "Bits per byte", "ratio", bits, lambda row: row.text_bytes)
    for metric in METRICS:
        yield _Measure(metric, METRIC_NAMES[metric], "share", partial(passed, metric))
    if any(row.is_cut for row in rows):
        yield _Measure("cutReplies", "Replies cut short", "share", lambda row: row.is_cut)


def _sizes(column: Sequence[_Ratio]) -> list[float]:
    return [size for _, size in column]


def _figure(measure: _Measure, own: list[_Ratio], first: list[_Ratio] | None) -> Figure:
    new, old = ([top for top, _ in side] for side in (own, first or own))
    difference: Interval | None
    if measure.kind == "share":
        value, difference = share(new), share_change(old, new)
    elif measure.kind == "mean":
        score = RewardScore.of(old, new)
        assert score
        value, difference = score.after, score.change if len(own) > 1 else None
    else:
        after, before = _linearized(own), _linearized(first or own)
        ones, alone = [1] * len(own), Interval(value=after[0], low=after[0], high=after[0])
        value = loss_change([0] * len(own), after, ones) or alone
        value = value.model_copy(update={"low": max(value.low, 0)})  # no loss is negative
        difference = loss_change(before, after, ones)
    return Figure(
        title=measure.title,
        kind=measure.kind,
        rows=len(own),
        value=value,
        difference=difference if first else None,
    )


def _linearized(column: Sequence[_Ratio]) -> list[float]:
    """Returns a value for each row, whose mean and spread are the ratio's, by the delta method.

    Two ratios can then be paired even if their denominators differ.
    """
    usual = fmean(_sizes(column))
    ratio = fmean(top for top, _ in column) / usual
    return [ratio + (top - ratio * size) / usual for top, size in column]


def _credits_over(reference: _Rows, own: _Rows) -> list[float]:
    """Judges preferences as DPO and KTO do, by each reply's gain over a reference."""

    def sums(row: ScoredRow) -> dict[str | None, float]:
        known = (one for one in row.replies if one.log_probability is not None)
        return {one.label: one.log_probability or 0 for one in known}

    both = [(sums(reference[key]), sums(own[key])) for key in own if key in reference]
    alike = [(old, new) for old, new in both if new and old.keys() == new.keys()]
    gains = [{side: new[side] - old[side] for side in new} for old, new in alike]
    kl = max(0, fmean([one["mismatched"] for one in gains if "mismatched" in one] or [0]))
    margins = (one.get("chosen", kl) - one.get("rejected", kl) for one in gains)
    return [0.5 if margin == 0 else float(margin > 0) for margin in margins]
