"""Checks a generated reply against the expected one, by each metric that applies to that."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import regex

from millpond_platform.errors import RecipeError
from millpond_platform.scoring.scores import Metric

SECONDS_TO_MATCH = 1.0  # for all the replies of a round

# How templates open a call: <tool_call>, [TOOL_CALLS], <function=, to=functions. and their like.
_CALL_OPENING = re.compile(r"[<\[][^<>\[\]\s]*tool.?call|<function=|to=functions\.", re.IGNORECASE)
_CALL_OPENING_AHEAD = re.compile(f"(?={_CALL_OPENING.pattern})", re.IGNORECASE)
_PARAMETER = re.compile(r"<parameter=.*?</parameter>|<arg_key>.*?</arg_value>", re.DOTALL)


def judge(expected: str, generated: str) -> dict[Metric, bool]:
    wanted, given = _said(expected), _said(generated)
    passed: dict[Metric, bool] = {"exact": given == wanted}
    if calls := _calls(wanted):
        passed["toolCall"] = _calls(given) == calls
    elif _is_json(wanted):
        passed["json"] = _is_json(given)
    return passed


def answers(pattern: str, replies: Sequence[str]) -> list[str | None]:
    """The last match in each: its first group that took part, or else all of it. Raises
    TimeoutError."""
    compiled, deadline = compile_pattern(pattern), time.process_time() + SECONDS_TO_MATCH

    def answer(reply: str) -> str | None:
        if (left := deadline - time.process_time()) <= 0:
            raise TimeoutError
        for last in list(compiled.finditer(_said(reply), timeout=left))[-1:]:
            return next((group for group in last.groups() if group is not None), last[0]).strip()
        return None

    return [answer(reply) or None for reply in replies]


def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    try:
        return regex.compile(pattern)
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        message = f"--answer-regex is not a regular expression ({error}). Correct it."
        raise RecipeError(message).at("settings.answerRegex") from None


def _said(reply: str) -> str:
    """Without its reasoning, whose opening tag may be in the prompt."""
    return reply.rpartition("</think>")[2].strip()


def _is_json(text: str) -> bool:
    return text[:1] in ("{", "[") and any(span == (0, len(text)) for span, _ in _values(text))


def _calls(text: str) -> Counter[str]:
    """The same for the same calls, whatever their order, ids, spacing and order of arguments."""
    found = [value for _, value in _values(text)]
    items = [item for value in found for item in (value if isinstance(value, list) else [value])]
    named = Counter(filter(None, map(_named_call, items)))
    if named or not (opening := _CALL_OPENING.search(text)):
        return named
    # The template has a syntax of its own, so the calls are compared as text.
    rest, pieces, done = text[opening.start() :], [], 0
    for (start, end), value in _values(rest):
        pieces += [rest[done:start], _canonical(value)]
        done = end
    whole = "".join([*pieces, rest[done:]])
    parts = (
        [_PARAMETER.sub(" ", call), *sorted(_PARAMETER.findall(call))]
        for call in _CALL_OPENING_AHEAD.split(whole)
    )
    return Counter(" ".join(" ".join(part).split()) for part in parts)


def _named_call(value: Any) -> str | None:
    match value:
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            if isinstance(given, str) and _is_json(given):
                given = _DECODER.decode(given)
            return _canonical([name, given])
        case {"function": dict(function)}:
            return _named_call(function)
    return None


def _values(text: str) -> Iterator[tuple[tuple[int, int], Any]]:
    """The outermost JSON objects and arrays in it."""
    done = 0
    for opening in re.finditer(r"[{\[]", text):
        if opening.start() >= done:
            try:
                value, done = _DECODER.raw_decode(text, opening.start())
            except (ValueError, RecursionError):
                continue
            yield (opening.start(), done), value


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _refuse(name: str) -> NoReturn:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=_refuse)
