"""Reads what an evaluation is to score: a job, a folder or a base model's name."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from millpond import parents
from millpond_platform.common.documents import parse
from millpond_platform.common.errors import InputError, ParentError
from millpond_platform.common.messages import say
from millpond_platform.results.adapter import CONFIG_FILE, PLAN_FILE, Folder
from millpond_platform.spec.evaluation_request import MAX_SUBJECTS, EvaluationRequest

_COMMIT_DIGITS = 40
_OWN_SETTINGS = ("method", "samples", "max_new_tokens")  # which mean something else in training

RecipeOf = Callable[[str], Mapping[str, Any]]  # a job's, by its id


class Subject(NamedTuple):
    name: str  # as its user gave it
    base_model: dict[str, str]  # as in a recipe
    parent: str | None = None  # the job or the folder, unless the base model itself is the subject

    def recipe(
        self, shared: Mapping[str, Any] | None, request: EvaluationRequest
    ) -> dict[str, Any]:
        """Returns any part of a recipe as this subject's evaluation.

        Every run has an adapter of its own. This one's stays at zero, so it has the least rank.
        """
        recipe = dict(shared or {})
        asked = request.model_dump() | {"subject": self.name}
        own = {**(recipe.get("millpond") or {}), "evaluate": asked}
        return recipe | {"baseModel": self.base_model, "lora": {"rank": 1}, "millpond": own}


def take_request(settings: dict[str, Any]) -> EvaluationRequest:
    """Moves out of the settings those that an evaluation reads in its own way."""
    fields = EvaluationRequest.model_fields
    given = {fields[name].alias: settings.pop(name, None) for name in _OWN_SETTINGS}
    return parse(EvaluationRequest, given)


def subjects_of(
    located: Sequence[tuple[str, str]], model: str | None, recipe_of: RecipeOf
) -> list[Subject]:
    """Takes each name with the job or the location that it stands for. `model` is for adapters."""
    if not 0 < len(located) <= MAX_SUBJECTS:
        raise InputError(f"Name between 1 and {MAX_SUBJECTS} jobs, folders or models to score.")
    subjects = [_subject(name, location, model, recipe_of) for name, location in located]
    if model and all(one.base_model["id"] != model or not one.parent for one in subjects):
        raise InputError(
            say("{--model} names the base of an adapter, and no subject is one. To score that ")
            + "model, name it among the subjects."
        )
    return subjects


def _subject(name: str, location: str, model: str | None, recipe_of: RecipeOf) -> Subject:
    if parents.is_job(location):
        plan = recipe_of(location)
    elif parents.is_base_model(location):
        return Subject(name, {"id": location})
    else:
        folder = parents.model_folder(location) or parents.adapter_folder(location)
        plan = _document(folder, PLAN_FILE) or {
            "baseModel": {"id": _document(folder, CONFIG_FILE).get("base_model_name_or_path")}
        }
    if model and plan.get("parameterization") != "full":
        return Subject(name, {"id": model}, location)
    pin: Any = plan.get("baseModel")
    match pin:
        case {"id": str(), "revision": str(commit)} if len(commit) == _COMMIT_DIGITS:
            # The Hub's main branch may have moved on since the training.
            kept = {key: str(pin[key]) for key in pin if key != "chatTemplateHash"}
            return Subject(name, kept, location)
        case {"id": str(base)} if base:
            return Subject(name, {"id": base}, location)
    message = "{name} does not say which model it was trained on. Give that with {--model}."
    raise ParentError(say(message, name=name))


def _document(folder: Folder, name: str) -> dict[str, Any]:
    """Returns a JSON file's keys, or none. Its damage is reported when the weights are read."""
    with suppress(OSError, ValueError, TypeError), folder.open(name) as file:
        return dict(json.loads(file.read()))
    return {}
