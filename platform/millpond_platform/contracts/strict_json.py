"""JSON as the protocol allows it: UTF-8, finite numbers, no repeated key and bounded nesting."""

import json
import math
import re
from itertools import accumulate
from typing import Any

from millpond_platform.data.values import without_repeated_keys
from millpond_platform.errors import RequestError

DEEPEST_NESTING = 128
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def parse_json(content: bytes, name: str = "The body") -> Any:
    NestingGauge(name).feed(content)
    try:
        return json.loads(
            content.decode("utf-8-sig"),
            parse_float=_finite,
            parse_constant=_finite,
            parse_int=_integer,
            object_pairs_hook=without_repeated_keys,
        )
    except ValueError as error:
        message = f"{name} is not valid JSON in UTF-8 ({str(error)[:200]}). Correct it."
        raise RequestError("invalid_json", message) from None


class NestingGauge:
    """Follows the depth of a text that comes in pieces, without parsing it."""

    def __init__(self, name: str = "The body") -> None:
        self._name = name
        self._depth = 0
        self._in_string = False
        self._open_escape = b""

    def feed(self, piece: bytes) -> None:
        plain = _ESCAPE.sub(b"", self._open_escape + piece)
        self._open_escape = b"\\" * plain.endswith(b"\\")
        parts = plain.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        steps = memoryview(outside.translate(_STEPS, _NOT_BRACKETS)).cast("b")
        if max(accumulate(steps, initial=self._depth)) > DEEPEST_NESTING:
            message = f"{self._name} is nested more than {DEEPEST_NESTING} deep. Flatten it."
            raise RequestError("nesting_too_deep", message)
        self._depth += sum(steps)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:30]} is not a finite number")
    return number


def _integer(text: str) -> int:
    _finite(text)
    return int(text)
