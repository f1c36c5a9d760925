"""Samples a group of replies to each of a step's prompts, and has them graded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from millpond_platform.grading.grades import Grade
from millpond_platform.methods.engine import Engine, Row, StepContext
from millpond_platform.packing.forest import Floats
from millpond_platform.packing.samples import Sample, SampleRequest
from millpond_platform.packing.seeds import derived_seed
from millpond_platform.results.rollouts import has_signal
from millpond_platform.spec.plan import Plan

_MAX_LOG_RATIO = 20  # past which an exponential would overflow the gradient


class Rollout(NamedTuple):
    """A step's replies and their grades, group after group."""

    prompts: list[NDArray[np.int32]]
    samples: list[Sample]
    grades: list[Grade]

    def groups(self) -> Iterator[tuple[NDArray[np.int32], list[Sample], list[Grade]]]:
        size = len(self.samples) // len(self.prompts)
        for number, prompt in enumerate(self.prompts):
            members = slice(number * size, (number + 1) * size)
            yield prompt, self.samples[members], self.grades[members]

    @property
    def tokens(self) -> int:
        """Counts the tokens before sharing, with the prompt once for each reply."""
        return sum(len(prompt) + len(one.tokens) for prompt, own, _ in self.groups() for one in own)

    def metrics(self, *, is_graded: bool = True) -> dict[str, float]:
        of_replies = {
            "replyTokens": fmean(len(sample.tokens) for sample in self.samples),
            "cutOffShare": fmean(sample.is_cut for sample in self.samples),
            "entropy": float(np.concatenate([one.entropies for one in self.samples]).mean()),
        }
        if not is_graded:
            return of_replies
        by_group = [
            [grade.reward for grade in grades if grade.reward is not None]
            for _, _, grades in self.groups()
        ]
        metrics = {
            "noSignalShare": fmean(not has_signal(rewards) for rewards in by_group),
            **of_replies,
            "graderErrors": sum(grade.error is not None for grade in self.grades),
        }
        if rewards := [reward for of_group in by_group for reward in of_group]:
            metrics = {"meanReward": fmean(rewards), "rewardStd": pstdev(rewards)} | metrics
        parts = defaultdict(list)
        for grade in self.grades:
            for name, score in grade.parts.items():
                parts[f"reward/{name}"].append(score)
        if len(parts) > 1:
            metrics |= {name: fmean(scores) for name, scores in parts.items()}
        return metrics


def ratios_of(log_ratios: Floats) -> Floats:
    return np.exp(np.minimum(log_ratios, _MAX_LOG_RATIO))


def requests_for(
    plan: Plan, prompts: Sequence[NDArray[np.int32]], step: int, members: int
) -> list[SampleRequest]:
    options = plan.method_options
    return [
        SampleRequest(
            prompt,
            max_tokens=options.max_new_tokens,
            stop_ids=plan.stop_token_ids,
            # By the row's place in the step, since a step may have one row twice.
            seed=derived_seed("rollout", plan.optimizer.seed, step, place, member),
            temperature=options.temperature,
            top_p=options.top_p,
        )
        for place, prompt in enumerate(prompts)
        for member in range(members)
    ]


def roll_out(engine: Engine, plan: Plan, rows: Sequence[Row], context: StepContext) -> Rollout:
    prompts, members = [row.examples[0].tokens for row in rows], plan.method_options.group_size
    samples = engine.sample(requests_for(plan, prompts, context.step, members))
    return Rollout(prompts, samples, context.grade(samples))
