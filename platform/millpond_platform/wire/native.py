"""Requests and replies of /v1/millpond: the short request, quotes and job details."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, RootModel, StrictBool, Tag

from millpond_platform.common.display import Readable
from millpond_platform.common.documents import (
    Amount,
    Count,
    Document,
    Id,
    Label,
    Positive,
    Wire,
    between,
)
from millpond_platform.common.sources import MAX_UPLOADED_FILES, SourceCounts, UploadedSource
from millpond_platform.spec.flags import omitted_at
from millpond_platform.spec.job import GpuSelection
from millpond_platform.spec.methods import MethodName, training_title
from millpond_platform.spec.recipe import Parameterization
from millpond_platform.wire.openpond.estimate import Estimate, EstimateRequest
from millpond_platform.wire.openpond.job import Job


def _kind_of_entry(entry: Any) -> str:
    return "source" if isinstance(entry, dict | UploadedSource) else "upload"


def _kind_of_files(files: Any) -> str:
    return "several" if isinstance(files, list) else "upload"


# They are told apart first, so that a refusal names the fault in the kind that was meant.
_Upload = Annotated[Id, Tag("upload")]
_Entry = Annotated[
    _Upload | Annotated[UploadedSource, Tag("source")], Discriminator(_kind_of_entry)
]
_Files = Annotated[
    _Upload | Annotated[list[_Entry], between(1, MAX_UPLOADED_FILES), Tag("several")],
    Discriminator(_kind_of_files),
]


class Draft(Wire):
    """The short request: a job as uploads, a model, a spending cap and any settings."""

    training_file: Annotated[
        _Files, Field(description="An upload's id, or a list of ids and sources.")
    ]
    validation_file: Annotated[_Files | None, Field(description="Held-out uploads.")] = None
    kept_out_file: Annotated[
        _Files | None, Field(description="Uploads whose rows are neither trained on nor scored.")
    ] = None
    model: Annotated[Id | None, Field(description="A Hub name or a registered model.")] = None
    maximum_spend_usd: Annotated[Amount, Field(description="An estimate needs none.")] = 0
    maximum_wall_seconds: Positive | None = None
    retention_days: Count | None = None
    export_approved: StrictBool = True
    name: Label | None = None
    settings: dict[str, Any] = Field(
        default_factory=dict, description="The flags of `millpond train`, in camelCase."
    )
    recipe: Annotated[
        dict[str, Any] | None, Field(description="Any part of a recipe; settings override it.")
    ] = None
    gpu: Annotated[Id | None, Field(description="An offering's id, in stock or not.")] = None
    reuse: Annotated[Id | None, Field(description="A job, on whose worker to run.")] = None
    resume_from: Annotated[
        Id | None, Field(description="A job, or an uploaded adapter.tar, to train further.")
    ] = None
    gpu_selection: GpuSelection | None = None
    idempotency_key: Id | None = None


def _kind_of_quote(body: Any) -> str:
    return "protocol" if isinstance(body, dict) and "schemaVersion" in body else "short"


class QuoteRequest(RootModel[Draft | EstimateRequest]):
    """The short request, or else the protocol's request for an estimate."""

    root: Annotated[
        Annotated[Draft, Tag("short")] | Annotated[EstimateRequest, Tag("protocol")],
        Discriminator(_kind_of_quote),
    ]


class SubmittedJob(Document):
    job: Job
    notes: list[str]  # on the data and the caps


class NamedJob(Readable, Document):
    """A job with its name, owner and method, which the protocol's job has no room for."""

    name: str
    user_id: str
    job: Job
    method: MethodName = omitted_at("sft")
    parameterization: Parameterization = omitted_at("lora")
    model: str | None = omitted_at(None)
    loss: float | None = omitted_at(None)  # on the held-out rows, once the job has ended
    is_evaluation: bool = omitted_at(False)  # so its progress counts rows, and not steps

    @property
    def is_full(self) -> bool:
        return self.parameterization == "full"

    @property
    def title(self) -> str:
        """Returns what kind of job it is, such as `DPO` or `Evaluation`."""
        trained = training_title(self.method, is_full=self.is_full)
        return "Evaluation" if self.is_evaluation else trained

    def _facts(self) -> dict[str, object]:
        return {
            "Name": self.name,
            "Model": self.model,
            "Method": self.title,
            **self.job._facts(),
            "Held-out loss": None if self.loss is None else f"{self.loss:.4f}",
        }


class NamedJobPage(Document):
    jobs: list[NamedJob]
    next_cursor: str | None


class PhaseSeconds(Document):
    phase: str
    estimated: float | None
    actual: float | None  # once the job has ended, over all its attempts


class JobDetail(NamedJob):
    submission: dict[str, Any]
    recipe: dict[str, Any]  # as it is run, in Millpond's layout whichever API it came by
    training_rows: int  # without those that are held out
    sources: tuple[SourceCounts, ...] = omitted_at(())
    estimated_seconds: float | None
    estimated_usd: float | None
    billed_seconds: float
    cap_usd: float  # in a sweep, its share at present
    sweep_id: str | None = omitted_at(None)
    seconds_left: float | None = None  # by its own pace, while it runs and once it has made a step
    phases: list[PhaseSeconds]  # the actual seconds add up to `billed_seconds`
    waived_usd: float  # what those seconds would have cost, had the job left anything
    remarks: list[str]  # on how it ended
    is_model_deleted: bool = omitted_at(False)


class QuotedOffering(Document):
    availability_id: str
    gpu_type: str
    gpu_count: int
    hourly_usd: float
    fits: bool
    is_pick: bool
    peak_memory_bytes: int | None
    seconds: float | None
    wait_seconds: float | None
    usd: float | None
    reason: str | None  # why it cannot be the pick


class Quote(Document):
    estimate: Estimate
    tokens: int  # over all steps, before sharing
    trained_tokens: int
    computed_tokens: int  # after sharing
    reference_tokens: int = omitted_at(0)  # computed once, before step 1
    sources: tuple[SourceCounts, ...] = omitted_at(())
    offerings: list[QuotedOffering]
    notes: list[str]


class Identity(Document):
    team_id: str
    user_id: str
