"""Recognizes OpenPond's recipes, and gives each in the layout of `Recipe`."""

from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.ppo_recipe import PPO_RECIPE, PpoRecipe
from millpond_platform.spec.protocol_recipes import (
    DPO_RECIPE,
    REWARD_RECIPE,
    DpoRecipe,
    Json,
    Notify,
    RewardRecipe,
    read_recipe,
)
from millpond_platform.spec.recipe import OWN_RECIPE
from millpond_platform.spec.recipe_keys import LABELS
from millpond_platform.spec.rft_recipe import RFT_RECIPE, RftRecipe

# OpenPond's stand-in where it has no recipe. It carries ours, whose version its clients refuse.
PLACEHOLDER = "openpond.unsupportedRecipe.v1"


def rollout_recipe(given: Json, at: str) -> RftRecipe | PpoRecipe | None:
    """Reads a recipe if it is OpenPond's for GRPO or for PPO."""
    if (version := given.get("schemaVersion")) == RFT_RECIPE:
        return read_recipe(RftRecipe, given, at)
    return read_recipe(PpoRecipe, given, at) if version == PPO_RECIPE else None


def in_own_layout(given: Json, at: str, notify: Notify) -> Json:
    """Translates a recipe if it is laid out otherwise. `at` is what messages call it."""
    labels = {key: given[key] for key in LABELS if key in given}
    if (version := given.get("schemaVersion")) == DPO_RECIPE:
        return labels | read_recipe(DpoRecipe, given, at).translated(at, notify)
    if asked := rollout_recipe(given, at):
        asked.require_no_submission_needed(at, notify)
        return labels | asked.translated(at, notify)
    if version == REWARD_RECIPE:
        own = read_recipe(RewardRecipe, given, at).translated(at, notify)
        notify(
            "The recipe's limits on characters and on spending apply only to OpenPond's "
            "reward_model_train job, and have no effect here."
        )
        return labels | own
    if version == PLACEHOLDER:
        if "baseModel" not in given:
            message = f"{at}: {PLACEHOLDER} alone runs nothing. Add the keys of {OWN_RECIPE}, "
            raise RecipeError(message + "beginning with baseModel.").at("recipe.baseModel")
        own = {key: given[key] for key in given if key != "unsupportedReason"}
        return own | {"schemaVersion": OWN_RECIPE}
    return given
