"""Proximal policy optimization (arXiv 1707.06347), with a value head on the policy's own model.

The engine gives two outputs for each token: its log-probability, and the value before it.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from millpond_platform.methods.engine import Engine, Metrics, Row, RowScore, StepContext
from millpond_platform.methods.rollouts import ratios_of, roll_out
from millpond_platform.packing.forest import Example, Floats
from millpond_platform.packing.seeds import derived_seed
from millpond_platform.spec.plan import Plan


class _Reply(NamedTuple):
    example: Example
    log_probs: Floats  # these and the values are from before the step's first update
    values: Floats
    advantages: Floats
    returns: Floats


def advantages_of(rewards: Floats, values: Floats, gamma: float, decay: float) -> Floats:
    """Returns a reply's generalized advantage estimates (arXiv 1506.02438)."""
    advantages: Floats = rewards + gamma * np.append(values[1:], 0) - values
    for at in reversed(range(len(advantages) - 1)):
        advantages[at] += gamma * decay * advantages[at + 1]
    return advantages


class Ppo:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._options = plan, plan.method_options

    def step(self, engine: Engine, rows: Sequence[Row], context: StepContext) -> Metrics:
        rollout = roll_out(engine, self._plan, rows, context)
        rewarded = [
            (sample.after(prompt), grade.reward)
            for prompt, samples, grades in rollout.groups()
            for sample, grade in zip(samples, grades, strict=True)
            if grade.reward is not None
        ]
        own = rollout.metrics() | {"noSignalShare": 1 - len(rewarded) / len(rollout.samples)}
        if not rewarded:
            return Metrics(0, 0, own | {"updates": 0}, rollout.tokens)
        examples, rewards = zip(*rewarded, strict=True)
        replies = self._scored(engine, examples, rewards, own)

        size, norms, figures = self._options.minibatch_size or len(replies), [], []
        random = np.random.default_rng(derived_seed("ppo", self._plan.optimizer.seed, context.step))
        for _ in range(self._options.iterations):
            order = random.permutation(len(replies))
            for start in range(0, len(replies), size):
                minibatch = [replies[at] for at in sorted(order[start : start + size])]
                figures.append(self._add_gradients(engine, minibatch))
                norms.append(engine.optim_step(context.adam))
        means = np.mean(figures, 0).tolist()
        names = ("policyLoss", "valueLoss", "clipFraction", "valueClipFraction")
        own |= dict(zip(names, means, strict=True)) | {"updates": len(norms)}
        loss = means[0] + self._options.value_weight * means[1]
        return Metrics(loss, fmean(norms), own, rollout.tokens)

    def evaluate(self, engine: Engine, rows: Sequence[Row]) -> list[RowScore]:
        """Gives no loss. What counts is the reward of the held-out replies."""
        return []

    def _scored(
        self,
        engine: Engine,
        examples: Sequence[Example],
        rewards: Sequence[float],
        metrics: dict[str, float],
    ) -> list[_Reply]:
        """Returns the replies with their advantages, which are standardized over all tokens."""
        options, rows = self._options, [[example] for example in examples]
        references = outputs = engine.forward_rows(rows)
        if options.kl:
            with engine.as_reference():
                references = engine.forward_rows(rows)
        replies, gaps = [], []
        for example, reward, [old], [first] in zip(
            examples, rewards, outputs, references, strict=True
        ):
            log_probs, values = old.T
            gaps.append(log_probs - first[:, 0])
            earned = -options.kl * gaps[-1]
            earned[-1] += reward
            gains = advantages_of(earned, values, options.gamma, options.gae_lambda)
            replies.append(_Reply(example, log_probs, values, gains, gains + values))
        gains = np.concatenate([one.advantages for one in replies])
        returns = np.concatenate([one.returns for one in replies])
        metrics["meanReturn"] = float(returns.mean())
        metrics["explainedVariance"] = (
            float(1 - gains.var() / returns.var()) if returns.var() else 0
        )
        if options.kl:
            metrics["kl"] = float(np.concatenate(gaps).mean())
        mean, scale = gains.mean(), gains.std() + options.advantage_epsilon
        return [one._replace(advantages=(one.advantages - mean) / scale) for one in replies]

    def _add_gradients(self, engine: Engine, replies: list[_Reply]) -> Floats:
        """Returns the two losses and the two clipped shares, as means over the tokens."""
        tokens = sum(len(one.values) for one in replies)
        outputs = engine.forward_backward_rows(
            [[one.example] for one in replies],
            lambda at, found: [self._terms(replies[at], found[0])[0] / tokens],
        )
        terms = [self._terms(one, found)[1] for one, [found] in zip(replies, outputs, strict=True)]
        means: Floats = np.concatenate(terms).mean(0)
        return means

    def _terms(self, reply: _Reply, outputs: Floats) -> tuple[Floats, Floats]:
        """Returns for each token the weights of its outputs, and its part of those four means."""
        options, (log_probs, values) = self._options, outputs.T
        ratios = ratios_of(log_probs - reply.log_probs)
        gain = ratios * reply.advantages
        clipped_gain = ratios.clip(*options.ratio_bounds("ppo")) * reply.advantages
        near = values.clip(reply.values - options.value_clip, reply.values + options.value_clip)
        miss, clipped_miss = reply.returns - values, reply.returns - near
        are_clipped = np.stack([clipped_gain < gain, clipped_miss**2 > miss**2], 1)
        weights = np.where(are_clipped, 0, np.stack([gain, options.value_weight * miss], 1))
        losses = [-np.minimum(gain, clipped_gain), np.maximum(miss**2, clipped_miss**2) / 2]
        return weights, np.column_stack([*losses, are_clipped])
