"""Refuses a new recipe whose settings contradict each other, or could have no effect."""

from millpond_platform.common.errors import RecipeError
from millpond_platform.common.messages import say
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.recipe_keys import UNDER_METHOD
from millpond_platform.spec.settings import SETTINGS, Setting, setting_at


def require_consistent(recipe: Recipe, *, is_check: bool = False) -> None:
    document, own = recipe.model_dump(), recipe.millpond
    if own.graders and recipe.method == "reward_model":  # before the samples that they imply
        message = "A reward model writes no replies to grade. Leave out the graders, or change "
        raise RecipeError(message + say("{--method}.")).at("recipe.millpond.graders")
    unset: dict[str, list[object]] = {"alpha": [2 * recipe.lora.rank], "quantize": [None, "none"]}
    for setting in SETTINGS.values():
        is_set = setting.value_in(document) not in unset.get(setting.name, [setting.default])
        if is_set and not setting.applies_to(document):
            raise _without_effect(setting, recipe)
    if own.scorer:
        message = "millpond.scorer is set by the service, for a reward_model_train job. Remove it."
        raise RecipeError(message).at("recipe.millpond.scorer")
    if own.qualify_groups and not METHODS[recipe.method].is_graded:
        message = say(
            "Only a method that learns from rewards can be qualified. Give {--method} grpo."
        )
        raise RecipeError(message).at("recipe.method")
    of_training = own.qualify_groups, recipe.is_full, own.adapter_mode, own.needs_validations
    if own.evaluate and any(of_training):
        message = "An evaluation trains nothing. Leave out the settings of training."
        raise RecipeError(message).at("recipe.millpond.evaluate")
    if (own.reply_tokens or 0) > own.max_new_tokens:
        message = say(
            "{--reply-tokens} is {mean:,}, but {--max-new-tokens} cuts every reply off at "
            "{most:,}. Change either.",
            mean=own.reply_tokens,
            most=own.max_new_tokens,
        )
        raise RecipeError(message).at(SETTINGS["reply_tokens"].field)
    if own.early_stopping_delta and not own.early_stopping:
        message = say("{--early-stopping-delta} needs {--early-stopping}. Give both, or neither.")
        raise RecipeError(message).at(SETTINGS["early_stopping_delta"].field)
    if own.label_smoothing and own.dpo_loss in ("ipo", "hinge"):
        message = "{--label-smoothing} needs {--dpo-loss} sigmoid or sigmoid_norm. Change either."
        raise RecipeError(say(message)).at(SETTINGS["label_smoothing"].field)
    for key in ("rankingWeight", "bucketWeight"):
        if key in document["millpond"] and recipe.method != "reward_model":
            message = f"millpond.{key} is for " + say("{--method} reward_model. Remove it.")
            raise RecipeError(message).at(f"recipe.millpond.{key}")
    if recipe.method == "sft":
        _require_no_pair_limits(recipe)
        return
    title = METHODS[recipe.method].title
    if recipe.method == "grpo" and own.group_size < 2:
        message = say("GRPO compares the replies of a group. Give {--group-size} 2 or more.")
        raise RecipeError(message).at(SETTINGS["group_size"].field)
    if recipe.method == "opd" and not (own.teacher or is_check):
        message = say("OPD learns from another model. Name it with {--teacher}.")
        raise RecipeError(message).at(SETTINGS["teacher"].field)
    if METHODS[recipe.method].is_graded and not (recipe.graders or is_check):
        message = (
            "{title} needs a grader to reward its replies. Give {--reward}, {--grader}, "
            "{--answer-regex} or {--reward-model}."
        )
        raise RecipeError(say(message, title=title)).at("recipe.millpond.graders")
    if recipe.lora.dropout:
        message = (
            "{title} training compares the scores of replies, which dropout would make random. "
            "Leave out {--dropout}."
        )
        raise RecipeError(say(message, title=title)).at(SETTINGS["dropout"].field)
    if recipe.method == "reward_model" and "lm_head" in recipe.lora.target_modules:
        message = say("A reward model has no lm_head. Leave it out of {--target-modules}.")
        raise RecipeError(message).at(SETTINGS["target_modules"].field)
    if not recipe.dataset.completion_only:
        message = f"{title} training scores only replies. Set dataset.completionOnly to true."
        raise RecipeError(message).at("recipe.dataset.completionOnly")


def _without_effect(setting: Setting, recipe: Recipe) -> RecipeError:
    if setting.needs_lora and recipe.is_full:
        message = say("{flag} is for LoRA, and {--full} trains no adapter. ", flag=setting.slot)
        return RecipeError(message + "Leave out either.").at(setting.field)
    if meant := setting_at(UNDER_METHOD.get(recipe.method, {}).get(setting.name, "")):
        message = say(
            "{flag} has no effect under {--method} {given}. TRL's setting of that name is {meant}.",
            flag=setting.slot,
            given=recipe.method,
            meant=meant.slot,
        )
        return RecipeError(message).at(setting.field)
    *others, last = setting.methods
    message = say(
        "{flag} has no effect under {--method} {given}. Leave it out, or use {methods}.",
        flag=setting.slot,
        given=recipe.method,
        methods=f"{', '.join(others)} or {last}" if others else last,
    )
    return RecipeError(message).at(setting.field)


def _require_no_pair_limits(recipe: Recipe) -> None:
    for key in sorted(
        recipe.dataset.model_dump().keys() & {"maxPromptTokens", "maxCompletionTokens"}
    ):
        message = f"dataset.{key} is for preference data. " + say("For SFT, give {--max-length}.")
        raise RecipeError(message).at(f"recipe.dataset.{key}")
