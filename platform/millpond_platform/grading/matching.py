"""Compares a generated reply with the expected one: as text, JSON or calls, or by a pattern."""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NoReturn

import regex

from millpond_platform.chat.reply_formats import Call, read_calls, split_calls, without_thought
from millpond_platform.common.errors import RecipeError
from millpond_platform.common.messages import say
from millpond_platform.results.scores import Metric

SECONDS_TO_MATCH = 1.0  # for all the replies of a round
_MAX_UNROLLED = 1_000_000  # characters; at worst a second's compiling, and 300 MB
_MIN_REPEATS = re.compile(r"\{(?=((?:[0-9\s]|#.*\n)+))")  # (?x) allows spaces and comments

# How templates open a call: <tool_call>, [TOOL_CALLS], <|tool_calls_begin|> and their like.
_CALL_OPENING = re.compile(
    r"[<\[][^<>\[\]\s]*(tool.?call|python_tag)|to=functions\.", re.IGNORECASE
)


def judge(expected: str, generated: str, *, has_tools: bool = False) -> dict[Metric, bool]:
    """Returns whether the generated reply passes each metric that applies to the expected one.

    `has_tools` says that other rows call tools, so that calling none is a choice here.
    """
    wanted, given = _answer_in(expected), _answer_in(generated)
    passed: dict[Metric, bool] = {"exact": given == wanted}
    if calls := _calls(wanted):
        made = _calls(given)
        passed |= {"toolCall": Counter(made) == Counter(calls), "toolUsed": bool(made)}
        if all(call.name for call in calls):
            passed["toolName"] = _same(made, calls, "name")
            passed["toolArguments"] = _same(made, calls, "arguments")
        return passed
    if _is_json(wanted):
        passed["json"] = _is_json(given)
    if has_tools:
        passed["toolAvoided"] = not _calls(given)
    return passed


def calls_a_tool(reply: str) -> bool:
    return bool(_calls(_answer_in(reply)))


def answers(pattern: str, replies: Sequence[str]) -> list[str | None]:
    """Returns each reply's last match, or the first group of it. It may raise TimeoutError."""
    compiled, deadline = compile_pattern(pattern), time.thread_time() + SECONDS_TO_MATCH

    def answer(reply: str) -> str | None:
        if (left := deadline - time.thread_time()) <= 0:
            raise TimeoutError
        for last in list(compiled.finditer(_answer_in(reply), timeout=left))[-1:]:
            return next((group for group in last.groups() if group is not None), last[0]).strip()
        return None

    return [answer(reply) or None for reply in replies]


def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    if _unrolled_length(pattern) > _MAX_UNROLLED:
        message = say("{--answer-regex} repeats too much. Use * for large or nested counts.")
        raise RecipeError(message).at("recipe.millpond.answerRegex")
    try:
        return regex.compile(pattern)
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        message = say("{--answer-regex} ") + f"is not a regular expression ({error}). Correct it."
        raise RecipeError(message).at("recipe.millpond.answerRegex") from None


def _unrolled_length(pattern: str) -> int:
    """Bounds a pattern's compiled size. Compiling has no time limit, and unrolls repeats."""
    counts = (re.sub(r"#.*|\s", "", found) for found in _MIN_REPEATS.findall(pattern))
    copies = [int(count) + 1 for count in counts if count] + [2] * pattern.count("+")
    deepest = pattern.count("(") + 1
    return len(pattern) * math.prod(sorted(copies)[-deepest:])


def _answer_in(reply: str) -> str:
    return without_thought(reply).strip()


def _is_json(text: str) -> bool:
    return isinstance(_parsed(text), dict | list)


def _same(made: list[Call], wanted: list[Call], part: str) -> bool:
    return Counter(map(attrgetter(part), made)) == Counter(map(attrgetter(part), wanted))


def _calls(text: str) -> list[Call]:
    """Returns a text's tool calls, without their ids, spacing or order of arguments."""
    parsed, calls = _parsed(text), []
    if isinstance(parsed, dict):
        calls = read_calls(text, [{"name": parsed.get("name")}])
    elif parsed is None and (opening := _CALL_OPENING.search(text)):
        calls = split_calls(text, [])[1]
        if not calls:  # an unknown format, or a broken call
            return [Call("", " ".join(text[opening.start() :].split()))]
    return [Call(name, json.dumps(_parsed(given), sort_keys=True)) for name, given in calls]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_float=_number, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _refuse(name: str) -> NoReturn:
    raise ValueError(name)
