"""How a grader asks a judge about many replies, and reads what it says."""

import json
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from millpond_platform.chat.reply_formats import split_thought
from millpond_platform.grading.replies import answer_in

Judge = Callable[[str, list[dict[str, Any]], dict[str, Any]], str]  # model, messages, sampling

_MAX_THREADS = 64  # each judge has a lower limit of its own
_NUMBER = r"-?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_LABELLED = re.compile(rf"\b(?:result|score|grade|rating)\W{{0,8}}?(?:is )?({_NUMBER})", re.I)
_ENDING = 20_000  # characters of a judge's reply, in which its verdict is looked for
_VERDICTS, _REASONS = (
    ("result", "score", "label"),
    ("feedback", "reasoning", "reason", "explanation"),
)
_FENCE = re.compile(r"^```$|```json$")
_WORDS_OF_A_VERDICT = 2  # as in "Score: 7", which gives no reason

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def at_once(ask: Callable[[_In], _Out], cases: Sequence[_In]) -> list[_Out]:
    if len(cases) < 2:
        return [ask(case) for case in cases]
    with ThreadPoolExecutor(min(len(cases), _MAX_THREADS)) as pool:
        return list(pool.map(ask, cases))


def verdict_in(said: str, *keys: str) -> dict[str, Any]:
    """Returns the last outermost JSON object with one of the keys. Earlier ones may be quotes."""
    return _last_object(answer_in(said)[-_ENDING:], keys)[0]


def _last_object(text: str, keys: Sequence[str]) -> tuple[dict[str, Any], int, int]:
    """Returns it with where it starts and ends."""
    found: tuple[dict[str, Any], int, int] = ({}, 0, 0)
    end = 0
    while (start := text.find("{", end)) >= 0:
        end = start + 1
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, start)
            found = (value, start, end) if value.keys() & keys else found
    return found


def reasons_in(said: str) -> str | None:
    """Returns why a judge gave its verdict: its words, those in its JSON, or else its thoughts."""
    thought, text = split_thought(said, is_open=False)[0], answer_in(said)[-_ENDING:]
    verdict, start, end = _last_object(text, _VERDICTS)
    words = [text[:start], text[end:], *(verdict.get(key) for key in _REASONS)]
    parts = (_FENCE.sub("", one.strip()).strip() for one in words if isinstance(one, str))
    found = "\n".join(filter(None, parts))
    return (found if len(found.split()) > _WORDS_OF_A_VERDICT else thought) or None


def number_in(said: str) -> float | None:
    """Returns a judge's score: from its JSON, from after a word like "score", or its last line."""
    text = answer_in(said)[-_ENDING:].strip()
    if verdict := verdict_in(text, "result", "score"):
        given = verdict.get("result", verdict.get("score"))
    elif re.fullmatch(_NUMBER, last := text.rpartition("\n")[2].strip("*` ").rstrip(".")):
        given = last
    else:
        given = next(reversed(_LABELLED.findall(text)), None)
    try:
        return number if math.isfinite(number := float(given)) else None  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
