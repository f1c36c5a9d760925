"""Reads a small JSON or YAML file that a person wrote, such as a recipe or a grader."""

import io
import json
import re
from pathlib import Path
from typing import IO, Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from millpond_platform.common.errors import RecipeError
from millpond_platform.common.parsing import slip_in, without_repeated_keys

_MAX_BYTES = 1 << 20
_MAX_EXPANDED_CHARACTERS = 8 << 20
_LIKE_JSON = re.compile(r'[\s\[]*\{\s*"')


def read_document(file: Path, noun: str) -> Any:
    try:
        with file.open("rb") as stream:
            return document_in(stream, str(file), noun)
    except OSError as error:
        raise RecipeError(f"Cannot read the {noun} {file}: {error.strerror}.") from None


def document_in(stream: IO[bytes], name: str, noun: str) -> Any:
    """Reads JSON or YAML, by the ending of its name, or else by how it begins."""
    if len(content := stream.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise RecipeError(
            f"{name} is over 1 MiB, which is too large for a {noun}. Is it your data file?"
        )
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise RecipeError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    ending = Path(name).suffix.lower()
    try:
        if text.strip() and (ending == ".json" if ending else _LIKE_JSON.match(text)):
            return json.loads(text, object_pairs_hook=without_repeated_keys)
        return YAML(typ="safe", pure=True).load(text)
    except (ValueError, YAMLError, RecursionError) as error:
        cause = slip_in(text, error) or error
        raise RecipeError(f"{name} is not valid JSON or YAML: {cause}") from None


def in_json_types(document: Any, name: str) -> Any:
    """Returns a document in JSON's types. YAML takes `reference: 2031-04-05` for a date."""
    size, pieces = 0, []
    try:
        for piece in json.JSONEncoder(default=str, allow_nan=False).iterencode(document):
            pieces.append(piece)
            if (size := size + len(piece)) > _MAX_EXPANDED_CHARACTERS:
                raise ValueError("its aliases make it too large")
        return json.loads("".join(pieces))
    except (TypeError, ValueError, RecursionError) as error:
        raise RecipeError(f"{name} holds what JSON cannot ({error}). Correct it.") from None
