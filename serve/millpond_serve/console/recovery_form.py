"""The form that recovers a job: the price from each checkpoint, and its submission."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from millpond_platform.admission import recovery
from millpond_platform.common.documents import parse
from millpond_platform.common.errors import ConflictError, MillpondError
from millpond_platform.results.job import RecoveryPrice
from millpond_platform.scheduler.deletion import why_not_recoverable
from millpond_platform.spec.recovery import MAX_SECONDS, RecoveryRequest
from millpond_platform.store import owned
from millpond_platform.store.tables import JobRow
from millpond_serve.api.openpond import submissions
from millpond_serve.console.forms import cap
from millpond_serve.web.routing import Call

_ALREADY_RECOVERED = (
    "This job has already been recovered, so nothing was started. To pay for a second recovery, "
    "tick the box under “Recover it again”."
)


class Choices(NamedTuple):
    prices: list[RecoveryPrice]  # the newest checkpoint first
    reason: str | None = None  # why there are none

    def chosen(self, name: str | None) -> RecoveryPrice:
        return next((one for one in self.prices if one.checkpoint_id == name), self.prices[0])


def price_choices(call: Call, job: JobRow, checkpoints: Iterable[str]) -> Choices:
    if reason := why_not_recoverable(job):
        return Choices([], reason)
    if job.user != call.caller.user:
        return Choices([], f"Only {job.user}, who submitted it, can recover this job.")
    try:
        return Choices(
            [recovery.price_recovery(call.service, call.caller, job.id, one) for one in checkpoints]
        )
    except MillpondError as error:
        return Choices([], str(error))


def recover(call: Call, job_id: str, typed: Mapping[str, str]) -> JobRow:
    """Queues the recovery that the form asks for."""
    with call.service.database.reading() as session:
        source = owned.find(session, JobRow, call.team, job_id)
        earlier = recovery.recoveries_of(session, source)
    # The key counts the recoveries that the page showed, so two such pages make only one job.
    shown = typed.get("recoveries", "")
    key = f"recovery-of-{source.id}-after-{shown:.9}"
    is_repeat = any(one.idempotency_key == key for one in earlier)
    is_confirmed = shown == str(len(earlier)) and "another" in typed
    if any(one.deleted_at is None for one in earlier) and not (is_repeat or is_confirmed):
        raise ConflictError("already_recovered", _ALREADY_RECOVERED)
    asked = {
        "expectedVersion": source.version,
        "checkpointId": typed.get("checkpointId"),
        "idempotencyKey": key,
        "maximumSpendUsd": cap(typed),
        "maximumWallSeconds": MAX_SECONDS,
    }
    try:
        return submissions.recover(call.service, call.caller, job_id, parse(RecoveryRequest, asked))
    except ConflictError as error:
        if error.code != "idempotency_conflict":
            raise
        raise ConflictError("already_recovered", _ALREADY_RECOVERED) from None
