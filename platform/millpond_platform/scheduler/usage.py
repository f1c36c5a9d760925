"""Sums the ledger over a period.

A charge in a period is the charge up to its end, less the charge up to its start. Both are whole
microdollars, so adjacent periods add up exactly.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import cast

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.common.units import cost, dollars
from millpond_platform.results.job import State
from millpond_platform.results.usage import (
    JobSpend,
    Period,
    TeamSpend,
    UncoveredKind,
    UncoveredSpend,
    Usage,
    UserSpend,
)
from millpond_platform.store.tables import AttemptRow, BalanceRow, JobRow, UncoveredRow

_ALL_TIME = Period()


def usage(session: Session, team: str | None, period: Period = _ALL_TIME) -> Usage:
    """Returns one team's spend. Without a team it is the operator's view, with uncovered time."""
    only = {"team": team} if team else {}
    balances = {
        row.team: row.amount for row in session.scalars(select(BalanceRow).filter_by(**only))
    }
    by_team: dict[str, list[JobRow]] = {name: [] for name in [*balances, *only.values()]}
    for job in session.scalars(
        select(JobRow).filter_by(**only).order_by(JobRow.user, JobRow.number)
    ):
        by_team.setdefault(job.team, []).append(job)
    attempts: dict[str, list[AttemptRow]] = defaultdict(list)
    if period != _ALL_TIME:
        for attempt in session.scalars(select(AttemptRow).join(JobRow).filter_by(**only)):
            attempts[attempt.job_id].append(attempt)
    teams = []
    for name, jobs in sorted(by_team.items()):
        charges = [(job, _charge_in(period, job, attempts[job.id])) for job in jobs]
        listed = [(job, charge) for job, charge in charges if charge or _existed_in(period, job)]
        teams.append(
            TeamSpend(
                team_id=name,
                spend_usd=dollars(sum(charge for _, charge in listed)),
                balance_usd=dollars(balances[name]) if name in balances else None,
                held_usd=dollars(sum(j.spend_cap for j in jobs if not State(j.state).is_terminal)),
                users=[_user_spend([*own]) for _, own in groupby(listed, lambda one: one[0].user)],
            )
        )
    return Usage(
        teams=teams, uncovered=None if team else _uncovered(session, period), **period.bounds()
    )


def _charge_in(period: Period, job: JobRow, attempts: Sequence[AttemptRow]) -> int:
    def until(at: float) -> int:
        if at > max((one.heartbeat_at for one in attempts), default=job.created_at):
            return job.spent
        billed = sum(
            one.hourly_rate * _before(at, one.started_at, one.heartbeat_at) for one in attempts
        )
        return min(math.floor(billed / 3600), job.spent)  # which a cap or a waiver may have cut

    return until(period.until) - until(period.since)


def _existed_in(period: Period, job: JobRow) -> bool:
    return job.created_at < period.until and (job.completed_at or math.inf) >= period.since


def _before(at: float, start: float, end: float) -> float:
    """Returns how many of the seconds from `start` to `end` come before `at`."""
    return max(min(at, end) - start, 0)


def _user_spend(charges: list[tuple[JobRow, int]]) -> UserSpend:
    return UserSpend(
        user_id=charges[0][0].user,
        spend_usd=dollars(sum(charge for _, charge in charges)),
        jobs=[
            JobSpend(
                job_id=job.id,
                name=job.name,
                state=job.state,
                spend_usd=dollars(charge),
                sweep_id=job.sweep_id,
            )
            for job, charge in charges
        ],
    )


def _uncovered(session: Session, period: Period) -> list[UncoveredSpend]:
    overlaps = UncoveredRow.ended_at > period.since, UncoveredRow.started_at < period.until
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    amounts: Counter[tuple[str, str]] = Counter()
    for row in session.scalars(select(UncoveredRow).where(*overlaps)):
        first, last = (_before(at, row.started_at, row.ended_at) for at in period)
        key = row.kind, row.offering_id
        seconds[key] += last - first
        amounts[key] += cost(row.hourly_rate, last) - cost(row.hourly_rate, first)
    return [
        UncoveredSpend(
            kind=cast(UncoveredKind, kind),
            availability_id=offering,
            seconds=round(total, 3),
            spend_usd=dollars(amounts[kind, offering]),
        )
        for (kind, offering), total in sorted(seconds.items())
        if total
    ]
