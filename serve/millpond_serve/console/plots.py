"""Chooses the charts of one run or of several, by the methods that trained them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from millpond_platform.results.result import REWARD_PART
from millpond_platform.spec.methods import DISTILLING, METHODS, SAMPLING
from millpond_serve.console.chart import MAX_RUNS, Chart, Point, Scale, draw
from millpond_serve.console.reading import HELD_OUT_ACCURACY, HELD_OUT_LOSS, HELD_OUT_REWARD, Run


class Curve(NamedTuple):
    name: str
    points: list[Point]


class _Kind(NamedTuple):
    title: str
    keys: tuple[str, ...]  # of `Run.curves`. Two are the chosen replies' and the rejected ones'
    scale: Scale = "linear"
    methods: tuple[str, ...] = ("dpo", "kto", "reward_model")
    form: str = ".4f"  # of a value that is no share


class Plot(NamedTuple):
    title: str
    curves: list[Curve]
    chart: Chart | None
    scale: Scale
    has_legend: bool
    missing: str  # what is said in place of a chart
    form: str

    @property
    def id(self) -> str:
        return self.title.lower().replace(" ", "-")

    def written(self, value: float) -> str:
        return format(value, ".0%" if self.scale == "share" else self.form)


_GRADED = tuple(name for name, one in METHODS.items() if one.is_graded)
_graded = partial(_Kind, methods=_GRADED, form=".3f")
_sampling = partial(_graded, methods=SAMPLING)
_ppo = partial(_graded, methods=("ppo",))
_HELD_OUT_REWARD = _graded("Held-out reward", (HELD_OUT_REWARD,))
_REWARD_PARTS = _graded("Score by grader", (REWARD_PART,))
_KL_OF_A_POLICY = _graded("KL divergence", ("kl",), form=".4f")
_OF_ALL_RUNS = (
    # The loss of GRPO or PPO is near 0 however the run goes.
    _Kind("Training loss", ("loss",), "loss", tuple(METHODS.keys() - SAMPLING)),
    _Kind("Divergence from the teacher", ("loss",), "loss", DISTILLING),
    _Kind("Held-out loss", (HELD_OUT_LOSS,), "loss", tuple(METHODS.keys() - _GRADED)),
    _Kind("Training accuracy", ("preferenceAccuracy",), "share"),
    _Kind("Held-out accuracy", (HELD_OUT_ACCURACY,), "share"),
    _graded("Mean reward", ("meanReward",)),
    _HELD_OUT_REWARD,
    _Kind("Groups with no signal", ("noSignalShare",), "share", ("grpo", "sdpo")),
    _ppo("Value loss", ("valueLoss",), form=".4f"),
    _ppo("Explained variance", ("explainedVariance",)),
    _sampling("Entropy", ("entropy",)),
    _sampling("Reply length in tokens", ("replyTokens",), form=",.0f"),
    _sampling("Replies cut off", ("cutOffShare",), "share"),
)
# Their scale depends on a run's settings, so several runs do not share one chart.
_OF_ONE_RUN = (
    _Kind("Reward margin", ("preferenceMargin",)),
    _Kind("Rewards", ("chosenReward", "rejectedReward")),
    _Kind(
        "Log-probabilities", ("chosenLogProbability", "rejectedLogProbability"), methods=("dpo",)
    ),
    _Kind("KL divergence", ("kl",), methods=("kto",)),
    _ppo("Tokens clipped", ("clipFraction",), "share"),
    _graded("Grader errors", ("graderErrors",), "count", form=",.0f"),
    _KL_OF_A_POLICY,
    _REWARD_PARTS,
)


def plots_of(runs: Sequence[Run]) -> list[Plot]:
    """Draws the runs as far as they have come, which may be short of what was planned."""
    kinds = _OF_ALL_RUNS + (_OF_ONE_RUN if len(runs) == 1 else ())
    return [_plot(one, runs) for one in kinds if any(_has(run, one) for run in runs)]


def _has(run: Run, kind: _Kind) -> bool:
    if kind is _HELD_OUT_REWARD:
        return run.is_graded
    if kind is _KL_OF_A_POLICY:  # without a KL term, the model at step 0 is not kept
        return bool(run.plan.method_options.kl)
    return bool(_parts(run)) if kind is _REWARD_PARTS else run.plan.method in kind.methods


def _parts(run: Run) -> list[Curve]:
    keys = [key for key in run.curves if key.startswith(REWARD_PART)][:MAX_RUNS]
    return [Curve(key.removeprefix(REWARD_PART), run.curve(key)) for key in keys]


def _plot(kind: _Kind, runs: Sequence[Run]) -> Plot:
    has_legend = kind is _REWARD_PARTS or len(kind.keys) > 1
    if kind is _REWARD_PARTS:
        curves = _parts(runs[0])
    elif has_legend:
        [run] = runs
        names = ("True", "False") if run.plan.method == "kto" else ("Chosen", "Rejected")
        curves = [*map(Curve, names, map(run.curve, kind.keys))]
    else:
        curves = [Curve(run.job.name, run.curve(kind.keys[0]) * _has(run, kind)) for run in runs]
    last_step = max(1, *(run.job.steps_done for run in runs))
    chart = draw([curve.points for curve in curves], last_step, kind.scale)
    missing = _why_missing(kind, runs)
    return Plot(kind.title, curves, chart, kind.scale, has_legend, missing, kind.form)


def _why_missing(kind: _Kind, runs: Sequence[Run]) -> str:
    is_held_out = kind.keys[0] in (HELD_OUT_LOSS, HELD_OUT_ACCURACY, HELD_OUT_REWARD)
    has_steps = any(run.job.steps_done for run in runs)
    if all(run.has_ended for run in runs):
        return "It was not measured." if is_held_out or has_steps else "No step was made."
    if is_held_out:
        return "It is measured before training, along the way and at the end."
    return "No step has measured it yet." if has_steps else "The curve starts with the first step."
