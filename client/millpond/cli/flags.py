"""The flags that several commands share. Those of the recipe are made from its settings."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from millpond.cli.grid import numbers_in, shared_part
from millpond.cli.help import COSTS, DATA, GRADERS, HARDWARE, HEADINGS
from millpond.cli.terminal import Terminal
from millpond.job_names import job_or_location, teacher_named, weighted_job
from millpond.keywords import template_named
from millpond.sources.arguments import Source, parsed
from millpond.sources.locate import Sides, locate
from millpond_platform.common.data_files import Columns, DataPaths, check_reading
from millpond_platform.common.errors import InputError, RecipeError
from millpond_platform.common.progress import Observer
from millpond_platform.spec.grader_input import (
    GraderJson,
    named_apart,
    read_grader,
    read_reward,
    read_reward_model,
)
from millpond_platform.spec.inheritance import inherited
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.recipe_input import build_recipe
from millpond_platform.spec.settings import SETTINGS, Setting
from millpond_platform.spec.sweep import SWEEPABLE, Grid, points_of

_MAX_USD = 1_000_000_000
_METAVARS = {int: "N", float: "X"}

# Each flag that names graders, with its metavar, its help, and what reads one of its values.
_GRADER_FLAGS: dict[str, tuple[str, str, Callable[[str], GraderJson]]] = {
    "reward": ("FILE.py:FUNCTION", "A reward function, as TRL or verl takes it.", read_reward),
    "grader": ("FILE", "A grader of OpenAI's, or OpenPond's graders.json.", read_grader),
    "reward_model": (
        "JOB_OR_DIR",
        "A reward model that Millpond trained.",
        lambda text: read_reward_model(weighted_job(text)),
    ),
}

Handler = Callable[..., int | None]  # a command's function, which may return an exit status


def option(metavar: str | None, text: str, *names: str, under: str = "", **more: Any) -> Any:
    """Declares a flag, which `--help` lists under the heading `under`."""
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=under or None, **more)


def switch(name: str, text: str, *names: str) -> Any:
    """Declares a flag that takes no value."""
    return option(None, text, name, *names)


_Data = Annotated[
    list[str],
    typer.Argument(
        metavar="DATA...",
        help="Data files, folders, hf://datasets/ORG/NAME, s3:// or gs://. Each may end in its own "
        "options, such as #split=train,rows=1000,weight=2.",
    ),
]
_HeldOut = Annotated[
    list[str] | None,
    option("DATA", "Held-out validation data. [default: 5% of the rows]", "--eval", under=DATA),
]
_Parent = Annotated[
    str | None,
    option("JOB_OR_DIR", "Continue training from this adapter or model.", "--from", under=DATA),
]
_RecipeFile = Annotated[
    Path | None, option("FILE", "Settings in a JSON or YAML file. Flags override them.", "--recipe")
]
_Json = Annotated[bool, switch("--json", "Print one JSON document on standard output.")]
Mlflow = Annotated[bool, switch("--mlflow", "Send the metrics to MLflow, at MLFLOW_TRACKING_URI.")]
Wandb = Annotated[bool, switch("--wandb", "Send the metrics to Weights & Biases.")]
MaxUsd = Annotated[
    float | None, option("USD", "The most that the run may cost.", under=COSTS, min=0)
]
MaxSeconds = Annotated[
    int | None, option("SECONDS", "The longest that the run may take.", under=COSTS, min=1)
]
HourlyUsd = Annotated[
    float | None,
    option(
        "USD",
        "The hourly price of one GPU, or of the CPU; 0 is free. [default: a going rate]",
        under=COSTS,
    ),
]
Gpu = Annotated[
    str | None,
    option("OFFERING", "The GPU type to use, by its offering in `millpond gpus`.", under=HARDWARE),
]


def require_amount(flag: str, amount: float | None) -> None:
    if amount is not None and not abs(amount) <= _MAX_USD:  # this refuses a NaN too
        raise InputError(f"{flag} is {amount}. Give an amount of up to {_MAX_USD:,} dollars.")


def refuse_any(work: str, fix: str, **given: object) -> None:
    """Refuses the flags that are only for this machine, or only for the service."""
    for name, value in given.items():
        if value is not None:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} has no effect where this {work} runs. {fix}")


@dataclass(frozen=True)
class DataFlags:
    """The files and the settings that a command was given."""

    sources: Sides
    recipe_file: Path | None
    parent: str | None
    grid: Grid  # the settings that were given several values, by their keys
    settings: dict[str, Any]
    is_check: bool = False
    qualify_groups: int | None = None

    def fetch(self, terminal: Terminal) -> DataPaths:
        """Returns the data as paths. It may download, so call it once the flags are checked."""
        return locate(self.sources, terminal, terminal)

    def recipe(self, observer: Observer, parent: Mapping[str, Any] | None = None) -> Recipe:
        """Builds the recipe. `parent` has the parent's settings."""
        given = dict(self.settings)
        if name := given.get("chat_template"):
            given["chat_template"] = template_named(name)
        if parent and not self.recipe_file:
            given = inherited(parent, given) | given
        build = functools.partial(
            build_recipe,
            self.recipe_file,
            is_check=self.is_check,
            qualify_groups=self.qualify_groups,
        )
        try:
            recipe = build(given, observer.note)
        except RecipeError as error:
            model = (parent or {}).get("baseModel")
            if not model or "model" in given or error.field != SETTINGS["model"].field:
                raise
            recipe = build(given | {"model": model}, lambda _: None)
        own = recipe.millpond
        if own.more_uploads or own.sources:
            key = "moreUploads" if own.more_uploads else "sources"
            raise RecipeError(
                f"{self.recipe_file}: millpond.{key} names files on a service. Remove it, "
                "and name all the files in the command."
            )
        columns = Columns(own.prompt_column, own.completion_column, recipe.method)
        check_reading(columns, own.encoding)
        return recipe

    def submitted_recipe(self, observer: Observer, parent: Mapping[str, Any] | None) -> Any:
        """Returns the recipe's JSON. Of a sweep's, it checks all and returns what is alike."""
        recipes: list[Recipe] = []
        for point in points_of(self.grid) if self.grid else [{}]:
            own = {SWEEPABLE[key].name: value for key, value in point.items()}
            one = replace(self, settings=self.settings | own)
            recipes.append(one.recipe(Observer() if recipes else observer, parent))
        return shared_part([recipe.model_dump(mode="json") for recipe in recipes])


def with_terminal(command: Handler) -> Handler:
    """Gives a command `--json`, and passes it the `terminal`, which knows whether that was set."""

    @functools.wraps(command)
    def wrapper(*, context: typer.Context, as_json: bool, **arguments: Any) -> int | None:
        context.obj.as_json = as_json
        return command(terminal=context.obj, **arguments)

    added = [_parameter("context", typer.Context), _parameter("as_json", _Json, False)]
    return _replace_parameter(wrapper, "terminal", added)


def with_data_flags(
    *, is_check: bool = False, sweeps: bool = False
) -> Callable[[Handler], Handler]:
    """Gives a command the recipe's flags, and passes their values to it as `flags`.

    `check` lists only the flags that apply to it, but takes a whole `train` command's. A command
    that `sweeps` takes several values of each numeric setting.
    """

    def decorate(command: Handler) -> Handler:
        @functools.wraps(command)
        def wrapper(*, data: list[str], held_out: list[str] | None, **arguments: Any) -> Any:
            values = {one.name: _value(one, arguments.pop(one.name)) for one in SETTINGS.values()}
            graders = named_apart(
                read(text)
                for name, (_, _, read) in _GRADER_FLAGS.items()
                for text in arguments.pop(name) or ()
            )
            values["graders"] = graders or None
            values["teacher"] = values["teacher"] and teacher_named(values["teacher"])
            named = data, held_out or []
            flags = DataFlags(
                sources=Sides(*([parsed(Source(one)) for one in side] for side in named)),
                recipe_file=arguments.pop("recipe_file"),
                is_check=is_check,
                parent=(parent := arguments.pop("parent")) and job_or_location(parent),
                grid=_grid(values, sweeps=sweeps),
                settings={name: value for name, value in values.items() if value is not None},
            )
            return command(flags=flags, **arguments)

        return _replace_parameter(wrapper, "flags", _data_parameters(is_check, sweeps))

    return decorate


def _replace_parameter(function: Handler, name: str, added: Iterable[Parameter]) -> Handler:
    """Changes the function's signature, from which Typer reads the command's flags."""
    kept = [one for one in signature(function).parameters.values() if one.name != name]
    parameters = [one.replace(kind=Parameter.KEYWORD_ONLY) for one in (*kept, *added)]
    function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return function


def _parameter(name: str, annotation: Any, default: Any = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _data_parameters(is_check: bool, sweeps: bool) -> Iterator[Parameter]:
    yield _parameter("data", _Data, Parameter.empty)
    for setting in SETTINGS.values():
        kind: Any = setting.type if setting.type in (int, float, bool) else str
        metavar = setting.metavar or "|".join(setting.choices) or _METAVARS.get(kind, "NAME")
        text = setting.help
        if setting.key in SWEEPABLE:
            kind, metavar = str, metavar + ("[,Y]" if setting.type is float else "[,M]") * sweeps
        elif setting.type is list and not setting.metavar:  # a column's name may hold a comma
            kind, text = list[str], f"{text} Repeat the flag for each."
        if setting.default_text:
            text += f" [default: {setting.default_text}]"
        is_hidden = is_check and not setting.in_check
        flag = option(metavar, text, setting.flag, under=HEADINGS[setting.group], hidden=is_hidden)
        yield _parameter(setting.name, Annotated[kind | None, flag])
    for name, (metavar, text, _) in _GRADER_FLAGS.items():
        text += " Repeat the flag for each, and add =WEIGHT to weigh one."
        yield _parameter(name, Annotated[list[str] | None, option(metavar, text, under=GRADERS)])
    yield _parameter("held_out", _HeldOut)
    yield _parameter("parent", _Parent)
    yield _parameter("recipe_file", _RecipeFile)


def _value(setting: Setting, given: Any) -> Any:
    """Returns a flag's value as the recipe takes it, or None if the flag was not given."""
    if given is None or given is False or given == []:
        return None
    if setting.type is not dict:
        return given
    try:
        return json.loads(given)
    except (ValueError, RecursionError) as error:
        raise RecipeError(
            f"{setting.flag} is not valid JSON ({error}). Write it as "
            """'{"enable_thinking": true}'."""
        ) from None


def _grid(values: dict[str, Any], *, sweeps: bool) -> dict[str, list[int | float]]:
    """Reads the numeric flags in place, and takes out those that gave several values."""
    grid = {}
    for key, setting in SWEEPABLE.items():
        if (text := values[setting.name]) is not None:
            first, *more = numbers = numbers_in(setting, text, sweeps=sweeps)
            values[setting.name] = None if more else first
            if more:
                grid[key] = numbers
    return grid
