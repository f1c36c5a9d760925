"""Reads run folders for the commands: to train further, compare, chat, and write metrics."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from millpond import parents
from millpond.cli.flags import DataFlags
from millpond.cli.local import tuned_models
from millpond.cli.terminal import Terminal
from millpond.client import Client
from millpond.job_names import job_or_location
from millpond_platform.common.errors import FolderError, InputError
from millpond_platform.results.adapter import ONLY_QUALIFIED, PLAN_FILE, is_qualification
from millpond_platform.results.comparison import ComparedRun, epochs_trained
from millpond_platform.results.tracking import points_of
from millpond_platform.runs import tensorboard_log
from millpond_platform.runs.adapter_files import Adapter
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.model_card import RECORD_FILE, AdapterRecord
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.settings import settings_in
from millpond_platform.system.storage import Storage
from millpond_platform.wire.openai.chat import ChatRequest, Piece

_MAX_CONTEXT_TOKENS, _DEFAULT_REPLY_TOKENS = 1 << 20, 4_096


@contextmanager
def adapter_of(name: str) -> Iterator[str]:
    """Yields the location of an adapter or a model. A job's is downloaded to a temporary folder."""
    if not parents.is_job(name := job_or_location(name)):
        yield name
        return
    with Client() as client, tempfile.TemporaryDirectory() as scratch:
        if not {"adapter", "model"} & {path.name for path in client.download(name, scratch)}:
            if is_qualification(Storage.at(scratch)):
                raise InputError(f"{name} {ONLY_QUALIFIED}")
            raise InputError(f"{name} has published no adapter or model. Name a job that has.")
        yield scratch


def recipe_and_parent(terminal: Terminal, flags: DataFlags) -> tuple[Recipe, Adapter | None]:
    if flags.parent is None:
        return tuned_models.with_jobs_fetched(flags.recipe(terminal)), None
    terminal.status("Reading the parent")
    with tuned_models.parent_at(flags.parent) as (location, settings):
        recipe = flags.recipe(terminal, settings)
        parent = tuned_models.read_parent(location, recipe.base_model.id)
    if parent.base and not parent.weights:
        names = (parent.base.location, settings.get("baseModel", ""))
        tuned_models.require_parents_model(recipe.base_model.id, *names)
    return tuned_models.with_jobs_fetched(recipe), parent


def compared_folder(location: str) -> ComparedRun:
    """Reads a run's folder, or a downloaded one, for a comparison."""
    folder = RunFolder(location)
    if not (result := folder.result()) and not folder.exists():
        raise FolderError(
            f"{location} holds no result.json. Give a job's name or id, or the --out of "
            "`millpond train` or `millpond download`."
        )
    state = result.status if result else "unfinished"
    plan, pattern = _plan_and_answer_regex(folder)
    if not plan:
        return ComparedRun(location, state, result, {})
    own: dict[str, object] = {
        "rslora": plan.rslora,
        "quantize": plan.quantize,
        "answerRegex": pattern,
    }
    own |= plan.optimizer_options.model_dump() | plan.method_options.model_dump()
    if folder.exists():  # a download does not have it
        own["earlyStopping"] = folder.run().settings.early_stopping
    if vocabulary := plan.vocabulary:
        own |= {
            "addTokens": [one.content for one in vocabulary.tokens] or None,
            "trainEmbeddings": vocabulary.matrices[0] in vocabulary.whole,
            "trainHead": vocabulary.trains_whole_head,
        }
    settings = settings_in(plan.model_dump(mode="json") | {"millpond": own})
    epochs = epochs_trained(plan.schedule, result, result.steps) if result else None
    return ComparedRun(location, state, result, settings, epochs=epochs)


def _plan_and_answer_regex(folder: RunFolder) -> tuple[Plan | None, str | None]:
    if folder.exists():
        run = folder.run()
        return run.plan, run.settings.answer_regex
    for published in map(folder.storage.under, ("adapter", "model")):
        with suppress(OSError, ValidationError):
            plan = Plan.model_validate_json(published.read(PLAN_FILE))
            return plan, AdapterRecord.model_validate_json(published.read(RECORD_FILE)).answer_regex
    return None, None


def write_tensorboard(client: Client, job_id: str, out: Path) -> Path:
    """Writes a job's metrics as TensorBoard's files under `out`, and returns their folder."""
    ended_at = datetime.fromisoformat(str(client.job(job_id).completed_at)).timestamp()
    points = points_of(client.metrics(job_id), client.result(job_id), ended_at)
    Storage.at(out).write(tensorboard_log.file_name(0, 1), tensorboard_log.event_file(points))
    return out / tensorboard_log.FOLDER


def chat_locally(
    name: str, base_model: str | None, *, is_a_name: bool
) -> Callable[[ChatRequest], Iterator[Piece]]:
    """Loads a model on this machine, and returns a function that generates its replies."""
    import torch

    from millpond_platform.chat.base_setup import read_base_setup
    from millpond_platform.chat.inference import Limits
    from millpond_platform.runs.published import NEEDS_NO_BASE, require_base
    from millpond_train.model.chatting import Chatter
    from millpond_train.model.loaded_model import TrainedAdapter, native_dtype
    from millpond_train.model.tuned import BareModel, read_tuned

    is_bare = is_a_name or _holds_a_base_model(name)
    if base_model and is_bare:
        raise InputError(f"{name} is no folder of an adapter, which --model is for. Leave it out.")
    model = BareModel(read_base_setup(name)) if is_bare else read_tuned(name)
    if isinstance(model, TrainedAdapter):
        base_model = base_model or tuned_models.fetched_base(model.plan.base_job)
        model = model.with_base_at(base_model) if base_model else model
        require_base(model.plan)
    elif base_model:
        raise InputError(NEEDS_NO_BASE)
    prompter = model.prompter()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chatter = Chatter(model.load(device, native_dtype(device)))

    def replying(request: ChatRequest) -> Iterator[Piece]:
        prompt = prompter.prompt(request, Limits(_MAX_CONTEXT_TOKENS, _DEFAULT_REPLY_TOKENS))
        with closing(chatter.answer(model, prompter, prompt, request)) as turns:
            for pieces in turns:
                yield from pieces

    return replying


def _holds_a_base_model(name: str) -> bool:
    """Says whether this is the folder of a model that no run has published."""
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown user)
    with suppress(OSError):
        is_published = any((folder / file).exists() for file in (PLAN_FILE, RECORD_FILE))
        return (folder / "config.json").exists() and not is_published
    return False
