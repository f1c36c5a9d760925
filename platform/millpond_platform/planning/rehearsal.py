"""Chooses passes that are typical of a run, for the trainer to time on a few of its blocks."""

from collections.abc import Callable, Sequence
from itertools import accumulate, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from millpond_platform.common.documents import Document
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.data.tokens import Tokens
from millpond_platform.models.shape import ModelShape
from millpond_platform.packing.forest import MicroBatch
from millpond_platform.planning import passes
from millpond_platform.planning.generation import Generation, likely_replies
from millpond_platform.planning.load import Load, LoadCounter
from millpond_platform.planning.order import rows_of
from millpond_platform.planning.pace import Pace, TimedLoad
from millpond_platform.planning.work import Work
from millpond_platform.runs.evaluation import questions_of
from millpond_platform.spec.execution import STEP_VERSION, Execution, Hardware
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.run_options import RunOptions

DECODING_PASSES, COPIED_BYTES = 8, 256 << 20
# A run with less to compute ends in about the time that it would take to rehearse it.
_MIN_PARAMETERS, _MIN_FLOPS = 1e7, 3e11
_STEPS_COMPARED = 5
_MAX_PROMPT_TOKENS = 2_048  # in a round, since they must be read before any pass can be timed


class Round(NamedTuple):
    prompts: list[NDArray[np.int32]]
    members: int  # replies to each


class Rehearsal(NamedTuple):
    folder: Path  # with the model's config. Its weights are not needed
    plan: Plan
    execution: Execution
    batches: list[MicroBatch]  # one, after its stem if it has one
    rounds: list[Round]

    @property
    def key(self) -> str:
        """Hashes the shapes and settings that decide the times, and nothing of what rows say."""
        plan = self.plan
        adapter = None
        if not plan.is_full:
            lora = plan.published
            adapter = [lora.rank, lora.target_modules, plan.expert_rank, plan.own_lora.dropout]
        batches = [
            [one.tokens.shape, len(one.places), [len(part.path) for part in one.segments or ()]]
            for one in self.batches
        ]
        rounds = [[[*map(len, one.prompts)], one.members] for one in self.rounds]
        execution = self.execution.model_dump(mode="json", exclude={"environment"})
        model = [plan.base_model.revision, plan.heads, adapter]
        return canonical_hash([STEP_VERSION, model, execution, batches, rounds])


class Times(Document):
    """The seconds that a rehearsal's passes would take through the whole model."""

    training: float
    forward: float
    decoding: tuple[float, ...]  # of one pass of each round
    copying: float  # of `COPIED_BYTES`, which are each read and written


# Gives None where the passes cannot be timed on that hardware.
Timer = Callable[[Hardware, Rehearsal], Times | None]


def with_pace(
    work: Work,
    plan: Plan,
    train: Tokens,
    held_out: Tokens,
    shape: ModelShape,
    options: RunOptions,
    folder: Path,
    hardware: Hardware,
    timer: Timer,
) -> Work:
    """Returns the work with the times of its sample passes, where those can be had."""
    is_slight = work.parameters < _MIN_PARAMETERS or _flops(work) < _MIN_FLOPS
    # A GPU's passes need kernels that take far longer to build than an estimate may.
    if is_slight or plan.quantize or work.execution.device != "cpu":
        return work
    counter = LoadCounter(shape, plan, work.execution)
    batches = _typical_batches(work, plan, train)
    rounds = _typical_rounds(counter, train, held_out, options)
    if not (times := timer(hardware, Rehearsal(folder, plan, work.execution, batches, rounds))):
        return work

    def timed(seconds: float, *, is_training: bool) -> TimedLoad:
        load = counter.passes([passes.Passes([batches], is_training)])
        return TimedLoad(load=load + load.around_the_passes * -1, seconds=seconds)

    pace = Pace(
        training=timed(times.training, is_training=True),
        forward=timed(times.forward, is_training=False),
        decoding=tuple(
            TimedLoad(load=_decoding_pass(counter, one), seconds=seconds)
            for one, seconds in zip(rounds, times.decoding, strict=True)
        ),
        copying=TimedLoad(load=Load(memory_bytes=2 * COPIED_BYTES), seconds=times.copying),
    )
    return work.model_copy(update={"pace": pace})


def _flops(work: Work) -> float:
    sampling = work.rollouts.at(work.reply_tokens).sampling * work.rounds if work.rollouts else None
    return (work.training + work.reference + work.evaluation + (sampling or work.sampling)).flops


def _typical_batches(work: Work, plan: Plan, train: Tokens) -> list[MicroBatch]:
    """Returns the first micro-batch that is trained in a step of the median size."""
    schedule, replies = plan.schedule, []
    steps = np.linspace(1, schedule.steps, _STEPS_COMPARED).round().astype(int).tolist()
    steps.sort(key=lambda step: train.count_in(rows_of(schedule, step)))
    if plan.samples:
        replies = likely_replies(plan, work.reply_tokens)
    made = passes.of_step(plan, train, steps[len(steps) // 2], work.execution, replies)
    share = [one for one in made if one.is_training][-1].shares[0]
    return share[: 1 + share[0].is_stem]


def _typical_rounds(
    counter: LoadCounter, train: Tokens, held_out: Tokens, options: RunOptions
) -> list[Round]:
    """Returns a round of as many replies as start together, and one of the few that go on."""
    plan, members = counter.plan, 1
    if plan.samples:
        members = plan.method_options.group_size
        prompts = [one.tokens for one in train.examples_of(rows_of(plan.schedule, 1))]
    else:
        asked = questions_of(held_out, options.samples)
        prompts = [np.array(one.prompt, np.int32) for one in asked]
    if not prompts:
        return []
    together = Generation(counter, prompts, members, DECODING_PASSES + 1).together
    most = max(1, together // counter.execution.workers)
    return [_round_of(count, prompts, members) for count in sorted({max(1, most // 4), most})]


def _round_of(replies: int, prompts: Sequence[NDArray[np.int32]], members: int) -> Round:
    fitting = takewhile(lambda size: size <= _MAX_PROMPT_TOKENS, accumulate(map(len, prompts)))
    count = max(1, min(replies // members, len([*fitting])))
    return Round([*prompts[:count]], replies // count)


def _decoding_pass(counter: LoadCounter, round_: Round) -> Load:
    alone = counter.execution.model_copy(update={"workers": 1, "zero": 2})
    length = DECODING_PASSES + 1
    generation = Generation(LoadCounter(counter.shape, counter.plan, alone), *round_, length)
    return generation.decoding(np.array([length])) * (1 / DECODING_PASSES)
