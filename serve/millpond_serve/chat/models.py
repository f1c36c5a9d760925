"""The models that a team can chat with: its jobs', their checkpoints, and their base models."""

import re
import time
from typing import NamedTuple

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session

from millpond_platform.common.errors import NotFoundError, RequestError
from millpond_platform.results.adapter import ARCHIVE, WEIGHT_ENTRIES
from millpond_platform.results.file_list import MODEL_LIST
from millpond_platform.runs.checkpoints import names_by_step
from millpond_platform.runs.published import CANNOT_CHAT
from millpond_platform.scheduler import retention
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.plan import Plan
from millpond_platform.store.tables import FineTuningRow, JobDocumentsRow, JobRow, Json, OutputRow
from millpond_platform.wire.openai.chat import TunedModel

_NAME = re.compile(r"(?P<model>(.*:)?(?P<job>job-[0-9a-f]{16}))(:ckpt-step-(?P<step>\d{1,9}))?")
_HAS_ADAPTER = exists().where(
    OutputRow.job_id == JobRow.id, OutputRow.path.in_([ARCHIVE, MODEL_LIST])
)


class DescribedJob(NamedTuple):
    """A job, with the parts of its model's name in OpenAI's format."""

    job: JobRow
    planned: Json
    asked: FineTuningRow | None
    has_adapter: bool  # or a whole model

    @property
    def is_full(self) -> bool:
        return self.job.parameterization == "full"

    @property
    def can_chat(self) -> bool:
        return self.job.method != "reward_model"

    @property
    def is_kept(self) -> bool:
        return retention.is_kept(self.job, time.time())

    @property
    def base_model(self) -> str:
        return str(self.planned["recipe"]["baseModel"]["id"])

    @property
    def has_a_base_on_the_hub(self) -> bool:
        return Plan.model_validate(self.planned["plan"]).is_on_hub

    @property
    def model_name(self) -> str:
        suffix = self.asked.suffix if self.asked else ""
        return f"ft:{self.base_model}:{self.job.team}:{suffix}:{self.job.id}"

    def checkpoint_name(self, step: int) -> str:
        return f"{self.model_name}:ckpt-step-{step}"

    def as_model(self, step: int | None = None) -> TunedModel:
        name = self.model_name if step is None else self.checkpoint_name(step)
        created = int(self.job.completed_at or self.job.created_at)
        return TunedModel(id=name, created=created, owned_by=self.job.team)


class FoundModel(NamedTuple):
    described: DescribedJob
    model: TunedModel
    checkpoint: str | None


class ModelKey(NamedTuple):
    """All that the chat deployment is told of a model."""

    team: str = ""
    job_id: str = ""
    checkpoint: str = ""
    base: str = ""  # the name of that job's base model, or without a job, of a registered one

    def __str__(self) -> str:
        return "/".join(self)

    @classmethod
    def parse(cls, text: str) -> "ModelKey":
        return cls(*text.split("/", len(cls._fields) - 1))


class ChatTarget(NamedTuple):
    model: TunedModel
    key: ModelKey


def describe(session: Session, *conditions: ColumnElement[bool]) -> list[DescribedJob]:
    """Returns the jobs that meet the conditions, newest first."""
    is_its_request = (FineTuningRow.team == JobRow.team) & (
        FineTuningRow.idempotency_key == JobRow.idempotency_key
    )
    query = (
        select(JobRow, JobDocumentsRow.planned, FineTuningRow, _HAS_ADAPTER)
        .join_from(JobRow, JobDocumentsRow)
        .outerjoin(FineTuningRow, is_its_request)
        .where(*conditions)
        .order_by(JobRow.number.desc())
    )
    return [DescribedJob(*row) for row in session.execute(query)]


def list_models(service: Service, team: str) -> list[TunedModel]:
    jobs = _published(service, team)
    bases = _base_models(service, jobs).values()
    return [*(one.as_model() for one in jobs if one.can_chat), *(one.model for one in bases)]


def _published(service: Service, team: str) -> list[DescribedJob]:
    with service.database.reading() as session:
        found = describe(session, JobRow.team == team, _HAS_ADAPTER)
    return [one for one in found if one.is_kept]


def _base_models(service: Service, jobs: list[DescribedJob]) -> dict[str, ChatTarget]:
    """Returns the registered models, and the Hub's as the newest of these jobs pinned them.

    A name never reaches the Hub from a request, which could then have anything downloaded.
    """
    keys = {name: ModelKey(base=name) for name in service.settings.local_models}
    for one in jobs:
        if one.base_model not in keys and one.has_a_base_on_the_hub:
            keys[one.base_model] = ModelKey(one.job.team, one.job.id, base=one.base_model)
    return {
        name: ChatTarget(TunedModel(id=name, created=0, owned_by="system"), key)
        for name, key in keys.items()
    }


def find_model(service: Service, team: str, name: str) -> ChatTarget:
    if not _NAME.fullmatch(name):
        jobs = [] if name in service.settings.local_models else _published(service, team)
        if base := _base_models(service, jobs).get(name):
            return base
    described, step = _named(service, team, name)
    if not described.can_chat:
        fault = f"{described.job.id} {CANNOT_CHAT}"
    elif step is not None and described.is_full:
        fault = (
            f"{described.job.id} is fully tuned, and its checkpoints only serve to resume it. "
            "Leave the step out, to chat with the model that it publishes."
        )
    else:
        found = _stored(service, described, step)
        return ChatTarget(found.model, ModelKey(team, described.job.id, found.checkpoint or ""))
    raise NotFoundError("model_not_found", fault, "model")


def find_parent(service: Service, team: str, name: str) -> FoundModel:
    """Finds a model to train further, which need not be one that can chat."""
    return _stored(service, *_named(service, team, name))


def job_of_whole_model(service: Service, team: str, name: str) -> str:
    """Returns the job whose model this is. It refuses a base model, and a single checkpoint."""
    if not _NAME.fullmatch(name):
        find_model(service, team, name)
        fault = f"{name} is a base model, which is not your team's to delete."
    elif (found := _named(service, team, name))[1] is None:
        return found[0].job.id
    else:
        fault = "A checkpoint is deleted only with its model. Leave the step out, to delete both."
    raise RequestError("invalid_request", fault, "model")


def _stored(service: Service, described: DescribedJob, step: int | None) -> FoundModel:
    job, folder = described.job, service.run_folder(described.job)
    published = "model" if described.is_full else "adapter"
    if step is None and not described.has_adapter:
        fault = f"{job.id} is {job.state}, and has published no {published}. Name a job that has."
    elif not described.is_kept:
        fault = retention.why_gone(job)
    elif step is not None:
        if checkpoint := names_by_step(folder.storage).get(step):
            return FoundModel(described, described.as_model(step), checkpoint)
        fault = f"{job.id} keeps no checkpoint of step {step:,}. List its checkpoints."
    elif any(map(folder.storage.under(published).exists, WEIGHT_ENTRIES)):
        return FoundModel(described, described.as_model(), None)
    else:
        fault = f"The {published} of {job.id} is no longer stored. Tell the operator."
    raise NotFoundError("model_not_found", fault, "model")


def _named(service: Service, team: str, name: str) -> tuple[DescribedJob, int | None]:
    if parts := _NAME.fullmatch(name):
        with service.database.reading() as session:
            for one in describe(session, JobRow.team == team, JobRow.id == parts["job"]):
                if parts["model"] in (one.job.id, one.model_name):
                    return one, int(parts["step"]) if parts["step"] else None
    raise NotFoundError(
        "model_not_found",
        f"Your team has no model {name!r:.200}. Give a job's fine_tuned_model or its id, or a "
        "base model that is registered or that a job has tuned; /v1/models lists them.",
        "model",
    )
