"""Reads the parent that `--from` names: a job on the service, or a folder."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from millpond.installation import require_whole_product
from millpond_platform.common.errors import ParentError
from millpond_platform.common.messages import say
from millpond_platform.results.adapter import (
    ARCHIVE,
    CONFIG_FILE,
    MODEL_FILE,
    MODEL_INDEX,
    ONLY_QUALIFIED,
    PARENT_FILES,
    PLAN_FILE,
    WEIGHTS_FILE,
    Folder,
    is_qualification,
    targets_of,
    unreadable_parent,
    write_archive,
)
from millpond_platform.results.file_list import MODEL_FOLDER
from millpond_platform.spec.job import JOB_ID

_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_MODEL_ENTRIES = (MODEL_FILE, MODEL_INDEX)


class _LocalFolder(NamedTuple):
    path: Path

    def under(self, name: str) -> "_LocalFolder":
        return _LocalFolder(self.path / name)

    def exists(self, name: str) -> bool:
        return (self.path / name).is_file()

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")


def is_job(name: str) -> bool:
    return bool(JOB_ID.fullmatch(name)) and not Path(name).exists()


def adapter_folder(location: str) -> Folder:
    """Returns the adapter's folder, given either that or the folder of its run."""
    if folder := _holding(location, "adapter", [WEIGHTS_FILE]):
        return folder
    if _holding(location, MODEL_FOLDER, _MODEL_ENTRIES):
        message = "{location} holds a model that Millpond did not tune. Give it with {--model}."
        raise ParentError(say(message, location=location))
    if (run := _holding(location, "adapter", ["result.json"])) and is_qualification(run):
        raise ParentError(f"{location} {ONLY_QUALIFIED}")
    raise ParentError(
        f"{location} holds no {WEIGHTS_FILE}. Give a job's name or id, the folder of a finished "
        "run, or its adapter's or model's folder."
    )


def model_folder(location: str) -> Folder | None:
    """Returns the folder of a model that Millpond has published, if the location has one."""
    if _holding(location, "adapter", [WEIGHTS_FILE]):
        return None
    folder = _holding(location, MODEL_FOLDER, _MODEL_ENTRIES)
    return folder if folder and folder.exists(PLAN_FILE) else None


def is_base_model(location: str) -> bool:
    """Whether this is a model's name, or a folder with a model that Millpond has not published."""
    if "://" not in location and not os.path.isdir(os.path.expanduser(location)):  # noqa: PTH111, PTH112
        return True
    is_tuned = _holding(location, "adapter", [WEIGHTS_FILE]) or model_folder(location)
    return not is_tuned and bool(_holding(location, MODEL_FOLDER, ["config.json"]))


def _holding(location: str, inside: str, names: Sequence[str]) -> Folder | None:
    try:
        root = _bucket(location) if "://" in location else _LocalFolder(Path(location).expanduser())
        return next(
            (one for one in (root.under(inside), root) if any(map(one.exists, names))), None
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise ParentError(f"Cannot read {location} ({error}). Check the path.") from None


def _bucket(location: str) -> Folder:
    require_whole_product("Reading a bucket", "Or copy the adapter to a local folder.")
    from millpond_platform.system.storage import Storage

    return Storage.at(location)


def settings_at(location: str) -> dict[str, Any]:
    """Returns the settings of the adapter or the model in a folder, as a job's output has them."""
    if folder := model_folder(location):
        return {"parameterization": "full", **_base_of(folder)}
    return settings_of(adapter_folder(location))


def _base_of(folder: Folder) -> dict[str, str]:
    """Returns the base model's name if the folder has a plan. Its damage is reported later."""
    with suppress(OSError, ValueError, LookupError, TypeError), folder.open(PLAN_FILE) as file:
        return {"baseModel": str(json.loads(file.read())["baseModel"]["id"])}
    return {}


def settings_of(folder: Folder) -> dict[str, Any]:
    """Returns an adapter's LoRA settings by their keys. It reads the weights' names only."""
    try:
        with folder.open(CONFIG_FILE) as file:
            config = json.loads(file.read())
        with folder.open(WEIGHTS_FILE) as file:
            length = int.from_bytes(file.read(8), "little")
            names = json.loads(file.read(min(length, _MAX_HEADER_BYTES))).keys() - {"__metadata__"}
        return {
            "rank": int(config["r"]),
            "alpha": float(config["lora_alpha"]),
            "rslora": bool(config.get("use_rslora")),
            "targetModules": list(targets_of(names)),
            **_base_of(folder),
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise unreadable_parent(error) from None


def require_uploadable(location: str, settings: Mapping[str, Any]) -> None:
    """Refuses a folder whose weights, or whose base's, the service could not be given."""
    if settings.get("parameterization") == "full":
        message = (
            "{location} is a whole model, and only an adapter can be uploaded. Give {--from} the "
            "job that tuned it, or train on this machine with `millpond train`, or ask the "
            "operator to register the folder and give {--model} its name."
        )
        raise ParentError(say(message, location=location))
    if JOB_ID.fullmatch(base := settings.get("baseModel", "")):
        message = (
            "The adapter in {location} was trained on the model of {base}, which an upload cannot "
            "name. Give {--from} the job that trained the adapter."
        )
        raise ParentError(say(message, location=location, base=base))


@contextmanager
def archived(location: str) -> Iterator[Path]:
    """Yields a temporary archive of the adapter, for upload."""
    folder = adapter_folder(location)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with (path := Path(scratch, ARCHIVE)).open("wb") as file:
                write_archive(folder, filter(folder.exists, PARENT_FILES), file)
        except OSError as error:
            raise unreadable_parent(error) from None
        yield path
