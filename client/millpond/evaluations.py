"""Builds the requests of an evaluation's jobs, and reads their scores."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from millpond.job_client import JobClient
from millpond_platform.common.errors import (
    ConflictError,
    InputError,
    MillpondError,
    NotFoundError,
    RequestError,
)
from millpond_platform.common.messages import Message
from millpond_platform.common.text import counted
from millpond_platform.common.units import dollars, microdollars, rounded_up, usd
from millpond_platform.results.result import Failure
from millpond_platform.results.scoreboard import Entry
from millpond_platform.wire.openpond.estimate import Estimate


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Says which subject an error is about."""
    try:
        yield
    except MillpondError as error:
        error.message = Message(f"Cannot score {subject}. ", error.message)
        raise


def for_subject(draft: dict[str, Any], subject: str, place: int) -> dict[str, Any]:
    """Gives a subject's short request a name and an idempotency key of its own."""
    return draft | {
        "name": f"{subject[-90:]} on {draft['name']!s:.100}",
        "idempotencyKey": f"{draft['idempotencyKey']}:{place}",
    }


def shares_of(max_usd: float, estimates: Sequence[Estimate]) -> list[float]:
    """Gives each job the least cap that it accepts, and divides the rest by what each may need."""
    if not math.isfinite(max_usd):
        raise InputError(f"The cap is {max_usd}. Give an amount of dollars.")
    least = [microdollars(one.cost.known_minimum_usd) for one in estimates]
    enough = [microdollars(one.cost.recommended_maximum_usd or 0) for one in estimates]
    if (spare := microdollars(max_usd) - sum(least)) < 0:
        advice = f"The recommended cap is {usd(dollars(rounded_up(sum(enough))))}."
        raise RequestError(
            "cap_below_minimum",
            f"The cap of {usd(max_usd)} may not pay for start-up and the first rows of "
            f"{counted(len(least), 'subject')}. The least that is accepted is "
            f"{usd(dollars(rounded_up(sum(least))))}. {advice if all(enough) else 'Raise it.'}",
            "maximumSpendUsd",
        )
    needs = [max(high - low, 1) for low, high in zip(least, enough, strict=True)]
    shares = (low + spare * need // sum(needs) for low, need in zip(least, needs, strict=True))
    return [*map(dollars, shares)]


def entry_of(client: JobClient, job_id: str) -> Entry:
    """Fetches what an evaluation that has ended found."""
    detail, scoring = client.describe(job_id), None
    job = detail.job
    if not detail.is_evaluation:
        raise InputError(f"{job.id} is no evaluation. Score its weights with `millpond eval`.")
    if not job.state.is_terminal:
        raise ConflictError("job_not_finished", f"{job.id} is still {job.state}. Wait for it.")
    code, _, message = (job.terminal_reason or "").partition(": ")
    with suppress(*[NotFoundError] * bool(code)):  # one that failed may never have run
        scoring = client.result(job.id).scoring
    name = detail.recipe["millpond"]["evaluate"].get("subject") or detail.name
    return Entry(name, scoring, Failure(code=code, message=message) if code else None, job.id)
