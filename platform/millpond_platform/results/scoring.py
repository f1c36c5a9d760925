"""What an evaluation found in each row of its data."""

from typing import Annotated, Literal

from pydantic import Field

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.results.scores import Metric
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.methods import MethodName


class GivenReply(Document):
    """One of the data's own replies, in a row of preferences or as a reward model scored it."""

    text: str
    label: Literal["chosen", "rejected", "mismatched"] | None = omitted_at(None)
    score: float | None = omitted_at(None)  # a reward model's
    log_probability: float | None = omitted_at(None)  # a language model's, summed over the tokens
    tokens: int | None = omitted_at(None)


class ScoredRow(Document):
    file: str
    line: int
    sha256: str  # the start of a hash of its content, whatever the tokenizer
    # Of the expected or chosen replies: the summed loss in nats, and their length.
    loss: float | None = omitted_at(None)
    tokens: int | None = omitted_at(None)
    text_bytes: int | None = omitted_at(None)
    accuracy: float | None = omitted_at(None)  # the share of its pairs that are in the right order
    prompt: str | None = omitted_at(None)
    replies: Annotated[tuple[GivenReply, ...], UNLESS_USED] = ()
    # Where a reply was generated.
    expected: str | None = omitted_at(None)
    generated: str | None = omitted_at(None)
    is_cut: bool | None = omitted_at(None)
    passed: Annotated[dict[Metric, bool], UNLESS_USED] = Field(default_factory=dict)
    reward: float | None = omitted_at(None)
    reward_parts: Annotated[dict[str, float], UNLESS_USED] = Field(default_factory=dict)
    grader_error: str | None = omitted_at(None)


class Scoring(Document):
    """An evaluation's rows, in the order of the data. One that was cut short has the first ones."""

    subject: str
    method: MethodName  # whose reader read the data
    planned_rows: int
    graders_sha256: str | None = omitted_at(None)  # of any graders and answer pattern
    rows: tuple[ScoredRow, ...]
