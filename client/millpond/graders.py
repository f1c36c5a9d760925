"""Turns the graders that `Client` is given into ones that a service can run."""

import ast
import inspect
import os
import re
import symtable
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from millpond.job_client import JobRef
from millpond.job_names import weighted_job
from millpond.json_values import as_json
from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.grader_input import (
    GraderJson,
    grader_of,
    named_apart,
    read_grader,
    read_reward,
    read_reward_model,
    with_files_read,
)
from millpond_platform.spec.job import JOB_ID

_Function = Callable[..., Any]
_Reward = str | os.PathLike[str] | _Function
_Grader = str | os.PathLike[str] | Mapping[str, Any]
Rewards = _Reward | Sequence[_Reward | tuple[_Reward, float]]
Graders = _Grader | Sequence[_Grader | tuple[_Grader, float]]
RewardModels = JobRef | Sequence[JobRef | tuple[JobRef, float]]
_Locate = Callable[[Any], str]

_USE_A_FILE = "Put it in a file, and give FILE.py:FUNCTION."
_LOCAL_KEYS = ("path", "imports")
_FUTURE = "from __future__ import annotations"


def with_graders_read(options: Mapping[str, Any], locate: _Locate = str) -> dict[str, Any]:
    """Returns the options with `graders` in place of `reward`, `grader` and `reward_model`.

    `locate` returns the id of a reward model's job, or else its folder.
    """
    settings = dict(options)
    readers: dict[str, Callable[[Any], GraderJson]]
    readers = {"reward": _reward, "grader": _grader, "reward_model": partial(_reward_model, locate)}
    graders = [
        read(one) | weight
        for key, read in readers.items()
        for one, weight in _weighted(settings.pop(key, None))
    ]
    if graders:
        settings["graders"] = _without_paths(named_apart(graders))
    if isinstance(settings.get("recipe"), Mapping):
        recipe = settings["recipe"] = with_files_read(settings["recipe"], Path())
        if isinstance(own := recipe.get("millpond"), dict) and isinstance(own.get("graders"), list):
            own["graders"] = _without_paths(own["graders"])
    return settings


def _without_paths(graders: list[Any]) -> list[Any]:
    """Leaves out where the files were on this machine, which is nothing to the service."""
    for one in graders:
        match one:
            case {"kind": "reward_model", "location": str(name)} if not JOB_ID.fullmatch(name):
                raise RecipeError(
                    f"The reward model in {name} cannot be uploaded, since a service scores only "
                    "with those that it trained. Name the job of one, or train on this machine "
                    "with `millpond train`."
                )
    return [
        {key: one[key] for key in one if key not in _LOCAL_KEYS} if isinstance(one, dict) else one
        for one in graders
    ]


def _weighted(given: Any) -> Iterator[tuple[Any, dict[str, float]]]:
    match given:
        case None:
            pass
        case (one, Real() as weight):
            yield one, {"weight": as_json(weight, "weight")}
        case [*several]:
            for one in several:
                yield from _weighted(one)
        case _:
            yield given, {}


def _grader(given: Any) -> GraderJson:
    if isinstance(given, str | os.PathLike):
        return read_grader(str(given))
    return grader_of(dict(given) if isinstance(given, Mapping) else given, "grader", "grader")


def _reward_model(locate: _Locate, given: Any) -> GraderJson:
    location = weighted_job(given, locate) if isinstance(given, str) else locate(given)
    return read_reward_model(location)


def _reward(given: Any) -> GraderJson:
    if isinstance(given, str | os.PathLike):
        return read_reward(str(given))
    if not inspect.isfunction(inspect.unwrap(given)):
        raise RecipeError(f"The reward {given!r:.80} is not a plain function. {_USE_A_FILE}")
    statements = [_FUTURE, *_definition(given, {given.__name__})]
    source = "\n\n".join(dict.fromkeys(statements)) + "\n"
    return {
        "kind": "function",
        "name": given.__name__,
        "function": given.__name__,
        "source": source,
    }


def _definition(function: _Function, defined: set[str]) -> Iterator[str]:
    """Yields a function's source, after what it uses of its module.

    The whole module will not do: it may be a notebook, or the script that holds the API key.
    """
    function = inspect.unwrap(function)
    name = function.__name__
    if name == "<lambda>" or function.__closure__:
        raise RecipeError(f"The function {name} is a lambda or a closure. {_USE_A_FILE}")
    try:
        source = textwrap.dedent(inspect.getsource(function))
        scope = symtable.symtable(f"{_FUTURE}\n{source}", name, "exec")
    except (OSError, SyntaxError):
        raise RecipeError(f"The source of {name} cannot be read. {_USE_A_FILE}") from None
    for used in sorted(set(_globals_in(scope)) & function.__globals__.keys()):
        if inspect.ismodule(value := function.__globals__[used]):
            inner = (f"{value.__name__}.{one}" for one in re.findall(rf"\b{used}\.(\w+)", source))
            yield from (f"import {one}" for one in inner if one in sys.modules)
            yield f"import {value.__name__} as {used}"
        elif used not in defined:
            defined.add(used)
            yield from _binding(used, value, function, defined)
    yield source.rstrip()


def _binding(name: str, value: Any, user: _Function, defined: set[str]) -> Iterator[str]:
    home, own_name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    if home == user.__module__ and inspect.isfunction(inspect.unwrap(value)):
        yield from _definition(value, defined)
        yield from [f"{name} = {own_name}"] if name != own_name else []
    elif home != user.__module__ and getattr(sys.modules.get(home or ""), own_name, ...) is value:
        yield f"from {home} import {own_name} as {name}"
    elif isinstance(value, re.Pattern):
        yield from ("import re as re", f"{name} = re.compile({value.pattern!r}, {value.flags})")
    elif _is_literal(value):
        yield f"{name} = {value!r}"
    else:
        raise RecipeError(
            f"The function {user.__name__} uses {name}, which cannot be sent along. {_USE_A_FILE}"
        )


def _globals_in(scope: symtable.SymbolTable) -> Iterator[str]:
    for symbol in scope.get_symbols():
        if symbol.is_global() and symbol.is_referenced():
            yield symbol.get_name()
    for inner in scope.get_children():
        yield from _globals_in(inner)


def _is_literal(value: Any) -> bool:
    try:
        return type(ast.literal_eval(repr(value))) is type(value)
    except (ValueError, SyntaxError):
        return False
