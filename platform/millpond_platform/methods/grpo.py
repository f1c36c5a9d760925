"""Group relative policy optimization (arXiv 2402.03300), and four variants of its loss."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from millpond_platform.grading.grades import Grade
from millpond_platform.methods.engine import Engine, Metrics, Row, RowScore, StepContext
from millpond_platform.methods.rollouts import Rollout, ratios_of, roll_out
from millpond_platform.packing.forest import Example, Floats
from millpond_platform.results.rollouts import has_signal
from millpond_platform.spec.plan import Plan

_MAX_CISPO_RATIO = 5
_MAX_CORRECTION = 2  # for a token that the trainer finds likelier than the sampler did


class _Reply(NamedTuple):
    example: Example
    advantage: float
    share: float  # of the step's loss, for each of its tokens
    sampled: Floats  # the sampler's log-probabilities
    reference: Floats | None = None
    old: Floats | None = None  # the trainer's, before the first update on this rollout


class _Terms(NamedTuple):
    """A reply's tokens."""

    losses: Floats
    weights: Floats
    kls: Floats
    is_clipped: Floats


class Grpo:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._options = plan, plan.method_options

    def step(self, engine: Engine, rows: Sequence[Row], context: StepContext) -> Metrics:
        rollout = roll_out(engine, self._plan, rows, context)
        own, replies = rollout.metrics(), self._with_signal(rollout)
        if not replies:
            return Metrics(0, 0, own | {"updates": 0}, rollout.tokens)
        if self._options.kl:
            with engine.as_reference():
                scored = engine.forward_rows([[reply.example] for reply in replies])
            replies = [r._replace(reference=one) for r, [one] in zip(replies, scored, strict=True)]

        norms, passes = [], []
        for _ in range(self._options.iterations):
            outputs = self._add_gradients(engine, replies)
            passes.append([*map(self._terms, replies, outputs)])
            norms.append(engine.optim_step(context.adam))
            if len(passes) == 1:
                replies = [r._replace(old=one) for r, one in zip(replies, outputs, strict=True)]
                gaps = [one - r.sampled for r, one in zip(replies, outputs, strict=True)]
                own["samplingLogprobMae"] = _mean(np.abs(gap) for gap in gaps)
        if self._options.kl:
            own["kl"] = _mean(terms.kls for terms in passes[0])
        if len(passes) > 1:
            own["clipFraction"] = _mean(terms.is_clipped for one in passes[1:] for terms in one)
        loss = fmean(sum(float(terms.losses.sum()) for terms in one) for one in passes)
        return Metrics(loss, fmean(norms), own | {"updates": len(passes)}, rollout.tokens)

    def evaluate(self, engine: Engine, rows: Sequence[Row]) -> list[RowScore]:
        """Gives no loss. What counts is the reward of the held-out replies."""
        return []

    def _add_gradients(self, engine: Engine, replies: list[_Reply]) -> list[Floats]:
        outputs = engine.forward_backward_rows(
            [[reply.example] for reply in replies],
            lambda index, outputs: [self._terms(replies[index], outputs[0]).weights],
        )
        return [one for [one] in outputs]

    def _with_signal(self, rollout: Rollout) -> list[_Reply]:
        """Returns the replies that need a pass. The others still count in the loss's divisor."""
        graded = zip(rollout.samples, rollout.grades, strict=True)
        lengths = [len(sample.tokens) for sample, grade in graded if grade.reward is not None]
        replies = []
        for prompt, samples, grades in rollout.groups():
            for sample, advantage in zip(samples, self._advantages(grades), strict=True):
                if advantage is not None:
                    share = 1 / self._divisor(len(sample.tokens), lengths)
                    replies.append(_Reply(sample.after(prompt), advantage, share, sample.log_probs))
        return replies

    def _advantages(self, grades: Sequence[Grade]) -> list[float | None]:
        rewards = [grade.reward for grade in grades if grade.reward is not None]
        if not has_signal(rewards):
            return [None] * len(grades)
        mean, scale = fmean(rewards), float(np.std(rewards)) + self._options.advantage_epsilon
        if self._options.grpo_loss == "dr_grpo":
            scale = 1
        return [None if one.reward is None else (one.reward - mean) / scale for one in grades]

    def _divisor(self, own_length: int, lengths: list[int]) -> int:
        match self._options.grpo_loss:
            case "grpo" | "gspo":
                return own_length * len(lengths)
            case "dr_grpo":
                return self._options.max_new_tokens * len(lengths)
            case "dapo" | "cispo":
                return sum(lengths)

    def _terms(self, reply: _Reply, log_probs: Floats) -> _Terms:
        options, advantage = self._options, reply.advantage
        old = log_probs if reply.old is None else reply.old
        gains = log_probs - old
        if options.grpo_loss == "gspo":
            gains = np.full_like(gains, gains.mean())
        ratios = ratios_of(gains)
        if options.grpo_loss == "cispo":
            is_clipped = ratios > _MAX_CISPO_RATIO
            weights = np.minimum(ratios, _MAX_CISPO_RATIO) * advantage
            losses = -weights * log_probs
        else:
            clipped = ratios.clip(*options.ratio_bounds("grpo")) * advantage
            is_clipped = clipped < ratios * advantage
            weights = np.where(is_clipped, 0, ratios * advantage)
            losses = -np.minimum(clipped, ratios * advantage)
        correction = np.minimum(ratios_of(old - reply.sampled), _MAX_CORRECTION)
        losses, weights, kls = losses * correction, weights * correction, np.zeros_like(gains)
        if reply.reference is not None:
            gaps = reply.reference - log_probs
            kls = ratios_of(gaps) - gaps - 1
            losses += options.kl * kls
            weights += options.kl * (ratios_of(gaps) - 1)
        return _Terms(losses * reply.share, weights * reply.share, kls, is_clipped.astype(float))


def _mean(parts: Iterable[Floats]) -> float:
    return float(np.concatenate([*parts]).mean())
