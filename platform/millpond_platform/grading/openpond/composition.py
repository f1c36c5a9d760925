"""Runs each source on the replies that it applies to, and composes their scores into a reward."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from millpond_platform.grading.grades import Completion, Grade, Grader, joined_feedback
from millpond_platform.grading.judging import Judge, at_once
from millpond_platform.grading.openpond import model_judge
from millpond_platform.grading.openpond.attempts import Attempt, Outcome, attempt_of
from millpond_platform.grading.openpond.checks import Check, UnscorableError, check_of
from millpond_platform.grading.openpond.definitions import GraderSet, Source
from millpond_platform.grading.openpond.javascript import Verifier

_Scorer = Callable[[Sequence[Attempt]], list[Outcome]]
_Result = tuple[Source, Outcome]


def composed(graders: GraderSet, judge: Judge) -> Grader:
    scorers = [(one, _scorer(one, graders, judge)) for one in graders.sources if not one.fault]
    is_for_training = any(source.reward_eligible for source in graders.sources)

    def counted(attempt: Attempt, results: list[_Result]) -> list[_Result]:
        if attempt.is_fixture or not is_for_training:
            return results
        eligible = [result for result in results if result[0].reward_eligible]
        # A binding keeps its roles apart. Without one, the whole set is eligible or it is not.
        return results if eligible and not graders.is_bound else eligible

    def grade(completions: Sequence[Completion]) -> list[Grade]:
        attempts = [attempt_of(completion) for completion in completions]
        results: list[list[_Result]] = [[] for _ in attempts]
        for source, score in scorers:
            rows = [
                row for row, one in enumerate(attempts) if source.applies_to(one.task.get("id"))
            ]
            for row, outcome in zip(rows, score([attempts[row] for row in rows]), strict=True):
                results[row].append((source, _normalized(source, outcome)))
        return [
            _grade(own, counted(attempt, own))
            for attempt, own in zip(attempts, results, strict=True)
        ]

    return grade


def _scorer(source: Source, graders: GraderSet, judge: Judge) -> _Scorer:
    if source.kind == "model_judge":
        return partial(at_once, partial(model_judge.ask, source, judge))
    score: Callable[[Attempt], Outcome]
    if source.kind == "custom_verifier":
        score = Verifier(source, graders.assets)
    else:
        score = partial(_checked, check_of(source.kind, source.config))
    return lambda attempts: [score(attempt) for attempt in attempts]


def _checked(check: Check, attempt: Attempt) -> Outcome:
    try:
        return Outcome(float(passed := check.passes(attempt)), passed)
    except UnscorableError as error:
        return Outcome(None, error=str(error))


def _normalized(source: Source, outcome: Outcome) -> Outcome:
    if source.is_reversed and outcome.score is not None:
        return outcome._replace(score=1 - outcome.score)
    return outcome


def _grade(results: list[_Result], counted: list[_Result]) -> Grade:
    parts = {source.id: one.score for source, one in results if one.score is not None}
    error = "; ".join(f"{source.id}: {one.error}" for source, one in results if one.error) or None
    scored = [(source, one) for source, one in counted if source.id in parts]
    weight = math.fsum(source.weight for source, _ in scored)
    if not weight or any(source.is_required and source.id not in parts for source, _ in counted):
        return Grade(None, parts, error)
    # A grader that may only evaluate must not reach the weights through its words either.
    teaching = (one for source, one in scored if source.reward_eligible)
    feedback = joined_feedback(one.feedback for one in teaching)
    if any(source.hard_gate and not one.passed for source, one in scored):
        return Grade(0.0, parts, error, passed=False, feedback=feedback)
    mean = math.fsum(source.weight * parts[source.id] for source, _ in scored) / weight
    return Grade(mean, parts, error, all(one.passed for _, one in scored), feedback)
