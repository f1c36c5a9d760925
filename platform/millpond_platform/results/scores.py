"""Scores before and after training, with paired 95% intervals over the held-out rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

from millpond_platform.common.documents import Document

_Z = 1.959964
_T_BY_FREEDOM = {1: 12.706, 2: 4.303, 3: 3.182}  # where the series is too rough

Metric = Literal[
    "answer", "toolCall", "toolUsed", "toolName", "toolArguments", "toolAvoided", "json", "exact"
]
METRICS: tuple[Metric, ...] = get_args(Metric)
METRIC_NAMES: dict[Metric, str] = {
    "answer": "Right answer",
    "toolCall": "Right tool call",
    "toolUsed": "Called when it should",
    "toolName": "Right function",
    "toolArguments": "Right arguments",
    "toolAvoided": "No needless call",
    "json": "Valid JSON",
    "exact": "Exact match",
}


class Interval(Document):
    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def share(passed: Sequence[float]) -> Interval:
    """Returns Wilson's interval for a share, which holds at 0% and 100% too."""
    count, hits = len(passed), sum(passed)
    middle, reach = hits + _Z**2 / 2, _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4)
    low, high = ((middle + side) / (count + _Z**2) for side in (-reach, reach))
    return Interval(value=hits / count, low=low if hits else 0, high=high if hits < count else 1)


def share_change(before: Sequence[float], after: Sequence[float]) -> Interval:
    """Returns Newcombe's interval for the change in paired shares (1998, method 10).

    A row may pass in part. It then varies less than is assumed, so the interval is a little wide.
    """
    old, new, count = share(before), share(after), len(before)
    both = sum(one * other for one, other in zip(before, after, strict=True))
    agreement: float = both * count - sum(before) * sum(after)
    if agreement > 0:
        agreement = max(0, agreement - count / 2)
    spread = math.sqrt(math.prod(sum(side) * (count - sum(side)) for side in (before, after)))
    correlation = agreement / spread if spread else 0

    def reach(first: float, second: float) -> float:
        return math.sqrt(max(0, first**2 - 2 * correlation * first * second + second**2))

    change = new.value - old.value
    return Interval(
        value=change,
        low=change - reach(new.value - new.low, old.high - old.value),
        high=change + reach(new.high - new.value, old.value - old.low),
    )


def loss_change(
    before: Sequence[float], after: Sequence[float], tokens: Sequence[int]
) -> Interval | None:
    """Returns the interval for the change in the loss per token, or None for a single row.

    A row's tokens are not independent, so this is Student's interval for a ratio over the rows.
    """
    if (count := len(tokens)) < 2:
        return None
    changes = [new - old for old, new in zip(before, after, strict=True)]
    mean = math.fsum(changes) / sum(tokens)
    squares = math.fsum((one - mean * size) ** 2 for one, size in zip(changes, tokens, strict=True))
    reach = _student(count - 1) * math.sqrt(squares * count / (count - 1)) / sum(tokens)
    return Interval(value=mean, low=mean - reach, high=mean + reach)


def loss_reach(rows: int) -> float:
    """Returns that interval's half-width, in standard deviations of the rows' changes."""
    return _student(rows - 1) / math.sqrt(rows)


def _student(freedom: int) -> float:
    series = _Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3 + 1.59 / freedom**4
    return _T_BY_FREEDOM.get(freedom, series)


class Accuracy(Interval):
    """The share of held-out rows whose replies are ranked as the data ranks them."""

    rows: int

    @classmethod
    def of(cls, credits: Sequence[float]) -> "Accuracy | None":
        return cls(**dict(share(credits)), rows=len(credits)) if credits else None


class Passed(Document):
    before: bool
    after: bool


class Score(Document):
    metric: Metric
    samples: int  # that the metric applies to
    before: Interval
    after: Interval
    change: Interval

    def cells(self) -> list[str]:
        """Returns its table row: the name, before, after and the change."""
        name = f"{METRIC_NAMES[self.metric]}, of {self.samples:,}"
        return [name, percent(self.before), percent(self.after), points(self.change)]


class RewardScore(Document):
    """The graders' mean reward, over the held-out replies that have one both before and after."""

    samples: int
    before: Interval
    after: Interval
    change: Interval

    @classmethod
    def of(cls, before: Sequence[float], after: Sequence[float]) -> "RewardScore | None":
        if not before:
            return None
        if {*before, *after} <= {0, 1}:
            old, new, change = share(before), share(after), share_change(before, after)
        else:
            gains = [one - other for one, other in zip(after, before, strict=True)]
            old, new, change = map(_mean_of, (before, after, gains))
        return cls(samples=len(before), before=old, after=new, change=change)

    def cells(self) -> list[str]:
        name = f"Reward, of {self.samples:,}"
        return [name, reward(self.before), reward(self.after), reward_change(self.change)]


def _mean_of(values: Sequence[float]) -> Interval:
    interval = loss_change([0] * len(values), values, [1] * len(values))
    return interval or Interval(value=values[0], low=values[0], high=values[0])


def scores_of(samples: Iterable[Mapping[Metric, Passed]]) -> tuple[Score, ...]:
    listed, scores = list(samples), []
    for metric in METRICS:
        if pairs := [sample[metric] for sample in listed if metric in sample]:
            before, after = [one.before for one in pairs], [one.after for one in pairs]
            scores.append(
                Score(
                    metric=metric,
                    samples=len(pairs),
                    before=share(before),
                    after=share(after),
                    change=share_change(before, after),
                )
            )
    return tuple(scores)


def percent(one: Interval) -> str:
    return f"{one.value:.0%} ({one.low:.0%} to {one.high:.0%})"


def points(one: Interval) -> str:
    return f"{100 * one.value:+.0f} points ({100 * one.low:+.0f} to {100 * one.high:+.0f})"


def reward(one: Interval) -> str:
    return f"{one.value:.3f} ({one.low:.3f} to {one.high:.3f})"


def reward_change(one: Interval) -> str:
    return f"{one.value:+.3f} ({one.low:+.3f} to {one.high:+.3f})"


def nats(one: Interval) -> str:
    return f"{one.value:+.4f} ({one.low:+.4f} to {one.high:+.4f})"
