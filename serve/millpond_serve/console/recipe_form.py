"""Spreads a recipe over the form's fields, so that the form shows all that will be run.

What no field can hold stays behind as the rest of the recipe, which the fields override.
"""

import io
import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import PureWindowsPath
from typing import IO

from ruamel.yaml import YAML
from starlette.datastructures import UploadFile

from millpond_platform.admission import inputs
from millpond_platform.common.errors import RecipeError
from millpond_platform.spec.document_files import document_in, in_json_types
from millpond_platform.spec.recipe_input import require_known_keys
from millpond_platform.spec.settings import SETTINGS
from millpond_platform.spec.translation import in_own_layout
from millpond_platform.store.tables import Json
from millpond_serve.console.field_values import kind_of, text_of
from millpond_serve.console.form_files import FORM_SECONDS, blamed_on, opened
from millpond_serve.console.job_fields import FORM_SETTINGS, RECIPE_FIELD, RECIPE_FILE
from millpond_serve.web.routing import Call

_MAX_TEXT_BYTES = 600  # the form's address has to hold it
_REST_NAME = "rest-of-recipe"  # with an ending, it would be taken for data of that format
# These decide which of the others apply.
_DECIDING = (SETTINGS["method"], SETTINGS["full"])


def recipe_of(call: Call, typed: Mapping[str, str], notify: Callable[[str], None]) -> Json:
    """Returns the form's recipe: what is typed as its text, over what is stored."""
    stored: Json = {}
    if typed.get(RECIPE_FILE):
        with opened(call, typed, RECIPE_FILE) as (name, file):
            stored = _read(file, name, notify)
    with blamed_on(RECIPE_FIELD):
        text = io.BytesIO(typed.get(RECIPE_FIELD, "").encode(errors="replace"))
        return _merged(stored, _read(text, "recipe", notify, may_be_empty=True))


def with_recipe_spread(
    call: Call, typed: Mapping[str, str], file: UploadFile | None
) -> dict[str, str]:
    """Returns the form with its recipe, and any posted one beneath that, in its fields."""
    notes: list[str] = []
    recipe = recipe_of(call, {**typed, RECIPE_FILE: ""} if file else typed, notes.append)
    if file:
        with blamed_on(RECIPE_FILE):
            name = PureWindowsPath(file.filename or "").name[-200:]
            recipe = _merged(_read(file.file, name, notes.append), recipe)
    elif not recipe:
        return dict(typed)
    filled, rest = spread(recipe, typed)
    if len(as_text(rest).encode()) > _MAX_TEXT_BYTES:
        content = io.BytesIO(json.dumps(rest).encode())
        row = inputs.store_upload(
            call.service, call.caller, _REST_NAME, "fine-tune", content, FORM_SECONDS
        )
        return filled | {RECIPE_FILE: row.id, RECIPE_FIELD: _as_comments(notes)}
    return filled | {RECIPE_FILE: "", RECIPE_FIELD: _as_comments(notes) + as_text(rest)}


def spread(recipe: Json, typed: Mapping[str, str]) -> tuple[dict[str, str], Json]:
    """Fills the empty fields from a recipe. It returns the fields, and the rest of the recipe."""
    filled, rest = dict(typed), deepcopy(recipe)
    others = (one for one in FORM_SETTINGS if one not in _DECIDING)
    for setting in (*_DECIDING, SETTINGS["model"], *others):
        *sections, key = setting.path
        holder = rest.get(sections[0]) if sections else rest
        if not isinstance(holder, dict) or key not in holder:
            continue
        # The form ignores a setting that does not apply. In the recipe, it is refused.
        if not setting.applies_to(kind_of(filled)):
            continue
        text = filled.get(setting.key) or text_of(setting, holder[key])
        if text:
            filled[setting.key] = text
        # A model's pins are dropped if another model is named, so they keep its name with them.
        if text is not None and not (setting.name == "model" and len(holder) > 1):
            del holder[key]
    return filled, {key: value for key, value in rest.items() if value != {}}


def as_text(recipe: Json) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = False
    writer.dump(recipe, text)
    return text.getvalue() if recipe else ""


def _as_comments(notes: list[str]) -> str:
    return "".join(f"# {' '.join(note.split()):.200}\n" for note in notes[:4])


def _read(
    file: IO[bytes], name: str, notify: Callable[[str], None], *, may_be_empty: bool = False
) -> Json:
    if (document := document_in(file, name, "recipe")) is None and may_be_empty:
        return {}
    if not isinstance(document, dict):
        raise RecipeError(f"{name} holds no recipe: it needs keys such as lora and optimizer.")
    recipe = in_own_layout(in_json_types(document, name), name, notify)
    require_known_keys(recipe, name)
    return recipe


def _merged(under: Json, over: Json) -> Json:
    sections = (key for key in over if isinstance(over[key], dict))
    shared = (key for key in sections if isinstance(under.get(key), dict))
    return under | over | {key: under[key] | over[key] for key in shared}
