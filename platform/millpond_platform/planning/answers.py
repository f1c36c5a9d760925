"""Finds out, before anything is sampled, whether an answer pattern could ever match a reply."""

import re
from collections.abc import Iterator
from itertools import islice

from millpond_platform.common.errors import RecipeError
from millpond_platform.common.messages import say
from millpond_platform.common.progress import Observer
from millpond_platform.common.text import counted
from millpond_platform.data.tokens import Tokens
from millpond_platform.grading.matching import SECONDS_TO_MATCH, answers

_ANSWERS_TRIED = 100
_LONGEST_BARE_ANSWER = 200  # characters
_NUMBER = re.compile(r"-?[\d.,]+([eE][+-]?\d+)?")
# As pandas, a spreadsheet or another script's keyboard writes a number, and a model does not.
_UNUSUAL_NUMBER = re.compile(r".*(\.0+|[eE][+-]?\d+|[^\x00-\x7f])")
_FLAG = say("{--answer-regex}")


def expected_answers(tokens: Tokens) -> Iterator[str]:
    tasks = map(tokens.task_of, range(len(tokens.tasks)))
    return (task.expected for task in tasks if task.expected is not None)


def check_answers(
    pattern: str, prompts: Tokens, observer: Observer, side: str = "training"
) -> None:
    """An expected answer in which the pattern finds nothing is a bare one, and counts whole."""
    if not prompts.rows:
        fix = say("Ask for some with {--samples}, and hold rows out with {--eval}.")
        raise _refusal(" is for generated replies to held-out rows. " + fix)
    every = expected_answers(prompts)
    if not (first := list(islice(every, _ANSWERS_TRIED))):
        raise _refusal(
            " compares a reply's answer with the expected one, and no "
            + ("row" if side == "training" else f"{side} row")
            + " has one. "
            + say("Name its column with {--completion-column}, or grade with {--reward}.")
        )
    try:
        found = answers(pattern, first)
    except TimeoutError:
        fault = f" takes over {SECONDS_TO_MATCH:g} s on the expected answers. Simplify it."
        raise _refusal(fault) from None
    worked = [text for text, one in zip(first, found, strict=True) if not (one or _is_bare(text))]
    if len(worked) == len(first):
        raise _refusal(
            " finds nothing in the expected replies, which are not bare answers either. "
            f"One ends {worked[0][-100:]!r}."
        )
    if worked:
        observer.note(
            _FLAG + f" finds nothing in {len(worked):,} of the first {len(first):,} expected "
            "replies, which are not bare answers either, so no reply is likely to match them."
        )
    for text, one in zip(map(str.strip, first), found, strict=True):
        if _NUMBER.fullmatch(text) and (one not in (None, text) or _UNUSUAL_NUMBER.fullmatch(text)):
            observer.note(
                _FLAG + f" compares answers as text, so where {text!r:.40} is expected, only "
                f"{one or text!r:.40} is right. Write such numbers as the model should."
            )
            break
    if missing := prompts.rows - len(first) - sum(1 for _ in every):
        rows = counted(missing, f"{side} prompt")
        observer.note(_FLAG + f" cannot grade {rows} without an expected answer.")


def _is_bare(expected: str) -> bool:
    return len(expected) <= _LONGEST_BARE_ANSWER and "\n" not in expected.strip()


def _refusal(fault: str) -> RecipeError:
    return RecipeError(_FLAG + fault).at("recipe.millpond.answerRegex")
