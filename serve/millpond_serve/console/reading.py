"""Reads what the pages show of a job, from the database and from its run folder."""

from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.planning.work import PlannedJob
from millpond_platform.results.comparison import epochs_trained
from millpond_platform.results.file_list import FileList
from millpond_platform.results.job import Output, State
from millpond_platform.results.result import METHOD_METRICS, REWARD_PART, Result
from millpond_platform.runs.checkpoints import names_by_step
from millpond_platform.runs.evaluation import rows_scored
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.scheduler.outputs import RECEIPT_PATH
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.job import DataFile
from millpond_platform.spec.plan import Plan
from millpond_platform.store import owned
from millpond_platform.store.tables import (
    EventRow,
    FileRow,
    JobDocumentsRow,
    JobRow,
    LogRow,
    OutputRow,
)
from millpond_serve.console.chart import Point

HELD_OUT_LOSS, HELD_OUT_ACCURACY = "held_out_loss", "held_out_accuracy"
HELD_OUT_REWARD = "held_out_reward"
_LAST_LINES = 500
_OF_A_STEP = {"loss", *METHOD_METRICS}


class Run(NamedTuple):
    job: JobRow
    planned: PlannedJob
    curves: dict[str, list[Point]]  # by their names in the job's events
    published_step: int | None

    @property
    def plan(self) -> Plan:
        return self.planned.plan

    @property
    def model(self) -> str:
        """Returns the model's name as the team gave it."""
        return self.planned.recipe.base_model.id

    @property
    def epochs(self) -> float:
        return epochs_trained(self.plan.schedule, None, self.job.steps_done)

    @property
    def has_ended(self) -> bool:
        return State(self.job.state).is_terminal

    @property
    def held_out(self) -> list[Point]:
        return self.curve(HELD_OUT_LOSS)

    @property
    def rows_scored(self) -> int:
        return rows_scored(self.plan, self.planned.recipe.millpond)

    @property
    def reached(self) -> Point | None:
        return self._published_or_latest(HELD_OUT_LOSS)

    @property
    def reached_accuracy(self) -> list[Point]:
        """Returns the held-out accuracy and the two ends of its interval, if it was measured."""
        names = (HELD_OUT_ACCURACY + part for part in ("", ".low", ".high"))
        return [*filter(None, map(self._published_or_latest, names))]

    @property
    def reached_reward(self) -> Point | None:
        return self._published_or_latest(HELD_OUT_REWARD)

    @property
    def has_accuracy(self) -> bool:
        return self.plan.method != "sft" and not self.plan.samples

    @property
    def is_graded(self) -> bool:
        """Whether it has graders, or had them before they were deleted with its data."""
        return bool(self.plan.is_graded or self.planned.recipe.graders or self.reached_reward)

    def curve(self, name: str) -> list[Point]:
        return self.curves.get(name, [])

    def _published_or_latest(self, name: str) -> Point | None:
        own = [point for point in self.curve(name) if point.step == self.published_step]
        return next(reversed(own or self.curve(name)), None)


class Data(NamedTuple):
    """The names of a job's files. A deleted file, or a bundle, has its id instead."""

    training: list[str]
    held_out: list[str]
    notes: tuple[str, ...]  # of the check, such as the rows that it dropped


class Stored(NamedTuple):
    """What is left of the run folder, except what may not be exported."""

    downloads: dict[str, Output]
    checkpoints: dict[str, int]  # each one's step, the newest first
    result: Result | None
    was_deleted: bool
    listed_files: dict[str, dict[str, int]]  # the sizes of an output's files, if it is a list


def read_run(session: Session, job: JobRow) -> Run:
    planned = session.scalars(select(JobDocumentsRow.planned).filter_by(job_id=job.id)).one()
    curves: dict[str, list[Point]] = {}
    for (name, step), value in sorted(_metrics(session, job).items()):
        if step <= job.steps_done:  # a crash undoes the steps after the last checkpoint
            curves.setdefault(name, []).append(Point(step, value))
    if idle := {one.step for one in curves.get("updates", []) if not one.value}:  # with no loss
        curves["loss"] = [one for one in curves.get("loss", []) if one.step not in idle]
    outputs = session.scalars(select(OutputRow.output).filter_by(job_id=job.id))
    published = (one["metadata"] for one in outputs if one["kind"] in ("adapter", "scorer"))
    published_step = next((one.get("policyVersion") for one in published), None)
    return Run(job, PlannedJob.model_validate(planned), curves, published_step)


def _metrics(session: Session, job: JobRow) -> dict[tuple[str, int], float]:
    """Returns values by name and step, since a retry repeats some. A recovery has its source's."""
    found: dict[tuple[str, int], float] = {}
    if job.recovery and (source := _source_of(session, job)):
        last = job.recovery["completedGroups"]
        found = {key: value for key, value in _metrics(session, source).items() if key[1] <= last}
    events = select(EventRow.data).filter_by(job_id=job.id, type="metric")
    for data in session.scalars(events.order_by(EventRow.sequence)):
        if "metricId" in data:
            found[data["metricId"], data["step"]] = data["value"]
            for end in data.keys() & {"low", "high"}:
                found[f"{data['metricId']}.{end}", data["step"]] = data[end]
        for name, value in data.items():
            if name in _OF_A_STEP or name.startswith(REWARD_PART):
                found[name, data["step"]] = value
    return found


def _source_of(session: Session, job: JobRow) -> JobRow | None:
    """Returns the job that this one was recovered from, unless that has been deleted."""
    name = job.recovery and job.recovery["sourceJobId"]
    return owned.first(session, JobRow, job.team, JobRow.id == name) if name else None


def read_data(session: Session, job: JobRow) -> Data:
    while source := _source_of(session, job):  # a recovery was never checked, so it has no notes
        job = source
    spec, planned, _ = JobDocuments.read(session, job.id)

    def names(files: tuple[DataFile, ...]) -> list[str]:
        ids = [file.id for file in files]
        uploads = select(FileRow.id, FileRow.filename).filter_by(team=job.team)
        known = dict(session.execute(uploads.where(FileRow.id.in_(ids))).all())
        return [known.get(name, name) for name in ids]

    return Data(names(spec.data.train), names(spec.data.held_out), planned.notes)


def read_last_lines(session: Session, job: JobRow) -> list[LogRow]:
    query = select(LogRow).filter_by(job_id=job.id).order_by(LogRow.sequence.desc())
    return list(session.scalars(query.limit(_LAST_LINES)))[::-1]


def read_stored(service: Service, job: JobRow, outputs: list[OutputRow]) -> Stored:
    folder = service.run_folder(job)
    gone = [r for r in outputs if r.path != RECEIPT_PATH and not folder.storage.exists(r.path)]
    downloads = {
        _name_of(row): Output.model_validate(row.output)
        for row in outputs
        if row.path == RECEIPT_PATH or (job.is_exportable and row not in gone)
    }
    saved = sorted(names_by_step(folder.storage).items(), reverse=True)
    checkpoints = {name: step for step, name in saved}
    result = folder.result() if "result" in downloads else None
    listed = {
        name: FileList.model_validate_json(folder.storage.read(row.path)).sizes
        for row in outputs
        if (name := _name_of(row)) in downloads and "listedBytes" in row.output["metadata"]
    }
    return Stored(downloads, checkpoints, result, bool(gone), listed)


def _name_of(row: OutputRow) -> str:
    return str(row.output["artifactRef"]).rpartition("/")[2]


def read_result(service: Service, job: JobRow) -> Result | None:
    is_shown = job.is_exportable and State(job.state).is_terminal
    return service.run_folder(job).result() if is_shown else None
