"""Starts a new run, or resumes one, without the service."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.errors import (
    FolderError,
    MillpondError,
    OutOfMemoryError,
    ResumableError,
    StorageError,
)
from millpond_platform.common.progress import Observer
from millpond_platform.data.tokens import Tokens
from millpond_platform.models.architecture import read_shape
from millpond_platform.models.files import find_model, find_pinned
from millpond_platform.models.shape import ModelShape
from millpond_platform.planning.check import check_graders, check_with_parent
from millpond_platform.planning.execution import choose_execution
from millpond_platform.planning.fallbacks import reduce_memory
from millpond_platform.planning.prepare import RunInputs, TokenisedData, make_plan
from millpond_platform.results.adapter import ONLY_QUALIFIED
from millpond_platform.results.events import Event
from millpond_platform.results.result import Result
from millpond_platform.runs.adapter_files import Adapter
from millpond_platform.runs.evaluation import require_validations
from millpond_platform.runs.folder import Cap, Run, RunFolder
from millpond_platform.runs.reward_models import location_of, read_reward_model
from millpond_platform.runs.teachers import TeacherFiles
from millpond_platform.spec.execution import Hardware
from millpond_platform.spec.grader_modules import require_same_modules
from millpond_platform.spec.graders import FunctionGrader, reward_models_in
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.recipe_input import require_room_to_start
from millpond_platform.system.settings import Settings
from millpond_train.cluster.connect import Cluster, find_cluster, is_submitted


class Sizing(NamedTuple):
    """The inputs of a run's time estimate."""

    run: Run
    train: Tokens
    held_out: Tokens
    shape: ModelShape
    model_folder: Path
    cluster: Cluster
    must_download: bool
    reference_left: float = 1  # the share of it that no earlier attempt has stored
    has_teacher_at_hand: bool = True


class RunListener(Protocol):
    is_capped: bool

    def estimate_and_cap(self, sizing: Sizing, *, is_resumed: bool) -> Cap | None:
        """Returns the run's cap. Nothing is written yet, so it may still refuse the run."""

    def begin(self, run: Run, hardware: Hardware) -> None: ...

    def event(self, event: Event) -> None: ...


def train(
    recipe: Recipe,
    data: DataPaths,
    parent: Adapter | None,
    folder: RunFolder,
    gpu: str | None,
    settings: Settings,
    observer: Observer,
    listener: RunListener,
) -> Result:
    inputs = prepare(recipe, data, parent, settings, observer)
    cluster = find_cluster(recipe.millpond.workers, gpu, settings, observer)
    return start(*inputs, folder, cluster, settings, observer, listener)


def prepare(
    recipe: Recipe, data: DataPaths, parent: Adapter | None, settings: Settings, observer: Observer
) -> tuple[TokenisedData, RunInputs]:
    """Checks the data, the parent and the graders, and writes nothing."""
    require_room_to_start(recipe)
    checked = check_with_parent(recipe, data, parent, settings, observer)
    prepared = make_plan(checked, observer=observer, parent=parent)
    check_graders(checked, observer, is_sandboxed=False)
    return checked, prepared


def start(
    checked: TokenisedData,
    prepared: RunInputs,
    folder: RunFolder,
    cluster: Cluster,
    settings: Settings,
    observer: Observer,
    listener: RunListener,
) -> Result:
    recipe = checked.recipe
    plan, tokens, held_out = prepared.plan, prepared.train, prepared.held_out
    model, shape, limits = checked.model, checked.shape, recipe.resource_limits
    limits = limits.on(recipe.millpond.workers)
    hardware, placement = cluster.hardware, cluster.placement
    options = checked.recipe.millpond.model_copy(update={"workers": cluster.workers})
    execution = choose_execution(plan, tokens, shape, hardware, options, limits, observer.note)
    run = Run(plan=plan, limits=limits, settings=options, execution=execution, placement=placement)
    must_download = model.is_remote and not model.has_weights()
    sizing = Sizing(run, tokens, held_out, shape, model.folder, cluster, must_download)
    if (teacher := checked.teacher) and teacher.base.is_remote:
        sizing = sizing._replace(has_teacher_at_hand=teacher.base.has_weights())
    run = run.model_copy(update={"cap": listener.estimate_and_cap(sizing, is_resumed=False)})
    # Under a cap the worker fetches the weights, so that the watchdog can end a slow download.
    if not model.is_remote or (cluster.is_private and not run.cap):
        observer.status("Fetching the model")
        model.fetch_weights()
        if model.recorded_revision:  # a damaged parent is refused before the folder is made
            find_pinned(plan.base_model)
    if teacher and (not teacher.base.is_remote or (cluster.is_private and not run.cap)):
        observer.status("Fetching the teacher")
        TeacherFiles.of(teacher.pin, folder).fetched()
    with folder.locked():
        folder.create(run, tokens, held_out, prepared.template, prepared.parent)
        return _attempt(folder, run, cluster, settings, listener)


def resume(
    folder: RunFolder,
    workers: int | None,
    gpu: str | None,
    settings: Settings,
    observer: Observer,
    listener: RunListener,
    publish: Literal["last", "best"] | None = None,
) -> Result:
    folder.run()  # before the lock, which would make the folder
    with folder.locked():
        run, result = folder.effective_run(), folder.result()
        has_finished = bool(result and result.status == "succeeded")
        if publish and run.settings.qualify_groups:
            raise FolderError(f"{folder} {ONLY_QUALIFIED}")
        if publish and run.settings.evaluate:
            raise FolderError(f"{folder} is an evaluation, which has nothing to publish.")
        if publish and publish != run.settings.step_to_publish:
            options = run.settings.model_copy(update={"publish": publish})
            if publish == "best":
                require_validations(run.plan, options)
            if result and has_finished:
                observer.status("Verifying the checkpoints")
                _require_checkpoints(folder, run, result, publish)
            only = has_finished or run.evaluation_only  # one that was stopped early stays so
            run = run.model_copy(update={"settings": options, "evaluation_only": only})
        elif result and has_finished:
            kind = "qualification" if result.qualification else "run"
            observer.note(f"This {kind} has already finished.")
            return result
        folder.verify(run.plan)
        for spec in reward_models_in(run.settings.graders):
            read_reward_model(spec, location_of(spec, folder))
        teacher = TeacherFiles.of(run.plan.teacher, folder) if run.plan.teacher else None
        for grader in run.settings.graders:
            if isinstance(grader, FunctionGrader) and not run.is_sandboxed:
                require_same_modules(grader)
        workers = workers or (1 if gpu else run.execution.workers)
        gpu = gpu or (run.placement.offering if is_submitted() else None)
        cluster = find_cluster(workers, gpu, settings, observer)
        options = run.settings.model_copy(update={"workers": cluster.workers})
        pin, execution, hardware = folder.base_model(run.plan), run.execution, cluster.hardware
        if cluster.is_private and not listener.is_capped:
            find_pinned(pin)
            if teacher:
                teacher.fetched()
        model = find_model(pin.id, pin.revision)
        shape, tokens = read_shape(model.id, model.folder), folder.train_tokens(run.plan)
        if teacher:
            shape = replace(shape, teacher=read_shape(teacher.base.id, teacher.base.folder))
        if not execution.suits(hardware, options):
            execution = choose_execution(
                run.plan, tokens, shape, hardware, options, run.limits, observer.note
            )
        elif result and result.error and result.error.code == OutOfMemoryError.code:
            execution = reduce_memory(run)
        changes = {"settings": options, "execution": execution, "placement": cluster.placement}
        run, held_out = run.model_copy(update=changes), folder.held_out_tokens(run.plan)
        left = folder.reference(run.plan).share_left()
        sizing = Sizing(
            run, tokens, held_out, shape, model.folder, cluster, not model.has_weights(), left
        )._replace(has_teacher_at_hand=not teacher or teacher.base.has_weights())
        run = run.model_copy(update={"cap": listener.estimate_and_cap(sizing, is_resumed=True)})
        return _attempt(folder, run, cluster, settings, listener)


def _require_checkpoints(folder: RunFolder, run: Run, result: Result, publish: str) -> None:
    """Refuses to publish again without the checkpoints, which would undo a finished run."""
    checkpoints = folder.checkpoints(run.plan)
    needed = {"last": result.steps} | ({"best": result.best_step} if publish == "best" else {})
    for name, step in needed.items():
        if not step or not checkpoints.of_step(step):
            raise FolderError(
                f"{folder} does not hold its {name} checkpoint whole, so its "
                f"{run.plan.published_folder} stays as it is. Restore that checkpoint, or train "
                f"anew with --publish {publish}."
            )


def _attempt(
    folder: RunFolder, run: Run, cluster: Cluster, settings: Settings, listener: RunListener
) -> Result:
    from millpond_train.cluster.driver import run_attempt  # only now may Ray be imported

    attempt = folder.begin_attempt(run)
    listener.begin(run, cluster.hardware)
    cores = cluster.hardware.cores if cluster.is_private else None
    try:
        error = run_attempt(folder, attempt, run, settings, listener.event, cores)
        return folder.end_attempt(run.plan, error and _with_how_to_resume(error, folder))
    except OSError as fault:
        raise _with_how_to_resume(StorageError.of(fault), folder) from None


def _with_how_to_resume(error: MillpondError, folder: RunFolder) -> MillpondError:
    if isinstance(error, ResumableError) and not folder.run().settings.evaluate:
        command = f"millpond resume {shlex.quote(str(folder))}"
        error.message += f" `{command}` resumes from the last checkpoint."
    return error
