"""Finds the parent of a run on this machine, and fetches the fully tuned models that jobs made."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from millpond import parents
from millpond.client import Client
from millpond.drafting import parent_settings
from millpond_platform.common.errors import FolderError, MillpondError, ParentError
from millpond_platform.common.messages import Message, say
from millpond_platform.results.adapter import WEIGHT_ENTRIES
from millpond_platform.results.file_list import MODEL_FOLDER
from millpond_platform.runs.adapter_files import Adapter, read_folder
from millpond_platform.runs.published import read_published
from millpond_platform.runs.tuned_parent import read_tuned_parent
from millpond_platform.spec.graders import RewardModelGrader
from millpond_platform.spec.job import JOB_ID
from millpond_platform.spec.recipe import Recipe
from millpond_platform.system.settings import Settings


def model_of_job(job_id: str) -> str:
    """Returns the folder of a fully tuned job's model, which is downloaded once."""
    return str(Path(_weights_of_job(job_id), MODEL_FOLDER))


def with_jobs_fetched(recipe: Recipe) -> Recipe:
    """Replaces the job of a reward model or a teacher with a download, which stays for a resume."""
    graders = tuple(
        one.model_copy(update={"location": _fetched(one.location)})
        if isinstance(one, RewardModelGrader)
        else one
        for one in recipe.millpond.graders
    )
    teacher = recipe.millpond.teacher and _fetched(recipe.millpond.teacher)
    options = recipe.millpond.model_copy(update={"graders": graders, "teacher": teacher})
    return recipe.model_copy(update={"millpond": options})


def _fetched(name: str) -> str:
    location = _weights_of_job(name) if parents.is_job(name) else name
    with suppress(FolderError):  # which planning explains
        if not (plan := read_published(location).plan).is_full and plan.base_job:
            model_of_job(plan.base_job)
    return location


def _weights_of_job(job_id: str) -> str:
    out = Settings.read().cache("models") / job_id
    published = (out / folder / name for folder in ("adapter", "model") for name in WEIGHT_ENTRIES)
    if not any(map(Path.exists, published)):
        with Client() as client:
            if not client.download(job_id, out, weights_only=True):
                raise ParentError(f"{job_id} has published no model. Name a job that has.")
    return str(out)


def fetched_base(name: str | None) -> str | None:
    """Returns the folder of an adapter's base model if that is a job's, and else None."""
    try:
        return model_of_job(name) if name and JOB_ID.fullmatch(name) else None
    except MillpondError as error:
        error.message = Message(
            f"The adapter's base is the model that {name} published, which cannot be fetched. "
            f"{error.message} If you have a copy of that model, give its folder with --model."
        )
        raise


@contextmanager
def parent_at(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the location of what `--from` names, and its settings. A job's is downloaded."""
    if not parents.is_job(name):
        yield name, parents.settings_at(name)
        return
    with Client() as client, tempfile.TemporaryDirectory() as scratch:
        settings = parent_settings(client, name)
        if settings.get("parameterization") == "full":
            yield model_of_job(name), settings
        else:
            client.download(name, scratch, weights_only=True)
            yield scratch, parents.settings_at(scratch)


def read_parent(location: str, given_model: str | None = None) -> Adapter:
    """Reads the model or the adapter in a folder. An adapter gets its base, if that is remote."""
    if parents.model_folder(location):
        return read_tuned_parent(location)
    folder = parents.adapter_folder(location)
    adapter, name = read_folder(folder), parents.settings_of(folder).get("baseModel", "")
    has_copy = given_model and Path(given_model).expanduser().is_dir()
    if not has_copy and (base := name if "://" in name else fetched_base(name)):
        return adapter._replace(base=read_tuned_parent(base).base)
    return adapter


def require_parents_model(asked: str, *names: str) -> None:
    """Refuses a --model that a fully tuned parent would replace without its user knowing."""
    if not {asked, str(Path(asked).expanduser().resolve())} & {*names}:
        message = (
            "The parent is trained further on its own fully tuned weights, which did not come from "
            "{asked}. Leave {--model} out."
        )
        raise ParentError(say(message, asked=asked))
