"""Says why the held-out figures of some runs cannot be ranked against each other."""

from collections.abc import Container, Mapping
from typing import Any

from millpond_platform.common.errors import InputError
from millpond_platform.common.messages import Message, say
from millpond_platform.results.result import HeldOutRows
from millpond_platform.spec.methods import METHODS, MethodName
from millpond_platform.spec.settings import SETTINGS

_CHANGES_HELD_OUT_TOKENS = {
    "maxLength": "{--max-length} trims or drops long held-out rows too. Give {--eval} rows that "
    "fit the shortest length.",
    "maxExamples": "{--max-examples} changes the rows from which some are held out. Give the "
    "held-out rows with {--eval}.",
}


def require_one_method(methods: Mapping[str, MethodName]) -> None:
    if names := _two_that_differ(methods):
        one, other = (f"{name} ({METHODS[methods[name]].title})" for name in names)
        message = (
            "{one} and {other} were trained by different methods, whose losses and held-out tokens "
            "cannot be compared. Compare the runs of each method apart."
        )
        raise InputError(say(message, one=one, other=other))


def require_same_rows(hashes: Mapping[str, str], settings: Mapping[str, Mapping[str, Any]]) -> None:
    if names := _two_that_differ(hashes):
        first, second = (settings[name] for name in names)
        differing = [key for key in {**first, **second} if first.get(key) != second.get(key)]
        message = (
            "{one} and {other} were scored on different held-out tokens, so they cannot be "
            "compared. {fix}"
        )
        fix = how_to_get_same_rows(differing)
        raise InputError(say(message, one=names[0], other=names[1], fix=fix))


def how_to_get_same_rows(differing: Container[str]) -> Message:
    """Gives the cause and the fix, for two runs that differ in the settings with these keys."""
    causes = [text for key, text in _CHANGES_HELD_OUT_TOKENS.items() if key in differing]
    return say(" ".join(causes) or "Train both with the same {--eval}, tokenizer and template.")


def require_same_questions(questions: Mapping[str, object], *, have_losses: bool) -> None:
    if names := _two_that_differ(questions):
        message = "{one} and {other} differ in {--samples} or {--answer-regex}. {fix}"
        fix = say("Rank them {--by} loss.") if have_losses else "Train both with the same."
        raise InputError(say(message, one=names[0], other=names[1], fix=fix))


def require_same_graders(hashes: Mapping[str, str | None]) -> None:
    if names := _two_that_differ(hashes):
        message = (
            "{one} and {other} were rewarded by different graders, or with different weights, so "
            "their rewards cannot be compared. Train both with the same graders."
        )
        raise InputError(say(message, one=names[0], other=names[1]))


def why_losses_differ(rows: Mapping[str, HeldOutRows]) -> Message | None:
    """Returns why one method's losses on the same rows measure different things, if they do."""
    cause: str
    if names := _two_that_differ({name: own.loss_settings for name, own in rows.items()}):
        first, second = (rows[name].loss_settings for name in names)
        key = next(key for key in first | second if first.get(key) != second.get(key))
        setting = next((one.slot for one in SETTINGS.values() if one.key == key), key)
        cause = say("differ in {setting}", setting=setting)
    elif names := _two_that_differ({name: own.reference for name, own in rows.items()}):
        cause = "have different references (the base model and any parent)"
    else:
        return None
    message = "{one} and {other} {cause}, so their losses cannot be compared."
    return say(message, one=names[0], other=names[1], cause=cause)


def _two_that_differ(values: Mapping[str, object]) -> tuple[str, str] | None:
    first, *others = values
    return next(((first, name) for name in others if values[name] != values[first]), None)
