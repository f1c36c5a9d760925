"""The names of an adapter's files, and the archive in which they are uploaded and downloaded."""

import json
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Protocol

from millpond_platform.common.errors import ConflictError, ParentError
from millpond_platform.spec.targets import is_lora, layer_of

ARCHIVE = "adapter.tar"
WEIGHTS_FILE = "adapter_model.safetensors"
MODEL_FILE, MODEL_INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHT_ENTRIES = (WEIGHTS_FILE, MODEL_FILE, MODEL_INDEX)  # a published folder has one of them
VALUE_HEAD_FILE = "value_head.safetensors"
BUCKET_HEAD_FILE = "bucket_head.safetensors"
CONFIG_FILE = "adapter_config.json"
PLAN_FILE = "millpond_plan.json"
TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILE = "tokenizer.json"
GENERATION_CONFIG = "generation_config.json"
# The files that are read when an adapter is trained further.
PARENT_FILES = (
    CONFIG_FILE,
    WEIGHTS_FILE,
    BUCKET_HEAD_FILE,
    VALUE_HEAD_FILE,
    PLAN_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
    GENERATION_CONFIG,
)
ONLY_QUALIFIED = (
    "is a qualification, which trains nothing and so has no adapter or model. Train one with "
    "`millpond train` or `millpond submit`."
)


class Folder(Protocol):
    """A folder that can be read, on disk or in a bucket."""

    def under(self, name: str) -> "Folder": ...
    def exists(self, name: str) -> bool: ...
    def size(self, name: str) -> int: ...
    def open(self, name: str) -> IO[bytes]: ...


def targets_of(weight_names: Iterable[str]) -> tuple[str, ...]:
    """Returns the target modules that an adapter's weights are for."""
    layers = map(layer_of, filter(is_lora, weight_names))
    return tuple(sorted({layer.rpartition(".")[2] for layer in layers}))


def is_qualification(folder: Folder) -> bool:
    """Whether a run's folder, or a downloaded one, has the result of a qualification."""
    with suppress(OSError, ValueError, TypeError), folder.open("result.json") as file:
        return "qualification" in json.load(file)
    return False


def nothing_published(job_id: str, state: str) -> ConflictError:
    message = f"{job_id} is {state}, and has published no adapter or model. Name a job that has."
    return ConflictError("parent_has_no_adapter", message, "data.parent")


def unreadable_parent(error: Exception) -> ParentError:
    return ParentError(
        f"The parent cannot be read ({type(error).__name__}: {error}). It needs a LoRA's "
        f"{CONFIG_FILE}, and its {WEIGHTS_FILE} in fp32, bf16 or fp16."
    )


def write_archive(folder: Folder, names: Iterable[str], file: IO[bytes]) -> None:
    """Writes a tar file with no times or owners, so that one adapter always has one hash."""
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name in names:
            entry = tarfile.TarInfo(f"adapter/{name}")
            entry.size = folder.size(name)
            with folder.open(name) as content:
                archive.addfile(entry, content)
