"""Fits an evaluation's recipe to its data and its subject."""

from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.data_parts import find_parts
from millpond_platform.common.errors import DataError, RecipeError
from millpond_platform.common.messages import say
from millpond_platform.common.progress import Observer
from millpond_platform.data.scored_rows import DataKind, kind_of
from millpond_platform.data.source import read_options
from millpond_platform.runs.evaluation import ROWS_PACKED_TOGETHER
from millpond_platform.spec.evaluation_request import MAX_SCORED_ROWS
from millpond_platform.spec.methods import METHODS, MethodName
from millpond_platform.spec.recipe import OWN_RECIPE, Recipe
from millpond_platform.spec.recipe_rules import require_consistent

_METHODS: dict[DataKind, MethodName] = {"pairs": "dpo", "labels": "kto", "prompts": "grpo"}
_NO_GRADER = say(
    "The data has prompts with no replies, so only a grader can score the model. Give {--reward}, "
    "{--grader} or {--reward-model}."
)


def fitted_to_data(
    recipe: Recipe, data: DataPaths, max_bytes: int, observer: Observer, *, is_reward_model: bool
) -> Recipe:
    """Returns the recipe of the method that reads such data. Its steps are never taken."""
    own = recipe.millpond
    assert own.evaluate
    asked, is_graded = own.evaluate, bool(own.graders or own.answer_regex)
    if data.held_out or data.kept_out:
        raise DataError("An evaluation scores all of its data, so it takes no held-out files.")
    changes: dict[str, object] = {}
    method: MethodName
    if is_reward_model:
        method, samples = "reward_model", 0
        changes = {"graders": (), "answer_regex": None}
        if is_graded or asked.samples:
            observer.note("A reward model writes no replies, so it only scores the data's own.")
    else:
        parts = find_parts(data, lambda _: None).train
        # The options of prompts, since any other method's refuse a prompt column by itself.
        kind = kind_of(
            parts, read_options(recipe.model_copy(update={"method": "grpo"}), data, max_bytes)
        )
        usual = (
            "grpo" if kind == "prompts with answers" and is_graded else _METHODS.get(kind, "sft")
        )
        method = asked.method or usual
        if METHODS[method].samples:  # a teacher or a value head has no part in a score
            method = "grpo" if METHODS[method].is_graded else usual
        wants_replies = is_graded or (method == "sft" and kind != "text")
        samples = MAX_SCORED_ROWS * wants_replies if asked.samples is None else asked.samples
        _require_something_to_score(method, samples, is_graded=is_graded)
    if method == "grpo":
        changes = {"group_size": 2, "max_new_tokens": asked.max_new_tokens or own.max_new_tokens}
    changes |= {
        "samples": min(samples, ROWS_PACKED_TOGETHER),  # the most that are generated at once
        "evaluate": asked.model_copy(update={"method": method, "samples": samples}),
    }
    fitted = recipe.model_copy(
        update={
            "schema_version": OWN_RECIPE,
            "method": method,
            "millpond": own.model_copy(update=changes),
        }
    )
    require_consistent(fitted)
    return fitted


def _require_something_to_score(method: MethodName, samples: int, *, is_graded: bool) -> None:
    if method == "reward_model":
        message = say("It is no reward model, so it cannot score replies. Leave {--method} out.")
        raise RecipeError(message).at("recipe.method")
    if method == "grpo" and not is_graded:
        raise RecipeError(_NO_GRADER).at("recipe.millpond.graders")
    if is_graded and not samples:
        message = say("Graders score generated replies, and {--samples} is 0. Leave it out.")
        raise RecipeError(message).at("recipe.millpond.samples")


def require_few_enough(rows: int) -> None:
    if rows > MAX_SCORED_ROWS:
        message = (
            "The data has {rows:,} rows, and an evaluation scores at most {most:,}. Choose some of "
            "them with {--max-examples}, or split the file."
        )
        raise DataError(say(message, rows=rows, most=MAX_SCORED_ROWS))
