"""The tables. Times are seconds since 1970, and money is whole microdollars."""

import json
import secrets
from typing import Annotated, Any

from sqlalchemy import (
    BigInteger,
    Dialect,
    Double,
    ForeignKey,
    Index,
    MetaData,
    Text,
    TypeDecorator,
    UniqueConstraint,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column

Json = dict[str, Any]
_Key = Annotated[str, mapped_column(primary_key=True)]
_JobKey = Annotated[str, mapped_column(ForeignKey("jobs.id"), primary_key=True)]
_Big = Annotated[int, mapped_column(BigInteger)]


class _PortableText(TypeDecorator[str]):
    """Text with each NUL replaced, because PostgreSQL can neither store nor look one up."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd")


class _JsonText(TypeDecorator[Json]):
    """JSON stored as ASCII text, which every database returns exactly. Hashes depend on that."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Json | None, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(value, allow_nan=False)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Json | None:
        return None if value is None else json.loads(value)


class Table(MappedAsDataclass, DeclarativeBase, kw_only=True, eq=False, repr=False):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map = {str: _PortableText, float: Double, Json: _JsonText}  # noqa: RUF012


class Owned(Table):
    """A row that belongs to a team. `number` gives the order in which they were made."""

    __abstract__ = True

    number: Mapped[int] = mapped_column(primary_key=True, init=False, sort_order=-1)
    id: Mapped[str] = mapped_column(unique=True, sort_order=-1)
    team: Mapped[str] = mapped_column(sort_order=-1)
    user: Mapped[str] = mapped_column("user_id", sort_order=-1)
    created_at: Mapped[float] = mapped_column(sort_order=-1)


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


class KeyRow(Owned):
    __tablename__ = "keys"

    secret_hash: Mapped[str] = mapped_column(unique=True)
    is_operator: Mapped[bool]
    revoked_at: Mapped[float | None] = mapped_column(default=None)
    expires_at: Mapped[float | None] = mapped_column(default=None)


class TeamRow(Table):
    """The operator's settings for a team, and its deletion. A team needs only a key to exist."""

    __tablename__ = "teams"

    team: Mapped[_Key]
    retention_days: Mapped[int | None] = mapped_column(default=None)
    retention_since: Mapped[float | None] = mapped_column(default=None)
    quota_bytes: Mapped[_Big | None] = mapped_column(default=None)
    deleting_since: Mapped[float | None] = mapped_column(default=None)
    deleted_at: Mapped[float | None] = mapped_column(default=None)  # the last team of this name


class SignInRow(Table):
    """A browser that is signed in to the console. Signing out deletes the row."""

    __tablename__ = "sign_ins"

    token_hash: Mapped[_Key]
    key_id: Mapped[str] = mapped_column(ForeignKey("keys.id"))
    expires_at: Mapped[float]


class FileRow(Owned):
    __tablename__ = "files"
    __table_args__ = (Index(None, "team", "number"), Index(None, "expires_at"))

    filename: Mapped[str]
    purpose: Mapped[str]
    size: Mapped[_Big]
    sha256: Mapped[str]
    expires_at: Mapped[float | None] = mapped_column(default=None)
    released_at: Mapped[float | None] = mapped_column(default=None)  # by a job that was deleted


class UploadRow(Owned):
    """A file that comes in parts. The row and the parts go when it expires."""

    __tablename__ = "uploads"

    filename: Mapped[str]
    purpose: Mapped[str]
    size: Mapped[_Big]  # as announced
    expires_at: Mapped[float]
    file_seconds: Mapped[int | None]  # for which its file is to be kept
    received: Mapped[_Big] = mapped_column(default=0)
    status: Mapped[str] = mapped_column(default="pending")
    file_id: Mapped[str | None] = mapped_column(default=None)


class DeletionRow(Table):
    """A pending deletion of a path in a team's storage, with its copies. It outlasts a crash."""

    __tablename__ = "deletions"

    team: Mapped[_Key]
    path: Mapped[_Key]
    requested_at: Mapped[float]
    due_at: Mapped[float | None]  # None while it only waits for a job to end


class BundleRow(Owned):
    __tablename__ = "bundles"
    __table_args__ = (UniqueConstraint("team", "idempotency_key"), Index(None, "manifest_hash"))

    idempotency_key: Mapped[str]
    content_hash: Mapped[str]
    manifest_hash: Mapped[str]
    size: Mapped[_Big]
    contents: Mapped[Json]


class ProjectRow(Owned):
    __tablename__ = "projects"
    __table_args__ = (UniqueConstraint("team", "portable_id"),)

    portable_id: Mapped[str]
    summary: Mapped[Json]


class SaveRow(Table):
    """What a project's save answered, so that the same operation gets the same answer."""

    __tablename__ = "saves"

    team: Mapped[_Key]
    operation_id: Mapped[_Key]
    request_hash: Mapped[str]
    summary: Mapped[Json]


class PreparationRow(Owned):
    __tablename__ = "preparations"
    __table_args__ = (UniqueConstraint("team", "idempotency_key"),)

    idempotency_key: Mapped[str]
    content_hash: Mapped[str]  # the request's
    project_id: Mapped[str | None]
    plan: Mapped[Json]
    submission: Mapped[Json]
    state: Mapped[str] = mapped_column(default="prepared")
    revision: Mapped[int] = mapped_column(default=1)
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id"), default=None)


class PlanRow(Table):
    """A cached plan, under the hash of its data, recipe and offerings."""

    __tablename__ = "plans"

    team: Mapped[_Key]
    input_hash: Mapped[_Key]
    planned: Mapped[Json]
    created_at: Mapped[float]


class JobRow(Owned):
    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("team", "idempotency_key"),
        Index(None, "team", "number"),
        Index(None, "team", "project_id", "number"),
        Index(None, "team", "user_id", "admitted_at"),
        Index(None, "state"),
        Index(None, "delete_at"),
        Index(None, "sweep_id"),
    )

    name: Mapped[str]
    idempotency_key: Mapped[str]
    content_hash: Mapped[str]  # the submission's
    project_id: Mapped[str]
    portable_project_id: Mapped[str]
    project_revision: Mapped[_Big]
    offering_id: Mapped[str]
    gpu_count: Mapped[int]
    steps_planned: Mapped[int]
    spend_cap: Mapped[_Big]
    wall_seconds: Mapped[float]
    retention_days: Mapped[_Big | None]
    is_exportable: Mapped[bool]
    state: Mapped[str]
    phase: Mapped[str]
    updated_at: Mapped[float]
    version: Mapped[int] = mapped_column(default=1)
    least_seconds: Mapped[float] = mapped_column(default=0)  # for an attempt to yield anything
    expected_seconds: Mapped[float | None] = mapped_column(default=None)
    expected_spread: Mapped[float] = mapped_column(default=1)  # its range's top over the expected
    queue_position: Mapped[int | None] = mapped_column(default=None)
    steps_done: Mapped[int] = mapped_column(default=0)
    event_count: Mapped[int] = mapped_column(default=0)
    log_count: Mapped[int] = mapped_column(default=0)
    admitted_at: Mapped[float | None] = mapped_column(default=None)
    hourly_rate: Mapped[_Big] = mapped_column(default=0)
    spent: Mapped[_Big] = mapped_column(default=0)
    completed_at: Mapped[float | None] = mapped_column(default=None)
    terminal_reason: Mapped[str | None] = mapped_column(default=None)
    troubled_since: Mapped[float | None] = mapped_column(default=None)
    delete_at: Mapped[float | None] = mapped_column(default=None)  # None again once deleted
    node_id: Mapped[str | None] = mapped_column(default=None)  # of its open attempt
    pinned_node_id: Mapped[str | None] = mapped_column(default=None)
    deadline_at: Mapped[float | None] = mapped_column(default=None)
    recovery: Mapped[Json | None] = mapped_column(default=None)
    data_deleted_at: Mapped[float | None] = mapped_column(default=None)  # with one of its uploads
    method: Mapped[str] = mapped_column(default="sft")
    parameterization: Mapped[str] = mapped_column(default="lora")
    kind: Mapped[str] = mapped_column(default="policy_optimize")  # in OpenPond's protocol
    qualify_groups: Mapped[int] = mapped_column(default=0)  # a qualification plans no step
    steps_skipped: Mapped[int] = mapped_column(default=0)  # for having no signal
    rows_to_score: Mapped[int] = mapped_column(default=0)  # an evaluation plans no step either
    rows_scored: Mapped[int] = mapped_column(default=0)
    sweep_id: Mapped[str | None] = mapped_column(default=None)
    # A deleted job's row stays for the ledger. Whatever shows jobs leaves it out, as `owned` does.
    deleted_at: Mapped[float | None] = mapped_column(default=None)
    model_deleted_at: Mapped[float | None] = mapped_column(default=None)
    reserved_bytes: Mapped[_Big | None] = mapped_column(default=None)  # the most that it may write
    stored_bytes: Mapped[_Big | None] = mapped_column(default=None)  # None until it is measured
    model_bytes: Mapped[_Big | None] = mapped_column(default=None)


class SweepRow(Owned):
    """Jobs that share one cap. Each job's own `spend_cap` is its share at present."""

    __tablename__ = "sweeps"
    __table_args__ = (UniqueConstraint("team", "idempotency_key"),)

    name: Mapped[str]
    idempotency_key: Mapped[str]
    content_hash: Mapped[str]  # the request's
    points: Mapped[Json]  # each job's swept settings, by its id
    spend_cap: Mapped[_Big]


class JobDocumentsRow(Table):
    """A job's large documents, kept apart from its row, which is read and written often."""

    __tablename__ = "job_documents"

    job_id: Mapped[_JobKey]
    spec: Mapped[Json] = mapped_column(server_default="{}")
    submission: Mapped[Json]  # the job in OpenPond's format, which only the APIs read
    planned: Mapped[Json]
    forecast: Mapped[Json]
    receipt: Mapped[Json | None] = mapped_column(default=None)
    choices: Mapped[Json | None] = mapped_column(default=None)


class FineTuningRow(Table):
    """A request in OpenAI's shape. It is written before its job, so that a retry can find it."""

    __tablename__ = "fine_tunings"
    __table_args__ = (Index(None, "team", "request_hash"),)

    team: Mapped[_Key]
    idempotency_key: Mapped[_Key]  # the job's
    request_hash: Mapped[str]
    created_at: Mapped[float]
    suffix: Mapped[str]
    labels: Mapped[Json]  # its metadata


class InputRow(Table):
    """A path in the team's storage that a job was made from, and still keeps from deletion."""

    __tablename__ = "inputs"
    __table_args__ = (Index(None, "team", "path"),)

    job_id: Mapped[_JobKey]
    path: Mapped[_Key]
    team: Mapped[str]


class TimingRow(Table):
    """What a finished job took, for calibrating estimates."""

    __tablename__ = "timings"
    __table_args__ = (Index(None, "cohort", "team", "created_at"),)

    job_id: Mapped[_JobKey]
    cohort: Mapped[str]  # the hardware and the runtime
    team: Mapped[str]
    created_at: Mapped[float]
    record: Mapped[Json]


class BalanceRow(Table):
    """What a team may still spend, the caps of its unfinished jobs included."""

    __tablename__ = "balances"

    team: Mapped[_Key]
    amount: Mapped[_Big]


class SecretRow(Table):
    __tablename__ = "secrets"

    name: Mapped[_Key]
    value: Mapped[str]


class AttemptRow(Table):
    """One line of the ledger: it is billed from its start to its heartbeat."""

    __tablename__ = "attempts"

    job_id: Mapped[_JobKey]
    number: Mapped[int] = mapped_column(primary_key=True)
    ray_session: Mapped[str]
    started_at: Mapped[float]
    heartbeat_at: Mapped[float]
    was_seen: Mapped[bool] = mapped_column(default=False)  # by Ray
    step: Mapped[int] = mapped_column(default=0)
    event_files_read: Mapped[int] = mapped_column(default=0)
    outcome: Mapped[str | None] = mapped_column(default=None)  # an error's code, or "succeeded"
    message: Mapped[str | None] = mapped_column(default=None)
    is_clean: Mapped[bool] = mapped_column(default=False)
    hourly_rate: Mapped[_Big] = mapped_column(default=0, server_default="0")
    boot_seconds: Mapped[float] = mapped_column(default=0, server_default="0")  # of those billed
    worker: Mapped[Json | None] = mapped_column(default=None)  # what a job that reuses it names
    progress: Mapped[Json | None] = mapped_column(default=None)  # for the time that is left
    warm_group_id: Mapped[str | None] = mapped_column(default=None)  # unless it started its own
    turn: Mapped[int] = mapped_column(default=1, server_default="1")  # among its group's attempts
    spend_cap: Mapped[_Big | None] = mapped_column(default=None)  # that its deadline came from

    @property
    def group_id(self) -> str:
        """The name of the Ray job that it runs in."""
        return self.warm_group_id or f"{self.job_id}-{self.number}"


class IdleGroupRow(Table):
    """A worker group that holds GPUs and has no open attempt. The operator pays for it."""

    __tablename__ = "idle_groups"

    id: Mapped[_Key]
    team: Mapped[str]
    kind: Mapped[str | None]  # of the runs that it can take
    ray_session: Mapped[str]
    node_id: Mapped[str]
    gpu_count: Mapped[int]
    turns: Mapped[int]  # that it has been given
    idle_since: Mapped[float]
    dismissed_at: Mapped[float | None]


class UncoveredRow(Table):
    """A stretch of time that the operator pays for, and no job. It names no team."""

    __tablename__ = "uncovered"
    __table_args__ = (Index(None, "node_id"), Index(None, "is_open"))

    number: Mapped[int] = mapped_column(primary_key=True, init=False)
    kind: Mapped[str]
    offering_id: Mapped[str]
    hourly_rate: Mapped[_Big]
    started_at: Mapped[float]
    ended_at: Mapped[float]  # while it is open, when it was last seen
    node_id: Mapped[str | None]
    group_id: Mapped[str | None] = mapped_column(default=None)  # of warm workers
    is_open: Mapped[bool] = mapped_column(default=True)


class EventRow(Table):
    __tablename__ = "events"

    job_id: Mapped[_JobKey]
    sequence: Mapped[int] = mapped_column(primary_key=True)
    type: Mapped[str]
    phase: Mapped[str]
    message: Mapped[str | None]
    data: Mapped[Json]
    created_at: Mapped[float]


class LogRow(Table):
    __tablename__ = "logs"

    job_id: Mapped[_JobKey]
    sequence: Mapped[int] = mapped_column(primary_key=True)
    level: Mapped[str]
    message: Mapped[str]
    created_at: Mapped[float]


class OutputRow(Table):
    __tablename__ = "outputs"

    job_id: Mapped[_JobKey]
    position: Mapped[int] = mapped_column(primary_key=True)
    path: Mapped[str]  # in the run folder
    output: Mapped[Json]


class LeaseRow(Table):
    """The one reconciler that may write, and what it last saw of the cluster."""

    __tablename__ = "leases"

    name: Mapped[_Key]
    holder: Mapped[str]
    expires_at: Mapped[float]
    stock: Mapped[Json | None] = mapped_column(default=None)
