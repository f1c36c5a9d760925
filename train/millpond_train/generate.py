"""Greedy replies to held-out prompts, from the very tokens that the loss was taken on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig

from millpond_platform.data.tokens import Tokens
from millpond_platform.runs.events import Reply
from millpond_platform.runs.fast_paths import FastPath
from millpond_platform.runs.plan import Plan
from millpond_train.engine import Engine

_MOST_NEW_TOKENS = 512
_MOST_ROWS_TOGETHER = 8


class _Question(NamedTuple):
    prompt: list[int]
    expected: list[int]


def sample_replies(
    engine: Engine, tokens: Tokens, plan: Plan, tokenizer: Any, *, count: int, token_budget: int
) -> tuple[Reply, ...]:
    """Every worker makes all the replies, since ZeRO 3 needs each of them for each token."""
    questions = [_last_question(tokens, row) for row in range(min(count, tokens.rows))]
    engine.model.eval()
    replies = []
    with engine.model.using(engine.model.fast_paths - {FastPath.FOREST}):
        for group in _groups(questions, token_budget, plan.dataset.max_sequence_length):
            for question, ids in zip(group, _generate(engine, group, plan), strict=True):
                reply = Reply(
                    prompt=tokenizer.decode(question.prompt),
                    expected=tokenizer.decode(_until_stop(question.expected, plan)),
                    generated=tokenizer.decode(_until_stop(ids, plan)),
                )
                replies.append(reply)
    return tuple(replies)


def _last_question(tokens: Tokens, row: int) -> _Question:
    example = tokens.examples_of([row])[-1]
    start = int(np.flatnonzero(~example.trained)[-1]) + 1
    if start == 1:  # every token is trained, so the first half stands for the prompt
        start = len(example.tokens) // 2
    return _Question(example.tokens[:start].tolist(), example.tokens[start:].tolist())


def _groups(questions: list[_Question], budget: int, limit: int) -> Iterator[list[_Question]]:
    group: list[_Question] = []
    for question in questions:
        joined = [*group, question]
        width = max(len(member.prompt) for member in joined)
        crowded = len(joined) > _MOST_ROWS_TOGETHER or width * len(joined) > budget
        if group and (crowded or width + _new_tokens(joined) > limit):
            yield group
            joined = [question]
        group = joined
    if group:
        yield group


def _new_tokens(group: list[_Question]) -> int:
    """Room for a reply half as long again as the expected one."""
    return min(_MOST_NEW_TOKENS, max(len(question.expected) for question in group) * 3 // 2 + 8)


def _generate(engine: Engine, group: list[_Question], plan: Plan) -> list[list[int]]:
    width = max(len(question.prompt) for question in group)
    pad = plan.stop_token_ids[0]
    ids = [[pad] * (width - len(prompt)) + prompt for prompt, _ in group]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in group]
    config = GenerationConfig(
        do_sample=False,
        repetition_penalty=1.0,
        max_new_tokens=min(_new_tokens(group), plan.dataset.max_sequence_length - width),
        eos_token_id=list(plan.stop_token_ids),
        pad_token_id=pad,
    )
    output = engine.model.base.generate(
        input_ids=torch.tensor(ids, device=engine.device),
        attention_mask=torch.tensor(mask, device=engine.device),
        generation_config=config,
    )
    replies: list[list[int]] = output[:, width:].tolist()
    return replies


def _until_stop(ids: list[int], plan: Plan) -> list[int]:
    stops = (at for at, token in enumerate(ids) if token in plan.stop_token_ids)
    return ids[: next(stops, len(ids))]
