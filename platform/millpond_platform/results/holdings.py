"""What a team keeps in the storage, what deleting a job takes, and the operator's settings."""

from typing import Annotated, Literal

from pydantic import Field

from millpond_platform.common.documents import Document, Integer, Wire
from millpond_platform.common.text import counted
from millpond_platform.common.units import file_size
from millpond_platform.results.job import State

MAX_RETENTION_DAYS = 36_500


class HeldUpload(Document):
    id: str
    kind: Literal["file", "bundle", "parts"]  # `parts` is a file that is still being sent
    name: str
    user_id: str
    bytes: int
    created_at: str
    expires_at: str | None
    used_by: list[str]  # jobs, and the projects and preparations that name it

    @property
    def consequences(self) -> list[str]:
        """Says what deleting it does."""
        lines = [f"{_named(self)} will be deleted, with every copy of its rows."]
        if self.used_by:
            lines.append(
                f"It is used by {some_ids(self.used_by)}. A job keeps its model, but loses its "
                "replies' texts and can no longer be recovered."
            )
        return lines


class HeldJob(Document):
    id: str
    name: str
    user_id: str
    state: State
    bytes: int  # of an unfinished job, the room that is reserved for it
    model_bytes: int  # the part of that which is weights and checkpoints
    created_at: str
    expires_at: str | None
    used_by: list[str]  # the jobs that have its model as their base or their reward model


class Team(Document):
    team_id: str
    used_bytes: int
    quota_bytes: int | None
    retention_days: int | None
    unfinished_jobs: int
    state: Literal["active", "deleting", "deleted"]

    @property
    def summary(self) -> str:
        used, days = file_size(self.used_bytes), self.retention_days
        quota = self.quota_bytes
        limit = ", and has no quota" if quota is None else f" of its quota of {file_size(quota)}"
        kept = f" Its default retention is {counted(days, 'day')}." if days else ""
        return f"The team {self.team_id} uses {used}{limit}.{kept}"

    @property
    def consequences(self) -> list[str]:
        """Says what deleting it does."""
        lines = [
            f"The team {self.team_id} will be deleted, with its keys, jobs, models, uploads and "
            f"projects ({file_size(self.used_bytes)}). What it has spent stays in the ledger."
        ]
        if self.unfinished_jobs:
            lines.append(f"That cancels {counted(self.unfinished_jobs, 'unfinished job')}.")
        return lines


class Teams(Document):
    teams: list[Team]


class TeamChange(Wire):
    """A key that is left out keeps its setting, and null removes it."""

    retention_days: Annotated[Integer, Field(ge=1, le=MAX_RETENTION_DAYS)] | None = None
    quota_bytes: Annotated[Integer, Field(ge=0)] | None = None


class Holdings(Document):
    team: Team
    uploads: list[HeldUpload]
    jobs: list[HeldJob]


class JobDeletion(Document):
    """What deleting a job, or only its model, takes and leaves."""

    id: str
    name: str
    user_id: str
    state: State
    model_only: bool
    bytes: int  # of the job's own folder
    uploads: list[HeldUpload]  # that go with it
    kept_uploads: list[HeldUpload]
    derived_jobs: list[str]  # continued or recovered from it, with copies of their own
    is_deleted: bool = False

    @property
    def consequences(self) -> list[str]:
        job, size = f"{self.id} ({self.name!r}, by {self.user_id})", file_size(self.bytes)
        if self.model_only:
            lines = [
                f"The weights and checkpoints of {job} will be deleted ({size}). Its scores, logs "
                "and data stay."
            ]
        else:
            how = f"deleted ({size})" if self.state.is_terminal else "cancelled and deleted"
            lines = [f"{job} will be {how}, with its model, results and logs. Its cost stays."]
            lines += [f"Its upload {_named(one)} goes with it." for one in self.uploads]
            lines += [f"Its upload {_named(one)} is kept." for one in self.kept_uploads]
        if self.derived_jobs:
            lines.append(
                "What was continued or recovered from it has its own copy of the weights, and "
                f"stays: {some_ids(self.derived_jobs)}."
            )
        return lines


class JobDeletions(Document):
    jobs: list[JobDeletion]  # in the order in which they can be deleted


class DeletedBundle(Document):
    id: str
    is_deleted: bool = True


def _named(upload: HeldUpload) -> str:
    return f"{upload.id} ({f'{upload.name!r}, ' * bool(upload.name)}{file_size(upload.bytes)})"


def some_ids(ids: list[str], most: int = 5) -> str:
    more = f" and {len(ids) - most:,} more" if len(ids) > most else ""
    return ", ".join(ids[:most]) + more
