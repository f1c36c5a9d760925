"""Runs a run's graders, each in a process of its own, and sums their scores into rewards."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, groupby
from typing import Self

from millpond_platform.common.errors import RecipeError
from millpond_platform.grading import kinds
from millpond_platform.grading.bubblewrap import why_no_sandbox
from millpond_platform.grading.child import CallError
from millpond_platform.grading.grades import Completion, Grade, Progress, joined_feedback
from millpond_platform.grading.process import Check, GraderProcess
from millpond_platform.spec.graders import Grader
from millpond_platform.system.settings import Settings

_Ask = Callable[[Sequence[Completion]], list[Grade]]


def require_runnable(specs: Sequence[Grader], *, is_sandboxed: bool) -> None:
    """Refuses graders that are malformed, or that need a sandbox which this machine lacks.

    It runs none of their code.
    """
    names = [spec.name for spec in specs]
    for index, spec in enumerate(specs):
        field = f"recipe.millpond.graders.{index}"
        try:
            if spec.name in names[:index]:
                raise RecipeError(f"Two graders are named {spec.name!r}. Rename one of them.")
            kinds.validate(spec)
            if is_sandboxed and kinds.needs_sandbox(spec) and (reason := why_no_sandbox()):
                raise RecipeError(
                    f"The grader {spec.name!r} holds code, which this service runs only in a "
                    f"sandbox. {reason} Ask the operator, or use a grader that holds no code."
                )
        except RecipeError as error:
            raise error.at(error.field or field) from None


class Graders:
    """The graders of a run, started once. `is_quiet` drops what they print."""

    def __init__(
        self,
        specs: Sequence[Grader],
        *,
        is_sandboxed: bool,
        is_quiet: bool = False,
        builders: Mapping[str, kinds.Builder] = {},
        check: Check = lambda: None,
    ) -> None:
        """`builders` are by name. Such a grader is slow to load, and so starts in a `grade`.

        `check` is called while the others load, as it is in `grade`.
        """
        settings = Settings.read()
        self._processes = [
            GraderProcess(
                spec,
                settings,
                is_sandboxed and kinds.needs_sandbox(spec),
                is_quiet,
                builders.get(spec.name),
            )
            for spec in specs
        ]
        quick = [process for process in self._processes if not process.builder]
        try:
            for process in quick:  # so that they load side by side
                process.launch()
            for process in quick:
                process.wait_until_ready(check)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for process in self._processes:
            process.stop()

    def grade(
        self,
        completions: Sequence[Completion],
        check: Check = lambda: None,
        progress: Progress | None = None,
    ) -> list[Grade]:
        """Grades replies, of which those to one prompt come together.

        `check` is called several times a second, and may raise to abandon the grading.
        """
        specs = [process.spec for process in self._processes]
        by_grader = self.grade_apart(completions, check, progress)
        return [
            _combined(specs, [grades[index] for grades in by_grader])
            for index in range(len(completions))
        ]

    def grade_apart(
        self, completions: Sequence[Completion], check: Check, progress: Progress | None = None
    ) -> list[list[Grade]]:
        """Returns each grader's own grades, before any weight."""
        return [
            _grades_of(process, completions, check, progress or Progress())
            for process in self._processes
        ]


def _grades_of(
    process: GraderProcess, completions: Sequence[Completion], check: Check, progress: Progress
) -> list[Grade]:
    def ask(some: Sequence[Completion]) -> list[Grade]:
        try:
            return process.grade(some, progress, check)
        except CallError as error:
            if len(some) > 1:
                raise
            return [Grade(kinds.reward_of_failure(process.spec), error=str(error))]

    if not (process.takes_batches and completions):
        return [grade for one in completions for grade in ask([one])]
    groups = [list(group) for _, group in groupby(completions, lambda one: one.task)]
    if len(groups) > 1 and (grades := _unless_failing(ask, completions)):
        return grades
    return list(chain.from_iterable(_grades_of_group(ask, group) for group in groups))


def _grades_of_group(ask: _Ask, group: Sequence[Completion]) -> list[Grade]:
    """Grades one prompt's replies together, less any that make the grader fail."""
    if grades := _unless_failing(ask, group):
        return grades
    grades = [ask([one])[0] for one in group]
    sound = [index for index, grade in enumerate(grades) if grade.error is None]
    if 1 < len(sound) < len(group):  # some functions compare a group's replies with each other
        together = _unless_failing(ask, [group[index] for index in sound])
        for index, grade in zip(sound, together, strict=False):
            grades[index] = grade
    return grades


def _unless_failing(ask: _Ask, completions: Sequence[Completion]) -> list[Grade]:
    try:
        return ask(completions)
    except CallError:
        return []


def _combined(specs: Sequence[Grader], grades: Sequence[Grade]) -> Grade:
    parts: dict[str, float] = {}
    terms, errors = [], []
    for spec, grade in zip(specs, grades, strict=True):
        if grade.reward is not None:
            parts[spec.name] = grade.reward
            terms.append(spec.weight * grade.reward)
        parts |= {
            f"{spec.name}/{name}": score for name, score in grade.parts.items() if name != spec.name
        }
        if grade.error is not None:
            errors.append(f"{spec.name}: {grade.error}")
    is_lost = any(grade.error is not None and grade.reward is None for grade in grades)
    if is_lost or not terms:
        return Grade(None, parts, "; ".join(errors) or None)
    # A penalty, or a grader that is only watched, has no say in whether a reply passed.
    verdicts = [
        grade.passed
        for spec, grade in zip(specs, grades, strict=True)
        if spec.weight > 0 and grade.reward is not None and grade.passed is not None
    ]
    passed = all(verdicts) if verdicts else None
    feedback = (grade.feedback for spec, grade in zip(specs, grades, strict=True) if spec.weight)
    return Grade(
        math.fsum(terms), parts, "; ".join(errors) or None, passed, joined_feedback(feedback)
    )
