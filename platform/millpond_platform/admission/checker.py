"""Reads, tokenises and plans a job. This code runs in the sandbox."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from millpond_platform.admission.lineage import MODEL_DELETED
from millpond_platform.admission.models import locate
from millpond_platform.admission.sources import sources_by_path
from millpond_platform.admission.teachers import locate_teacher
from millpond_platform.common.data_files import DataPaths
from millpond_platform.common.errors import (
    CapacityError,
    DataError,
    MillpondError,
    ModelError,
    ParentError,
    RecipeError,
)
from millpond_platform.common.progress import Advance, Observer
from millpond_platform.data.dataset import TOKENISING
from millpond_platform.models.files import ModelFiles
from millpond_platform.models.shape import ModelShape
from millpond_platform.planning.check import check_graders, check_with_parent, report
from millpond_platform.planning.execution import choose_execution
from millpond_platform.planning.prepare import TokenisedData, make_plan
from millpond_platform.planning.rehearsal import Timer, with_pace
from millpond_platform.planning.reward_models import with_jobs_pinned
from millpond_platform.planning.work import PlannedJob, count_work
from millpond_platform.pricing.kept_times import kept_times
from millpond_platform.pricing.offerings import SIMULATED, Offering
from millpond_platform.results.data_report import DataCheck
from millpond_platform.results.file_list import MODEL_FOLDER, MODEL_LIST
from millpond_platform.runs.adapter_files import Adapter, read_archive
from millpond_platform.runs.tuned_parent import read_tuned_parent
from millpond_platform.spec.job import MODEL_FIELD, DataFile, JobSpec
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.settings import SETTINGS
from millpond_platform.spec.teacher import TEACHER_FIELD
from millpond_platform.system.redaction import without_paths
from millpond_platform.system.sandbox import renew_time
from millpond_platform.system.settings import ServiceSettings
from millpond_platform.system.storage import Storage

_ROWS_PER_TIME_LIMIT = 100_000
_FIELDS: dict[type[MillpondError], str] = {  # for an error that names no field itself
    DataError: "data.train",
    ModelError: MODEL_FIELD,
    RecipeError: "recipe",
    ParentError: "data.parent",
}


class Checker(Observer):
    """Checks one job's data, which lies in the team's storage at `location`."""

    def __init__(
        self, team: str, spec: JobSpec, location: str, settings: ServiceSettings, scratch: Path
    ) -> None:
        self._team, self._spec, self._storage = team, spec, Storage.at(location)
        self._settings, self._scratch = settings, scratch
        self._notes: list[str] = []
        self._reward_models: tuple[str, ...] = ()

    def check(self, show: int) -> DataCheck:
        """Reports on the data, even if it cannot be planned, and shows its first `show` rows."""
        with self._public_errors():
            checked, _ = self._tokenise()
            check_graders(checked, self, is_sandboxed=True)
        found = report(checked, show=show)
        examples = found.decoded(checked.tokenizer.tokenizer)
        return DataCheck(report=found, examples=examples, notes=self._notes)

    def plan(self, offerings: Sequence[Offering], timer: Timer | None = None) -> PlannedJob:
        """Plans the job, counts its work on each offering, and stores its tokens."""
        with self._public_errors():
            kept = partial(kept_times, self._settings.cache("rehearsals"), timer)
            return self._plan(*self._tokenise(), offerings, kept)

    def note(self, text: str) -> None:
        if (note := without_paths(text, self._settings, self._scratch)) not in self._notes:
            self._notes.append(note)

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Advance]:
        """Renews the sandbox's time limit for as long as tokenising makes progress."""
        renewed_at = 0

        def advance_to(done: int) -> None:
            nonlocal renewed_at
            if label == TOKENISING and done >= renewed_at + _ROWS_PER_TIME_LIMIT:
                renewed_at = done
                self._renew_time()

        yield advance_to

    def _renew_time(self) -> None:
        """Renews the limit, unless an upload was deleted: a deletion waits only one time limit."""
        uploads = {path for path in self._spec.data.stored_paths() if path.startswith("files/")}
        if uploads - {f"files/{name}" for name in self._storage.names_in("files")}:
            raise DataError("An upload was deleted while it was checked. Upload the data again.")
        renew_time(self._scratch, self._settings.check_seconds)

    @contextmanager
    def _public_errors(self) -> Iterator[None]:
        """Gives each error a field, and keeps the server's paths out of its message."""
        try:
            yield
        except MillpondError as error:
            error.message = without_paths(error.message, self._settings, self._scratch)
            error.field = error.field or _FIELDS.get(type(error))
            raise

    def _tokenise(self) -> tuple[TokenisedData, Adapter | None]:
        recipe, data = self._spec.recipe, self._spec.data
        recipe = _with_model(recipe, locate(self._spec, self._settings))
        recipe, self._reward_models = with_jobs_pinned(recipe, self._storage)
        names: dict[Path, str] = {}  # what messages call each file

        def fetch(file: DataFile) -> Path:
            path = self._fetch(file, str(len(names)))
            names[path] = file.bundled_as or file.name
            return path

        train, held_out, kept_out = (list(map(fetch, side)) for side in data.sides)
        unit = next((file.unit for file in data.train if file.bundled_as), None)
        sources = sources_by_path(recipe, data, [train, held_out, kept_out])
        paths = DataPaths(train, held_out, kept_out, data.dataset_hash, names, unit, sources)
        parent = self._read_parent(data.parent, data.base_job) if data.parent else None
        settings = self._settings.of_team(self._team)
        teacher = locate_teacher(self._spec, self._settings, self._storage)
        return check_with_parent(recipe, paths, parent, settings, self, teacher), parent

    def _read_parent(self, file: DataFile, base_job: str | None) -> Adapter:
        if not self._storage.exists(file.path):
            uploadable = "Retention has deleted the parent. Upload a copy, and name that."
            raise ParentError(MODEL_DELETED if base_job else uploadable)
        if not base_job:
            return read_archive(self._fetch(file, "parent"))
        location = self._storage.under(f"jobs/{base_job}/{MODEL_FOLDER}").location
        model = read_tuned_parent(location, base_job)
        if file.name == MODEL_LIST:
            return model
        return read_archive(self._fetch(file, "parent"))._replace(base=model.base)

    def _fetch(self, file: DataFile, folder: str) -> Path:
        """Puts a stored file into a scratch folder, under the name that its user gave it."""
        path = self._scratch / folder / file.name
        path.parent.mkdir()
        if self._storage.local_path:
            path.symlink_to(self._storage.local_path / file.path)
        else:
            with self._storage.open(file.path) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        return path

    def _plan(
        self,
        checked: TokenisedData,
        parent: Adapter | None,
        offerings: Sequence[Offering],
        timer: Timer,
    ) -> PlannedJob:
        recipe, shape, teacher = self._spec.recipe, checked.shape, checked.teacher
        self._require_small_enough(checked.model, shape, MODEL_FIELD)
        if teacher:
            self._require_small_enough(teacher.base, teacher.shape, TEACHER_FIELD)
        inputs = make_plan(checked, observer=self, parent=parent)
        check_graders(checked, self, is_sandboxed=True)
        plan, train, held_out = inputs.plan, inputs.train, inputs.held_out
        work, misfits = {}, {}
        for offering in offerings:
            options = checked.recipe.millpond.model_copy(update={"workers": offering.gpu_count})
            gpus, limits = offering.hardware, recipe.resource_limits
            try:
                execution = choose_execution(plan, train, shape, gpus, options, limits, self.note)
            except CapacityError as error:
                misfits[offering.id] = without_paths(error.message, self._settings)
            else:
                counted = count_work(plan, train, held_out, shape, execution, options)
                if offering.provider != SIMULATED:
                    sized = plan, train, held_out, shape, options, checked.model.folder
                    counted = with_pace(counted, *sized, gpus, timer)
                work[offering.id] = counted
        pin = recipe.base_model if plan.base_job else plan.base_model
        pinned = checked.recipe.model_copy(update={"base_model": pin})
        if teacher and teacher.base.commit and not teacher.adapter:
            name = f"{teacher.base.id}@{teacher.base.commit}"
            own = pinned.millpond.model_copy(update={"teacher": name})
            pinned = pinned.model_copy(update={"millpond": own})
        planned = PlannedJob(
            recipe=_with_model(pinned, recipe.base_model.id),
            plan=plan,
            model_folder=str(checked.model.folder),
            teacher_folder=str(teacher.base.folder) if teacher else None,
            is_on_hub=checked.model.commit is not None,
            work=work,
            misfits=misfits,
            notes=tuple(self._notes),
            reward_models=self._reward_models,
            fitted=_fitted(recipe, checked.recipe),
        )
        self._storage.write(planned.tokens_path(held_out=False), train.to_arrow())
        self._storage.write(planned.tokens_path(held_out=True), held_out.to_arrow())
        self._storage.write(planned.template_path, inputs.template.encode())
        if planned.parent_path and inputs.parent:
            self._storage.write(planned.parent_path, inputs.parent)
        return planned

    def _require_small_enough(self, model: ModelFiles, shape: ModelShape, field: str) -> None:
        if model.commit and shape.parameters > (most := self._settings.max_model_parameters):
            raise ModelError(
                f"{model.id} has {shape.parameters:,} parameters, and the operator allows "
                f"{most:,}. Choose a smaller model."
            ).at(field)


def _fitted(asked: Recipe, checked: Recipe) -> tuple[str, ...]:
    """Returns the settings that were left at their defaults, and that the check has changed."""
    before, after = asked.model_dump(), checked.model_dump()
    return tuple(
        name
        for name, one in SETTINGS.items()
        if one.default == one.value_in(before) != one.value_in(after)
    )


def _with_model(recipe: Recipe, name: str) -> Recipe:
    pin = recipe.base_model.model_copy(update={"id": name})
    return recipe.model_copy(update={"base_model": pin})
