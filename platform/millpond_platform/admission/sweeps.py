"""Prices several jobs under one cap, and queues all of them or none."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy.exc import IntegrityError

from millpond_platform.admission.admit import HashedRequest, ValidatedJob, enqueue
from millpond_platform.admission.estimator import caps_of
from millpond_platform.common.errors import RequestError
from millpond_platform.common.text import counted
from millpond_platform.common.units import dollars, microdollars, rounded_up, usd
from millpond_platform.pricing.caps import CAP_BELOW_MINIMUM, SPEND_FIELD
from millpond_platform.pricing.options import Option
from millpond_platform.pricing.shares import Need, shared_out
from millpond_platform.scheduler import ledger, quota
from millpond_platform.scheduler.service import Service
from millpond_platform.store import owned
from millpond_platform.store.keys import Caller
from millpond_platform.store.lease import read_lease
from millpond_platform.store.tables import Json, SweepRow, new_id


class Member(NamedTuple):
    """One job of a sweep. Its own cap, and its request's, is the whole sweep's."""

    validated: ValidatedJob
    request: HashedRequest
    point: Json  # the settings that it has from the grid, if there is one


class SweepRequest(NamedTuple):
    name: str
    idempotency_key: str
    content_hash: str


class Share(NamedTuple):
    validated: ValidatedJob  # whose cap is its share
    options: list[Option]
    need: Need

    def validate_time(self) -> str | None:
        """Checks the job's time cap, which is its own."""
        job, pick = self.validated, self.options[0]
        return caps_of(job.spec, job.planned, pick)._replace(spend_cap=None).validate(pick.forecast)


class Division(NamedTuple):
    spend_cap: int
    shares: list[Share]

    @property
    def need(self) -> Need:
        """Returns the sums, rounded up so that a cap copied from a message is enough."""
        levels = zip(*(share.need for share in self.shares), strict=True)
        return Need(*(rounded_up(sum(level)) for level in levels))

    def validate(self) -> str | None:
        """Refuses a cap under which a job may yield nothing, and warns of one that is tight."""
        least, expected, recommended = (usd(dollars(amount)) for amount in self.need)
        jobs = counted(len(self.shares), "job")
        cap = f"Shared among {jobs}, the cap of {usd(dollars(self.spend_cap))}"
        advice = "Raise it."
        if all(share.options[0].forecast.total for share in self.shares):
            advice = f"The recommended cap is {recommended}."
        if self.spend_cap < sum(share.need.least for share in self.shares):
            raise RequestError(
                CAP_BELOW_MINIMUM,
                f"{cap} may not pay for each one's start-up, first step and output. The least "
                f"that is accepted is {least}. {advice}",
                SPEND_FIELD,
            )
        if self.spend_cap < sum(share.need.expected for share in self.shares):
            return (
                f"{cap} is below the {expected} that they are expected to need, so they may stop "
                f"early. {advice}"
            )
        return None


def divide(service: Service, caller: Caller, members: Sequence[Member]) -> Division:
    """Gives each job a share of the cap, and the offerings that do best under that share."""
    jobs = [member.validated for member in members]
    spend_cap = microdollars(jobs[0].spec.caps.max_usd)
    estimators = [job.estimator(service, caller) for job in jobs]

    def ranked() -> list[list[Option]]:
        pairs = zip(estimators, jobs, strict=True)
        return [estimator.ranked(job.offerings, job.spec) for estimator, job in pairs]

    for _ in range(2):  # a share may call for a cheaper offering, which changes the needs
        needs = [Need.of(pick.offering.hourly_rate, pick.forecast) for pick, *_ in ranked()]
        jobs = list(map(_with_cap, jobs, shared_out(spend_cap, needs)))
    return Division(spend_cap, list(map(Share, jobs, ranked(), needs)))


def earlier_sweep(service: Service, caller: Caller, request: SweepRequest) -> SweepRow | None:
    """Returns the sweep that this request has already made, and refuses a reused key."""
    with service.database.reading() as session:
        has_key = SweepRow.idempotency_key == request.idempotency_key
        sweep = owned.first(session, SweepRow, caller.team, has_key)
    if sweep and sweep.content_hash != request.content_hash:
        raise owned.key_reused("idempotencyKey")
    return sweep


def admit_sweep(
    service: Service, caller: Caller, request: SweepRequest, members: Sequence[Member]
) -> SweepRow:
    """Queues the jobs in one transaction, or returns the sweep that an equal request has made."""
    division = divide(service, caller, members)
    division.validate()
    quota.check_room_for(service, caller.team, *(one.validated.planned for one in members))
    ids = [new_id("job") for _ in members]
    sweep = SweepRow(
        id=new_id("sweep"),
        team=caller.team,
        user=caller.user,
        created_at=time.time(),
        spend_cap=division.spend_cap,
        points={name: member.point for name, member in zip(ids, members, strict=True)},
        **request._asdict(),
    )
    with suppress(IntegrityError), service.database.writing() as session:  # the key is unique
        read_lease(session, lock=True)  # first, as every writer that locks a balance takes it
        session.add(sweep)
        session.flush()
        ledger.require_funds(session, sweep)
        for name, member, share in zip(ids, members, division.shares, strict=True):
            queued = share.validated, member.request, share.options, name
            enqueue(service, session, caller, *queued).sweep_id = sweep.id
    if not (made := earlier_sweep(service, caller, request)):
        raise owned.key_reused("idempotencyKey")  # by a job
    return made


def _with_cap(job: ValidatedJob, amount: int) -> ValidatedJob:
    caps = job.spec.caps.model_copy(update={"max_usd": dollars(amount)})
    return replace(job, spec=job.spec.model_copy(update={"caps": caps}))
