"""Reads what the pages show of a job, from the database and from its run folder."""

from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.contracts.job import Output, State
from millpond_platform.jobs.outputs import RECEIPT_PATH
from millpond_platform.jobs.service import Service
from millpond_platform.runs.checkpoints import Checkpoints
from millpond_platform.runs.plan import Plan
from millpond_platform.runs.result import Result
from millpond_platform.store import owned
from millpond_platform.store.tables import EventRow, JobDocumentsRow, JobRow, LogRow, OutputRow
from millpond_serve.console.chart import Chart, Point, draw

_LAST_LINES = 500


class Run(NamedTuple):
    job: JobRow
    plan: Plan
    model: str  # as the team named it
    training: list[Point]
    held_out: list[Point]

    @property
    def has_ended(self) -> bool:
        return State(self.job.state).is_terminal


class Charts(NamedTuple):
    training: Chart | None
    held_out: Chart | None

    @classmethod
    def of(cls, runs: list[Run]) -> "Charts":
        steps = max(run.job.steps_planned for run in runs)
        training, held_out = [run.training for run in runs], [run.held_out for run in runs]
        return cls(draw(training, steps), draw(held_out, steps))


class Stored(NamedTuple):
    """What is left of the run folder, less what may not leave the service."""

    downloads: dict[str, Output]
    checkpoints: dict[str, int]  # each one's step, the newest first
    result: Result | None
    was_deleted: bool


def read_run(session: Session, job: JobRow) -> Run:
    planned = session.scalars(select(JobDocumentsRow.planned).filter_by(job_id=job.id)).one()
    plan, model = Plan.model_validate(planned["plan"]), planned["recipe"]["baseModel"]["id"]
    training, held_out = (sorted(map(Point._make, one.items())) for one in _losses(session, job))
    return Run(job, plan, model, training, held_out)


def _losses(session: Session, job: JobRow) -> tuple[dict[int, float], dict[int, float]]:
    """By step, since a retry measures some again. A recovered job has its source's first."""
    training: dict[int, float] = {}
    held_out: dict[int, float] = {}
    if job.recovery:
        source = owned.find(session, JobRow, job.team, job.recovery["sourceJobId"])
        training, held_out = (
            {step: loss for step, loss in side.items() if step <= job.recovery["completedGroups"]}
            for side in _losses(session, source)
        )
    metrics = select(EventRow.data).filter_by(job_id=job.id, type="metric")
    for data in session.scalars(metrics.order_by(EventRow.sequence)):
        if data.get("metricKind") == "sft_step":
            training[data["step"]] = data["loss"]
        elif data.get("metricId") == "held_out_loss":
            held_out[data["step"]] = data["value"]
    return training, held_out


def read_last_lines(session: Session, job: JobRow) -> list[LogRow]:
    query = select(LogRow).filter_by(job_id=job.id).order_by(LogRow.sequence.desc())
    return list(session.scalars(query.limit(_LAST_LINES)))[::-1]


def read_stored(service: Service, job: JobRow, outputs: list[OutputRow]) -> Stored:
    folder = service.run_folder(job)
    gone = [r for r in outputs if r.path != RECEIPT_PATH and not folder.storage.exists(r.path)]
    downloads = {
        row.output["artifactRef"].rpartition("/")[2]: Output.model_validate(row.output)
        for row in outputs
        if row.path == RECEIPT_PATH or (job.is_exportable and row not in gone)
    }
    names = Checkpoints(folder.storage, plan_sha256="").names()  # only loading one needs the plan
    checkpoints = {name: int(name.split("-")[1]) for name in reversed(names)}
    result = folder.result() if "result" in downloads else None
    return Stored(downloads, checkpoints, result, was_deleted=bool(gone))
