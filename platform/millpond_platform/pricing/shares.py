"""Divides one cap among several jobs, by what each is estimated to need."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from millpond_platform.common.units import cap_for
from millpond_platform.pricing.forecast import Forecast


class Need(NamedTuple):
    """Three rising amounts of microdollars. Every job gets one before any job gets the next."""

    least: int  # that is accepted as a cap
    expected: int  # with the reserve, which the job must have and is not expected to spend
    recommended: int

    @classmethod
    def of(cls, hourly_rate: int, forecast: Forecast) -> Self:
        least, total = forecast.least_seconds, forecast.total
        expected = max(least, total.expected + forecast.idle_reserve_seconds if total else 0)
        recommended = max(expected, forecast.recommended_seconds or 0)
        # The minimum is the one that the job's own estimate shows, so that the figures add up.
        rest = (math.ceil(hourly_rate * seconds / 3600) for seconds in (expected, recommended))
        floor = cap_for(hourly_rate, least)
        return cls(floor, *(max(floor, amount) for amount in rest))


def shared_out(amount: int, needs: Sequence[Need], held: Sequence[int] = ()) -> list[int]:
    """Returns each job's cap, once exactly `amount` has been added to what they already hold."""
    caps = list(held) or [0] * len(needs)
    for level in zip(*needs, strict=True):
        gaps = [max(wanted - cap, 0) for wanted, cap in zip(level, caps, strict=True)]
        given = min(amount, sum(gaps))
        caps, amount = _added(caps, given, gaps), amount - given
    return _added(caps, amount, [need.recommended for need in needs])


def _added(caps: list[int], amount: int, weights: list[int]) -> list[int]:
    """Adds the amount in proportion to the weights. Rounding loses none of it, and makes none."""
    weights = weights if any(weights) else [1] * len(weights)
    added, weight_left = [], sum(weights)
    for cap, weight in zip(caps, weights, strict=True):
        part = amount * weight // weight_left if weight else 0
        added.append(cap + part)
        amount, weight_left = amount - part, weight_left - weight
    return added
