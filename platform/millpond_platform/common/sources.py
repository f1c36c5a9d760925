"""A source of data: what one argument names, with its own weight, row limit and columns."""

from typing import Annotated, Literal

from pydantic import Field, StrictStr

from millpond_platform.common.documents import (
    UNLESS_USED,
    Document,
    Id,
    Number,
    Positive,
    Wire,
    between,
    trimmed,
)

MAX_WEIGHT = 100
MAX_NAME_LENGTH = 2_000
MAX_UPLOADED_FILES = 1_000  # for each side of a job

Side = Literal["train", "heldOut", "keptOut"]
SIDES: tuple[Side, ...] = ("train", "heldOut", "keptOut")


class DataSource(Wire):
    name: Annotated[
        Annotated[str, trimmed(MAX_NAME_LENGTH)] | None,
        Field(description="What reports call it. It is only a label, and is never fetched."),
        UNLESS_USED,
    ] = None
    weight: Annotated[
        Annotated[Number, Field(gt=0, le=MAX_WEIGHT)] | None,
        Field(description="How many times each row is trained in an epoch."),
        UNLESS_USED,
    ] = None
    rows: Annotated[
        Positive | None, Field(description="The most rows to use, by their hash."), UNLESS_USED
    ] = None
    prompt_column: Annotated[tuple[StrictStr, ...], UNLESS_USED] = ()
    completion_column: Annotated[StrictStr | None, UNLESS_USED] = None

    @property
    def is_plain(self) -> bool:
        """Whether it is a local file or folder that is read as any other."""
        return not (self.model_dump(exclude={"name"}) or "://" in (self.name or ""))

    def held_apart(self) -> "DataSource":
        """Returns the source of a folder's held-out files, which are neither weighed nor cut."""
        return self.model_copy(update={"weight": None, "rows": None})


class UploadedSource(DataSource):
    """Uploads that are counted, limited and weighed together."""

    files: Annotated[tuple[Id, ...], between(1, MAX_UPLOADED_FILES)]


class SourceCounts(Document):
    """What one source gives to a run. The last three are of one epoch, after its weight."""

    name: str  # for the Hub, with the commit, the config and the split
    is_held_out: bool
    weight: float
    row_limit: int | None
    rows_read: int
    rows: int  # that are valid and selected
    held_out_rows: int
    trained_rows: int
    tokens: int
    trained_tokens: int
