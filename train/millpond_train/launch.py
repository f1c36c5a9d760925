"""Starts a new run, or goes on with one, without the service."""

from typing import Protocol

from millpond_platform.contracts.recipe import SftRecipe
from millpond_platform.data.request import DataRequest
from millpond_platform.errors import StorageError
from millpond_platform.observer import Observer
from millpond_platform.runs.architecture import read_shape
from millpond_platform.runs.events import Event
from millpond_platform.runs.execution import Hardware, choose_execution
from millpond_platform.runs.folder import Run, RunFolder
from millpond_platform.runs.model import find_model, find_pinned
from millpond_platform.runs.prepare import check, make_plan
from millpond_platform.runs.result import Result
from millpond_platform.settings import Settings
from millpond_train.cluster import Cluster, find_cluster


class Audience(Protocol):
    def begin(self, run: Run, hardware: Hardware) -> None: ...

    def event(self, event: Event) -> None: ...


def train(
    recipe: SftRecipe,
    data: DataRequest,
    folder: RunFolder,
    settings: Settings,
    observer: Observer,
    audience: Audience,
) -> Result:
    checked = check(recipe, data, settings, observer)
    prepared = make_plan(checked, skip_bad_rows=data.skip_bad_rows, observer=observer)
    wishes, limits = recipe.millpond, recipe.resource_limits
    with find_cluster(wishes.workers, settings.worker_wait_seconds, observer) as cluster:
        execution = choose_execution(
            prepared.plan,
            prepared.train,
            checked.shape,
            cluster.hardware,
            wishes,
            limits,
            observer.note,
        )
        if cluster.is_private:
            observer.status("Fetching the model")
            checked.model.fetch_weights()
        run = Run(
            plan=prepared.plan,
            limits=limits,
            settings=wishes,
            execution=execution,
            placement=cluster.placement,
        )
        with folder.locked():
            folder.create(run, prepared.train, prepared.held_out, prepared.template)
            return _attempt(folder, run, cluster, settings, audience)


def resume(
    folder: RunFolder,
    workers: int | None,
    settings: Settings,
    observer: Observer,
    audience: Audience,
) -> Result:
    folder.run()  # before the lock, which would make the folder
    with folder.locked():
        run, result = folder.run(), folder.result()
        if result and result.status == "succeeded":
            observer.note("This run has already finished.")
            return result
        folder.verify(run.plan)
        wishes = run.settings.model_copy(update={"workers": workers or run.execution.workers})
        with find_cluster(wishes.workers, settings.worker_wait_seconds, observer) as cluster:
            pin, execution = run.plan.base_model, run.execution
            if cluster.is_private:
                find_pinned(pin)
            if not execution.suits(cluster.hardware, wishes):
                model = find_model(pin.id, pin.revision)
                shape, tokens = read_shape(model.id, model.folder), folder.train_tokens(run.plan)
                execution = choose_execution(
                    run.plan, tokens, shape, cluster.hardware, wishes, run.limits, observer.note
                )
            changes = {"settings": wishes, "execution": execution, "placement": cluster.placement}
            return _attempt(folder, run.model_copy(update=changes), cluster, settings, audience)


def _attempt(
    folder: RunFolder, run: Run, cluster: Cluster, settings: Settings, audience: Audience
) -> Result:
    from millpond_train.driver import run_attempt  # only now may Ray be imported

    attempt = folder.begin_attempt(run)
    audience.begin(run, cluster.hardware)
    try:
        error = run_attempt(
            folder, attempt, run, cluster.ray, settings.worker_wait_seconds, audience.event
        )
        return folder.end_attempt(run.plan, error)
    except OSError as fault:
        raise StorageError.of(fault, folder) from None
