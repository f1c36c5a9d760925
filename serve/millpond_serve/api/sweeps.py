"""/v1/millpond/sweeps: a job for each combination of some settings' values, under one cap."""

import uuid
from collections.abc import Iterable, Iterator
from itertools import combinations

from sqlalchemy.orm import Session

from millpond_platform.admission.sweeps import (
    Division,
    Member,
    SweepRequest,
    admit_sweep,
    divide,
    earlier_sweep,
)
from millpond_platform.common.documents import timestamp
from millpond_platform.common.errors import InputError
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.common.messages import Message
from millpond_platform.common.units import dollars
from millpond_platform.results.comparability import how_to_get_same_rows
from millpond_platform.results.job import State
from millpond_platform.scheduler import quota, sweeps
from millpond_platform.spec.sweep import SWEEPABLE, Point, label_of, points_of
from millpond_platform.store.tables import SweepRow
from millpond_platform.wire.native import Draft
from millpond_platform.wire.openpond.estimate import EstimateRequest
from millpond_platform.wire.openpond.submission import Submission
from millpond_platform.wire.sweeps import QuotedPoint, SweepDetail, SweepDraft, SweepJob, SweepQuote
from millpond_serve.api import drafts
from millpond_serve.api.fields import draft_fields, fields_named, in_draft
from millpond_serve.api.native import named_view
from millpond_serve.api.openpond import estimates, sealing
from millpond_serve.web.routing import Call, Calling, Router, slow

router = Router(prefix="/v1/millpond", tags=["Millpond's own"])

_MAX_NAME = 200


@router.post("/sweeps")
@slow
def submit_sweep(call: Calling, body: SweepDraft) -> SweepDetail:
    """Queues all the jobs, or none. The same key and request give the same sweep."""
    points_of(body.grid)  # which refuses values that cannot be hashed
    key = body.idempotency_key or str(uuid.uuid4())
    request = SweepRequest("", key, canonical_hash(body.model_dump(exclude_defaults=True)))
    if not (sweep := earlier_sweep(call.service, call.caller, request)):
        name, members = _members(call, body, key)
        with draft_fields(body):
            sweep = admit_sweep(call.service, call.caller, request._replace(name=name), members)
    return get_sweep(call, sweep.id)


@router.post("/sweep-quotes")
@slow
def quote_sweep(call: Calling, body: SweepDraft) -> SweepQuote:
    """Returns each job's quote and its share of any cap, and the totals. It spends nothing."""
    return quote_members(call, _members(call, body, str(uuid.uuid4()))[1])


def quote_members(call: Call, members: list[Member]) -> SweepQuote:
    division = divide(call.service, call.caller, members)
    jobs = []
    for member, share in zip(members, division.shares, strict=True):
        assert isinstance(member.request, Submission)
        request = EstimateRequest.of(call.team, member.request)
        quote = estimates.quote_job(call.service, call.caller, request, share.validated)
        cap = share.validated.spec.caps.max_usd if division.spend_cap else None
        jobs.append(QuotedPoint(point=member.point, cap_usd=cap, quote=quote))
    costs = [one.quote.estimate.cost for one in jobs]
    expected = _total(cost.expected_usd for cost in costs)
    too_large = quota.warnings(call.service, call.team, *(one.validated.planned for one in members))
    return SweepQuote(
        jobs=jobs,
        expected_seconds=_total(one.quote.estimate.execution_seconds.expected for one in jobs),
        expected_usd=None if expected is None else round(expected, 6),
        known_minimum_usd=dollars(division.need.least),
        recommended_maximum_usd=None if expected is None else dollars(division.need.recommended),
        notes=list(dict.fromkeys([*_notes(members, division), *too_large])),
    )


@router.get("/sweeps/{sweep_id}")
def get_sweep(call: Calling, sweep_id: str) -> SweepDetail:
    """Returns the sweep with its jobs. The start of its id is enough."""
    with call.service.database.reading() as session:
        return sweep_view(session, sweeps.find_sweep(session, call.team, sweep_id))


@router.post("/sweeps/{sweep_id}/cancel")
def cancel_sweep(call: Calling, sweep_id: str) -> SweepDetail:
    """Cancels each job that has not ended."""
    return _request_state(call, sweep_id, State.CANCELLING)


@router.post("/sweeps/{sweep_id}/stop")
def stop_sweep(call: Calling, sweep_id: str) -> SweepDetail:
    """Ends each running job after its current step, and cancels those that have not started."""
    return _request_state(call, sweep_id, State.STOPPING)


def _request_state(call: Call, name: str, wanted: State) -> SweepDetail:
    sweep_id = get_sweep(call, name).id
    sweeps.request_state(call.service, call.caller, sweep_id, wanted)
    return get_sweep(call, sweep_id)


def sweep_view(session: Session, sweep: SweepRow) -> SweepDetail:
    jobs = sweeps.jobs_of(session, sweep.id)
    return SweepDetail(
        id=sweep.id,
        name=sweep.name,
        user_id=sweep.user,
        created_at=timestamp(sweep.created_at),
        maximum_spend_usd=dollars(sweep.spend_cap),
        spend_usd=dollars(sum(job.spent for job in jobs)),
        jobs=[
            SweepJob(
                **dict(named_view(job)), point=sweep.points[job.id], cap_usd=dollars(job.spend_cap)
            )
            for job in jobs
            if job.deleted_at is None
        ],
    )


def _members(call: Call, body: SweepDraft, key: str) -> tuple[str, list[Member]]:
    """Returns the sweep's name and its validated jobs. All are read before any is planned."""
    service, points, members = call.service, points_of(body.grid), list[Member]()

    def field_of(path: str) -> str:
        given = in_draft(_at(body, points[0], key, ""), path)
        return given.replace("settings.", "grid.") if given[9:] in body.grid else given

    with fields_named(field_of):
        name = drafts.spec_of(service, call.team, _at(body, points[0], key, body.name)).name
        specs = [
            drafts.spec_of(service, call.team, _at(body, point, key, _job_name(name, point)))
            for point in points
        ]
        for point, spec in zip(points, specs, strict=True):
            if members:  # a branch on the Hub may move while the jobs are planned
                pin = {"base_model": members[0].validated.planned.recipe.base_model}
                spec = spec.model_copy(update={"recipe": spec.recipe.model_copy(update=pin)})
            try:
                members.append(Member(*sealing.validate_and_seal(service, call.team, spec), point))
            except InputError as error:
                if members:  # so the cause is this point, and not the data or the model
                    error.message = Message(f"With {label_of(point)}: ", error.message)
                raise
    return name, members


def _at(body: SweepDraft, point: Point, key: str, name: str | None) -> Draft:
    own = {"name": name, "idempotency_key": canonical_hash([key, point])}
    return body.model_copy(update=own | {"settings": body.settings | point})


def _job_name(name: str, point: Point) -> str:
    label = label_of(point)[: _MAX_NAME - 20]
    return f"{name[: _MAX_NAME - len(label) - 1]} {label}"


def _notes(members: list[Member], division: Division) -> Iterator[str]:
    for member in members:
        yield from member.validated.notes
    for one, other in combinations(members, 2):
        differing = [key for key, value in one.point.items() if other.point[key] != value]
        rows = {job.validated.planned.plan.held_out.rows_sha256 for job in (one, other)}
        if len(differing) == 1 and len(rows) > 1:
            flag = SWEEPABLE[differing[0]].flag
            yield (
                f"Jobs that differ in {flag} get different held-out tokens, so they cannot be "
                f"ranked against each other. {how_to_get_same_rows(differing)}"
            )
    try:
        warnings = [share.validate_time() for share in division.shares]
        warnings.append(division.validate() if division.spend_cap else None)
    except InputError as error:
        warnings = [str(error)]
    yield from filter(None, warnings)


def _total(figures: Iterable[float | None]) -> float | None:
    known = list(figures)
    return None if None in known else sum(filter(None, known))
