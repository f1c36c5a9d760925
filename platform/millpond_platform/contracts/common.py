"""The base of every document that Millpond reads or writes, and JSON's idea of a number."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

LARGEST_INTEGER = 2**53 - 1


# For a field that most documents do not use, so that stored ones keep their bytes and hashes.
UNLESS_USED = Field(exclude_if=lambda value: not value)


class Document(BaseModel):
    """camelCase in JSON and snake_case in Python."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, frozen=True
    )

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


class Contract(Document):
    """A document from outside: only the protocol's own spelling of a key counts."""

    model_config = ConfigDict(validate_by_name=False)


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so 16.0 is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[
    int, Field(strict=True, ge=-LARGEST_INTEGER, le=LARGEST_INTEGER), BeforeValidator(_whole)
]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
