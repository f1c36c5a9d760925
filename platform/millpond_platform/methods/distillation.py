"""Distillation on the student's own replies. The four methods differ only in their teacher.

`opd` (arXiv 2306.13649) has another model. The others have the student itself, shown a solution
(`opsd`, 2601.18734), a demonstration (`sdft`, 2601.19897), or a reply that succeeded (`sdpo`,
2601.20802).
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from millpond_platform.grading.grades import Grade
from millpond_platform.methods.advice import advice_for
from millpond_platform.methods.engine import Engine, Metrics, Row, RowScore, StepContext
from millpond_platform.methods.rollouts import requests_for, roll_out
from millpond_platform.packing.forest import Example
from millpond_platform.packing.samples import Sample
from millpond_platform.spec.plan import Plan


class Distillation:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def step(self, engine: Engine, rows: Sequence[Row], context: StepContext) -> Metrics:
        rollout = roll_out(engine, self._plan, rows, context)
        examples, shown, idle_groups = [], [], 0
        for row, (prompt, samples, grades) in zip(rows, rollout.groups(), strict=True):
            taught = [*self._teachers_prompts(row, samples, grades, context)]
            idle_groups += not taught
            examples += [sample.after(prompt) for sample, _ in taught]
            shown += [sample.after(teachers) for sample, teachers in taught]
        own = rollout.metrics(is_graded=self._plan.is_graded)
        if self._plan.is_graded:
            own["noSignalShare"] = idle_groups / len(rows)
        if not examples:
            return Metrics(0, 0, own | {"updates": 0}, rollout.tokens)

        lengths = [one.trained_count for one in examples]
        is_by_reply, tokens = self._plan.method == "sdft", sum(lengths)
        divisors = [length * len(lengths) if is_by_reply else tokens for length in lengths]
        weights = [np.full(n, 1 / divisor) for n, divisor in zip(lengths, divisors, strict=True)]
        divergences = engine.distill(examples, shown, weights)
        loss = float(np.concatenate(weights) @ np.concatenate(divergences))
        return Metrics(loss, engine.optim_step(context.adam), own | {"updates": 1}, rollout.tokens)

    def evaluate(self, engine: Engine, rows: Sequence[Row]) -> list[RowScore]:
        """Scores the divergence from another model, or else the expected reply as SFT does.

        A model comes closer to itself by collapsing too, so that divergence is no measure.
        """
        prompts = [row.examples[0].tokens for row in rows]
        if self._plan.teacher:
            samples = engine.sample(requests_for(self._plan, prompts, step=0, members=1))
            examples = [*map(Sample.after, samples, prompts)]
            return [
                RowScore(float(one.mean()), 1) for one in engine.divergences(examples, examples)
            ]
        answers = [row.lesson.answer for row in rows if row.lesson]
        log_probs = engine.forward([*map(Example.of_reply, prompts, answers)])
        return [RowScore(-float(one.sum()), len(one)) for one in log_probs]

    def _teachers_prompts(
        self, row: Row, samples: list[Sample], grades: list[Grade], context: StepContext
    ) -> Iterator[tuple[Sample, NDArray[np.int32]]]:
        """Yields each reply that the teacher can help with, and what it reads before that reply."""
        prompt = row.lesson.prompt if row.lesson else row.examples[0].tokens
        if not (row.lesson and row.lesson.advice_room):
            yield from ((sample, prompt) for sample in samples)
            return
        chosen = advice_for(grades, self._plan.method_options.success_reward)
        shown = {one: samples[one] if isinstance(one, int) else one for one in chosen}
        prompts = {
            key: np.insert(prompt, row.lesson.advice_at, context.advise(advice))
            for key, advice in shown.items()
            if advice is not None
        }
        for sample, key in zip(samples, chosen, strict=True):
            if key in prompts:
                yield sample, prompts[key]
