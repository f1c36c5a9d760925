"""Requests and replies of /v1/millpond/sweeps."""

from collections import Counter
from typing import Annotated, Any

from pydantic import Field

from millpond_platform.common.display import Readable, Rows
from millpond_platform.common.documents import Amount, Document, Id, Label, Wire, between
from millpond_platform.common.units import usd
from millpond_platform.spec.evaluation_request import MAX_SUBJECTS
from millpond_platform.spec.sweep import Point, label_of
from millpond_platform.wire.native import Draft, NamedJob, Quote


class SweepDraft(Draft):
    """The short request with a grid. Its `maximumSpendUsd` is for all the jobs together."""

    grid: Annotated[
        dict[str, list[Any]],
        Field(description="Values for numeric `settings`. Each combination is a job."),
    ]


class EvaluationDraft(Wire):
    """A short request for each subject of an evaluation, with one cap for them all."""

    jobs: Annotated[list[Draft], between(1, MAX_SUBJECTS)]
    maximum_spend_usd: Amount = 0
    name: Label = "Evaluation"
    idempotency_key: Id | None = None


class SweepJob(NamedJob):
    point: Point
    cap_usd: float  # its share, which grows as other jobs end


class SweepDetail(Readable, Document):
    id: str
    name: str
    user_id: str
    created_at: str
    maximum_spend_usd: float
    spend_usd: float
    jobs: list[SweepJob]

    @property
    def has_ended(self) -> bool:
        return all(one.job.state.is_terminal for one in self.jobs)

    def _facts(self) -> dict[str, object]:
        states = Counter(one.job.state for one in self.jobs)
        return {
            "Id": self.id,
            "Name": self.name,
            "Jobs": ", ".join(f"{count} {state}" for state, count in states.items()),
            "Spend": f"{usd(self.spend_usd)}, under a cap of {usd(self.maximum_spend_usd)}",
        }

    def _rows(self) -> Rows:
        rows = ([one.job.id, label_of(one.point), one.job.state] for one in self.jobs)
        return [["Job", "Settings", "State"], *rows]


class QuotedPoint(Document):
    point: Point
    cap_usd: float | None  # its first share, if the request had a cap
    quote: Quote


class SweepQuote(Document):
    """Each job's quote, and their sums. A sum is None if a job's figure cannot be estimated."""

    jobs: list[QuotedPoint]
    expected_seconds: float | None  # one job after another
    expected_usd: float | None
    known_minimum_usd: float
    recommended_maximum_usd: float | None
    notes: list[str]
