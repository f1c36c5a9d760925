"""A run's metrics, under the names that TensorBoard, MLflow and W&B show."""

import json
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from pydantic.alias_generators import to_snake

from millpond_platform.common.hashes import sha256
from millpond_platform.results import events
from millpond_platform.results.result import METHOD_METRICS, REWARD_PART, Result

HELD_OUT_LOSS, HELD_OUT_REWARD = "held_out/loss", "held_out/reward"
HELD_OUT_ACCURACY = "held_out/preference_accuracy"
_MAX_NAME_LENGTH = 100
_REFUSED_BY_MLFLOW = re.compile(r"[^\w. -]|^\.|\.$")


class Point(NamedTuple):
    step: int
    at: float  # in seconds since 1970
    values: dict[str, float]


def step_values(line: Mapping[str, float]) -> dict[str, float]:
    """Returns the metrics of one line of `metrics.jsonl`."""
    return {
        "train/loss": line["loss"],
        "train/gradient_norm": line["gradientNorm"],
        "train/learning_rate": line["learningRate"],
        "train/tokens_per_second": line["tokens"] / line["seconds"],
        **{f"train/{to_snake(key)}": line[key] for key in METHOD_METRICS if key in line},
        **{_part_name(key): line[key] for key in line if key.startswith(REWARD_PART)},
    }


def _part_name(key: str) -> str:
    """Makes a grader's name one that MLflow takes. A hash keeps two changed names apart."""
    name = key.removeprefix(REWARD_PART)
    if (plain := _REFUSED_BY_MLFLOW.sub("_", name[:_MAX_NAME_LENGTH])) != name:
        plain += f"-{sha256(name.encode(errors='replace'))[:6]}"
    return REWARD_PART + plain


def held_out_values(loss: float, accuracy: float | None) -> dict[str, float]:
    own = {} if accuracy is None else {HELD_OUT_ACCURACY: accuracy}
    return {HELD_OUT_LOSS: loss} | own


def point_of(event: events.Event) -> Point | None:
    """Returns the metrics that an event reports, if it reports any."""
    match event:
        case events.Stepped():
            values = step_values(event.model_dump() | event.metrics)
            return Point(event.step, event.ended_at or time.time(), values)
        case events.Evaluated() | events.Sampled() if event.reward is not None:
            return Point(event.step, time.time(), {HELD_OUT_REWARD: event.reward})
        case events.Evaluated():
            accuracy = event.accuracy.value if event.accuracy else None
            return Point(event.step, time.time(), held_out_values(event.loss, accuracy))
    return None


def points_of(metrics: bytes, result: Result, ended_at: float) -> list[Point]:
    """Returns a finished run's points, timed by counting its steps' seconds back from its end."""
    steps = [json.loads(line) for line in metrics.splitlines()]
    now = ended_at - sum(one["seconds"] for one in steps)
    points = {0: Point(0, now, {})}
    for one in steps:
        now += one["seconds"]
        points[one["step"]] = Point(one["step"], now, step_values(one))
    before, after = points[0].values, points[result.published_step or 0].values
    for held_out in result.held_out_losses:
        points[held_out.step].values.update(held_out_values(held_out.loss, held_out.accuracy))
    if reward := result.held_out_reward:
        before[HELD_OUT_REWARD], after[HELD_OUT_REWARD] = reward.before.value, reward.after.value
    for rewarded in result.held_out_rewards:
        points[rewarded.step].values[HELD_OUT_REWARD] = rewarded.reward
    for score in result.scores:
        name = f"held_out/{score.metric}"
        before[name], after[name] = score.before.value, score.after.value
    return [point for point in points.values() if point.values]
