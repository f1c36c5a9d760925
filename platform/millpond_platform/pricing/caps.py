"""Turns caps in dollars and seconds into one length of time, and holds it against a forecast."""

import math
from typing import NamedTuple

from millpond_platform.errors import RequestError, WallTimeError
from millpond_platform.pricing.forecast import Forecast
from millpond_platform.pricing.money import dollars, seconds_bought, usd
from millpond_platform.runs.result import Failure

SPEND_CAP_REACHED = "spend_cap_reached"


class Allowance(NamedTuple):
    spend_cap: int | None
    wall_seconds: float
    hourly_rate: int

    @property
    def seconds(self) -> float:
        if self.spend_cap is None:
            return self.wall_seconds
        return min(self.wall_seconds, seconds_bought(self.spend_cap, self.hourly_rate))

    @property
    def is_by_spend(self) -> bool:
        return self.seconds < self.wall_seconds

    def failure(self, *, is_by_spend: bool | None = None) -> Failure:
        """Which cap came first must be said where the rate has changed on the way."""
        if self.is_by_spend if is_by_spend is None else is_by_spend:
            code, cap = SPEND_CAP_REACHED, usd(dollars(self.spend_cap or 0))
        else:
            code, cap = WallTimeError.code, f"{math.ceil(self.wall_seconds):,} seconds"
        return Failure(code=code, message=f"The run reached its cap of {cap}.")

    def shortfall(self, forecast: Forecast) -> int:
        """0 if the run is expected to end in time, 1 if it may stop early, 2 if it cannot start."""
        expected = forecast.total.expected if forecast.total else 0
        return 2 if self.seconds < forecast.least_seconds else int(self.seconds < expected)

    def vet(self, forecast: Forecast, already_used: float = 0) -> str | None:
        """Refuses a cap that can yield nothing, and gives a warning for one that is tight."""
        least, total = already_used + forecast.least_seconds, forecast.total
        cap, advice = f"The cap of {self._as_cap(self.seconds)}", "Raise it."
        if total:
            enough = already_used + total.high + forecast.reserve_seconds
            advice = f"The recommended cap is {self._as_cap(enough)}."
        if self.seconds < least:
            raise RequestError(
                "cap_below_minimum",
                f"{cap} is below {self._as_cap(least)}, the least that pays for start-up, one "
                f"step, a checkpoint and cleanup. {advice}",
                "budget.maximumSpendUsd" if self.is_by_spend else "budget.maximumWallSeconds",
            )
        if total and self.seconds < already_used + total.expected + forecast.idle_reserve_seconds:
            expected = already_used + total.expected
            margin = "is below" if self.seconds < expected else "leaves little room over"
            return (
                f"{cap} {margin} the expected {self._as_cap(expected)}, so the run may stop "
                f"early. {advice}"
            )
        return None

    def _as_cap(self, seconds: float) -> str:
        if self.is_by_spend:
            return usd(dollars(round(seconds * self.hourly_rate / 3600)))
        return f"{math.ceil(seconds):,} seconds"
