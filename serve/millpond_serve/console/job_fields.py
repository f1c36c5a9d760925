"""The fields of the form for a new job, and the form's own names for what a message mentions."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import get_args

from millpond_platform.common.errors import MillpondError
from millpond_platform.common.messages import Message, Slot
from millpond_platform.common.text import typeable
from millpond_platform.planning.work import PlannedJob
from millpond_platform.spec.flags import Group
from millpond_platform.spec.methods import METHODS, MethodInfo
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.recipe import MAX_STEPS
from millpond_platform.spec.recipe_input import GRADED_SAMPLES
from millpond_platform.spec.settings import SETTINGS, Setting, setting_at
from millpond_serve.console.field_values import kind_of

# The other methods refuse dropout, so the form offers it only for SFT.
_OFFERED = {**SETTINGS, "dropout": replace(SETTINGS["dropout"], methods=("sft",))}
UNGRADED_SAMPLES = 8  # where the commands have none, so that the job's page has replies to show
_OFFERED["samples"] = replace(
    SETTINGS["samples"], default_text=f"{UNGRADED_SAMPLES}, or {GRADED_SAMPLES} with graders"
)
# With a parent, to choose "none" differs from choosing nothing.
_OFFERED["quantize"] = replace(SETTINGS["quantize"], default_text="the parent's, or none")
_BY_GROUP = sorted(_OFFERED.values(), key=lambda one: get_args(Group).index(one.group))
# The settings whose text the form reads. The model and the template have fields of their own.
FORM_SETTINGS = [one for one in _BY_GROUP if one.name not in ("model", "chat_template")]
GRADER_SETTINGS = [SETTINGS["answer_regex"]]
_OTHERS = [one for one in FORM_SETTINGS if one.name not in ("answer_regex", "skip_bad_rows")]
MAIN_SETTINGS = [one for one in _OTHERS if one.form == "main"]
_GROUP_TITLES = {"method": "Loss and sampling", "training": "Steps", "lora": "LoRA"}
# Every other setting is folded away, under its group's title.
FOLDED_SETTINGS = {
    _GROUP_TITLES.get(group, group.capitalize()): list(settings)
    for group, settings in groupby(
        (one for one in _OTHERS if one.form != "main"), key=lambda one: one.group
    )
}
DATA_FIELDS, TEMPLATE_FIELD = ("trainingFile", "validationFile"), "chatTemplate"
SIDE_FIELDS = (*DATA_FIELDS, "keptOutFile")  # as in `JobData.sides`
RECIPE_FIELD, RECIPE_FILE, PARENT_FIELD = "recipeText", "recipeFile", "resumeFrom"
REWARD_FIELD, FUNCTIONS_FIELD, GRADER_FIELD = "rewardFile", "rewardFunctions", "graderFile"
MODEL_FIELD = "rewardModel"
JOB_FIELD = "gradersOf"  # an earlier job, whose graders are used again
GRADER_UPLOADS = (REWARD_FIELD, GRADER_FIELD)
GRADER_FIELDS = (*GRADER_UPLOADS, FUNCTIONS_FIELD, MODEL_FIELD, JOB_FIELD)
UPLOAD_FIELDS = (*DATA_FIELDS, TEMPLATE_FIELD, *GRADER_UPLOADS)
KEPT_FIELDS = (*UPLOAD_FIELDS, "keptOutFile", RECIPE_FILE, JOB_FIELD)  # that name what is stored

_LABELS = {one.key: one.label for one in (*FORM_SETTINGS, SETTINGS["model"])} | {
    "chatTemplate": SETTINGS["chat_template"].label,
    "trainingFile": "Training data",
    "validationFile": "Held-out data",
    REWARD_FIELD: "Reward functions",
    GRADER_FIELD: "Grader file",
    MODEL_FIELD: "Reward model",
    PARENT_FIELD: "Continue from",
    "name": "Name",
    "gpu": "GPU type",
    "maximumSpendUsd": "Cap",
    "maximumWallSeconds": "Time limit",
    "retentionDays": "Days to keep",
    "checkpointId": "Checkpoint",
}
# The form's field for each flag, and for each path in a JobSpec that is not a setting's.
_FIELDS = {one.slot.value: one.key for one in SETTINGS.values()} | {
    "eval": "validationFile",
    "reward": REWARD_FIELD,
    "grader": GRADER_FIELD,
    "reward-model": MODEL_FIELD,
    "from": PARENT_FIELD,
    "data.parent": PARENT_FIELD,
    "max-seconds": "maximumWallSeconds",
    "caps.maxSeconds": "maximumWallSeconds",
    "max-usd": "maximumSpendUsd",
    "data.train": "trainingFile",
    "data.heldOut": "validationFile",
    "recipe.baseModel": "model",
    "caps.maxUsd": "maximumSpendUsd",
}
# The card of settings shows these under another label, or in a remark.
_IN_OTHER_WORDS = (
    *("full", "epochs", "grad_accum", "lr_schedule", "warmup_ratio", "adam_beta1", "adam_beta2"),
    *("adam_epsilon", "alpha", "dropout", "rslora", "quantize", "chat_template", "eval_every"),
    *("label_smoothing", "top_p", "iterations", "clip_range", "early_stopping_delta"),
    *("top_k", "divergence_cap", "gae_lambda", "value_clip", "value_weight", "minibatch_size"),
)
_HOW_DATA_IS_READ = ("encoding", "promptColumn", "completionColumn", "chatTemplate", "maxLength")


def setting_label(key: str) -> str:
    return next((one.label for one in SETTINGS.values() if one.key == key), key)


def defaults_by_method(one: Setting) -> dict[str, str]:
    """Returns the default that a field shows under each method, if they are not all the same."""
    shown: dict[str, str] = {
        name: f"{value:g}"
        for name, info in METHODS.items()
        if one.applies_to({"method": name})
        and (value := _own_defaults(info).get(one.key, one.default)) is not None
        and one.type in (int, float)
    }
    if one.name == "samples":
        return {name: one.default_text if text == "0" else text for name, text in shown.items()}
    return shown if len(set(shown.values())) > 1 else {}


def _own_defaults(info: MethodInfo) -> dict[str, float]:
    samples = {"samples": GRADED_SAMPLES} if info.samples else {}
    return {"epochs": info.epochs, **samples, **info.defaults}


def applies_to_plan(key: str, plan: Plan) -> bool:
    kind = {"method": plan.method, "parameterization": plan.parameterization}
    return all(one.applies_to(kind) for one in SETTINGS.values() if one.key == key)


def changed_settings(planned: PlannedJob) -> list[tuple[str, str]]:
    """Returns the label and value of each setting that was given, for the card of settings."""
    recipe = planned.recipe.model_dump()
    return [
        (one.label, setting_value(value, one.key))
        for name, one in SETTINGS.items()
        if name not in (*_IN_OTHER_WORDS, *planned.fitted)
        and one.applies_to(recipe)
        and (value := one.value_in(recipe)) != one.default
    ]


def setting_value(value: object, key: str) -> str:
    if key == "method":
        return next(info.title for name, info in METHODS.items() if name == value)
    if value is None or (key, value) == ("maxSteps", MAX_STEPS):
        return "No limit" if key in ("maxSteps", "maxExamples") else "None"
    if isinstance(value, bool):
        return "Yes" if value else "No"
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list | tuple):
        return ", ".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def form_name(slot: Slot) -> str | None:
    """Returns a field's label, or a column's name without the escapes that a shell needs."""
    if slot.kind == "column":
        return f"'{slot.value}'"
    if slot == Slot("setting", "by"):  # as in "Rank them by loss"
        return "by"
    field = _field_at(slot.value)
    return f"“{_LABELS[field]}”" if field in _LABELS else None


def with_form_names(message: str) -> str:
    return str(Message(message).render(form_name))


def field_to_change(error: MillpondError, typed: Mapping[str, str]) -> str | None:
    """Returns the field that fixes an error, which is not always the one at fault."""
    field = _field_at(error.field) if error.field else None
    if field and field.startswith("recipe.millpond.graders"):
        job_id = typed.get(MODEL_FIELD, "").partition("=")[0].strip()
        if job_id and job_id in error.message:
            return MODEL_FIELD
        return next((one for one in GRADER_UPLOADS if one in typed), REWARD_FIELD)
    if _is_the_recipes_fault(error, typed):
        return RECIPE_FIELD if RECIPE_FIELD in typed else RECIPE_FILE
    if field == "recipe":
        return next(iter(_settings_in(error.message)), None)
    if field in (*DATA_FIELDS, "model"):
        return reading_field(error.message, typed) or field
    return field


def _is_the_recipes_fault(error: MillpondError, typed: Mapping[str, str]) -> bool:
    """Whether the value came from the rest of the recipe, and not from a field."""
    if typed.keys().isdisjoint((RECIPE_FIELD, RECIPE_FILE)) or not error.field:
        return False
    if setting := setting_at(error.field):
        return error.message.startswith("recipe: ") or not setting.applies_to(kind_of(typed))
    return error.field.startswith("recipe.") and error.field != "recipe.baseModel"


def reading_field(message: str, typed: Mapping[str, str]) -> str | None:
    """Returns the setting that a complaint about the data says to change, if it names one."""
    columns = [slot.value for slot in Message(message).slots if slot.kind == "column"]

    def suspicion(field: str) -> tuple[bool, bool]:
        names = map(typeable, typed.get(field, "").splitlines())
        return bool(columns) and columns[0] in names, field not in typed

    fields = (field for field in _settings_in(message) if field in _HOW_DATA_IS_READ)
    return max(fields, key=suspicion, default=None)


def _settings_in(message: str) -> list[str]:
    return [_field_at(slot.value) for slot in Message(message).slots if slot.kind == "setting"]


def _field_at(path: str) -> str:
    setting = setting_at(path)
    return setting.key if setting else _FIELDS.get(path, path)
