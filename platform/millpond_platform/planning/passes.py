"""Finds the passes that a plan's method makes, by running it on an engine that computes nothing."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, count, cycle, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from millpond_platform.data.tokens import Tokens
from millpond_platform.grading.grades import Grade
from millpond_platform.methods import method_of
from millpond_platform.methods.engine import HasReference, Row, StepContext, WeighRow
from millpond_platform.packing.cutting import Costs
from millpond_platform.packing.fast_paths import LEAST_SAVING_ON_A_GPU, FastPath, usable
from millpond_platform.packing.forest import (
    Example,
    Floats,
    MicroBatch,
    pack,
    pack_rows,
    size_together,
)
from millpond_platform.packing.samples import Sample, SampleRequest
from millpond_platform.planning.order import rows_of
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.plan import Experts, Plan
from millpond_platform.spec.recipe import Lora
from millpond_platform.spec.schedule import AdamParams
from millpond_platform.spec.targets import HEADS

_COMPILED = {FastPath.KERNEL_ATTENTION, FastPath.COMPILED_BLOCK, FastPath.COMPILED_LOSS}
_USUAL_ROW_TOKENS, _WORDS_AROUND_ADVICE = 512, 24
_MAX_ROLLOUT_TOKENS = 1 << 18  # many times the largest token budget


class Passes(NamedTuple):
    """The micro-batches of examples that are packed together."""

    shares: list[list[MicroBatch]]  # each worker's
    is_training: bool  # or else they only go forward
    is_teachers: bool = False  # which end at the hidden states
    is_taught: bool = False  # so they make the teacher's logits too, and a divergence


def pack_for(execution: Execution, examples: Sequence[Example]) -> list[list[MicroBatch]]:
    """Returns each worker's micro-batches, for the trainer and the estimator alike."""
    return pack(examples, **_packing_of(execution))


def pack_rows_for(
    execution: Execution, rows: Sequence[Sequence[Example]]
) -> list[list[MicroBatch]]:
    """Returns each worker's micro-batches, for rows that each fit one."""
    return pack_rows(rows, **_packing_of(execution))


def fits_one_pass(execution: Execution, row: Sequence[Example]) -> bool:
    """Returns whether a row can be scored and trained from one forward pass. Others need two."""
    forest = FastPath.FOREST in execution.fast_paths
    return len(row) == 1 or size_together(row, forest=forest) <= execution.token_budget


def teachers_execution(plan: Plan, execution: Execution) -> Execution:
    """Returns how the teacher runs. Another model compiles nothing, since it only goes forward."""
    if not plan.teacher:
        return execution
    return execution.model_copy(update={"fast_paths": teachers_paths(plan, execution.fast_paths)})


def teachers_paths(plan: Plan, students: Collection[FastPath]) -> tuple[FastPath, ...]:
    assert plan.teacher
    return usable({*students} & {*plan.teacher.fast_paths} - _COMPILED)


def teachers_plan(plan: Plan) -> Plan:
    """Returns a plan whose weights are held as another model's are, by which to size its passes."""
    assert plan.teacher
    changes: dict[str, Any] = dict.fromkeys(("lora", "parent", "vocabulary", "quantize", "experts"))
    if adapter := plan.teacher.adapter:
        lora = Lora.model_construct(
            rank=adapter.rank, alpha=1, dropout=0, target_modules=adapter.target_modules
        )
        changes |= {"lora": lora, "quantize": "nf4" if adapter.quantised.linears else None}
        if adapter.expert_rank:
            changes["experts"] = Experts(count=0, rank=adapter.expert_rank)
    return plan.model_copy(update=changes | {"parameterization": "lora" if adapter else "full"})


def _packing_of(execution: Execution) -> dict[str, Any]:
    has_kernels = FastPath.KERNEL_ATTENTION in execution.fast_paths
    return {
        "budget": execution.token_budget,
        "workers": execution.workers,
        "forest": FastPath.FOREST in execution.fast_paths,
        "stems": FastPath.SHARED_STEM in execution.fast_paths,
        "costs": Costs(execution.logits_cost, execution.key_cost),
        "least_saving": LEAST_SAVING_ON_A_GPU if has_kernels else 0,
    }


def steps_holding(plan: Plan, rows: int) -> int:
    """Counts the steps that take about as long to pack as so many usual rows do."""
    each = plan.optimizer.rows_per_step
    if plan.samples:
        each *= plan.method_options.group_size * -(-plan.reply_room // _USUAL_ROW_TOKENS)
    return -(-rows // each)


def rows_packed(plan: Plan, tokens: Tokens, step: int) -> list[int]:
    """Returns a step's rows. Of a vast rollout it is some of each length, with the longest."""
    rows = rows_of(plan.schedule, step)
    group = plan.method_options.group_size * max(plan.longest_example, _USUAL_ROW_TOKENS)
    if not plan.samples or len(rows) <= (most := max(2, _MAX_ROLLOUT_TOKENS // group // 2 * 2)):
        return rows
    rows.sort(key=lambda row: -tokens.count_in([row]))
    return [rows[int(place)] for place in np.linspace(0, len(rows) - 1, most)]


def of_step(
    plan: Plan, tokens: Tokens, step: int, execution: Execution, replies: Sequence[int] = ()
) -> list[Passes]:
    """Returns the passes of a step, which for a method that samples are those of one iteration.

    `replies` are the lengths of a group's replies, which by default use all their room.
    """
    engine, schedule = _CountingEngine(plan, execution, replies), plan.schedule
    rows = _rows(plan, tokens, rows_packed(plan, tokens, step))
    once = plan.method_options.model_copy(update={"iterations": 1})
    method = method_of(plan.model_copy(update={"method_options": once}))
    most = max((row.lesson.advice_room for row in rows if row.lesson), default=0)
    # At the limit it may be feedback of any length. Otherwise it is taken to be another reply.
    mean = round(fmean(replies or [plan.reply_room]))
    length = most if mean == plan.reply_room else min(most, mean + _WORDS_AROUND_ADVICE)
    advice = (np.full(length, number, np.int32) for number in count())
    context = StepContext(step, schedule.at(step), _all_different, lambda _: next(advice))
    method.step(engine, rows, context)
    return engine.passes


def of_evaluation(
    plan: Plan,
    tokens: Tokens,
    rows: Sequence[int],
    execution: Execution,
    replies: Sequence[int] = (),
) -> list[Passes]:
    engine = _CountingEngine(plan, execution, replies)
    method_of(plan).evaluate(engine, _rows(plan, tokens, rows))
    return engine.passes


def of_reference(
    plan: Plan, tokens: Tokens, rows: Sequence[int], execution: Execution
) -> list[Passes]:
    engine, method = _CountingEngine(plan, execution), method_of(plan)
    if isinstance(method, HasReference):
        method.log_probs(engine, _rows(plan, tokens, rows))
    return engine.passes


def _all_different(samples: Sequence[Sample]) -> list[Grade]:
    """Gives every group a signal, and so the most passes that a step can have."""
    return [Grade(number, feedback="Any.") for number in range(len(samples))]


def _rows(plan: Plan, tokens: Tokens, rows: Sequence[int]) -> list[Row]:
    found = (Row.of(plan, tokens, row) for row in rows)
    return [row._replace(reference=np.zeros(len(row.examples))) for row in found]


class _CountingEngine:
    """An Engine that packs as the trainer's does, notes the passes, and gives outputs of 0."""

    def __init__(self, plan: Plan, execution: Execution, replies: Sequence[int] = ()) -> None:
        self._execution, self._replies = execution, replies or [plan.reply_room]
        self._output_shape = (sum(HEADS[name] for name in plan.heads),) if plan.heads else ()
        if plan.value_gain:
            self._output_shape = (2,)
        self._teachers = teachers_execution(plan, execution)
        self.passes: list[Passes] = []

    def forward(self, examples: Sequence[Example]) -> list[Floats]:
        self.passes.append(Passes(pack_for(self._execution, examples), is_training=False))
        return self._zeros(examples)

    def forward_backward(
        self, examples: Sequence[Example], weights: Sequence[Floats]
    ) -> list[Floats]:
        self.passes.append(Passes(pack_for(self._execution, examples), is_training=True))
        return self._zeros(examples)

    def forward_rows(self, rows: Sequence[Sequence[Example]]) -> list[list[Floats]]:
        return self._by_rows(rows, is_training=False)

    def forward_backward_rows(
        self, rows: Sequence[Sequence[Example]], weigh: WeighRow
    ) -> list[list[Floats]]:
        return self._by_rows(rows, is_training=True)

    def divergences(self, examples: Sequence[Example], shown: Sequence[Example]) -> list[Floats]:
        return self._taught(examples, shown, is_training=False)

    def distill(
        self, examples: Sequence[Example], shown: Sequence[Example], weights: Sequence[Floats]
    ) -> list[Floats]:
        return self._taught(examples, shown, is_training=True)

    def optim_step(self, adam: AdamParams) -> float:
        return 0

    def sample(self, requests: Sequence[SampleRequest]) -> list[Sample]:
        """Gives replies that have no token in common."""
        lengths = enumerate(islice(cycle(self._replies), len(requests)))
        return [
            Sample(
                np.full(length, number, np.int32), np.zeros(length), np.zeros(length), is_cut=False
            )
            for number, length in lengths
        ]

    def as_reference(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _taught(
        self, examples: Sequence[Example], shown: Sequence[Example], is_training: bool
    ) -> list[Floats]:
        self.passes.append(Passes(pack_for(self._teachers, shown), False, is_teachers=True))
        self.passes.append(Passes(pack_for(self._execution, examples), is_training, is_taught=True))
        return self._zeros(examples)

    def _by_rows(self, rows: Sequence[Sequence[Example]], is_training: bool) -> list[list[Floats]]:
        by_fit: dict[bool, list[Sequence[Example]]] = {True: [], False: []}
        for row in rows:
            by_fit[fits_one_pass(self._execution, row)].append(row)
        if split := [*chain(*by_fit[False])]:
            self.forward(split)
            if is_training:
                self.passes.append(self.passes[-1]._replace(is_training=True))
        if whole := by_fit[True]:
            self.passes.append(Passes(pack_rows_for(self._execution, whole), is_training))
        return [*map(self._zeros, rows)]

    def _zeros(self, examples: Sequence[Example]) -> list[Floats]:
        return [np.zeros((one.trained_count, *self._output_shape)) for one in examples]
