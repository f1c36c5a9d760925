"""The plan: everything that defines a run's result, and nothing that only affects its speed."""

from datetime import date
from typing import Annotated, Any, Literal

from millpond_platform.contracts.canonical import canonical_hash
from millpond_platform.contracts.common import UNLESS_USED, Document
from millpond_platform.contracts.recipe import BaseModelPin, Dataset, Lora, Optimizer
from millpond_platform.data.tokens import Tokens
from millpond_platform.runs.schedule import Schedule


class TokenCounts(Document):
    sha256: str
    rows: int
    examples: int
    tokens: int
    trained_tokens: int
    longest_example: int

    @classmethod
    def of(cls, tokens: Tokens) -> "TokenCounts":
        return cls(
            sha256=tokens.sha256,
            rows=tokens.rows,
            examples=len(tokens.lengths),
            tokens=len(tokens.ids),
            trained_tokens=int(tokens.trained.sum()),
            longest_example=tokens.longest_example,
        )


class Plan(Document):
    format: Literal["millpond.plan.v1"] = "millpond.plan.v1"
    base_model: BaseModelPin
    template_kwargs: dict[str, Any]
    template_date: date | None  # the day that a template which prints the date was given
    stop_token_ids: tuple[int, ...]
    dataset: Dataset
    train: TokenCounts
    held_out: TokenCounts
    lora: Lora
    optimizer: Optimizer
    quantize: Annotated[Literal["nf4"] | None, UNLESS_USED] = None

    @property
    def adapter(self) -> Lora:
        """The adapter that the workers hold."""
        return self.lora

    @property
    def sha256(self) -> str:
        return canonical_hash(self.model_dump(mode="json"))

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.train.rows, self.optimizer)
