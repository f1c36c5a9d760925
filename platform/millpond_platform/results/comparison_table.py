"""Lays a comparison out as rows of text, for the terminal and for notebooks."""

from typing import TYPE_CHECKING

from millpond_platform.common.units import usd
from millpond_platform.results.scores import (
    METRIC_NAMES,
    METRICS,
    nats,
    percent,
    points,
    reward,
    reward_change,
)
from millpond_platform.spec.methods import METHODS

if TYPE_CHECKING:
    from millpond_platform.results.comparison import Comparison, Standing


def table_of(ranking: "Comparison") -> list[list[str]]:
    """Returns the header, and then a row for each run."""
    runs = ranking.runs
    settings = list(dict.fromkeys(key for run in runs for key in run.settings))
    metrics = [metric for metric in METRICS if any(metric in run.scores for run in runs)]
    in_words = {"loss": nats, "reward": reward_change}.get(ranking.by, points)
    has_names = any(run.job_name for run in runs)
    has_loss = not all(METHODS[run.method].samples for run in runs)
    has_reward = any(run.reward for run in runs)
    has_accuracy = any(run.accuracy for run in runs)

    def row(run: "Standing") -> list[str]:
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
