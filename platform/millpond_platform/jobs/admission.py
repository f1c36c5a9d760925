"""The one way in for a job, whichever route it came by. All that can be refused is, here."""

import time
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from millpond_platform.contracts.job import State
from millpond_platform.contracts.submission import Submission
from millpond_platform.errors import RequestError
from millpond_platform.jobs.capabilities import supported_job
from millpond_platform.jobs.idempotency import made_before
from millpond_platform.jobs.orders import order_for
from millpond_platform.jobs.placing import choose_offering, eligible_offerings
from millpond_platform.jobs.planning import Planned, plan
from millpond_platform.jobs.queue import read_queue
from millpond_platform.jobs.service import Service, read_stock
from millpond_platform.pricing.offerings import Offering
from millpond_platform.store.journal import Journal
from millpond_platform.store.keys import Caller
from millpond_platform.store.tables import JobDocumentsRow, JobRow, new_id


@dataclass(frozen=True)
class Accepted:
    submission: Submission
    planned: Planned
    offering: Offering


def submit(service: Service, caller: Caller, submission: Submission) -> JobRow:
    def earlier() -> JobRow | None:
        with service.database.reading() as session:
            key, content = submission.idempotency_key, submission.content_hash
            return made_before(session, JobRow, caller.team, key, content)

    if job := earlier():
        return job
    accepted = vet(service, caller.team, submission)
    with suppress(IntegrityError), service.database.writing() as session:  # the key is unique
        enqueue(session, caller, accepted, time.time())
    job = earlier()
    assert job
    return job


def vet(service: Service, team: str, submission: Submission) -> Accepted:
    job = supported_job(submission)
    if origin := submission.source.origin:
        require_team(team, origin.team_id, "source.origin.teamId")
    with service.database.reading() as session:
        order = order_for(session, service.settings, team, submission, job)
        stock = read_stock(session)
    offerings = eligible_offerings(stock, submission, order.recipe.millpond.workers)
    planned = plan(service, order)
    return Accepted(submission, planned, choose_offering(offerings, planned))


def enqueue(session: Session, caller: Caller, accepted: Accepted, now: float) -> JobRow:
    submission, planned = accepted.submission, accepted.planned
    project, plan = submission.source.model_project, planned.plan
    job = JobRow(
        id=new_id("job"),
        team=caller.team,
        user=caller.user,
        created_at=now,
        updated_at=now,
        name=submission.name,
        idempotency_key=submission.idempotency_key,
        content_hash=submission.content_hash,
        project_id=project.id,
        portable_project_id=project.portable_project_id,
        project_revision=project.revision,
        offering_id=accepted.offering.id,
        gpu_count=accepted.offering.gpu_count,
        steps_planned=plan.schedule.steps,
        seconds_allowed=min(
            submission.budget.maximum_wall_seconds,
            planned.recipe.resource_limits.wall_time_ms / 1000,
        ),
        state=State.QUEUED,
        phase="Waiting for resources",
    )
    session.add(job)
    session.flush()
    session.add(
        JobDocumentsRow(
            job_id=job.id, submission=submission.wire(), planned=planned.model_dump(mode="json")
        )
    )
    job.queue_position = [ticket.id for ticket in read_queue(session).order].index(job.id) + 1
    journal = Journal(session, job, now)
    journal.tell(
        "queued",
        f"{planned.recipe.base_model.id}: {plan.train.rows:,} rows, {plan.held_out.rows:,} held "
        f"out, {job.steps_planned:,} steps.",
        {"name": job.name, "userId": job.user, "planSha256": plan.sha256},
    )
    for note in planned.notes:
        journal.tell("note", note, level="warning")
    return job


def require_team(team: str, claimed: str, field: str) -> None:
    if claimed != team:
        message = f"{field} is {claimed!r:.200}, but this key is of the team {team}. Correct it."
        raise RequestError("team_mismatch", message, field)
