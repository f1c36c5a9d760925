"""Reads a config, and returns its recipe and command with an account of every key."""

import io
import shlex
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML

from millpond.importing import axolotl, llama_factory, trl
from millpond.importing.other_keys import verdict_on
from millpond.importing.translation import Status, Translation, shown
from millpond_platform.common.display import printable
from millpond_platform.common.documents import Document
from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.document_files import read_document
from millpond_platform.spec.methods import MethodName
from millpond_platform.spec.recipe_input import complete_recipe

Tool = Literal["axolotl", "llama-factory", "trl"]
TITLES: dict[Tool, str] = {"axolotl": "Axolotl", "llama-factory": "LLaMA-Factory", "trl": "TRL"}
DIFFERENCES: tuple[Status, ...] = ("approximated", "no_equivalent")

_ONLY_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "dataset"}
_MAX_VALUES = 10_000  # which a few lines of YAML's aliases could exceed many times over
_SECTIONS = ("method", "parameterization", "baseModel", "dataset", "lora", "optimizer", "millpond")


class Key(Document):
    key: str
    status: Status
    detail: str


class Imported(Document):
    tool: Tool
    recipe: dict[str, Any]
    recipe_file: str
    command: str
    export_command: str | None
    keys: list[Key]
    defaults: list[str]  # that the recipe has from that trainer, for keys that the config omits
    notes: list[str]

    def recipe_text(self) -> str:
        """Returns the recipe as YAML, under comments that keep what differs."""
        lines = [f"Imported from a config of {TITLES[self.tool]}. To run it:", f"  {self.command}"]
        for one in self.keys:
            if one.status in DIFFERENCES:
                lines.append(f"{one.key} ({one.status.replace('_', ' ')}): {one.detail}")
        stream = io.StringIO("".join(f"# {printable(line)}\n" for line in [*lines, *self.notes]))
        stream.seek(0, io.SEEK_END)
        YAML(pure=True).dump(self.recipe, stream)
        return stream.getvalue()


def import_config(
    file: Path,
    recipe_file: Path,
    *,
    tool: Tool | None = None,
    method: MethodName | None = None,
    gpus: int | None = None,
    verb: Literal["train", "submit", "estimate"] = "train",
    max_usd: float | None = None,
) -> Imported:
    t = Translation(str(file), _read(file), gpus)
    tool = tool or _tool_of(t)
    if tool == "trl":
        trl.translate(t, method)
    elif method:
        raise RecipeError(f"A config of {TITLES[tool]} names its own method. Leave --method out.")
    else:
        (axolotl if tool == "axolotl" else llama_factory).translate(t)
    recipe = _valid_recipe(t)

    if not t.data:
        t.notes.append("The config gives no data that Millpond can find. Name it in place of DATA.")
    words = ["millpond", verb, *(t.data or ["DATA"]), "--recipe", str(recipe_file), *t.flags]
    words += [word for source in t.held_out for word in ("--eval", source)]
    out = t.get("output_dir", str) or f"runs/{file.stem}"
    if verb == "train":
        words += ["--out", out]
        t.mark("output_dir", "translated", "--out in the command")
    else:
        t.mark("output_dir", "not_needed", "The service keeps a job's outputs.")
    words += ["--max-usd", str(max_usd), "--wait"] * (verb == "submit")
    variables = _trackers(t, words if verb != "estimate" else [])
    if verb == "estimate":
        t.notes.append("The command only prices the run. For one that submits it, give --max-usd.")
    export = _export_command(t, out if verb == "train" else "JOB")

    verdicts = {key: t.verdicts.get(key) or verdict_on(key, one) for key, one in t.config.items()}
    return Imported(
        tool=tool,
        recipe=recipe,
        recipe_file=str(recipe_file),
        command=" ".join(
            [*(f"{k}={shlex.quote(v)}" for k, v in variables.items()), shlex.join(words)]
        ),
        export_command=export,
        keys=[Key(key=key, status=status, detail=why) for key, (status, why) in verdicts.items()],
        defaults=[shown(path, value) for path, (value, key) in t.settings.items() if not key],
        notes=list(dict.fromkeys(t.notes)),
    )


def _read(file: Path) -> dict[str, Any]:
    if not isinstance(config := read_document(file, "config"), dict):
        raise RecipeError(f"{file} holds no config: it needs keys such as learning_rate.")
    values: list[Any] = [config]
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        if len(values) > _MAX_VALUES:
            raise RecipeError(f"{file} has over {_MAX_VALUES:,} values. Is it your data file?")
    return {str(key): value for key, value in config.items()}


def _tool_of(t: Translation) -> Tool:
    if "base_model" in t.config:
        return "axolotl"
    if "model_name_or_path" in t.config:
        return "llama-factory" if t.config.keys() & _ONLY_LLAMA_FACTORY else "trl"
    if {"model", "train_dataset"} <= t.config.keys():
        raise RecipeError(
            f"{t.file} is in LLaMA-Factory's v1 format, which Millpond does not read. Give the "
            "usual form, with model_name_or_path."
        )
    raise RecipeError(
        f"{t.file} has neither Axolotl's base_model, nor LLaMA-Factory's or TRL's "
        "model_name_or_path. Add the model to it, or give the config that trains."
    )


def _valid_recipe(t: Translation) -> dict[str, Any]:
    """Returns the recipe, without any value that Millpond refuses. Its key then says why."""
    while True:
        recipe: dict[str, Any] = {}
        for path in sorted(t.settings, key=lambda path: _SECTIONS.index(path.partition(".")[0])):
            section, _, name = path.rpartition(".")
            (recipe.setdefault(section, {}) if section else recipe)[name] = t.settings[path][0]
        try:
            complete_recipe(recipe, "", {}, lambda _: None, is_check=True)
            return recipe
        except RecipeError as error:
            path = ".".join((error.field or "").split(".")[1:3])
            if path == "baseModel.id" or not (key := t.settings.pop(path, (None, None))[1]):
                raise RecipeError(f"{t.file} gives no valid recipe: {error}") from None
            t.mark(key, "no_equivalent", f"It is left out. {str(error).removeprefix(': ')}")


def _trackers(t: Translation, words: list[str]) -> dict[str, str]:
    """Adds the trackers' flags to the command, and returns the variables that go before it."""
    reported = t.names("report_to", commas=True)
    if others := [one for one in reported if one not in ("wandb", "mlflow", "tensorboard", "none")]:
        t.mark("report_to", "no_equivalent", f"Millpond sends no metrics to {', '.join(others)}.")
    else:
        t.mark(
            "report_to", "translated", "Flags of the command that trains. TensorBoard needs none."
        )
    variables: dict[str, str] = {}
    for name, keys in (("wandb", "project entity mode"), ("mlflow", "experiment_name")):
        own = {key: t.get(key, str) for key in (f"{name}_{one}" for one in keys.split())}
        is_on = name in reported or t.get(f"use_{name}", bool) or next(iter(own.values()))
        if is_on and own.get("wandb_mode") != "disabled":
            words.append(f"--{name}")
            variables |= {key.upper(): value for key, value in own.items() if value}
            for key in (f"use_{name}", *own):
                t.mark(key, "translated", f"--{name}, for the command that trains")
    # It may hold a password, so it is not copied.
    t.mark("mlflow_tracking_uri", "no_equivalent", "Set MLFLOW_TRACKING_URI to it.")
    return variables


def _export_command(t: Translation, run: str) -> str | None:
    if not (repository := t.get("hub_model_id", str)) or t.get("push_to_hub", bool) is False:
        return None
    t.mark("hub_model_id", "translated", "`millpond export --push`, after the run")
    return shlex.join(["millpond", "export", run, "--push", repository])
