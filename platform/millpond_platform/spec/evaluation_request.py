"""What makes a run an evaluation, which scores one model on all of the data and trains nothing."""

from typing import Annotated

from pydantic import ConfigDict, Field

from millpond_platform.common.documents import Contract, Integer, trimmed
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.methods import MethodName

MAX_SCORED_ROWS = 20_000  # since one result holds every row's reply
MAX_SUBJECTS = 16


class EvaluationRequest(Contract):
    """The recipe's `millpond.evaluate`. Planning fills in the method and the samples."""

    model_config = ConfigDict(extra="forbid")

    subject: Annotated[str, trimmed(1_000)] | None = omitted_at(None)  # what the report calls it
    method: MethodName | None = omitted_at(None)  # whose reader reads the data
    samples: Annotated[Integer, Field(ge=0, le=MAX_SCORED_ROWS)] | None = omitted_at(None)
    max_new_tokens: Annotated[Integer, Field(ge=1, le=32_768)] | None = omitted_at(None)
