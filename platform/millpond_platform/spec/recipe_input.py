"""Turns a recipe file, flags and defaults into one valid recipe."""

from collections.abc import Callable, Container, Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasPath, Field, ValidationError, field_validator
from pydantic_core import ErrorDetails

from millpond_platform.common.documents import LARGEST_INTEGER, Contract, Number
from millpond_platform.common.errors import RecipeError
from millpond_platform.common.messages import Message, say
from millpond_platform.spec.document_files import read_document
from millpond_platform.spec.grader_input import in_own_form, with_files_read
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recipe import (
    MAX_THREADS,
    OWN_RECIPE,
    SFT_RECIPE,
    ProtocolRecipe,
    Recipe,
)
from millpond_platform.spec.recipe_keys import LABELS, unknown_keys
from millpond_platform.spec.recipe_rules import require_consistent
from millpond_platform.spec.rollout_recipes import EXACT_ANSWER_GRADER
from millpond_platform.spec.settings import SETTINGS, sections_of, setting_at
from millpond_platform.spec.translation import in_own_layout

UNPINNED = "unpinned"
DEFAULT_LENGTH: int = SETTINGS["max_length"].default
GRADED_SAMPLES = 100  # held-out replies, where there are graders to score them
_MAX_KEYS_NAMED = 200
_UNQUOTED_TYPES = ("int_type", "float_type", "bool_type")  # pydantic's names for their faults
_MIN_WORKER_BYTES = 256 << 20  # its libraries alone take more

_NO_PINS = {"revision": UNPINNED, "tokenizerRevision": UNPINNED, "chatTemplateHash": UNPINNED}
# What the protocol requires of a recipe, and no flag sets.
_PROTOCOL_HEADER = {"schemaVersion": SFT_RECIPE, "method": "sft", "parameterization": "lora"}
_PROTOCOL_FIELDS: dict[str, dict[str, Any]] = {
    "baseModel": _NO_PINS,
    "dataset": {"trainSplit": "train", "validationSplit": "validation", "completionOnly": True},
    "resourceLimits": {
        "cpuThreads": MAX_THREADS,
        "memoryBytes": LARGEST_INTEGER,
        "wallTimeMs": LARGEST_INTEGER,
    },
}


class Trainable(Contract):
    """The further checks on a new recipe. Stored plans and submissions are spared them."""

    # A parent's weights are divided by the scale.
    alpha: Annotated[Number, Field(ge=0.001)] = Field(validation_alias=AliasPath("lora", "alpha"))
    dropout: Number = Field(validation_alias=AliasPath("lora", "dropout"))
    learning_rate: Number = Field(validation_alias=AliasPath("optimizer", "learningRate"))

    @field_validator("dropout")
    @classmethod
    def _keeps_some_input(cls, dropout: float) -> float:
        if dropout >= 1:
            raise ValueError("should be below 1, or all of the adapter's input is dropped. Try 0.1")
        return dropout

    @field_validator("learning_rate")
    @classmethod
    def _is_no_typing_mistake(cls, rate: float) -> float:
        if rate > 1:
            raise ValueError(
                "should be at most 1, and looks like a typing mistake. A usual learning rate is "
                "2e-4, which is 0.0002"
            )
        return rate


def build_recipe(
    file: Path | None,
    flags: Mapping[str, Any],
    notify: Callable[[str], None],
    *,
    is_check: bool = False,
    qualify_groups: int | None = None,
) -> Recipe:
    given = read_recipe_file(file) if file else None
    if qualify_groups is not None:
        given = as_qualification(given, qualify_groups)
    return complete_recipe(given, str(file), flags, notify, is_check=is_check)


def as_qualification(given: Mapping[str, Any] | None, groups: int) -> dict[str, Any]:
    """Makes any part of a recipe a qualification's, whose method is GRPO unless it names one."""
    recipe = {"method": "grpo", **(given or {})}
    if isinstance(own := recipe.get("millpond") or {}, Mapping):  # anything else is refused later
        recipe["millpond"] = {**own, "qualifyGroups": groups}
    return recipe


def complete_recipe(
    given: dict[str, Any] | None,
    file: str,
    flags: Mapping[str, Any],
    notify: Callable[[str], None],
    *,
    is_openpond: bool = False,
    is_check: bool = False,
) -> Recipe:
    """Returns the recipe. A flag overrides what the file gives, and that overrides the defaults.

    Only a recipe that came over OpenPond's routes has a limit on its rows that it did not set.
    One for a check of the data needs no grader.
    """
    given = in_own_layout(given or {}, file, notify)
    require_known_keys(given, file)
    for key in filter(given.__contains__, LABELS):
        notify(f"{file}: {key} is only a label, and has no effect.")
    merged = _with_defaults(given, file)

    # As in a recipe that was copied from a job's submission.
    if not is_openpond and "maxExamples" in merged["millpond"].keys() - merged["dataset"].keys():
        merged["dataset"]["maxExamples"] = merged["millpond"].pop("maxExamples")

    flags = {name: value for name, value in flags.items() if value is not None}
    if flags.get("model", merged["baseModel"].get("id")) != merged["baseModel"].get("id"):
        merged["baseModel"] |= _NO_PINS  # the file's pins belong to the file's model
    if "chat_template" in flags:
        merged["baseModel"]["chatTemplateHash"] = UNPINNED
    if graders := flags.pop("graders", None) or merged["millpond"].get("graders"):
        merged["millpond"]["graders"] = in_own_form(graders)
    for name, value in flags.items():
        SETTINGS[name].put_in(merged, value)
    if "answer_regex" in flags and merged["millpond"].get("graders") == [EXACT_ANSWER_GRADER]:
        del merged["millpond"]["graders"]  # it only stood in for a reward
    _add_method_defaults(merged)

    if isinstance(targets := merged["lora"]["targetModules"], str) and not is_openpond:
        merged["lora"]["targetModules"] = targets.replace(",", " ").split()

    has_alpha = "alpha" in merged["lora"]
    merged["lora"].setdefault("alpha", 1)
    try:
        Trainable.model_validate(merged)
        if is_openpond:
            recipe = ProtocolRecipe.model_validate(merged).to_run()
        else:
            recipe = Recipe.model_validate(merged)
    except ValidationError as error:
        raise _explained(error.errors()[0], file, flags) from None
    if not has_alpha:
        lora = recipe.lora.model_copy(update={"alpha": 2.0 * recipe.lora.rank})
        recipe = recipe.model_copy(update={"lora": lora})
    require_consistent(recipe, is_check=is_check)
    return recipe


def _add_method_defaults(merged: dict[str, Any]) -> None:
    """Fills in what follows from the method. One that does not exist is refused later."""
    method, is_full = merged["method"], merged["parameterization"] == "full"
    info = next((one for name, one in METHODS.items() if name == method), METHODS["sft"])
    merged["optimizer"].setdefault("learningRate", info.learning_rate(is_full=is_full))
    merged["optimizer"].setdefault("epochs", info.epochs)
    merged["millpond"] = {**info.defaults, **merged["millpond"]}
    if info.samples or merged["millpond"].get("graders"):
        merged["millpond"].setdefault("samples", GRADED_SAMPLES)
    if merged["schemaVersion"] in (SFT_RECIPE, OWN_RECIPE):
        merged["schemaVersion"] = OWN_RECIPE if is_full or method != "sft" else SFT_RECIPE


def _with_defaults(given: dict[str, Any], file: str) -> dict[str, Any]:
    """Returns a copy with every section, and with the fields that the protocol requires."""
    merged: dict[str, Any] = _PROTOCOL_HEADER | given
    for section, model in sections_of(Recipe).items():
        settings = {one.path[1]: one for one in SETTINGS.values() if one.path[0] == section}
        if not isinstance(own := given.get(section), dict | None):
            raise RecipeError(
                f"{file}: {section} must be a mapping of keys to values, such as "
                f"{section}.{next(iter(settings), 'wallTimeMs')}."
            )
        required = {field.alias for field in model.model_fields.values() if field.is_required()}
        defaults = {
            key: one.default
            for key, one in settings.items()
            if key in required and one.default is not None
        }
        merged[section] = _PROTOCOL_FIELDS.get(section, {}) | defaults | (own or {})
    return merged


def _explained(fault: ErrorDetails, file: str, flags: Container[str]) -> RecipeError:
    """Returns an error that names the flag, or else the file's key, that gave the bad value."""
    if across := fault.get("ctx", {}).get("at"):
        return RecipeError(f"{file}: {across} {fault['msg']}.").at(f"recipe.{across}")
    path = ".".join(map(str, fault["loc"]))
    if path == "baseModel.id" and fault["type"] == "missing":
        missing = say("No model was named. Give {--model} a Hugging Face name or a folder.")
        return RecipeError(missing).at(f"recipe.{path}")
    rule = fault["msg"].removeprefix("Input ").removeprefix("Value error, ")
    given = "empty" if fault["input"] is None else f"{fault['input']!r:.80}"
    complaint = f" is {given}: {rule[0].lower()}{rule[1:]}"
    if (setting := setting_at(path)) and setting.name in flags:
        if setting.switch:
            complaint = f" is {given}: should be true or false"
        return RecipeError(Message(setting.slot, complaint, ".")).at(setting.field)
    if fault["type"] in _UNQUOTED_TYPES and isinstance(fault["input"], str):
        complaint += ", without quotes"
    return RecipeError(f"{file}: {path}{complaint}.").at(f"recipe.{path}")


def require_known_keys(recipe: Mapping[Any, Any], file: str, field: str = "recipe") -> None:
    """Refuses unknown keys. The protocol ignores them, but their writer expects an effect."""
    given = {
        key: value
        for key, value in recipe.items()
        if key not in LABELS and (key, value) != ("continuation", None)
    }
    faults = [
        (key[:200].encode(errors="backslashreplace").decode(), fix)
        for key, fix in islice(unknown_keys(given), _MAX_KEYS_NAMED)
    ]
    if faults:
        (first, fix), *others = faults
        lines = [f"{file}: {first} is not a setting that Millpond has. {fix}"]
        lines += [f"Nor is {key}. {fix}" for key, fix in others]
        raise RecipeError("\n".join(lines)).at(f"{field}.{first}")


def require_room_to_start(recipe: Recipe) -> None:
    """Refuses a memory limit so low that it must have been meant in another unit."""
    least = _MIN_WORKER_BYTES * recipe.millpond.workers
    if (given := recipe.resource_limits.memory_bytes) < least:
        raise RecipeError(
            f"resourceLimits.memoryBytes is {given:,}, and no run can start in under {least:,}. "
            "Give it in bytes, or raise it."
        ).at("recipe.resourceLimits.memoryBytes")


def read_recipe_file(file: Path) -> dict[str, Any]:
    if not isinstance(document := read_document(file, "recipe"), dict):
        raise RecipeError(f"{file} holds no recipe: it needs keys such as lora and optimizer.")
    return with_files_read(document, file.parent)
