"""How often the base model and the tuned one pass each check, and the words for that."""

from collections.abc import Iterable, Mapping
from typing import Literal, get_args

from millpond_platform.contracts.common import Document
from millpond_platform.scoring.intervals import Interval, share, share_change

Metric = Literal["answer", "toolCall", "json", "exact"]
METRICS: tuple[Metric, ...] = get_args(Metric)
METRIC_NAMES: dict[Metric, str] = {
    "answer": "Right answer",
    "toolCall": "Right tool call",
    "json": "Valid JSON",
    "exact": "Exact match",
}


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
        """Its name, before, after and change."""
        name = f"{METRIC_NAMES[self.metric]}, of {self.samples:,}"
        return [name, percent(self.before), percent(self.after), points(self.change)]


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


def nats(one: Interval) -> str:
    return f"{one.value:+.4f} ({one.low:+.4f} to {one.high:+.4f})"
