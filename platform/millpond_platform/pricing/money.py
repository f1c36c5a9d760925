"""Money is whole microdollars, so that sums are exact."""

import math
from decimal import Decimal

_MICRO = 1_000_000


def microdollars(usd: float) -> int:
    """Rounded down, so that a cap is never raised."""
    return int(Decimal(str(usd)) * _MICRO)


def dollars(amount: int) -> float:
    return amount / _MICRO


def cost(hourly_rate: int, seconds: float) -> int:
    return math.floor(hourly_rate * seconds / 3600)
