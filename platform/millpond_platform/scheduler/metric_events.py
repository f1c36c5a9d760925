"""Turns a trainer's steps, evaluations and rollouts into the events of its job.

The protocol sends all of a job's events in one reply, which may have 8 MiB. So each kind has a
limit, and a long run reports only some of its steps.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import islice
from statistics import fmean

from sqlalchemy import select

from millpond_platform.results import events
from millpond_platform.results.rollouts import GradedReply, Qualification, Rollout
from millpond_platform.results.scores import percent
from millpond_platform.runs.rollouts import Rollouts
from millpond_platform.spec.plan import Plan
from millpond_platform.store.journal import Journal
from millpond_platform.store.tables import EventRow, Json

DISCARDED, SKIPPED = "discarded", "optimizer_skipped_no_signal"
# The protocol shows these as `metric`. They are stored apart, so that reading a curve is quick.
TRAJECTORY, CHART_POINT = "rollout_trajectory", "chart_point"

MAX_STEP_EVENTS = 10_000
_MAX_PREFERENCE_STEP_EVENTS = 5_000  # which are twice as long
_MAX_POLICY_STEP_EVENTS = 1_500
_MAX_SKIPPED_EVENTS = 2_000
_MAX_TRAJECTORIES = 3_000
_MAX_DETAILED_STEPS = 200  # that have a log line, chart points or trajectories
_MAX_PARTS_CHARACTERS = 400  # of a reward's parts in one event

# The protocol's names for a step's metrics.
_POLICY_KEYS = {"loss": "policyLoss", "clipFraction": "policyClipFraction"}
_CHARTS = {
    "meanReward": "reward.mean",
    "rewardVariance": "reward.variance",
    "noSignalShare": "reward.constant_group_rate",
    "validShare": "attempt.valid_rate",
    "loss": "optimizer.loss",
    "kl": "optimizer.kl",
    "entropy": "optimizer.entropy",
    "clipFraction": "optimizer.clip_fraction",
}


def is_skipped(event: events.Stepped) -> bool:
    return event.metrics.get("updates") == 0


def group_id(job_id: str, step: int, place: int = 0) -> str:
    return f"{job_id}:step-{step}:group-{place + 1}"


class Sampling:
    """What the new steps of a method that samples report. It reads before the job is locked."""

    def __init__(self, plan: Plan, stored: Rollouts, new: Iterable[events.Event]) -> None:
        self._plan, self.is_graded = plan, plan.is_graded
        most = min(max(_MAX_TRAJECTORIES // self.replies(1), 1), _MAX_DETAILED_STEPS)
        stride = math.ceil(plan.schedule.steps / most)
        self.rollouts = {
            one.step: stored.of_step(one.step)
            for one in new
            if plan.is_graded and isinstance(one, events.Stepped) and (one.step - 1) % stride == 0
        }

    def replies(self, step: int) -> int:
        """Counts a step's replies. The last may have fewer prompts."""
        plan, rows = self._plan, self._plan.optimizer.rows_per_step
        left = plan.schedule.rows_seen - (step - 1) * rows
        return max(min(rows, left), 1) * plan.method_options.group_size


def record_step(journal: Journal, event: events.Stepped, sampling: Sampling | None) -> None:
    job, steps = journal.job, journal.job.steps_planned

    def is_among(limit: int) -> bool:
        return event.step in (1, steps) or event.step % math.ceil(steps / limit) == 0

    point = event.model_dump(exclude={"type", "peak_memory_bytes", "ended_at", "metrics"})
    point |= {"maxSteps": steps}
    if sampling:
        if is_among(_MAX_POLICY_STEP_EVENTS):
            journal.event("metric", _policy_point(job.method, point, event.metrics, sampling))
        if is_among(_MAX_DETAILED_STEPS):
            _record_chart_points(journal, event, sampling)
        if rollout := sampling.rollouts.get(event.step):
            _record_trajectories(journal, rollout)
        if is_skipped(event):
            _record_skipped(journal, event.step)
    elif is_among(MAX_STEP_EVENTS if job.method == "sft" else _MAX_PREFERENCE_STEP_EVENTS):
        journal.event("metric", {"metricKind": f"{job.method}_step"} | point | event.metrics)
    if is_among(_MAX_DETAILED_STEPS):
        speed = f"{event.tokens / event.seconds:,.0f} tokens/s"
        journal.log(f"Step {event.step:,}/{steps:,}  {_figures(event, sampling)}  {speed}")


def record_evaluation(journal: Journal, event: events.Evaluated) -> None:
    if event.reward is not None:  # its loss only stands for the reward
        return _record_held_out(journal, "reward", event.step, event.reward)
    _record_held_out(journal, "loss", event.step, event.loss)
    if accuracy := event.accuracy:
        point = {"metricId": "held_out_accuracy", "step": event.step} | accuracy.model_dump()
        message = f"Held-out accuracy at step {event.step:,}: {percent(accuracy)}"
        journal.add_event("metric", message, point)


def record_graded_replies(journal: Journal, event: events.Sampled) -> None:
    if rewards := [reply.reward for reply in event.replies if reply.reward is not None]:
        _record_held_out(journal, "reward", event.step, fmean(rewards))


def record_qualification(journal: Journal, qualification: Qualification) -> None:
    _record_trajectories(journal, qualification.rollout)
    figures = qualification.model_dump(exclude={"rollout", "verdict"})
    journal.add_event("qualification", qualification.verdict, figures)


def discard_lost(journal: Journal) -> None:
    """Discards the metrics of steps that a crash lost and that the job never ran again.

    The events keep their sequence numbers, but are no longer points of any curve."""
    job, kinds = journal.job, EventRow.type.in_(["metric", TRAJECTORY, CHART_POINT, SKIPPED])
    for row in journal.session.scalars(select(EventRow).where(EventRow.job_id == job.id, kinds)):
        if row.data["step"] > job.steps_done:
            job.steps_skipped -= row.type == SKIPPED
            row.message = f"Step {row.data['step']:,} was lost with its attempt."
            row.type, row.data = DISCARDED, {"discarded": row.data}


def _figures(event: events.Stepped, sampling: Sampling | None) -> str:
    own = event.metrics
    if sampling and sampling.is_graded:  # whose loss says little
        reward = f"reward {own['meanReward']:.3f}" if "meanReward" in own else "no reward"
        return reward + "  no signal" * is_skipped(event)
    accuracy = f"  accuracy {own['preferenceAccuracy']:.0%}" if "preferenceAccuracy" in own else ""
    return f"loss {event.loss:.4f}{accuracy}"


def _policy_point(method: str, point: Json, own: Mapping[str, float], sampling: Sampling) -> Json:
    parts = {key: value for key, value in own.items() if key.startswith("reward/")}
    point = point | {key: own[key] for key in own if key not in parts} | _first_of(parts)
    renamed = {theirs: point[ours] for ours, theirs in _POLICY_KEYS.items() if ours in point}
    point = renamed | point  # PPO's policyLoss is only a part of its loss
    replies = sampling.replies(point["step"])
    written = round(own.get("replyTokens", 0) * replies)
    return point | {
        "metricKind": "policy_optimization",
        "method": method,
        "trajectoryCount": replies,
        "inputTokens": max(point["tokens"] - written, 0),
        "outputTokens": written,
    }


def _record_chart_points(journal: Journal, event: events.Stepped, sampling: Sampling) -> None:
    values = event.metrics | {"loss": event.loss}
    if "rewardStd" in values:
        values["rewardVariance"] = values["rewardStd"] * values["rewardStd"]
    if sampling.is_graded:
        values["validShare"] = 1 - values.get("graderErrors", 0) / sampling.replies(event.step)
    if journal.job.method != "grpo":  # the others learn from groups of equal rewards too
        values.pop("noSignalShare", None)
    for key, name in _CHARTS.items():
        if math.isfinite(value := values.get(key, math.nan)):
            journal.event(CHART_POINT, {"metricId": name, "step": event.step, "value": value})


def _record_trajectories(journal: Journal, rollout: Rollout) -> None:
    trajectories = (
        {
            "metricKind": TRAJECTORY,
            "step": rollout.step,
            "rolloutGroupId": group_id(journal.job.id, rollout.step, place),
            "reward": reply.reward,
            "rewardEligible": reply.reward is not None,
            "rewardComponents": _first_of(reply.parts),
            "terminalClass": _ending(reply),
            "inputTokens": group.prompt_tokens,
            "outputTokens": reply.tokens,
        }
        for place, group in enumerate(rollout.groups)
        for reply in group.replies
    )
    for data in islice(trajectories, _MAX_TRAJECTORIES):
        journal.event(TRAJECTORY, data)


def _ending(reply: GradedReply) -> str:
    if reply.reward is None:
        return "grader_error" if reply.error else "unscorable"
    return "length" if reply.is_cut else "completed"


def _first_of(parts: Mapping[str, float]) -> dict[str, float]:
    """Returns as many of a reward's parts as an event has room for."""
    kept, room = {}, _MAX_PARTS_CHARACTERS
    for name, score in parts.items():
        if (room := room - len(f'"{name}":{score},'.encode())) < 0:
            break
        kept[name] = score
    return kept


def _record_skipped(journal: Journal, step: int) -> None:
    job = journal.job
    job.steps_skipped += 1
    if job.steps_skipped <= _MAX_SKIPPED_EVENTS:
        data = {"step": step, "rolloutGroupId": group_id(job.id, step)}
        journal.event(SKIPPED, data, f"Step {step:,} had no signal, and made no update.")


def _record_held_out(journal: Journal, what: str, step: int, value: float) -> None:
    point = {"metricId": f"held_out_{what}", "step": step, "value": value}
    journal.add_event("metric", f"Held-out {what} at step {step:,}: {value:.4f}", point)
