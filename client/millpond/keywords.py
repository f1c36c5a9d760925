"""Reads `Client`'s keyword arguments as a Python user writes them, and words messages for one."""

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_camel

from millpond.installation import require_whole_product
from millpond.options import Options
from millpond_platform.common.errors import InputError, RecipeError, RequestError
from millpond_platform.common.template_files import local_template
from millpond_platform.common.text import plain_key
from millpond_platform.spec.recipe import ProtocolRecipe
from millpond_platform.spec.recipe_input import read_recipe_file
from millpond_platform.spec.recipe_keys import OTHER_NAMES, UNDER_METHOD
from millpond_platform.spec.settings import SETTINGS, sections_of, setting_at

_KEYWORDS = {*Options.__annotations__, "max_usd"}
_FLAGS = {f"--{name.replace('_', '-')}": name for name in _KEYWORDS}
_FLAGS |= {"--eval": "held_out", "--from": "resume_from", "--by": "by"}
# A keyword's field in the service's requests, where that is not a setting's.
_FIELDS = {
    "maximumSpendUsd": "max_usd",
    "maximumWallSeconds": "max_seconds",
    "trainingFile": "data",
    "validationFile": "held_out",
    "keptOutFile": "kept_out",
    "gpuSelection.objective": "objective",
    **{to_camel(name): name for name in _KEYWORDS if "_" in name and name not in SETTINGS},
    **{f"settings.{one.key}": name for name, one in SETTINGS.items()},
}
_ELSEWHERE = {  # as other trainers and Millpond's commands call a keyword that is no setting
    "held_out": "eval eval_dataset validation_file test_datasets",
    "resume_from": "from parent resume_from_checkpoint",
    "reward": "reward_funcs reward_func custom_reward_function",
    "name": "run_name suffix",
    "warmup_ratio": "warmup_steps num_warmup_steps",
    "max_usd": "budget cap max_cost",
}
# Quoted text is the user's own, or a command, so it is matched first and then left alone.
_MENTION = re.compile(
    r"""(?<!\w)(?:'[^']*'|"[^"]*"|`[^`]*`)|(?<![\w./-])(?:--)?\w+(?:[.-]\w+)*""", re.ASCII
)


class UnknownKeywordError(InputError, TypeError):
    code = "invalid_request"


def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses unknown keywords, and reads the files that the others name."""
    _require_known(options)
    read = dict(options)
    if isinstance(recipe := read.get("recipe"), str | os.PathLike):
        read["recipe"] = read_recipe_file(expanded(recipe))
    elif isinstance(recipe, Mapping):
        read["recipe"] = _with_camel_case(recipe)
    elif recipe is not None:
        raise RecipeError(f"`recipe` is {recipe!r:.80}. Give a dict, or the path of a file.")
    template = read.get("chat_template")
    if isinstance(template, os.PathLike) or (template and not re.search("{[{%]", str(template))):
        read["chat_template"] = template_named(os.fspath(template))
    if isinstance(model := read.get("model"), os.PathLike) and expanded(model).is_dir():
        message = (
            f"{model} is a folder on this machine, which the service cannot read. Give `model` a "
            "name on the Hub, or one that the operator has registered with `millpond serve "
            "--local-model NAME=FOLDER`. An adapter's folder goes to `resume_from`."
        )
        raise RequestError("model_not_allowed", message, "model")
    return read


def template_named(name: str) -> str:
    """Returns the chat template in a file or a model's folder, or else of a model on the Hub."""
    if template := local_template(name):
        return template
    require_whole_product(f"Fetching the chat template of {name}", "Or give a Jinja file.")
    from millpond_platform.models.hub import find_template

    return find_template(name)


def in_python_words(message: str) -> str:
    """Replaces the flags and the request's fields that a message names with `Client`'s keywords."""

    def keyword(found: re.Match[str]) -> str:
        name = _FLAGS.get(found[0]) or _FIELDS.get(found[0])
        return f"`{name}`" if name else found[0]

    return _MENTION.sub(keyword, message)


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on an unknown user)


def _require_known(options: Mapping[str, Any]) -> None:
    # `graders` is the short request's own form of `reward`, `grader` and `reward_model`.
    if not (unknown := [key for key in options if key not in _KEYWORDS and key != "graders"]):
        return
    meanings = _meanings(str(options.get("method")))
    lines = []
    for key in unknown:
        close = get_close_matches(plain_key(key), meanings, n=1, cutoff=0.8)
        fix = f"Did you mean {meanings[close[0]]}?" if close else "`millpond.Options` lists them."
        lines.append(f"There is no keyword {key!r:.80}. {fix}")
    raise UnknownKeywordError("\n".join(lines)).at(f"settings.{to_camel(unknown[0]):.80}")


def _meanings(method: str) -> dict[str, str]:
    """Returns what to write in place of each name that a keyword may have elsewhere."""
    paths = {name: path for path, names in OTHER_NAMES.items() for name in names.split()}
    for section, model in sections_of(ProtocolRecipe).items():
        paths |= {name: f"{section}.{one.alias}" for name, one in model.model_fields.items()}
    paths |= UNDER_METHOD.get(method, {})
    meanings = {
        name: f"`{setting.name}`" if (setting := setting_at(path)) else f"{path}, in `recipe`"
        for name, path in paths.items()
    }
    others = {other: name for name, names in _ELSEWHERE.items() for other in names.split()}
    keywords = others | _FIELDS | {name: name for name in _KEYWORDS}
    meanings |= {other: f"`{name}`" for other, name in keywords.items()}
    return {plain_key(name): meaning for name, meaning in meanings.items()}


def _with_camel_case(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Respells the keys of a recipe and of its sections. Any deeper key is the user's own."""
    respelled = _respelled(recipe, ProtocolRecipe.model_fields, "recipe")
    for section, model in sections_of(ProtocolRecipe).items():
        if isinstance(given := respelled.get(section), Mapping):
            respelled[section] = _respelled(given, model.model_fields, f"recipe.{section}")
    return respelled


def _respelled(given: Mapping[str, Any], fields: Mapping[str, Any], at: str) -> dict[str, Any]:
    aliases = {name: one.alias for name, one in fields.items() if name != one.alias}
    for name, alias in aliases.items():
        if name in given and alias in given:
            raise RecipeError(f"{at} has both {name} and {alias}. Keep one.").at(f"{at}.{alias}")
    return {aliases.get(key, key): value for key, value in given.items()}
