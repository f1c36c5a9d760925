"""Money, durations and sizes. Money is whole microdollars, so that sums are exact."""

import math
import re
from decimal import Decimal

from pydantic import ByteSize, TypeAdapter

from millpond_platform.common.errors import InputError

GIB = 1 << 30

_MICRO = 1_000_000
_SIZE = re.compile(r"[0-9]{1,16}(\.[0-9]{1,6})? ?([KMGTP]i?)?B", re.IGNORECASE)

_PHASE_NAMES = {
    "backbone_materialization": "Loading the model",
    "optimization": "Training",
    "other": "Everything else",
}


def microdollars(usd: float) -> int:
    """Converts dollars, rounding down so that a cap is never raised."""
    return int(Decimal(str(usd)) * _MICRO)


def dollars(amount: int) -> float:
    return amount / _MICRO


def usd(amount: float) -> str:
    """Formats dollars, with more decimals where cents would hide the amount."""
    if amount >= 1 or round(amount, 2) == amount:
        return f"${amount:,.2f}"
    return f"${amount:.4f}" if amount >= 0.001 else f"${amount:.6f}"


def seconds_bought(amount: float, hourly_rate: int) -> float:
    return amount * 3600 / hourly_rate if hourly_rate else math.inf


def cost(hourly_rate: int, seconds: float) -> int:
    return math.floor(hourly_rate * seconds / 3600)


def cap_for(hourly_rate: int, seconds: float) -> int:
    return rounded_up(math.ceil(hourly_rate * seconds / 3600))


def rounded_up(amount: int) -> int:
    """Rounds up to an amount that `usd` shows whole, so that a cap copied from it is enough."""
    unit = 10_000 if amount >= _MICRO else 100 if amount >= 1_000 else 1
    return -(-amount // unit) * unit


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def file_size(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")


def exact_size(count: int) -> str:
    """Formats a size so that `bytes_in` reads the same number back."""
    return shown if bytes_in(shown := file_size(count), "") == count else f"{count} B"


def bytes_in(size: str, label: str) -> int:
    """Reads a size such as `500GB` or `1.5 TiB`. It refuses a number without a unit."""
    if _SIZE.fullmatch(size := size.strip()):
        return int(TypeAdapter(ByteSize).validate_python(size))
    raise InputError(f"{label} is {size!r:.80}. Give a size with its unit, such as 500GB or 2TiB.")


def price(amount: float | None) -> str:
    return "unknown" if amount is None else usd(amount)


def assumed_price(hardware: str, hourly_rate: int) -> str:
    rate = usd(dollars(hourly_rate))
    return f"No price is set for {hardware}, so it is taken at a going rate of {rate} an hour."


def phase_name(phase: str, *, has_reference: bool = False) -> str:
    if has_reference and phase == "baseline_evaluation":  # the protocol has no phase for that pass
        return "Reference pass and baseline"
    return _PHASE_NAMES.get(phase, phase.replace("_", " ").capitalize())
