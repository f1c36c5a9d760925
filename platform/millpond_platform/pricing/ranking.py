"""Orders the offerings that fit a job, by its objective."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from millpond_platform.contracts.compute import Objective
from millpond_platform.pricing.forecast import Forecast, Span
from millpond_platform.pricing.offerings import Offering
from millpond_platform.pricing.work import Work


class Option(NamedTuple):
    offering: Offering
    work: Work
    forecast: Forecast
    wait: Span | None  # None when the cluster cannot be read
    is_in_stock: bool = True

    @property
    def cost(self) -> float:
        total = self.forecast.total
        return total.expected * self.offering.hourly_rate if total else math.inf

    @property
    def finish(self) -> float:
        total = self.forecast.total
        return (self.wait or Span()).expected + total.expected if total else math.inf


def ranked(options: Iterable[Option], objective: Objective) -> list[Option]:
    """Balanced takes the least cost times time: paying 10% more must save 10% of the time."""

    def merit(option: Option) -> tuple[float, ...]:
        cost, finish = option.cost, option.finish
        first = {"economical": cost, "fast": finish, "balanced": cost * finish}[objective]
        return not option.is_in_stock, first, finish, cost, option.offering.hourly_rate

    return sorted(options, key=merit)


def wait_for(gpus: int, pool: int, ahead: Sequence[tuple[int, Span]]) -> Span:
    """`ahead` has the GPUs and the seconds left of each job that comes first, in their order."""

    def start(bound: int) -> float:
        free_at, now = [0.0] * max(pool, 1), 0.0
        for count, seconds in [*ahead, (gpus, Span())]:
            taken = [heapq.heappop(free_at) for _ in range(min(count, len(free_at)))]
            now = max(now, *taken)
            for _ in taken:
                heapq.heappush(free_at, now + seconds[bound])
        return now

    return Span(start(0), start(1), start(2))
