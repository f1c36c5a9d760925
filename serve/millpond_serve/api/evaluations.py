"""/v1/millpond/evaluations: a job for each subject, queued as a sweep is, under one cap."""

import uuid

from millpond_platform.admission.sweeps import Member, SweepRequest, admit_sweep, earlier_sweep
from millpond_platform.common.errors import RequestError, naming_subject
from millpond_platform.common.hashes import canonical_hash
from millpond_platform.wire.sweeps import EvaluationDraft, SweepDetail, SweepQuote
from millpond_serve.api import drafts
from millpond_serve.api.fields import draft_fields
from millpond_serve.api.openpond import sealing
from millpond_serve.api.sweeps import get_sweep, quote_members
from millpond_serve.web.routing import Call, Calling, Router, slow

router = Router(prefix="/v1/millpond", tags=["Millpond's own"])


@router.post("/evaluations")
@slow
def submit_evaluation(call: Calling, body: EvaluationDraft) -> SweepDetail:
    """Queues a job for every subject, or none. The same key and request give the same jobs."""
    key = body.idempotency_key or str(uuid.uuid4())
    content = canonical_hash(body.model_dump(exclude_defaults=True))
    request = SweepRequest(body.name, key, content)
    if not (sweep := earlier_sweep(call.service, call.caller, request)):
        members = _members(call, body, key)
        with draft_fields(body.jobs[0]):
            sweep = admit_sweep(call.service, call.caller, request, members)
    return get_sweep(call, sweep.id)


@router.post("/evaluation-quotes")
@slow
def quote_evaluation(call: Calling, body: EvaluationDraft) -> SweepQuote:
    """Returns each subject's quote and its share of any cap, and the totals. It spends nothing."""
    return quote_members(call, _members(call, body, str(uuid.uuid4())))


def _members(call: Call, body: EvaluationDraft, key: str) -> list[Member]:
    members = []
    for place, given in enumerate(body.jobs):
        own = {"idempotency_key": canonical_hash([key, place])}
        draft = given.model_copy(update=own | {"maximum_spend_usd": body.maximum_spend_usd})
        with draft_fields(draft):
            spec = drafts.spec_of(call.service, call.team, draft)
        if not (asked := spec.recipe.millpond.evaluate):
            message = "Each job must be an evaluation. Give its recipe millpond.evaluate."
            raise RequestError("invalid_request", message, f"jobs.{place}.recipe")
        with naming_subject(asked.subject or spec.name), draft_fields(draft):
            members.append(Member(*sealing.validate_and_seal(call.service, call.team, spec), {}))
    return members
