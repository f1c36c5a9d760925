"""Turns a submission's recipe into a `Recipe`, and refuses one that cannot be run as it says."""

from collections.abc import Sequence

from millpond_platform.common.documents import parse
from millpond_platform.common.errors import RequestError
from millpond_platform.spec.grader_input import in_own_form
from millpond_platform.spec.graders import Grader
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.ppo_recipe import PPO_RECIPE
from millpond_platform.spec.protocol_recipes import (
    DPO_RECIPE,
    Json,
    Notify,
    RewardRecipe,
)
from millpond_platform.spec.recipe import OWN_RECIPE, SFT_RECIPE, ProtocolRecipe, Recipe
from millpond_platform.spec.recipe_input import (
    GRADED_SAMPLES,
    Trainable,
    complete_recipe,
    require_known_keys,
    require_room_to_start,
)
from millpond_platform.spec.recipe_rules import require_consistent
from millpond_platform.spec.rft_recipe import RFT_RECIPE
from millpond_platform.spec.translation import PLACEHOLDER, rollout_recipe
from millpond_platform.system.settings import ServiceSettings
from millpond_platform.wire.openpond.managed_recipe import ManagedSftRecipe
from millpond_platform.wire.openpond.submission import (
    PIN_KEYS,
    BaseModelPreference,
    PolicyRequest,
    RecipeDocument,
)

AT = "job.recipe"
_METHOD_OF = {SFT_RECIPE: "sft", DPO_RECIPE: "dpo", RFT_RECIPE: "grpo", PPO_RECIPE: "ppo"}
_MODEL_KEYS = {DPO_RECIPE: "policyModel", PPO_RECIPE: "policyOptimization.policyModel"}


def policy_recipe(
    job: PolicyRequest,
    graders: Sequence[Grader],
    settings: ServiceSettings,
    notify: Notify,
) -> Recipe:
    """Returns the recipe, with the graders of the job's `rewardSource` after any of its own."""
    given, version = with_graders(job.recipe.wire(), graders), job.recipe.schema_version
    if asked := rollout_recipe(given, AT):
        given = asked.translated(AT, notify)
    if job.execution_mode and isinstance(own := given.get("millpond") or {}, dict):
        given["millpond"] = own | {"qualifyGroups": 1, "samples": 0}
    if version == SFT_RECIPE and job.recipe.parameterization == "lora":  # which has no defaults
        recipe = parse(ProtocolRecipe, given, AT, "invalid_recipe").to_run()
        _require_same_model(job.base_model, recipe, "baseModel")
        require_known_keys(given, AT, AT)
        parse(Trainable, given, AT, "invalid_recipe")
        require_consistent(recipe)
    else:
        recipe = complete_recipe(given, AT, {}, notify, is_openpond=True)
        _require_same_model(job.base_model, recipe, _MODEL_KEYS.get(version, "baseModel"))
        given = recipe.for_submission()
    require_managed_bounds(given, settings)
    require_room_to_start(recipe)
    return recipe


def with_graders(recipe: Json, graders: Sequence[Grader]) -> Json:
    """Adds graders to a recipe that has replies to grade. A faulty one is refused later."""
    if not isinstance(own := recipe.get("millpond") or {}, dict):
        return recipe
    listed = in_own_form(own.get("graders") or [])
    has_replies = METHODS[recipe["method"]].is_graded or own.get("samples") != 0
    if not has_replies or not isinstance(listed, list) or not (listed or graders):
        return recipe
    listed += [grader.model_dump(mode="json") for grader in graders]
    return recipe | {"millpond": {"samples": GRADED_SAMPLES} | own | {"graders": listed}}


def reward_recipe(asked: RewardRecipe, model: BaseModelPreference, notify: Notify) -> Recipe:
    recipe = complete_recipe(asked.translated(AT, notify), AT, {}, notify, is_openpond=True)
    _require_same_model(model, recipe, "baseModel")
    return recipe


def require_supported(recipe: RecipeDocument, at: str) -> None:
    method, version, field = recipe.method, recipe.schema_version, f"{at}.method"
    if version not in (*_METHOD_OF, OWN_RECIPE, PLACEHOLDER):
        field, known = f"{at}.schemaVersion", ", ".join([*_METHOD_OF, OWN_RECIPE])
        raise RequestError("invalid_recipe", f"{field} should be one of {known}.", field)
    if _METHOD_OF.get(version, method) != method:
        right = next((one for one, its in _METHOD_OF.items() if its == method), OWN_RECIPE)
        message = f"{version} has no method {method}. Change {field}, or use {right}."
        raise RequestError("invalid_recipe", message, field)


def require_managed_bounds(recipe: Json, settings: ServiceSettings) -> None:
    if not settings.managed_bounds:
        return
    if recipe["parameterization"] == "full":
        message = "The operator has limited this service to LoRA. Train an adapter instead."
        raise RequestError("outside_managed_bounds", message, "recipe.parameterization")
    if recipe["method"] in ("grpo", "ppo"):  # OpenPond's recipes for them have no epochs
        recipe = recipe | {"optimizer": recipe["optimizer"] | {"epochs": 1}}
    if recipe["method"] == "grpo":  # and that one has no targets
        recipe = recipe | {"lora": recipe["lora"] | {"targetModules": ["q_proj"]}}
    parse(ManagedSftRecipe, recipe, "recipe", "outside_managed_bounds")


def _require_same_model(model: BaseModelPreference, recipe: Recipe, name: str) -> None:
    pinned = recipe.base_model.model_dump()
    for key, value in model.pins().items():
        if value != pinned[key]:
            field = f"job.baseModel.{PIN_KEYS[key]}"
            message = f"{field} must equal {AT}.{name}.{key}, which is {pinned[key]!r}."
            raise RequestError("invalid_request", message, field)
