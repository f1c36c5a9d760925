"""Turns the values that Python programs hold, such as paths and numpy's numbers, into JSON's."""

import math
import os
from collections.abc import Mapping, Set
from numbers import Integral, Real
from typing import Any

from millpond_platform.common.errors import RequestError


def as_json(value: Any, field: str = "") -> Any:
    """Returns the value in JSON's types. `field` is its path in the request."""
    match value:
        case None | bool() | str():
            return value
        case Integral():
            return int(value)
        case Real() if math.isfinite(value):
            # By its digits, or a float32 of 2e-4 would become 0.00019999999494757503.
            return float(str(value)) if hasattr(value, "dtype") else float(value)
        case Real():
            fix = "Give a finite number."
        case os.PathLike():
            return os.fspath(value)
        case Mapping():
            return {key: as_json(one, f"{field}.{key}".lstrip(".")) for key, one in value.items()}
        case list() | tuple() | range():
            return [as_json(one, field) for one in value]
        case Set():
            return [as_json(one, field) for one in sorted(value, key=str)]
        case _ if hasattr(value, "tolist"):  # an array, a tensor, or numpy's bool
            return as_json(value.tolist(), field)
        case _:
            fix = "Give text, a number, a list or a dict."
    raise RequestError("invalid_request", f"{field} is {value!r:.80}. {fix}", field)
