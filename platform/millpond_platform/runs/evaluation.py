"""When held-out rows are scored, and how they are grouped. The estimator counts by it too."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from millpond_platform.contracts.recipe import Extension
from millpond_platform.data.tokens import Tokens
from millpond_platform.runs.packing import Example
from millpond_platform.runs.plan import Plan

_ROWS_PACKED_TOGETHER = 256
_MOST_NEW_TOKENS = 512
_MOST_ROWS_TOGETHER = 8
_MOST_PARTS_OF_AN_EPOCH, _LEAST_STEPS_A_PART = 4, 5
_ROWS_TRAINED_A_ROW_SCORED = 4  # which keeps validation to about a tenth of the time


class Question(NamedTuple):
    prompt: list[int]
    expected: list[int]


def validation_steps(plan: Plan, settings: Extension) -> set[int]:
    """After which steps, but the last, the held-out loss is taken."""
    schedule = plan.schedule
    if plan.dataset.validation_split != "validation" or not plan.held_out.rows:
        return set()
    if every := settings.eval_every:
        return set(range(every, schedule.steps, every))
    parts = min(
        _MOST_PARTS_OF_AN_EPOCH,
        schedule.steps // _LEAST_STEPS_A_PART,
        schedule.rows_seen // (_ROWS_TRAINED_A_ROW_SCORED * plan.held_out.rows),
    )
    return schedule.epoch_ends() or {schedule.steps * part // parts for part in range(1, parts)}


def evaluation_groups(tokens: Tokens) -> Iterator[list[Example]]:
    for start in range(0, tokens.rows, _ROWS_PACKED_TOGETHER):
        yield tokens.examples_of(range(start, min(start + _ROWS_PACKED_TOGETHER, tokens.rows)))


def sample_groups(tokens: Tokens, count: int, budget: int, limit: int) -> Iterator[list[Question]]:
    return _groups(questions_of(tokens, count), budget, limit)


def questions_of(tokens: Tokens, count: int) -> list[Question]:
    return [_last_question(tokens, row) for row in range(min(count, tokens.rows))]


def until_stop(ids: list[int], stop_ids: tuple[int, ...]) -> list[int]:
    return ids[: next((at for at, token in enumerate(ids) if token in stop_ids), len(ids))]


def _last_question(tokens: Tokens, row: int) -> Question:
    example = tokens.examples_of([row])[-1]
    start = int(np.flatnonzero(~example.trained)[-1]) + 1
    if start == 1:  # every token is trained, so the first half stands for the prompt
        start = len(example.tokens) // 2
    return Question(example.tokens[:start].tolist(), example.tokens[start:].tolist())


def _groups(questions: list[Question], budget: int, limit: int) -> Iterator[list[Question]]:
    group: list[Question] = []
    for question in questions:
        joined = [*group, question]
        width = max(len(member.prompt) for member in joined)
        crowded = len(joined) > _MOST_ROWS_TOGETHER or width * len(joined) > budget
        if group and (crowded or width + new_tokens(joined) > limit):
            yield group
            joined = [question]
        group = joined
    if group:
        yield group


def new_tokens(group: list[Question]) -> int:
    """Room for a reply half as long again as the expected one."""
    return min(_MOST_NEW_TOKENS, max(len(question.expected) for question in group) * 3 // 2 + 8)
