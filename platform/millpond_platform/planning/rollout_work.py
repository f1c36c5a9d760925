"""Counts the work of a run that samples, for each length that its replies may turn out to have."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Annotated

import numpy as np

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.data.tokens import Tokens
from millpond_platform.grading.kinds import judges_in
from millpond_platform.planning import passes
from millpond_platform.planning.generation import Generation, likely_lengths, likely_replies
from millpond_platform.planning.load import Load, LoadCounter, total
from millpond_platform.planning.order import qualifying_rows, rows_of, whole_epochs_and_rest
from millpond_platform.runs.evaluation import row_groups, rows_scored
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.graders import reward_models_in
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.run_options import RunOptions

_SHARES_OF_THE_LIMIT = (0, 1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


class Grading(Document):
    """What decides how long the graders take."""

    sha256: str  # of the graders, since only the same ones tell their time
    judges: int
    reward_models: tuple[int, ...]  # the parameters of each
    held_out_replies: int
    tokens_a_reply: float  # with its prompt

    @classmethod
    def of(cls, plan: Plan, options: RunOptions) -> "Grading | None":
        if not (graders := plan.graders or options.graders):
            return None
        held_out = plan.held_out
        return cls(
            sha256=canonical_hash([one.model_dump(exclude={"name", "weight"}) for one in graders]),
            judges=sum(map(judges_in, graders)),
            reward_models=tuple(one.parameters or 0 for one in reward_models_in(graders)),
            held_out_replies=0 if options.qualify_groups else min(options.samples, held_out.rows),
            tokens_a_reply=held_out.tokens / max(held_out.examples, 1),
        )


class AtLength(Document):
    """The loads of one step with a signal in every group, and of a round of held-out replies."""

    reply_tokens: float  # on average
    sampling: Load
    update: Load  # the reference pass and every iteration
    held_out: Load  # of a validation
    shown: Load = omitted_at(Load())  # the greedy held-out replies, unless a validation makes them


class Rollouts(Document):
    subject: str  # a hash of the model and the data, which decide how long replies are
    replies: float  # in a step, on average
    prompt_tokens: float  # on average
    concurrency: int
    by_length: tuple[AtLength, ...]  # of an average step, from one token to the limit
    first: AtLength  # the first step, at the limit
    given_tokens: int | None  # the mean length that the user expects
    is_qualification: Annotated[bool, UNLESS_USED] = False

    @property
    def limit(self) -> int:
        return round(self.first.reply_tokens)

    def at(self, reply_tokens: float) -> AtLength:
        """Interpolates between the lengths that were counted."""
        counted = [one.reply_tokens for one in self.by_length]
        if not (place := bisect_left(counted, reply_tokens := min(reply_tokens, self.limit))):
            return self.by_length[0]
        low, high = self.by_length[place - 1 : place + 1]
        share = (reply_tokens - low.reply_tokens) / (high.reply_tokens - low.reply_tokens)
        return AtLength(
            reply_tokens=reply_tokens,
            sampling=low.sampling * (1 - share) + high.sampling * share,
            update=low.update * (1 - share) + high.update * share,
            held_out=low.held_out * (1 - share) + high.held_out * share,
            shown=low.shown * (1 - share) + high.shown * share,
        )


def count_rollouts(
    counter: LoadCounter, train: Tokens, held_out: Tokens, options: RunOptions, steps: Sequence[int]
) -> Rollouts:
    """Counts from these steps, of which the first is step 1. A qualification has none."""
    plan, schedule = counter.plan, counter.plan.schedule
    members, room = plan.method_options.group_size, plan.reply_room

    def generation(tokens: Tokens, rows: Sequence[int], members: int) -> Generation:
        return Generation(counter, [one.tokens for one in tokens.examples_of(rows)], members, room)

    if groups := options.qualify_groups:
        rounds, asked = [qualifying_rows(schedule, groups)], 0
        prompts, prompt_tokens = float(len(rounds[0])), train.count_in(rounds[0]) / len(rounds[0])
    else:
        rounds, asked = [rows_of(schedule, step) for step in steps], rows_scored(plan, options)
        epochs, rest = whole_epochs_and_rest(schedule)
        prompts = schedule.rows_seen / schedule.steps
        prompt_tokens = (epochs * plan.train.tokens + train.count_in(rest)) / schedule.rows_seen
    samplers = [generation(train, rows, members) for rows in rounds]
    scored = [generation(held_out, range(asked), 1)] if asked else []

    def held_out_loss(mean: int) -> Load:
        load = Load()
        for rows in row_groups(held_out, asked):
            lengths = likely_lengths(mean, room, len(rows))
            replies = np.rint(lengths).astype(int).tolist()
            made = passes.of_evaluation(plan, held_out, rows, counter.execution, replies)
            load += counter.passes(made)
            if plan.teacher:  # whose divergence is measured on sampled replies
                load += generation(held_out, rows, 1).load(lengths)
        return load

    def at(mean: int, count: int, rows: float, tokens_a_prompt: float) -> AtLength:
        """Averages the first `count` of the steps, scaled to one of this size."""
        lengths = likely_lengths(mean, room, len(rounds[0]) * members)
        tokens = rows * members * (tokens_a_prompt + mean)
        replies = total(one.load(likely_lengths(mean, room, asked)) for one in scored)
        return AtLength(
            reply_tokens=mean,
            sampling=total(one.load(lengths) for one in samplers[:count]) * (1 / count),
            update=_update(counter, train, steps[:count], mean, tokens) if steps else Load(),
            held_out=replies if plan.is_graded else held_out_loss(mean),
            shown=Load() if plan.is_graded else replies,
        )

    means = sorted({max(1, round(room * share)) for share in _SHARES_OF_THE_LIMIT})
    start = plan.base_model.revision, plan.parent and plan.parent.sha256
    # A student's replies become as long as its teacher's.
    teacher = [plan.teacher.model_dump(mode="json", exclude={"fast_paths"})] if plan.teacher else []
    return Rollouts(
        subject=canonical_hash([*start, plan.train.sha256, *teacher]),
        replies=prompts * members,
        prompt_tokens=prompt_tokens,
        concurrency=samplers[0].together,
        by_length=tuple(at(mean, len(rounds), prompts, prompt_tokens) for mean in means),
        first=at(room, 1, len(rounds[0]), train.count_in(rounds[0]) / len(rounds[0])),
        given_tokens=options.reply_tokens,
        is_qualification=bool(groups),
    )


def _update(
    counter: LoadCounter, train: Tokens, steps: Sequence[int], mean: int, tokens: float
) -> Load:
    """Counts what follows the grading of a rollout that has so many tokens before sharing."""
    plan, options = counter.plan, counter.plan.method_options
    group, packed = likely_replies(plan, mean), 0
    for rows in (passes.rows_packed(plan, train, step) for step in steps):
        replies = islice(cycle(group), len(rows) * options.group_size)
        packed += options.group_size * train.count_in(rows) + sum(replies)
    scale = tokens / packed
    made = [
        one for step in steps for one in passes.of_step(plan, train, step, counter.execution, group)
    ]
    reference = counter.passes(one for one in made if not one.is_training) * scale
    iteration = counter.passes(one for one in made if one.is_training) * scale + counter.updates()
    return reference + iteration * options.iterations
