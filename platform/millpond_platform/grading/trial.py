"""Tries a run's graders on a few of its rows, before anything is spent."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from millpond_platform.common.errors import GraderError, RecipeError, blaming
from millpond_platform.common.messages import say
from millpond_platform.common.tasks import CONTEXT_COLUMN, Task
from millpond_platform.common.text import counted, plain_key
from millpond_platform.grading.grades import Completion, Grade
from millpond_platform.grading.kinds import judges_in
from millpond_platform.grading.openai.faults import may_blame_the_reply
from millpond_platform.grading.runner import Graders, require_runnable
from millpond_platform.spec.graders import Grader, OpenPondGraders, RewardModelGrader
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recipe import Recipe

Note = Callable[[str], None]
Encode = Callable[[str], Sequence[int]]

_ROWS = 4
_SECONDS_FOR_MORE_ROWS = 20  # a grader that hangs costs its whole limit on each
_ANY_REPLY = "The answer is 1."  # for a row that expects none


def try_graders(
    recipe: Recipe, tasks: Sequence[bytes], encode: Encode, note: Note, *, is_sandboxed: bool
) -> None:
    """Refuses a grader that cannot start or that fails on every reply, and notes lesser faults.

    Each row is graded with its own expected reply, and with an empty one.
    """
    require_runnable(recipe.graders, is_sandboxed=is_sandboxed)
    if calls := sum(map(judges_in, recipe.graders)):
        note(
            f"Each reply that is graded takes up to {counted(calls, 'call')} to a judge. What a "
            "judge charges is in neither the estimate nor the cap."
        )
    spread = sorted({len(tasks) * index // _ROWS for index in range(_ROWS)}) if tasks else []
    pairs = [_pair(Task.model_validate_json(tasks[row]), encode) for row in spread]
    graded = []
    for index, spec in enumerate(recipe.millpond.graders):
        if not isinstance(spec, RewardModelGrader):  # which needs a worker
            with blaming(f"recipe.millpond.graders.{index}", RecipeError):
                is_trained_on = METHODS[recipe.method].is_graded and not recipe.millpond.evaluate
                if isinstance(spec, OpenPondGraders) and is_trained_on:
                    from millpond_platform.grading.openpond import require_training_reward

                    require_training_reward(spec)
                graded.append(_tried(spec, pairs, tasks, note, is_sandboxed))
                _report_failures(spec, [grade for pair in graded[-1] for grade in pair], note)
    if len(graded) == len(recipe.graders):
        _compare_with_empty(pairs, graded, note)
        if recipe.method == "sdpo":
            _note_no_feedback(recipe, pairs, graded, note)


def _pair(task: Task, encode: Encode) -> list[Completion]:
    reply = task.expected or _ANY_REPLY
    return [Completion(task, reply, encode(reply)), Completion(task, "")]


def _tried(
    spec: Grader,
    pairs: list[list[Completion]],
    tasks: Sequence[bytes],
    note: Note,
    is_sandboxed: bool,
) -> list[list[Grade]]:
    try:
        with Graders([spec], is_sandboxed=is_sandboxed, is_quiet=True) as graders:
            if isinstance(spec, OpenPondGraders):
                from millpond_platform.grading.openpond import check_fixtures

                rows = map(Task.model_validate_json, tasks)
                if left_out := check_fixtures(spec, partial(_unweighted, graders), rows):
                    fixtures = counted(len(left_out), "fixture")
                    note(f"Left out {fixtures} of {spec.name!r}, whose task is not in the data.")
            deadline = time.monotonic() + _SECONDS_FOR_MORE_ROWS
            return [graders.grade(pair) for pair in pairs if time.monotonic() < deadline]
    except GraderError as error:
        raise RecipeError(str(error)) from None


def _unweighted(graders: Graders, completions: Sequence[Completion]) -> list[Grade]:
    """A grader without weight passes nothing in a sum, but still has its fixtures to pass."""
    [grades] = graders.grade_apart(completions, lambda: None)
    return grades


def _report_failures(spec: Grader, grades: list[Grade], note: Note) -> None:
    errors = [one.error.removeprefix(f"{spec.name}: ") for one in grades if one.error is not None]
    subject, replies = f"The grader {spec.name!r}", f"{len(grades)} replies that it was tried on"
    # An optional part may fail and leave a reward, but a 0 for each failure teaches nothing.
    is_useless = len(errors) == len(grades) and not any(one.reward for one in grades)
    if is_useless and not all(map(may_blame_the_reply, errors)):
        raise RecipeError(f"{subject} failed on all {replies}. The first error: {errors[0]}")
    if errors:
        note(f"{subject} failed on {len(errors)} of the {replies}. The first error: {errors[0]}")
    elif grades and all(one.reward is None for one in grades):
        note(f"{subject} applies to none of the {replies}.")


def _note_no_feedback(
    recipe: Recipe, pairs: list[list[Completion]], graded: list[list[list[Grade]]], note: Note
) -> None:
    grades = [one for of_grader in graded for pair in of_grader for one in pair]
    has_context = any(CONTEXT_COLUMN in map(plain_key, one.task.columns) for one, _ in pairs)
    if grades and not has_context and not any(one.feedback for one in grades):
        message = (
            "The graders gave no feedback on the replies tried. Without it, SDPO learns only from "
            "groups in which a reply's reward is at least {least:g} ({--success-reward})."
        )
        note(say(message, least=recipe.millpond.success_reward))


def _compare_with_empty(
    pairs: list[list[Completion]], graded: list[list[list[Grade]]], note: Note
) -> None:
    gains = []
    for (expected, _), *by_grader in zip(pairs, *graded, strict=False):
        grades = [grade for pair in by_grader for grade in pair]
        is_scored = any(one.reward is not None for one in grades)
        if expected.task.expected and is_scored and not any(one.error for one in grades):
            gains.append(sum((full.reward or 0) - (empty.reward or 0) for full, empty in by_grader))
    if gains and max(gains) <= 0:
        note(
            f"On the {counted(len(gains), 'row')} tried, the expected reply scores no better than "
            "an empty one. Check the graders, unless they want a format that the expected replies "
            "lack."
        )
