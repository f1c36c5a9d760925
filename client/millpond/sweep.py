"""A job for each of several learning rates, under one cap."""

import math
from collections.abc import Sequence

from millpond_platform.errors import InputError
from millpond_platform.pricing.money import dollars, microdollars

MOST_RATES = 16


def cap_of_each(rates: Sequence[float], max_usd: float) -> float:
    """The jobs do the same work, so they get equal shares. These never add up to more."""
    if not 0 < len(rates) <= MOST_RATES or len(set(rates)) < len(rates):
        raise InputError(f"Give --lr from 1 to {MOST_RATES} values, and none of them twice.")
    if not math.isfinite(max_usd):
        raise InputError(f"The cap is {max_usd}. Give an amount of dollars.")
    return dollars(microdollars(max_usd) // len(rates))
