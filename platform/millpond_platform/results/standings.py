"""The outcome of a comparison, and its table for the terminal and for notebooks."""

from typing import Any, Literal

from millpond_platform.common.display import Readable, Rows
from millpond_platform.common.documents import Document, Text
from millpond_platform.common.units import usd
from millpond_platform.results.scores import (
    METRIC_NAMES,
    METRICS,
    Accuracy,
    Interval,
    Metric,
    nats,
    percent,
    points,
    reward,
    reward_change,
)
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.methods import METHODS, MethodName

RankedBy = Literal["loss", "accuracy", "reward", Metric]
FIGURE_NAMES: dict[RankedBy, str] = {
    "loss": "Loss",
    "accuracy": "Preference accuracy",
    "reward": "Reward",
    **{metric: METRIC_NAMES[metric] for metric in METRICS},
}


class Standing(Document):
    name: str
    state: str
    place: int | None  # None for a run that lacks the figure
    behind_first: Interval | None  # its figure less the first's, row by row
    loss: float | None
    scores: dict[Metric, Interval]
    published_step: int | None
    settings: dict[str, Any]  # in which the runs differ
    spend_usd: float | None
    method: MethodName = omitted_at("sft")
    accuracy: Accuracy | None = omitted_at(None)
    reward: Interval | None = omitted_at(None)
    job_name: str | None = omitted_at(None)


class Comparison(Readable, Document):
    by: RankedBy
    held_out_sha256: str
    held_out_rows: int
    runs: list[Standing]
    note: Text | None = omitted_at(None)  # why the losses cannot be compared

    def _facts(self) -> dict[str, object]:
        first = self.runs[0]
        return {
            "First": f"{first.job_name} ({first.name})" if first.job_name else first.name,
            "Runs": len(self.runs),
            "Ranked by": FIGURE_NAMES[self.by].lower(),
            "Held-out rows": f"{self.held_out_rows:,}",
            "Note": self.note,
        }

    def _rows(self) -> Rows:
        return table_of(self)


def table_of(ranking: Comparison) -> list[list[str]]:
    """Returns the header, and then a row for each run."""
    runs = ranking.runs
    settings = list(dict.fromkeys(key for run in runs for key in run.settings))
    metrics = [metric for metric in METRICS if any(metric in run.scores for run in runs)]
    in_words = {"loss": nats, "reward": reward_change}.get(ranking.by, points)
    has_names = any(run.job_name for run in runs)
    has_loss = not all(METHODS[run.method].is_graded for run in runs)
    has_reward = any(run.reward for run in runs)
    has_accuracy = any(run.accuracy for run in runs)

    def row(run: Standing) -> list[str]:
        return [
            str(run.place or "-"),
            run.name,
            *[run.job_name or ""] * has_names,
            run.state,
            *(_setting(run.settings.get(key, "")) for key in settings),
            f"{run.published_step:,}" if run.published_step else "",
            "" if run.spend_usd is None else usd(run.spend_usd),
            *["" if run.loss is None else f"{run.loss:.4f}"] * has_loss,
            *[reward(run.reward) if run.reward else ""] * has_reward,
            *[percent(run.accuracy) if run.accuracy else ""] * has_accuracy,
            *(f"{run.scores[one].value:.0%}" if one in run.scores else "" for one in metrics),
            in_words(run.behind_first) if run.behind_first else "",
        ]

    header = ["#", "Run", *["Name"] * has_names, "State", *settings, "Step", "Spend"]
    header += ["Loss"] * has_loss + ["Reward"] * has_reward + ["Accuracy"] * has_accuracy
    header += [*(METRIC_NAMES[one] for one in metrics), "Against the first (95%)"]
    return [header, *map(row, runs)]


def _setting(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ",".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value)
