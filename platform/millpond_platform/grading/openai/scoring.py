"""Turns a definition into a function that grades a batch of replies."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from millpond_platform.grading.grades import Grade, joined_feedback
from millpond_platform.grading.judging import Judge, at_once
from millpond_platform.grading.openai import model_graders, python_grader, similarity
from millpond_platform.grading.openai.definitions import (
    Definition,
    Judged,
    Leaf,
    Multi,
    Python,
    StringCheck,
    TextSimilarity,
    templates_of,
)
from millpond_platform.grading.openai.faults import Fault
from millpond_platform.grading.openai.formula import compile_formula
from millpond_platform.grading.openai.templates import (
    NotInReplyError,
    NotInRowError,
    Variables,
    fill,
)

Scorer = Callable[[Sequence[Variables]], list[Grade]]

_OPERATIONS: dict[str, Callable[[str, str], bool]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "neq": operator.ne,
    "like": operator.contains,
    "ilike": lambda text, reference: reference.casefold() in text.casefold(),
}


def scorer(grader: Definition, judge: Judge) -> Scorer:
    score = _multi(grader, judge) if isinstance(grader, Multi) else _leaf(grader, judge)

    def with_verdict(grade: Grade) -> Grade:
        if grader.pass_threshold is None or grade.reward is None:
            return grade
        return grade._replace(passed=grade.reward >= grader.pass_threshold)

    return lambda cases: [with_verdict(grade) for grade in score(cases)]


def _leaf(grader: Leaf, judge: Judge) -> Scorer:
    if isinstance(grader, Python):
        grade = python_grader.load(grader.source)
    else:
        grade = partial(_from_templates, templates_of(grader), _of_texts(grader, judge))
    if isinstance(grader, Judged):
        return partial(at_once, grade)
    return lambda cases: [grade(case) for case in cases]


def _of_texts(grader: Leaf, judge: Judge) -> Callable[[list[str]], Grade]:
    if isinstance(grader, StringCheck):
        holds = _OPERATIONS[grader.operation]
        return lambda texts: Grade(float(passed := holds(*texts)), passed=passed)
    if isinstance(grader, TextSimilarity):
        metric = similarity.metric(grader.evaluation_metric)
        return lambda texts: Grade(metric(*texts))
    assert not isinstance(grader, Python)
    return partial(model_graders.ask, grader, judge)


def _from_templates(
    templates: list[str], grade: Callable[[list[str]], Grade], variables: Variables
) -> Grade:
    try:
        texts = fill(templates, variables)
    except NotInRowError as error:
        return Grade(None, error=Fault.invalid_variable_error.because(error))
    except NotInReplyError:  # to leave it out would make a malformed reply cost nothing
        return Grade(0.0, passed=False)
    return grade(texts)


def _multi(grader: Multi, judge: Judge) -> Scorer:
    scorers = {key: scorer(leaf, judge) for key, leaf in grader.graders.items()}
    formula = compile_formula(grader.calculate_output, scorers)

    def combined(grades: Sequence[Grade]) -> Grade:
        by_key = dict(zip(scorers, grades, strict=True))
        parts = {key: one.reward for key, one in by_key.items() if one.reward is not None}
        errors = [f"{key}: {one.error}" for key, one in by_key.items() if one.error]
        reward = None
        try:
            reward = formula(parts)
        except KeyError:
            pass  # it needs a grader that gave no score, whose error says why
        except (ArithmeticError, ValueError) as error:
            errors.append(Fault.formula_parse_error.because(f"{error}, for the scores {parts}."))
        feedback = joined_feedback(one.feedback for one in grades)
        return Grade(reward, parts, " ".join(errors) or None, feedback=feedback)

    return lambda cases: [
        combined(grades) for grades in zip(*(one(cases) for one in scorers.values()), strict=True)
    ]
