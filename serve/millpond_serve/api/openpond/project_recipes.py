"""Reads a project's model and its recipe."""

from contextlib import suppress
from typing import Any

from millpond_platform.common.documents import parse
from millpond_platform.common.errors import InputError, RequestError
from millpond_platform.spec.protocol_recipes import Notify
from millpond_platform.spec.recipe import BaseModelPin, Recipe
from millpond_platform.spec.recipe_input import complete_recipe, require_room_to_start
from millpond_platform.spec.translation import in_own_layout, rollout_recipe
from millpond_platform.system.settings import ServiceSettings
from millpond_platform.wire.openpond.project import ProjectContent
from millpond_platform.wire.openpond.submission import BaseModelPreference
from millpond_serve.api.openpond.recipes import require_supported

SETUP = "project.trainingSetup"


def model_of(project: ProjectContent, settings: ServiceSettings) -> BaseModelPreference | None:
    recipe = project.training_setup.recipe
    match recipe.wire() if recipe and not project.base_model else None:
        case (
            {"baseModel": {"id": str(name)}}
            | {"policyModel": {"id": str(name)}}
            | {"policyOptimization": {"policyModel": {"id": str(name)}}}
        ):
            with suppress(RequestError):  # the recipe's own check then names the fault
                return BaseModelPreference.of(name, name in settings.local_models)
    return project.base_model


def recipe_of(
    project: ProjectContent,
    model: BaseModelPreference | None,
    notify: Notify = lambda _: None,
    *,
    is_for_saving: bool = False,
) -> Recipe:
    """Returns the recipe, completed by the protocol's defaults and then by Millpond's.

    A project that is only saved may get its graders, teacher, environment and parent from a
    submission later."""
    setup, at, field = project.training_setup, f"{SETUP}.recipe", f"{SETUP}.method"
    if setup.recipe:
        require_supported(setup.recipe, at)
        if setup.method not in (None, setup.recipe.method):
            message = f"{field} differs from the recipe's, {setup.recipe.method}. Change either."
            raise RequestError("invalid_request", message, field)
    try:
        given = setup.recipe.wire() if setup.recipe else {}
        if is_for_saving and (asked := rollout_recipe(given, at)):
            given = asked.translated(at, notify)
        given = in_own_layout(given, at, notify)
        name = model.model_id if model else None if "baseModel" in given else "not chosen yet"
        flags: dict[str, Any] = {"model": name, "method": setup.method}
        recipe = complete_recipe(
            given, at, flags, lambda _: None, is_openpond=bool(given), is_check=is_for_saving
        )
        require_room_to_start(recipe)
    except InputError as error:
        raise error.at(f"{SETUP}.{error.field or 'recipe'}") from None
    pins = {key: value for key, value in model.pins().items() if value} if model else {}
    pin = parse(BaseModelPin, recipe.base_model.model_dump() | pins, f"{SETUP}.baseModel")
    return recipe.model_copy(update={"base_model": pin})
