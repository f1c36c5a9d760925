"""Counts the work of an evaluation: one pass over the rows, and one reply to each."""

from typing import Any

import numpy as np

from millpond_platform.data.tokens import Tokens
from millpond_platform.planning import passes
from millpond_platform.planning.generation import Generation, likely_lengths
from millpond_platform.planning.load import Load, LoadCounter, total
from millpond_platform.planning.rollout_work import Grading
from millpond_platform.runs.evaluation import (
    ROWS_PACKED_TOGETHER,
    likely_reply_tokens,
    questions_of,
    request_for,
    row_groups,
)
from millpond_platform.spec.run_options import RunOptions

_GROUPS_COUNTED = 4  # evenly spread, and scaled to all the replies


def count_scoring(counter: LoadCounter, tokens: Tokens, options: RunOptions) -> dict[str, Any]:
    """Returns the fields of its `Work`."""
    assert options.evaluate
    plan, context = counter.plan, counter.shape.longest_sequence
    groups = () if plan.samples else row_groups(tokens)
    forward = (passes.of_evaluation(plan, tokens, rows, counter.execution) for rows in groups)
    asked = questions_of(tokens, options.evaluate.samples or 0)
    starts = range(0, len(asked), ROWS_PACKED_TOGETHER)
    usual, longest, counted, most = Load(), Load(), 0, 0
    for start in starts[:: -(-len(starts) // _GROUPS_COUNTED) or 1]:
        group = asked[start : start + ROWS_PACKED_TOGETHER]
        requests = [request_for(one, plan, context, options.reply_limit) for one in group]
        rooms = np.array([one.max_tokens for one in requests], float)
        lengths = np.minimum(rooms, [*map(likely_reply_tokens, group)])
        if plan.samples:  # no expected reply tells the length
            lengths = likely_lengths(plan.reply_room / 2, plan.reply_room, len(group))
        replies = Generation(counter, [one.prompt for one in requests], 1, int(rooms.max()))
        usual, longest = usual + replies.load(lengths), longest + replies.load(rooms)
        counted, most = counted + len(group), max(most, int(rooms.max()))
    grading, scale = Grading.of(plan, options), len(asked) / max(counted, 1)
    return {
        **dict.fromkeys(("steps", "steps_packed", "trained_tokens", "validations"), 0),
        **dict.fromkeys(("training", "first_step"), Load()),
        "scored_rows": tokens.rows,
        "adaptation": (),
        "tokens": plan.held_out.tokens,
        "evaluation": total(map(counter.passes, forward)),
        "sampling": usual * scale,
        "longest_sampling": longest * scale,
        "sample_tokens": most or None,
        "grading": grading and grading.model_copy(update={"held_out_replies": len(asked)}),
    }
