"""Turns caps in dollars and seconds into one length of time, and checks it against a forecast."""

import math
from typing import NamedTuple

from millpond_platform.common.errors import RequestError, WallTimeError
from millpond_platform.common.text import counted
from millpond_platform.common.units import cap_for, dollars, seconds_bought, usd
from millpond_platform.pricing.forecast import Forecast
from millpond_platform.results.result import Failure

SPEND_CAP_REACHED = "spend_cap_reached"
CAP_BELOW_MINIMUM = "cap_below_minimum"
SPEND_FIELD, SECONDS_FIELD = "caps.maxUsd", "caps.maxSeconds"
WALL_TIME_FIELD = "recipe.resourceLimits.wallTimeMs"


class JobCaps(NamedTuple):
    spend_cap: int | None
    wall_seconds: float
    hourly_rate: int
    wall_field: str = SECONDS_FIELD  # that `wall_seconds` came from

    @property
    def seconds(self) -> float:
        if self.spend_cap is None:
            return self.wall_seconds
        return min(self.wall_seconds, seconds_bought(self.spend_cap, self.hourly_rate))

    @property
    def is_by_spend(self) -> bool:
        return self.seconds < self.wall_seconds

    def failure(self, *, is_by_spend: bool | None = None) -> Failure:
        """Describes the cap that was reached. Give `is_by_spend` if the rate has changed."""
        if self.is_by_spend if is_by_spend is None else is_by_spend:
            code, cap = SPEND_CAP_REACHED, usd(dollars(self.spend_cap or 0))
        else:
            code, cap = WallTimeError.code, counted(math.ceil(self.wall_seconds), "second")
        return Failure(code=code, message=f"The run reached its cap of {cap}.")

    def shortfall(self, forecast: Forecast) -> int:
        """Returns 0 if the run should end in time, 1 if it may stop early, 2 if it can't start."""
        expected = forecast.total.expected if forecast.total else 0
        return 2 if self.seconds < forecast.least_seconds else int(self.seconds < expected)

    def validate(self, forecast: Forecast, already_used: float = 0) -> str | None:
        """Refuses a cap that may yield nothing, and gives a warning for one that is tight."""
        least, total = already_used + forecast.least_seconds, forecast.total
        cap, advice = f"The cap of {self._given()}", "Raise it."
        if recommended := forecast.recommended_seconds:
            advice = f"The recommended cap is {self._to_cover(already_used + recommended)}."
        if self.seconds < least:
            raise RequestError(
                CAP_BELOW_MINIMUM,
                f"{cap} may not pay for {forecast.least_work}. The least that is accepted is "
                f"{self._to_cover(least)}. {advice}",
                SPEND_FIELD if self.is_by_spend else self.wall_field,
            )
        if total and self.seconds < already_used + total.expected + forecast.idle_reserve_seconds:
            expected = already_used + total.expected
            margin = "is below" if self.seconds < expected else "leaves little room over"
            figure = self._in_dollars(expected) if self.is_by_spend else self._in_time(expected)
            return f"{cap} {margin} the expected {figure}, so the run may stop early. {advice}"
        return None

    def _given(self) -> str:
        if self.is_by_spend:
            return usd(dollars(self.spend_cap or 0))
        return self._in_time(self.wall_seconds)

    def _to_cover(self, seconds: float) -> str:
        """Names each cap that falls short, so that one change is enough."""
        needed = []
        if self._replace(wall_seconds=math.inf).seconds < seconds:
            needed.append(self._in_dollars(seconds))
        if self.wall_seconds < seconds:
            needed.append(self._in_time(seconds))
        return " and ".join(needed)

    def _in_dollars(self, seconds: float) -> str:
        return usd(dollars(cap_for(self.hourly_rate, seconds)))

    def _in_time(self, seconds: float) -> str:
        if self.wall_field == WALL_TIME_FIELD:
            return f"{math.ceil(seconds * 1000):,} ms (wallTimeMs)"
        return counted(math.ceil(seconds), "second")
