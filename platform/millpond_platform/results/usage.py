"""What teams have spent in a period, and what the operator has paid beyond that."""

import csv
import io
import math
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime
from typing import Literal, NamedTuple, Self

from millpond_platform.common.documents import Document, timestamp
from millpond_platform.common.errors import RequestError
from millpond_platform.common.text import typeable
from millpond_platform.spec.flags import omitted_at

UncoveredKind = Literal["boot", "idle", "warm", "waived"]
Moment = str | date | None  # a datetime is a date

_CSV_HEADER = "kind team user job name state sweep offering seconds usd since until"
# What a spreadsheet would read as a formula, a number, a date or a truth value.
_NOT_READ_AS_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[\W\d]+$",
    re.IGNORECASE,
)
# Where the list separator is a semicolon, a spreadsheet starts a cell there, even within quotes.
_FORMULA_AFTER_SEMICOLON = re.compile(r"""(?<=;)(?=[\s"]*[=+@-])""")


class Period(NamedTuple):
    """The time from `since` up to `until`, which it does not include."""

    since: float = -math.inf
    until: float = math.inf

    @classmethod
    def of(cls, since: Moment, until: Moment) -> Self:
        """Reads ISO 8601 dates or times. One without a zone is in UTC."""
        period = cls(_seconds("since", since, -math.inf), _seconds("until", until, math.inf))
        if period.since >= period.until:
            message = "until must be later than since. The period ends just before until."
            raise RequestError("invalid_request", message, "until")
        return period

    def bounds(self) -> dict[str, str]:
        return {key: timestamp(at) for key, at in self._asdict().items() if math.isfinite(at)}


def _seconds(field: str, given: Moment, default: float) -> float:
    if given is None:
        return default
    try:
        moment = datetime.fromisoformat(str(given).strip())
        return round(moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp(), 3)
    except (ValueError, OverflowError):
        message = (
            f"{field} is {given!r:.80}. Give a date such as 2027-01-31, which is in UTC, or a time "
            "such as 2027-01-31T09:00+01:00. In a URL, write + as %2B."
        )
        raise RequestError("invalid_request", message, field) from None


class JobSpend(Document):
    job_id: str
    name: str
    state: str
    spend_usd: float
    sweep_id: str | None = omitted_at(None)


class UserSpend(Document):
    user_id: str
    spend_usd: float
    jobs: list[JobSpend]


class TeamSpend(Document):
    team_id: str
    spend_usd: float
    balance_usd: float | None  # None for a team with no limit
    held_usd: float  # which, like the balance, is of the present and not of the period
    users: list[UserSpend]


class UncoveredSpend(Document):
    kind: UncoveredKind
    availability_id: str
    seconds: float
    spend_usd: float


class Usage(Document):
    teams: list[TeamSpend]
    since: str | None = omitted_at(None)
    until: str | None = omitted_at(None)
    uncovered: list[UncoveredSpend] | None = omitted_at(None)  # only for the operator

    def to_csv(self) -> bytes:
        """Returns a row for each job and each uncovered cost, in the encoding that Excel needs."""
        text = io.StringIO()
        writer = csv.DictWriter(text, _CSV_HEADER.split())
        writer.writeheader()
        writer.writerows(row | {"since": self.since, "until": self.until} for row in self._rows())
        return text.getvalue().encode("utf-8-sig")

    def _rows(self) -> Iterator[dict[str, str | None]]:
        for team, user in ((one, member) for one in self.teams for member in one.users):
            for job in user.jobs:
                named = {"team": team.team_id, "user": user.user_id, "name": job.name}
                known = {"job": job.job_id, "state": job.state, "sweep": job.sweep_id}
                row = {"kind": "job", "usd": f"{job.spend_usd:.6f}"} | known
                yield row | {key: _as_text(text) for key, text in named.items()}
        for one in self.uncovered or ():
            figures = {"seconds": f"{one.seconds:.3f}", "usd": f"{one.spend_usd:.6f}"}
            yield {"kind": one.kind, "offering": _as_text(one.availability_id), **figures}


def _as_text(text: str) -> str:
    """Returns a cell that a spreadsheet shows as it is, after an apostrophe where it needs one."""
    text = _FORMULA_AFTER_SEMICOLON.sub("'", typeable(text))
    return f"'{text}" if _NOT_READ_AS_TEXT.match(text) else text
