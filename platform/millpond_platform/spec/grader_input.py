"""Turns what `--reward` and `--grader` name into graders that hold all that they need.

Files are read only where the user is. The service takes the graders, and never a path.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import decode_source
from pathlib import Path
from typing import IO, Any

from millpond_platform.common.errors import RecipeError
from millpond_platform.common.messages import say
from millpond_platform.common.text import listed
from millpond_platform.spec.document_files import in_json_types, read_document
from millpond_platform.spec.grader_modules import modules_beside
from millpond_platform.spec.graders import (
    MAX_SOURCE_CHARACTERS,
    FunctionGrader,
    functions_in,
    parse_python,
)
from millpond_platform.spec.job import JOB_ID

GraderJson = dict[str, Any]

_FIELD = "recipe.millpond.graders"
_OWN_KINDS = ("function", "openai", "openpond", "pattern", "reward_model")
_FUNCTION = re.compile(r"(?P<file>.+\.py)(?:::?\s*(?P<function>[^:/\\]*))?", re.IGNORECASE)
_WEIGHTED = re.compile(r"(.+?)\s*=\s*([^=/\\]*)")
_GRADERS_FILE, _BINDING_FILE = "graders.json", "reward-binding.json"


def read_reward(text: str, folder: Path = Path()) -> GraderJson:
    """Reads `FILE.py:FUNCTION=WEIGHT`. Only the file is needed, if it has just one function."""
    named, weight = split_weight(text)
    if not (found := _FUNCTION.fullmatch(named)):
        message = (
            "{--reward} is {text!r:.200}. Write it as FILE.py:FUNCTION, or with a weight as "
            "FILE.py:FUNCTION=0.5. A JSON or YAML file goes to {--grader}."
        )
        raise RecipeError(say(message, text=text))
    file = _under(folder, found["file"])
    grader = reward_in(_read_source(file), str(file), found["function"] or "", weight)
    imports = modules_beside(file := file.resolve())
    return grader | {"path": str(file)} | ({"imports": imports} if imports else {})


def reward_in(source: str, file: str, function: str, weight: float) -> GraderJson:
    """Returns the grader of a function in a source, which messages call `file`."""
    function = function.removesuffix("()") or _only_function(source, file)
    if not function.isidentifier() or len(function) > 200:
        raise RecipeError(f"{function!r:.80} is not a function's name. Write {file}:FUNCTION.")
    grader = FunctionGrader(
        name=function, weight=weight, source=source, function=function, path=file
    )
    grader.require_function()
    return grader.model_copy(update={"path": None}).wire()


def read_grader(text: str, folder: Path = Path()) -> GraderJson:
    """Reads `FILE=WEIGHT`, which holds a grader of OpenAI's, or OpenPond's graders."""
    named, weight = split_weight(text)
    if _FUNCTION.fullmatch(named):
        message = "{named} is Python. Give it with {--reward}, as FILE.py:FUNCTION."
        raise RecipeError(say(message, named=named))
    if (file := _under(folder, named)).is_dir():
        file /= _GRADERS_FILE
    elif file.name == _BINDING_FILE:
        file = file.with_name(_GRADERS_FILE)
    grader = grader_of(
        in_json_types(read_document(file, "grader"), str(file)), str(file), file.stem
    )
    if grader["kind"] == "openpond":
        if file.name == _GRADERS_FILE and (binding := file.with_name(_BINDING_FILE)).exists():
            grader["binding"] = read_document(binding, "reward binding")
        grader["modules"] = dict(_modules_of(grader, file.parent)) | grader.get("modules", {})
    return grader | ({} if named == text.strip() else {"weight": weight})


def read_reward_model(text: str) -> GraderJson:
    """Reads `JOB_OR_DIR=WEIGHT`. The model itself is read when the run is planned."""
    is_url = "://" in text and "?" in text  # whose options have equals signs of their own
    location, weight = (
        (text, 1.0) if is_url or _under(Path(), text).exists() else split_weight(text)
    )
    if "://" not in location and (folder := _under(Path(), location)).exists():
        location = str(folder.resolve())
    elif not ("://" in location or JOB_ID.fullmatch(location)):
        message = (
            "{--reward-model} is {location!r:.200}, which is no folder and no job. Name a run "
            "of {--method} reward_model."
        )
        raise RecipeError(say(message, location=location))
    return {"kind": "reward_model", "name": "reward_model", "location": location, "weight": weight}


def with_files_read(recipe: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Reads the files that a recipe's graders name, as the flags would, from the given folder."""
    own = recipe.get("millpond")
    if not isinstance(own, dict) or not isinstance(entries := own.get("graders"), str | list):
        return dict(recipe)

    def read(entry: Any) -> Any:
        if not isinstance(entry, str):
            return entry
        is_function = _FUNCTION.fullmatch(split_weight(entry)[0])
        return (read_reward if is_function else read_grader)(entry, folder)

    graders = named_apart(map(read, [entries] if isinstance(entries, str) else entries))
    return {**recipe, "millpond": own | {"graders": graders}}


def in_own_form(entries: Any) -> Any:
    """Returns a recipe's graders with OpenAI's and OpenPond's own forms wrapped in Millpond's."""
    if isinstance(entries, str | dict):
        entries = [entries]
    if not isinstance(entries, list | tuple):
        return entries
    if any(isinstance(entry, str) for entry in entries):
        message = "A service cannot read your files. Give each grader itself, and not its path."
        raise RecipeError(message).at(_FIELD)
    return [
        grader_of(entry, f"millpond.graders.{index}", f"grader-{index + 1}")
        for index, entry in enumerate(entries)
    ]


def grader_of(document: Any, origin: str, name: str) -> GraderJson:
    """Recognizes a grader by its keys. `name` is for one that has none of its own."""
    for key in ("method", "reinforcement", "grader"):  # as in OpenAI's requests
        if isinstance(document, dict) and isinstance(document.get(key), dict):
            document = document[key]
    match document:
        case {"kind": kind} if kind in _OWN_KINDS:
            return {"name": name[:200], **document}
        case {"type": str()}:
            own = document.get("name")
            name = own if isinstance(own, str) and own.strip() else name
            return {"kind": "openai", "name": name[:200], "definition": document}
        case {"graders": list()}:
            return {"kind": "openpond", "name": name[:200], "definition": document}
        case {"kind": str(), "id": _}:
            return grader_of({"graders": [document]}, origin, name)
        case [{"kind": str(), "id": _}, *_]:
            return grader_of({"graders": document}, origin, name)
        case [{"type": str()}]:
            return grader_of(document[0], origin, name)
        case [{"type": str()}, *_]:
            fault = "holds several of OpenAI's graders. Give each apart, or join them with multi."
        case _:
            fault = (
                'holds no grader. One of OpenAI\'s has a "type", such as string_check, and '
                'OpenPond\'s graders.json has a list of "graders".'
            )
    raise RecipeError(f"{origin} {fault}").at(_FIELD)


def named_apart(graders: Iterable[Any]) -> list[Any]:
    """Numbers graders that share a name, as two files' `compute_score` do."""
    given, named = list(graders), []
    for index, grader in enumerate(given):
        if isinstance(grader, dict) and "kind" in grader and (name := grader.get("name")):
            if grader in given[:index]:
                raise RecipeError(f"The grader {name!r} is given twice. Give it a weight instead.")
            before = sum(isinstance(one, dict) and one.get("name") == name for one in given[:index])
            grader = grader | {"name": f"{name}-{before + 1}"} if before else grader
        named.append(grader)
    return named


def split_weight(text: str) -> tuple[str, float]:
    """Splits `NAME=WEIGHT`. An equals sign within a path stays part of it."""
    found = _WEIGHTED.fullmatch(text := text.strip())
    if not found or re.search(r"\.(py|json|ya?ml)\b", found[2], re.IGNORECASE):
        return text, 1.0
    try:
        weight = float(found[2])
    except ValueError:
        weight = math.nan
    if not abs(weight) <= 1_000:
        raise RecipeError(
            f"The weight in {text!r:.200} is not a number from -1000 to 1000. Write it as "
            f"{found[1]:.200}=0.5."
        )
    return found[1], weight


def _under(folder: Path, name: str) -> Path:
    return folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown user)


def _read_source(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return source_in(stream, str(file))
    except OSError as error:
        raise RecipeError(f"Cannot read the grader's code in {file}: {error.strerror}.") from None


def source_in(stream: IO[bytes], file: str) -> str:
    if len(content := stream.read(MAX_SOURCE_CHARACTERS + 1)) > MAX_SOURCE_CHARACTERS:
        raise RecipeError(
            f"{file} is over {MAX_SOURCE_CHARACTERS:,} bytes, which is too large for a grader. "
            "Move any data in it to a column of your rows."
        )
    try:
        return decode_source(content)
    except (SyntaxError, ValueError):
        raise RecipeError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _only_function(source: str, file: str) -> str:
    functions = functions_in(parse_python(source, file))
    if "compute_score" in functions:  # verl's default
        return "compute_score"
    if len(functions) != 1:
        found = listed(functions) if functions else "no function of its own"
        raise RecipeError(f"Name the function, as {file}:FUNCTION. It has {found}.")
    return functions[0]


def _modules_of(grader: GraderJson, folder: Path) -> Iterator[tuple[str, str]]:
    """Yields the verifiers that lie in the graders' folder. A binding may hold the others."""
    definition = grader.get("definition")
    parts = definition.get("graders") if isinstance(definition, dict) else None
    for part in parts if isinstance(parts, list) else ():
        match part:
            case (
                {"module": str(path)}
                | {"verifierRef": {"path": str(path)} | str(path)}
                | {"rubricRef": {"path": str(path)} | str(path)}
            ):
                # Someone else's file must not make us upload one from elsewhere on the disk.
                file = folder / path.replace("\\", "/").replace("\0", "")
                if os.path.isfile(file) and file.resolve().is_relative_to(folder.resolve()):  # noqa: PTH113
                    yield path, _read_source(file)
