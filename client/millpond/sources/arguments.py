"""Reads what names a source: `SOURCE#weight=2,rows=1000`, or a `Source` in Python."""

import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import ValidationError

from millpond_platform.common.data_parts import as_label
from millpond_platform.common.errors import DataError
from millpond_platform.common.sources import MAX_WEIGHT, DataSource

HUB = ("hf://", "https://huggingface.co/datasets/")
BUCKETS = ("s3://", "gs://", "gcs://")

_URL = re.compile(r"[a-zA-Z][\w+.-]+://")
_PASSWORD = re.compile(r"\w+://[^/?]*:[^?]*@")
_FIELDS = {"prompt": "prompt_column", "completion": "completion_column"}
_OPTIONS = ("split", "config", "rows", "weight", *_FIELDS)
_RULES = {
    "weight": f"weight should be a number above 0 and up to {MAX_WEIGHT}, such as 2 or 0.5",
    "rows": "rows should be a whole number of at least 1, such as 1000",
}


@dataclass(frozen=True)
class Source:
    """Data with options of its own, as `#weight=2,rows=1000` gives them to a path.

    `data` is a path, a URL, rows in a list, a DataFrame, a Dataset, or uploaded files.
    """

    data: Any
    _: KW_ONLY
    weight: float | None = None
    rows: int | None = None
    split: str | None = None
    config: str | None = None
    prompt_column: str | Sequence[str] | None = None
    completion_column: str | None = None
    name: str | None = None

    def named(self, name: str) -> DataSource:
        """Returns the options that apply once the data is in files."""
        prompt, name = self.prompt_column, as_label(self.name or name)
        given = {"name": name, "weight": self.weight, "rows": self.rows}
        columns = {
            "promptColumn": [prompt] if isinstance(prompt, str) else prompt or (),
            "completionColumn": self.completion_column,
        }
        try:
            return DataSource.model_validate(given | columns)
        except ValidationError as error:
            rule = _RULES.get(str(error.errors()[0]["loc"][0]), "a column's name should be text")
            raise DataError(f"{name}: {rule}.") from None


def parsed(source: Source) -> Source:
    """Takes the options out of a path or a URL, and refuses at once what is plainly wrong.

    The result's `data` is a `Path` that exists, or a URL as `str`, or else as it was given.
    """
    if not isinstance(source.data, str | PathLike):
        return source
    text = os.fsdecode(source.data)
    if _PASSWORD.match(text):
        raise DataError(
            "A data URL holds a password. Remove it, and put the credentials in the environment, "
            "such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    place, mark, options = text.rpartition("#")
    if _local(text) or not mark or not ("=" in options or _local(place) or options in _OPTIONS):
        place = text
    else:
        source = _with_options(source, place, options)
    source.named(shown(place))
    if path := _local(place):
        return replace(source, data=path)
    if place.startswith((*HUB, *BUCKETS)):
        return replace(source, data=place)
    if _URL.match(place):
        raise DataError(
            f"Millpond cannot fetch {shown(place)}. It reads hf://datasets/, s3:// and gs://. "
            "Download the data, and name the file."
        )
    is_hub_name = re.fullmatch(r"\w[\w-]*/\w[\w-]*", place) and not Path(place).parent.exists()
    hint = f" For a dataset on the Hub, write hf://datasets/{place}." if is_hub_name else ""
    raise DataError(f"{place} does not exist. Check the path.{hint}")


def shown(place: str) -> str:
    """Returns a URL without its user and its query, which say how to connect."""
    if not _URL.match(place):
        return place
    return re.sub(r"://[^/]*@", "://", place.partition("?")[0], count=1)


def _local(text: str) -> Path | None:
    places = (text, os.path.expanduser(text))  # noqa: PTH111, which never raises
    return next((Path(one) for one in places if os.path.exists(one)), None)  # noqa: PTH110


def _with_options(source: Source, place: str, options: str) -> Source:
    given: dict[str, Any] = {}
    for option in options.split(","):
        key, _, value = (unquote(one.strip()) for one in option.partition("="))
        if key not in _OPTIONS or not value:
            raise DataError(
                f"{shown(place)}: {option!r:.80} is not an option. After the #, write NAME=VALUE, "
                f"with commas between. The names are {', '.join(_OPTIONS)}."
            )
        field = _FIELDS.get(key, key)
        if getattr(source, field) is not None or (field in given and key != "prompt"):
            raise DataError(f"{shown(place)}: {key} is given twice. Give it once.")
        if key == "prompt":
            given.setdefault(field, []).append(value)
        else:
            given[field] = _number(value) if key in _RULES else value
    return replace(source, **given)


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text  # for `Source.named` to refuse
