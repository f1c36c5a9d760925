"""Lists the ways in which a plan could be run, with the memory and the time of each."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from millpond_platform.data.tokens import Tokens
from millpond_platform.models.shape import ModelShape
from millpond_platform.planning.generation import Generation
from millpond_platform.planning.load import Load, LoadCounter, total
from millpond_platform.planning.memory import Largest, MemoryModel, grader_bytes
from millpond_platform.planning.passes import of_step, rows_packed, steps_holding
from millpond_platform.planning.rounds import least_cache, rounds_of
from millpond_platform.planning.sampling_memory import SamplingMemory
from millpond_platform.planning.sizing import best_budget, largest_batch
from millpond_platform.spec.execution import Execution, Rates
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.run_options import RunOptions

# Not the machine's own, which are timed: the same run must always get the same Execution.
_USUAL_RATES = {
    "cpu": Rates(2e11, 4e11, 2e10, 1e-5, 0, threads=1),
    "cuda": Rates(2e13, 3e14, 1.5e12, 1e-5, 0, threads=1),
}
_ROWS_TIMED = 32
_GAIN_WORTH_A_CHANGE = 1.05
# On a GPU, moving a whole model's gradient can take longer than the pass that made it.
_LARGER_BUDGETS = (2, 4)
# For the cache, where other work has the same memory, or where replies are only scored.
_SHARE_OF_SPARE = 0.5


@dataclass(frozen=True)
class Choices:
    plan: Plan
    tokens: Tokens
    shape: ModelShape
    options: RunOptions
    plainest: Execution  # which the others are changes of

    def each(self, *, offload: bool) -> Iterator[Execution]:
        """Yields the Executions that the options allow. An adapter's come fastest first.

        Each has the least cache that the sampler can do with.
        """
        forced = self.options.activation_checkpointing
        for zero in self._stages(offload):
            base = self.plainest.at_stage(zero).model_copy(update={"offload": offload})
            least = least_cache(self.plan, self.options, base)
            batches = {
                budget: largest_batch(self.plan, self.tokens, base.with_budget(budget))
                for budget in self._budgets(base)
            }
            for checkpointing in (False, True) if forced is None else (forced,):
                changes = {"activation_checkpointing": checkpointing}
                for budget, largest in batches.items():
                    yield self._sized(
                        base.with_budget(budget).model_copy(update=changes), largest, least
                    )

    def with_more_cache(self, execution: Execution, allowed: float) -> Execution:
        """Gives the sampler the activations' place and spare memory, as far as it can use them."""
        if not (least := execution.cache_tokens):
            return execution
        is_worth_all = self.plan.samples and execution.device == "cuda"
        spare = max(allowed - execution.predicted_peak_bytes, 0)
        most = execution.predicted_peak_bytes + spare * (1 if is_worth_all else _SHARE_OF_SPARE)
        largest = largest_batch(self.plan, self.tokens, execution)
        sizes = range(least, max(least, self._sampling(execution).usable_tokens) + 1)
        fitting = bisect_right(
            sizes, most, key=lambda size: self._sized(execution, largest, size).predicted_peak_bytes
        )
        return self._sized(execution, largest, sizes[fitting - 1])

    def _sized(self, execution: Execution, largest: Largest, cache_tokens: int) -> Execution:
        sampling = self._sampling(execution).peak_bytes(cache_tokens, execution.token_budget)
        peak = grader_bytes(self.options, execution) + self.memory_of(execution).peak_bytes(
            zero=execution.zero,
            checkpointing=execution.activation_checkpointing,
            largest=largest,
            offload=execution.offload,
            sampling_bytes=sampling,
        )
        sizes = {"cache_tokens": cache_tokens, "sampling_bytes": sampling}
        return execution.model_copy(update=sizes | {"predicted_peak_bytes": peak})

    def _sampling(self, execution: Execution) -> SamplingMemory:
        rounds = rounds_of(self.plan, self.options, execution)
        return SamplingMemory(self.memory_of(execution), rounds)

    def fastest(self, executions: Sequence[Execution]) -> Execution:
        """Returns the first, unless another is clearly faster.

        That happens in full tuning, where each pass moves gradients or weights of the model's size.
        """
        if not self.plan.is_full:
            return executions[0]
        seconds = [*map(self._seconds, executions)]
        enough = min(seconds) * _GAIN_WORTH_A_CHANGE
        return next(one for one, own in zip(executions, seconds, strict=True) if own <= enough)

    def memory_of(self, execution: Execution) -> MemoryModel:
        return MemoryModel.of(self.plan, self.shape, execution)

    def _stages(self, offload: bool) -> list[int]:
        if self.options.zero:
            return [self.options.zero]
        has_peers = self.options.workers > 1
        if not self.plan.is_full:
            return [2, 3] if has_peers and not self.plan.quantize else [2]
        # Only ZeRO 3 offloads the gradients too, so it has a use even on one worker.
        return [2, 1, 3] if has_peers else [2, 3] if offload else [2]

    def _budgets(self, execution: Execution) -> list[int]:
        """Returns the token budgets to consider, from the usual one down to the longest example."""
        if positions_depend_on_batch(self.plan, self.shape):
            return [1]  # so each example goes alone
        if self.options.token_budget:
            return [self.options.token_budget]
        longest = self.plan.longest_example - 1
        budgets = [best_budget(self.plan, self.tokens, execution)]
        while budgets[-1] > longest:
            budgets.append(max(longest, budgets[-1] * 3 // 4))
        if self.plan.is_full and execution.device == "cuda":
            budgets += [budgets[0] * factor for factor in _LARGER_BUDGETS]
        return budgets

    def _seconds(self, execution: Execution) -> float:
        plan, counter = self.plan, LoadCounter(self.shape, self.plan, execution)
        count = min(plan.schedule.steps, steps_holding(plan, _ROWS_TIMED))
        steps = (of_step(plan, self.tokens, step, execution) for step in range(1, count + 1))
        load = total(map(counter.step, steps))
        if plan.samples:  # which ZeRO 3 makes far slower
            load += self._rollout(execution.model_copy(update={"cache_tokens": 0})) * count
        return load.seconds(execution, _USUAL_RATES[execution.device])

    def _rollout(self, execution: Execution) -> Load:
        """Counts the sampling of the rows that `of_step` packs, at the same length."""
        plan, counter = self.plan, LoadCounter(self.shape, self.plan, execution)
        prompts = [one.tokens for one in self.tokens.examples_of(rows_packed(plan, self.tokens, 1))]
        generation = Generation(counter, prompts, plan.method_options.group_size, plan.reply_room)
        return generation.load(np.array([plan.reply_room], float))


def positions_depend_on_batch(plan: Plan, shape: ModelShape) -> bool:
    train, models = plan.train, filter(None, (shape, shape.teacher))
    longest = max(train.longest_example, train.longest_lesson, plan.held_out.longest_example)
    limits = (model.fixed_rope_length for model in models)
    return any(limit and longest + plan.reply_room - 1 > limit for limit in limits)
