"""Ranks runs that were scored on the same held-out rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from millpond_platform.common.errors import InputError
from millpond_platform.common.messages import say
from millpond_platform.results.comparability import (
    require_one_method,
    require_same_graders,
    require_same_questions,
    require_same_rows,
    why_losses_differ,
)
from millpond_platform.results.result import HeldOutRows, Result
from millpond_platform.results.scores import (
    METRICS,
    RewardScore,
    loss_change,
    share_change,
)
from millpond_platform.results.standings import Comparison, RankedBy, Standing
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.schedule import Schedule
from millpond_platform.spec.settings import SETTINGS

RANKED_BY: tuple[RankedBy, ...] = ("loss", "accuracy", "reward", *METRICS)
_IN_PLACE_OF_A_LOSS: tuple[RankedBy, ...] = ("accuracy", "reward", "answer", "toolCall", "exact")
_NEEDED = {
    "loss": "heldOutRows in their result.json",
    "accuracy": "held-out preferences, from {--method} dpo, kto or reward_model",
    "reward": "graded held-out replies, from {--samples} and a grader such as {--reward}",
    "answer": "replies from {--samples} and {--answer-regex}",
}


class ComparedRun(NamedTuple):
    name: str
    state: str
    result: Result | None
    settings: dict[str, Any]  # by their flags
    spend_usd: float | None = None
    epochs: float | None = None  # that were trained, which a limit, a cap or a stop makes fewer
    job_name: str | None = None  # `name` is then the job's id


class _Figures(NamedTuple):
    compared_run: ComparedRun
    result: Result
    sha256: str  # of its held-out rows

    @property
    def rows(self) -> HeldOutRows | None:
        return self.result.held_out_rows

    @property
    def loss(self) -> float:
        return sum(self.rows.losses) / sum(self.rows.tokens) if self.rows else 0

    def marks(self, by: RankedBy) -> dict[int, float]:
        """Returns what each row or reply earned, by its place. A loss has no marks."""
        samples = enumerate(self.result.samples)
        if by == "loss":
            return {}
        if by == "accuracy":
            return dict(enumerate(self.rows.credits if self.rows else ()))
        if by == "reward":
            rewards = ((at, one.reward.after) for at, one in samples if one.reward)
            return {at: reward for at, reward in rewards if reward is not None}
        return {at: one.passed[by].after for at, one in samples if by in one.passed}

    def has(self, by: RankedBy) -> bool:
        return bool(self.rows if by == "loss" else self.marks(by))

    def questions(self, by: RankedBy) -> tuple[int, str | None]:
        pattern = self.compared_run.settings.get("answerRegex") if by == "answer" else None
        return len(self.result.samples if by == "reward" else self.marks(by)), pattern


def compare(compared_runs: Sequence[ComparedRun], by: RankedBy | None = None) -> Comparison:
    """Ranks the runs. By default that is by loss, or by a score if the losses are unalike.

    A method that learns from rewards has no loss, so its runs are ranked by reward.
    """
    compared_runs = [_as_trained(one) for one in compared_runs]
    results = [one.result for one in compared_runs if one.result]
    if not by and results and all(METHODS[one.method].is_graded for one in results):
        by = "reward"
    scored = _scored(compared_runs, by or "loss")
    rows = {name: one.rows for name, one in scored.items() if one.rows}
    unalike = why_losses_differ(rows) if rows else None
    instead = _shared_score(compared_runs, scored) if unalike else None
    by = by or instead or "loss"
    if unalike and by == "loss":
        fix = " Rank them {--by} {instead}." if instead else " Train both in the same way."
        raise InputError(unalike + say(fix, instead=instead))
    marks = _paired_marks(scored, by)
    ranked = sorted(
        scored, key=lambda name: (-sum(marks[name]), 0 if unalike else scored[name].loss)
    )

    differing = _differing(compared_runs)
    first, standings = ranked[0], []
    for place, name in enumerate(ranked, 1):
        standing = _standing(scored[name].compared_run, differing, place)
        if by == "loss":
            behind = loss_change(rows[first].losses, rows[name].losses, rows[first].tokens)
        elif by == "reward" and (rewards := RewardScore.of(marks[first], marks[name])):
            behind = rewards.change if rewards.samples > 1 else None
            standing = standing.model_copy(update={"reward": rewards.after})
        else:
            behind = share_change(marks[first], marks[name])
        standings.append(
            standing.model_copy(update={"behind_first": behind if place > 1 else None})
        )
    standings += [_standing(one, differing) for one in compared_runs if one.name not in scored]
    return Comparison(
        by=by,
        held_out_sha256=scored[first].sha256,
        held_out_rows=len(rows[first].tokens if rows and by != "reward" else marks[first]),
        runs=standings,
        note=unalike,
    )


def _shared_score(runs: Sequence[ComparedRun], scored: Mapping[str, _Figures]) -> RankedBy | None:
    """Returns the most telling figure but the loss by which all of the runs can be ranked."""
    for by in _IN_PLACE_OF_A_LOSS:
        with suppress(InputError):
            if _scored(runs, by).keys() >= scored.keys():
                return by
    return None


def has_figures(result: Result) -> bool:
    """Whether there is anything that the run could be ranked by."""
    return _held_out_sha256(result) is not None


def _held_out_sha256(result: Result) -> str | None:
    if result.held_out_rows:
        return result.held_out_rows.sha256
    return result.grading.held_out_sha256 if result.grading else None


def _scored(compared_runs: Sequence[ComparedRun], by: RankedBy) -> dict[str, _Figures]:
    """Returns the runs that have the figure, by name. It refuses any that were scored unalike."""
    found = {
        one.name: _Figures(one, one.result, digest)
        for one in compared_runs
        if one.result and (digest := _held_out_sha256(one.result))
    }
    if not (scored := {name: one for name, one in found.items() if one.has(by)}):
        if by == "loss" and found:
            title = METHODS[next(iter(found.values())).result.method].title
            message = "{title} has no held-out loss. Rank these runs {--by} reward."
            raise InputError(say(message, title=title))
        message = "None of these runs can be ranked by {by}. Name some with {needed}."
        needed = say(_NEEDED.get(by, "replies from {--samples}"))
        raise InputError(say(message, by=by, needed=needed))
    alike = found if by == "loss" else scored
    methods = {name: one.result.method for name, one in alike.items()}
    is_graded = all(METHODS[method].is_graded for method in methods.values())
    if not (is_graded and len({one.sha256 for one in alike.values()}) == 1):
        require_one_method(methods)  # a reward is the same figure, whichever method raised it
    settings = {name: one.compared_run.settings for name, one in scored.items()}
    require_same_rows({name: one.sha256 for name, one in scored.items()}, settings)
    if by == "reward":
        gradings = {name: one.result.grading for name, one in scored.items()}
        require_same_graders(
            {name: one.graders_sha256 if one else None for name, one in gradings.items()}
        )
    require_same_questions(
        {name: one.questions(by) for name, one in scored.items()},
        have_losses=all(
            one.rows and not METHODS[one.result.method].samples for one in scored.values()
        ),
    )
    return scored


def _paired_marks(scored: Mapping[str, _Figures], by: RankedBy) -> dict[str, list[float]]:
    """Returns each run's marks on the rows that all have one for, since a grader may give none."""
    marks = {name: one.marks(by) for name, one in scored.items()}
    shared = sorted(set.intersection(*map(set, marks.values())))
    if not shared and by != "loss":
        raise InputError("No held-out row was scored in all of these runs. Compare fewer at once.")
    return {name: [own[at] for at in shared] for name, own in marks.items()}


def unranked(compared_runs: Sequence[ComparedRun]) -> list[Standing]:
    """Returns the figures of runs that `compare` refuses to rank, in the order given."""
    compared_runs = [_as_trained(one) for one in compared_runs]
    return [_standing(one, _differing(compared_runs)) for one in compared_runs]


def epochs_trained(schedule: Schedule, result: Result | None, steps_done: int) -> float:
    """Returns the epochs up to the published step, or else up to the last step done."""
    step = (result.published_step if result else None) or steps_done
    return float(f"{schedule.epochs_at(step):.3g}")


def _as_trained(one: ComparedRun) -> ComparedRun:
    """Returns the run with the epochs that it trained, in place of those it was asked for."""
    settings = one.settings | {"epochs": one.epochs}
    return one._replace(settings={key: kept for key, kept in settings.items() if kept is not None})


def _differing(compared_runs: Sequence[ComparedRun]) -> set[str]:
    return {
        key
        for one in compared_runs
        for key, value in one.settings.items()
        if any(other.settings.get(key) != value for other in compared_runs if _has(other, key))
    }


def _has(run: ComparedRun, key: str) -> bool:
    """Whether a run could have a setting. Full tuning differs from LoRA, but not in its rank."""
    weights = "full" if run.settings.get("full") else "lora"
    kind = {"method": run.settings.get("method"), "parameterization": weights}
    applies = all(one.applies_to(kind) for one in SETTINGS.values() if one.key == key)
    return bool(run.settings) and applies


def _standing(one: ComparedRun, differing: set[str], place: int | None = None) -> Standing:
    result = one.result
    return Standing(
        name=one.name,
        state=one.state,
        place=place,
        behind_first=None,
        loss=result.final_loss if result else None,
        scores={score.metric: score.after for score in result.scores} if result else {},
        published_step=result.published_step if result else None,
        settings={key: value for key, value in one.settings.items() if key in differing},
        spend_usd=one.spend_usd,
        job_name=one.job_name,
        method=result.method if result else one.settings.get("method", "sft"),
        accuracy=result.held_out_accuracy if result else None,
        reward=result.held_out_reward.after if result and result.held_out_reward else None,
    )
