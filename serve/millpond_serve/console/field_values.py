"""Converts between a setting's value in a recipe and the text of its field."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from millpond_platform.common.errors import InputError, RequestError
from millpond_platform.spec.settings import Setting
from millpond_serve.console.forms import number

UNSTRIPPED = ("answerRegex",)
TICKED = "on"
_MAX_LENGTH = 500  # the form's address holds its fields, but a long recipe can be stored


def kind_of(typed: Mapping[str, str]) -> dict[str, str]:
    """Returns the part of a recipe that decides which settings apply."""
    weights = "full" if "full" in typed else "lora"
    return {"method": typed.get("method", "sft"), "parameterization": weights}


def value_of(setting: Setting, text: str) -> Any:
    if setting.type is bool:  # a browser sends only the boxes that are ticked
        return True
    if setting.type is list:
        lines = text.replace(",", "\n") if setting.metavar == "A,B" else text
        return [line.strip() for line in lines.splitlines() if line.strip()]
    if setting.type is dict:
        return _object_in(text, setting)
    return text if setting.type is str else number(text, setting.key, setting.label)


def text_of(setting: Setting, value: Any) -> str | None:
    """Returns what to put in the field, or None if nothing typed there would give this value."""
    if setting.switch:
        return {setting.switch[0]: "", setting.switch[1]: TICKED}.get(str(value))
    if value is None or isinstance(value, bool):
        if value is True and setting.type is bool:
            return TICKED
        return "" if value is setting.default else None
    if setting.type is bool or (setting.choices and value not in setting.choices):
        return None
    if setting.type is list:
        value = [value] if isinstance(value, str) else value
        text = "\n".join(map(str, value)) if isinstance(value, list) else ""
    else:
        text = json.dumps(value, ensure_ascii=False) if setting.type is dict else str(value)
    # A browser changes control characters, and the form trims what was typed.
    lines = text.split("\n") if setting.type is list else [text]
    is_kept = all(map(str.isprintable, lines)) and (
        setting.key in UNSTRIPPED or text == text.strip()
    )
    with suppress(InputError):
        if is_kept and 0 < len(text.strip()) <= _MAX_LENGTH and value_of(setting, text) == value:
            return text
    return None


def _object_in(text: str, setting: Setting) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            json.dumps(found, allow_nan=False)  # which refuses a NaN
            return found
    message = f"""“{setting.label}” is not a JSON object. Write it as {{"name": true}}."""
    raise RequestError("invalid_request", message, setting.key)
