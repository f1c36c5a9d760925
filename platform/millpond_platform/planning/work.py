"""Counts the work in a plan, packed as the trainer will pack it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from millpond_platform.common.documents import Document, StoredMessage
from millpond_platform.data.tokens import Tokens
from millpond_platform.models.files import ModelFiles
from millpond_platform.models.shape import ModelShape
from millpond_platform.planning import passes
from millpond_platform.planning.adaptation import describe_adaptation
from millpond_platform.planning.generation import Generation
from millpond_platform.planning.load import Load, LoadCounter, total
from millpond_platform.planning.order import (
    first_rows,
    new_rows_of,
    rows_of,
    steps_with_new_rows,
    whole_epochs_and_rest,
)
from millpond_platform.planning.pace import Pace
from millpond_platform.planning.rollout_work import Grading, Rollouts, count_rollouts
from millpond_platform.planning.scoring_work import count_scoring
from millpond_platform.results.file_list import adapter_weights_of, model_list_of
from millpond_platform.runs.evaluation import (
    likely_reply_tokens,
    questions_of,
    request_for,
    row_groups,
    validation_steps,
)
from millpond_platform.spec.execution import Execution
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.methods import METHODS, MethodName
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.run_options import RunOptions
from millpond_platform.system.storage import Storage

MAX_ROWS_PACKED = 20_000
# Of rows that have several examples, and may be packed again for the reference.
_MAX_PREFERENCE_ROWS_PACKED = 5_000
_MAX_REPLIES_PACKED = 512  # at each of several lengths


class Work(Document):
    """The computation in a plan under one Execution, from which its time is estimated."""

    execution: Execution
    method: MethodName = omitted_at("sft")
    is_full: bool = omitted_at(False)
    parameters: int
    adapter_parameters: int
    teacher_parameters: int = omitted_at(0)  # of another model
    parameters_at_hand: int = omitted_at(0)  # of the two, which need no download
    has_average: bool = omitted_at(False)  # a moving one, of the trained weights
    steps: int
    steps_packed: int
    tokens: int  # over all steps, before sharing
    trained_tokens: int
    training: Load
    first_step: Load
    evaluation: Load  # one pass over the held-out rows
    reference: Load = omitted_at(Load())  # scoring each row that is used, before step 1
    validations: int
    sampling: Load  # one round of replies
    longest_sampling: Load = Load()  # a round whose replies use all their room
    sample_tokens: int | None
    checkpoint_every: int | None
    adaptation: tuple[str, ...] = ()  # sentences on what is adapted and quantised
    is_resumed: bool = omitted_at(False)  # so it starts by reading a checkpoint
    grading: Grading | None = omitted_at(None)
    rollouts: Rollouts | None = omitted_at(None)
    reply_tokens: float = omitted_at(0.0)  # the mean that a run which samples is counted for
    pace: Pace | None = omitted_at(None)  # where the model has been timed on the hardware
    scored_rows: int = omitted_at(0)  # of an evaluation

    @property
    def trained_parameters(self) -> int:
        return self.parameters if self.is_full else self.adapter_parameters

    @property
    def checkpoint_bytes(self) -> int:
        """Sizes the trained weights, Adam's two moments and any average, all in fp32."""
        return self.trained_parameters * 4 * (3 + self.has_average)

    def with_at_hand(self, *, student: bool, teacher: bool) -> "Work":
        count = self.parameters * student + self.teacher_parameters * teacher
        return self.model_copy(update={"parameters_at_hand": count})

    @property
    def is_qualification(self) -> bool:
        return bool(self.rollouts and self.rollouts.is_qualification)

    @property
    def grades_rollouts(self) -> bool:
        return bool(self.rollouts) and (METHODS[self.method].is_graded or self.is_qualification)

    @property
    def samples_to_validate(self) -> bool:
        """Whether a validation's time depends on replies, whose lengths are not recorded."""
        return bool(self.rollouts) and self.method not in ("opsd", "sdft")

    @property
    def trains(self) -> bool:
        return not (self.is_qualification or self.scored_rows)

    @property
    def rounds(self) -> int:
        """Counts the rollouts."""
        return 1 if self.is_qualification else self.steps if self.rollouts else 0

    def with_replies_of(self, tokens: float, signal_share: float = 1) -> "Work":
        """Returns the work if replies are this long on average, and so many groups are trained."""
        if not (rollouts := self.rollouts):
            return self
        step, replies = rollouts.at(tokens), rollouts.replies
        each = rollouts.prompt_tokens + step.reply_tokens
        changes = {
            "reply_tokens": step.reply_tokens,
            "tokens": round(self.rounds * replies * each),
            "trained_tokens": round(self.steps * replies * step.reply_tokens * signal_share),
            "training": step.update * (self.steps * signal_share),
            "evaluation": step.held_out,
            "sampling": step.shown,
            "grading": self.grading and self.grading.model_copy(update={"tokens_a_reply": each}),
        }
        return self.model_copy(update=changes)

    def longest_first_step(self) -> "Work":
        """Returns the work of the first rollout and its update, if every reply is at the limit."""
        assert self.rollouts
        first = self.rollouts.model_copy(update={"by_length": (self.rollouts.first,)})
        changes = {"steps": min(self.steps, 1), "rollouts": first}
        return self.model_copy(update=changes).with_replies_of(first.limit)


class PlannedJob(Document):
    """A job's plan, with its work on each offering and the paths of its stored tokens."""

    recipe: Recipe  # pinned, and fitted to the model
    plan: Plan
    model_folder: str
    teacher_folder: str | None = omitted_at(None)
    is_on_hub: bool
    work: dict[str, Work]  # by offering
    misfits: dict[str, StoredMessage]  # why each other offering cannot run it
    notes: tuple[StoredMessage, ...]
    reward_models: tuple[str, ...] = omitted_at(())  # the paths of other jobs that hold them
    fitted: tuple[str, ...] = omitted_at(())  # settings that the model or the parent decided

    def has_weights(self) -> bool:
        return ModelFiles(self.plan.base_model.id, Path(self.model_folder), None).has_weights()

    def teacher_has_weights(self) -> bool:
        folder = self.teacher_folder
        return not folder or ModelFiles(folder, Path(folder), None).has_weights()

    def has_tokens_in(self, storage: Storage) -> bool:
        return all(map(storage.exists, self.stored_paths()))

    def stored_paths(self) -> list[str]:
        job = self.plan.base_job
        parent = filter(None, [self.parent_path, job and model_list_of(job)])
        tokens = map(self.tokens_path, (False, True))
        return [self.template_path, *tokens, *parent, *self.reward_models, *self._teacher_paths()]

    def _teacher_paths(self) -> Iterator[str]:
        if teacher := self.plan.teacher:
            yield from [adapter_weights_of(teacher.adapter.location)] if teacher.adapter else []
            yield from [model_list_of(teacher.base_job)] if teacher.base_job else []

    @property
    def parent_path(self) -> str | None:
        return f"tokens/{self.plan.parent.sha256}.safetensors" if self.plan.parent else None

    def tokens_path(self, held_out: bool) -> str:
        return f"tokens/{(self.plan.held_out if held_out else self.plan.train).sha256}.arrow"

    @property
    def template_path(self) -> str:
        return f"tokens/{self.plan.base_model.chat_template_hash}.jinja"


def count_work(
    plan: Plan,
    train: Tokens,
    held_out: Tokens,
    shape: ModelShape,
    execution: Execution,
    options: RunOptions,
) -> Work:
    schedule = plan.schedule
    counter = LoadCounter(shape, plan, execution)
    shared: dict[str, Any] = {
        "execution": execution,
        "method": plan.method,
        "is_full": plan.is_full,
        "parameters": shape.parameters,
        "adapter_parameters": counter.adapter_parameters,
        "teacher_parameters": shape.teacher.parameters if shape.teacher else 0,
        "has_average": bool(plan.method_options.teacher_rate),
        "checkpoint_every": options.checkpoint_every,
        "adaptation": tuple(describe_adaptation(plan, shape)),
        "grading": Grading.of(plan, options),
    }
    if options.evaluate:
        return Work(**shared | count_scoring(counter, held_out, options))
    if plan.samples:
        return _with_rollouts(counter, train, held_out, options, shared)
    epochs, last_rows = whole_epochs_and_rest(schedule)
    tokens = epochs * plan.train.tokens + train.count_in(last_rows)

    # The steps that are packed are scaled to the exact tokens.
    packed = _spread(plan, schedule.steps)
    steps = [counter.step(passes.of_step(plan, train, step, execution)) for step in packed]
    packed_tokens = sum(train.count_in(rows_of(schedule, step)) for step in packed)
    evaluation = total(
        counter.passes(passes.of_evaluation(plan, held_out, rows, execution))
        for rows in row_groups(held_out)
    )
    reference = Load()
    if plan.has_reference:  # held-out rows are scored for it as they are for their loss
        reference = evaluation + _reference_for_steps(train, counter)
    context, asked = shape.longest_sequence, questions_of(held_out, options.samples)
    requests = [request_for(one, plan, context) for one in asked]
    rooms = np.array([one.max_tokens for one in requests], float)
    sampling = longest_sampling = Load()
    if requests:
        replies = Generation(counter, [one.prompt for one in requests], 1, int(rooms.max()))
        sampling = replies.load(np.minimum(rooms, [*map(likely_reply_tokens, asked)]))
        longest_sampling = replies.load(rooms)

    return Work(
        **shared,
        steps=schedule.steps,
        steps_packed=len(packed),
        tokens=tokens,
        trained_tokens=epochs * plan.train.trained_tokens + train.trained_in(last_rows),
        training=total(steps) * (tokens / packed_tokens),
        first_step=steps[0],
        evaluation=evaluation,
        reference=reference,
        validations=len(validation_steps(plan, options)),
        sampling=sampling,
        longest_sampling=longest_sampling,
        sample_tokens=int(rooms.max()) if requests else None,
    )


def _with_rollouts(
    counter: LoadCounter,
    train: Tokens,
    held_out: Tokens,
    options: RunOptions,
    shared: dict[str, Any],
) -> Work:
    plan, trains = counter.plan, not options.qualify_groups
    packed = _spread(plan, plan.schedule.steps) if trains else []
    rollouts = count_rollouts(counter, train, held_out, options, packed)
    work = Work(
        **shared,
        steps=plan.schedule.steps * trains,
        steps_packed=len(packed),
        tokens=0,
        trained_tokens=0,
        training=Load(),
        first_step=rollouts.first.update,
        evaluation=Load(),
        validations=len(validation_steps(plan, options)) * trains,
        sampling=Load(),
        sample_tokens=plan.reply_room,
        rollouts=rollouts,
    )
    return work.with_replies_of(options.reply_tokens or plan.reply_room / 2)


def _spread(plan: Plan, last: int) -> list[int]:
    """Returns the steps to pack, up to the last. A long plan's are spread evenly."""
    most = MAX_ROWS_PACKED if plan.method == "sft" else _MAX_PREFERENCE_ROWS_PACKED
    count = passes.steps_holding(plan, _MAX_REPLIES_PACKED if plan.samples else most)
    return [int(step) for step in np.unique(np.linspace(1, last, count).round())]


def _reference_for_steps(train: Tokens, counter: LoadCounter) -> Load:
    """Counts the scoring of each training row that is used, with the others of its first step."""
    plan, schedule = counter.plan, counter.plan.schedule
    used = first_rows(schedule, schedule.rows)
    groups = [new_rows_of(schedule, step) for step in _spread(plan, steps_with_new_rows(schedule))]
    scored = (passes.of_reference(plan, train, rows, counter.execution) for rows in groups)
    scale = train.count_in(used.tolist()) / sum(map(train.count_in, groups))
    return total(map(counter.passes, scored)) * scale
