"""Sends a job to the sandbox to be planned or to have its data checked, and caches the plans."""

import re
import time
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy.exc import IntegrityError

from millpond_platform.admission.lineage import with_tuned_base
from millpond_platform.admission.models import locate, require_public_or_named
from millpond_platform.admission.teachers import require_usable_teacher
from millpond_platform.common.errors import RequestError
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.data.tokens import RULES_VERSION
from millpond_platform.planning.rehearsal import Timer
from millpond_platform.planning.work import PlannedJob
from millpond_platform.pricing.offerings import Offering, runtime_hash
from millpond_platform.results.data_report import DataCheck
from millpond_platform.scheduler import retention
from millpond_platform.scheduler.deletion import reading_uploads
from millpond_platform.scheduler.queue import read_queue
from millpond_platform.scheduler.service import Service, read_inventory
from millpond_platform.spec.job import JOB_ID, JobSpec
from millpond_platform.spec.teacher import name_and_revision
from millpond_platform.store.tables import PlanRow
from millpond_platform.system.settings import ServiceSettings

_EXACT_REVISION = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_BRANCH_CACHE_SECONDS = 60  # a branch or a tag may move to another commit


def plan_job(service: Service, team: str, spec: JobSpec) -> PlannedJob:
    settings = service.settings
    require_public_or_named(spec, settings)  # even if its plan is cached
    require_usable_teacher(service, team, spec)
    with service.database.reading() as session:
        offerings = read_inventory(session).offerings
    key = _input_hash(spec, offerings, settings)
    if planned := _cached(service, team, spec, key):
        return planned
    with service.sandbox.turn(team), reading_uploads(service, team, spec.data.stored_paths()):
        if planned := _cached(service, team, spec, key):  # made while this request waited
            return planned
        location = service.storage(team).location
        work = partial(_plan, offerings, _timer(service), team, spec, location, settings)
        planned = service.sandbox.run(work)
        # A submission that is built from this plan comes back with the pinned recipe.
        pinned = spec.model_copy(update={"recipe": planned.recipe})
        stored = planned.model_dump(mode="json")
        for name in {key, _input_hash(pinned, offerings, settings)}:
            row = PlanRow(team=team, input_hash=name, planned=stored, created_at=time.time())
            with suppress(IntegrityError), service.database.writing() as session:
                session.merge(row)
    return planned


def check_data(service: Service, team: str, spec: JobSpec, show: int) -> DataCheck:
    """Reports on the job's data, and shows its first `show` rows if they may be exported."""
    with service.database.reading() as session:
        spec = with_tuned_base(session, team, spec)
    require_public_or_named(spec, service.settings)
    require_usable_teacher(service, team, spec)
    location = service.storage(team).location
    with service.sandbox.turn(team), reading_uploads(service, team, spec.data.stored_paths()):
        found = service.sandbox.run(partial(_check, show, team, spec, location, service.settings))
    try:
        with service.database.reading() as session:
            for file in spec.data.train:
                retention.require_exportable(session, team, file.path)
    except RequestError as refusal:
        report = found.report.model_copy(update={"shown": []})
        notes = [*found.notes, f"No example is shown. {refusal}"]
        return DataCheck(report=report, examples=[], notes=notes)
    return found


def _timer(service: Service) -> Timer | None:
    """Gives none while a job runs, which would be slowed, and would spoil the times."""
    with service.database.reading() as session:
        return None if read_queue(session).running else service.timer


def _cached(service: Service, team: str, spec: JobSpec, key: str) -> PlannedJob | None:
    with service.database.reading() as session:
        row = session.get(PlanRow, (team, key))
    pin = spec.recipe.base_model
    is_exact = all(map(_EXACT_REVISION.fullmatch, (pin.revision, pin.tokenizer_revision)))
    if (teacher := spec.recipe.millpond.teacher) and not JOB_ID.fullmatch(teacher):
        is_exact &= bool(_EXACT_REVISION.fullmatch(name_and_revision(teacher)[1] or ""))
    if row and (is_exact or time.time() - row.created_at < _BRANCH_CACHE_SECONDS):
        planned = PlannedJob.model_validate(row.planned)
        return planned if planned.has_tokens_in(service.storage(team)) else None
    return None


def _input_hash(spec: JobSpec, offerings: tuple[Offering, ...], settings: ServiceSettings) -> str:
    data = spec.data
    return canonical_hash(
        [
            [spec.recipe.model_dump(), locate(spec, settings), data.dataset_hash],
            [data.parent.sha256 if data.parent else None, data.base_job],
            [[[file.name, file.sha256] for file in side] for side in data.sides],
            [
                offering.model_dump(exclude={"hourly_rate": True, "hardware": {"rates"}})
                for offering in offerings
            ],
            [runtime_hash(), RULES_VERSION, settings.max_model_parameters],
        ]
    )


# These two run in the sandbox, and import the checker there, so that the service loads no torch.
def _plan(offerings: tuple[Offering, ...], timer: Timer | None, *arguments: Any) -> PlannedJob:
    from millpond_platform.admission.checker import Checker

    return Checker(*arguments).plan(offerings, timer)


def _check(show: int, *arguments: Any) -> DataCheck:
    from millpond_platform.admission.checker import Checker

    return Checker(*arguments).check(show)
