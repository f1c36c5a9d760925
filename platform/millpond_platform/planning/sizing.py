"""Chooses a token budget, and finds the micro-batches of a plan that take the most memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from millpond_platform.data.tokens import Tokens
from millpond_platform.packing.fast_paths import KEPT_ATTENTION_KEYS, padded_keys, query_spans
from millpond_platform.packing.forest import MicroBatch
from millpond_platform.packing.legs import levels_of
from millpond_platform.planning.memory import Largest
from millpond_platform.planning.order import first_rows
from millpond_platform.planning.passes import Passes, of_step, steps_holding
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.plan import Plan

# Past these sizes a micro-batch runs no faster, and is worth its memory only for what it shares.
_SATURATING_TOKENS = {"cpu": 1_024, "cuda": 8_192}
# What a pass costs however small it is, in tokens: reading the weights, dispatching and ZeRO.
_TOKENS_PER_PASS = {"cpu": 80, "cuda": 256}
# What a pass costs that only goes forward, as a share of one that is trained.
_FORWARD_SHARE, _FORWARD_SHARE_IN_FULL = 1 / 2, 1 / 3
_MAX_BUDGET = 65_536
_SHARING_WORTH_KEEPING = 1.05
_SAMPLED_STEPS, _REPLIES_SAMPLED = 8, 128
_ROWS_PACKED_FOR_MEMORY = 800

_ROWS_PACKED_FOR_TRIAL = 2_000
_MIN_TRIAL_STEPS = 8
# Past this many, only the first epoch is looked through: it has every row, and orders take time.
_ROWS_MEASURED = 200_000


def best_budget(plan: Plan, tokens: Tokens, execution: Execution) -> int:
    """Returns the smallest budget that keeps the device busy and nearly all of the sharing.

    It also weighs the second forward pass that a row needs if it does not fit.
    """
    saturating = budget = _SATURATING_TOKENS[execution.device]
    forward_share = _FORWARD_SHARE_IN_FULL if plan.is_full else _FORWARD_SHARE

    steps = (
        min(_SAMPLED_STEPS, steps_holding(plan, _REPLIES_SAMPLED))
        if plan.samples
        else _SAMPLED_STEPS
    )

    def cost(size: int) -> float:
        computed = batches = 0.0
        for passes in _of_first_steps(plan, tokens, steps, execution.with_budget(size)):
            weight = 1 if passes.is_training else forward_share
            computed += weight * sum(one.tokens.size for one in chain(*passes.shares))
            batches += weight * sum(map(len, passes.shares))
        return computed + _TOKENS_PER_PASS[execution.device] * max(batches, computed / saturating)

    least = cost(_MAX_BUDGET)
    while cost(budget) > least * _SHARING_WORTH_KEEPING:
        budget = min(_MAX_BUDGET, budget * 9 // 8)
    return budget


def largest_batch(plan: Plan, tokens: Tokens, execution: Execution) -> Largest:
    """Sizes the largest micro-batch: exactly for a short plan, and by a bound for a long one."""
    most_steps = steps_holding(plan, _ROWS_PACKED_FOR_MEMORY)
    made = [*_of_first_steps(plan, tokens, most_steps, execution)]
    sizes = [size_of(batch, execution.device) for share in _trained(made) for batch in share]
    largest = Largest(*map(max, zip(*sizes, strict=True)))
    if plan.schedule.steps <= most_steps and not plan.samples:
        return largest
    seen = largest.tokens
    fullest = 2 * seen
    if plan.samples:  # shorter replies may fill a pass better than the longest do
        replies = plan.optimizer.rows_per_step * plan.method_options.group_size
        fullest = min(fullest, replies * plan.longest_example)
    most = max(seen, plan.longest_example - 1, min(execution.token_budget, fullest))
    largest = Largest(*(count * most // seen for count in largest))
    if not plan.distills:
        return largest
    longest = max(plan.train.longest_lesson + plan.reply_room, plan.longest_example)
    read = max(_tokens(batch) for share in _teachers(made) for batch in share)
    filled = min(execution.token_budget, plan.replies_per_step * longest)
    return largest._replace(teachers_tokens=max(read, longest, filled))


def size_of(batch: MicroBatch, device: str) -> Largest:
    def kept_scores(start: int, end: int) -> int:
        """Counts a block that passes the limit up to it, since a shorter branch would keep that."""
        spans = np.minimum(query_spans(start, end, device), KEPT_ATTENTION_KEYS).tolist()
        return sum((last - first) * padded_keys(last) for first, last in spans)

    scores = kept_scores(0, batch.borrowed) + sum(
        kept_scores(len(part.path) - (part.end - part.start), len(part.path))
        for part in batch.segments or ()
    )
    levels = levels_of(batch.segments, device, for_kernel=True) if batch.segments else []
    repeats = [leg.repeated for level in levels for leg in level]
    legs = len(repeats) + (batch.borrowed > 0)
    return Largest(_tokens(batch), scores, batch.borrowed, legs, sum(repeats))


def _of_first_steps(
    plan: Plan, tokens: Tokens, most: int, execution: Execution
) -> Iterator[Passes]:
    for step in range(1, min(plan.schedule.steps, most) + 1):
        yield from of_step(plan, tokens, step, execution)


def _trained(passes: Iterable[Passes]) -> Iterator[list[MicroBatch]]:
    """Yields the workers' shares that have a backward pass. The others keep no activations."""
    return (share for one in passes if one.is_training for share in one.shares)


def _teachers(passes: Iterable[Passes]) -> Iterator[list[MicroBatch]]:
    return (share for one in passes if one.is_teachers for share in one.shares)


def steps_to_try(plan: Plan, tokens: Tokens) -> list[int]:
    """Returns the steps to pack in search of the largest passes: all of them, in a short plan.

    A long plan gives the step with the longest example, and some of each size. A step is cut
    evenly, so its passes may be fuller than those of a larger one.
    """
    schedule, size = plan.schedule, plan.optimizer.rows_per_step
    most = max(_MIN_TRIAL_STEPS, _ROWS_PACKED_FOR_TRIAL // size)
    if plan.samples:  # whose steps differ little, since the replies make up most of them
        most = steps_holding(plan, _REPLIES_SAMPLED)
    if schedule.steps <= most:
        return list(range(1, schedule.steps + 1))
    rows = first_rows(schedule, max(_ROWS_MEASURED, tokens.rows))
    row_tokens = np.diff(tokens.example_starts[tokens.row_starts])
    totals = np.add.reduceat(row_tokens[rows], np.arange(0, len(rows), size))
    by_total = np.argsort(totals, kind="stable")
    wanted = np.linspace(totals.min(), totals.max(), most)
    spread = by_total[np.searchsorted(totals[by_total], wanted)]
    lengths = [np.maximum.reduceat(tokens.lengths, tokens.row_starts[:-1])]
    if plan.teaches_itself:
        lengths.append(np.array([lesson.length for lesson in tokens.each_lesson()]))
    longest = [one[rows].argmax() // size for one in lengths]
    return sorted({int(step) + 1 for step in (*spread, *longest)})


def largest_passes(
    plan: Plan,
    tokens: Tokens,
    steps: Sequence[int],
    execution: Execution,
    *,
    of_teacher: bool = False,
) -> list[MicroBatch]:
    """Returns the pass with the most tokens and the one with the longest path, each after its stem.

    A long path costs more where attention keeps its scores.
    """
    # Shorter replies may fill a pass better than the longest do.
    lengths = {-(-plan.reply_room * quarters // 4) for quarters in range(1, 5)}
    passes = chain.from_iterable(
        of_step(plan, tokens, step, execution, [length])
        for step in steps
        for length in sorted(lengths)
    )
    shares = _teachers(passes) if of_teacher else _trained(passes)
    groups = [group for share in shares for group in _with_stems(share)]
    fullest = max(groups, key=lambda group: (_tokens(group[-1]), _longest_path(group[-1])))
    deepest = max(groups, key=lambda group: (_longest_path(group[-1]), _tokens(group[-1])))
    return fullest if deepest is fullest else fullest + deepest


def _with_stems(share: Sequence[MicroBatch]) -> Iterator[list[MicroBatch]]:
    stem: list[MicroBatch] = []
    for batch in share:
        if batch.is_stem:
            stem = [batch]
        elif batch.borrowed:  # twice, since the stem's gradients are there only after the first
            yield [*stem, batch, batch]
        else:
            yield [batch]


def _tokens(batch: MicroBatch) -> int:
    return batch.borrowed + batch.tokens.size


def _longest_path(batch: MicroBatch) -> int:
    return max((len(part.path) for part in batch.segments or ()), default=batch.tokens.shape[1])
