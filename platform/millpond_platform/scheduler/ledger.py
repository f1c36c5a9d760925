"""Bills and balances. An unfinished job holds its whole cap against its team's balance."""

import math
from collections.abc import Sequence
from difflib import get_close_matches

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from millpond_platform.common.errors import NotFoundError, RequestError
from millpond_platform.common.units import dollars, usd
from millpond_platform.pricing.caps import SPEND_FIELD
from millpond_platform.scheduler.lifecycle import billed_amount
from millpond_platform.scheduler.queue import UNFINISHED
from millpond_platform.store.tables import AttemptRow, BalanceRow, JobRow, KeyRow, SweepRow


def bill(job: JobRow, attempts: Sequence[AttemptRow]) -> None:
    """Sets the job's spend. If every watchdog fails, the operator pays for what exceeds the cap."""
    job.spent = min(math.floor(billed_amount(attempts)), job.spend_cap)


def require_funds(session: Session, new: JobRow | SweepRow) -> None:
    """Refuses a new job or sweep whose cap exceeds the team's free balance, which it locks."""
    if not (balance := session.get(BalanceRow, new.team, with_for_update=True)):
        return
    caps = select(func.sum(JobRow.spend_cap)).filter_by(team=new.team).where(JobRow.id != new.id)
    held = int(session.scalar(caps.where(JobRow.state.in_(UNFINISHED))) or 0)
    if new.spend_cap > (free := max(balance.amount - held, 0)):
        raise RequestError(
            "insufficient_funds",
            f"The cap of {usd(dollars(new.spend_cap))} is more than the {usd(dollars(free))} that "
            f"your team has free; unfinished jobs hold {usd(dollars(held))}. Lower the cap, wait "
            "for a job to end, or ask the operator for more.",
            SPEND_FIELD,
        )


def settle(session: Session, job: JobRow) -> None:
    if balance := session.get(BalanceRow, job.team, with_for_update=True):
        balance.amount -= job.spent


def require_known_team(session: Session, team: str) -> None:
    """Refuses a team that has no key, so that a mistyped name makes no new team."""
    known = list(session.scalars(select(KeyRow.team).distinct()))
    if team not in known:
        guess = "".join(f" Did you mean {one}?" for one in get_close_matches(team, known, 1))
        raise NotFoundError(
            "team_not_found",
            f"There is no team {team!r}.{guess} `millpond keys list` shows the teams, and "
            f"`millpond keys create --team {team}` makes this one.",
        )


def change_balance(session: Session, team: str, amount: int | None, *, adding: bool) -> None:
    """Sets or adds to a team's balance. An amount of None removes the limit."""
    balance = session.get(BalanceRow, team, with_for_update=True)
    if amount is None:
        if balance:
            session.delete(balance)
    elif balance:
        balance.amount = amount + balance.amount * adding
    else:
        session.add(BalanceRow(team=team, amount=amount))
