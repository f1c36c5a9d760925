"""Lists what a team keeps in the storage, with what uses each thing and when it expires."""

import re
from collections import defaultdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.common.documents import timestamp
from millpond_platform.results.holdings import HeldJob, HeldUpload, Holdings
from millpond_platform.results.job import State
from millpond_platform.scheduler import quota, retention, teams
from millpond_platform.scheduler.service import Service
from millpond_platform.store.tables import (
    BundleRow,
    FileRow,
    InputRow,
    JobRow,
    PreparationRow,
    ProjectRow,
    TeamRow,
    UploadRow,
)

_FILE_ID = re.compile("file-[0-9a-f]{16}")
_SECONDS_PER_DAY = 24 * 3600

Stored = FileRow | BundleRow


class Uses:
    """What uses each of a team's uploads and models."""

    def __init__(self, session: Session, team: str) -> None:
        self._settings = session.get(TeamRow, team)
        self._jobs: dict[str, list[str]] = defaultdict(list)
        self._others: dict[str, list[str]] = defaultdict(list)
        inputs = select(InputRow.path, JobRow.id).join(JobRow).where(InputRow.team == team)
        for path, job_id in session.execute(inputs.filter_by(deleted_at=None).order_by(JobRow.id)):
            if job_id not in (users := self._jobs["/".join(path.split("/")[:2])]):
                users.append(job_id)
        prepared = select(PreparationRow.id, PreparationRow.submission).filter_by(state="prepared")
        for query in (prepared, select(ProjectRow.id, ProjectRow.summary)):
            for name, document in session.execute(query.filter_by(team=team)):
                for file_id in set(_FILE_ID.findall(str(document))):
                    self._others[f"files/{file_id}"].append(name)

    def of(self, path: str) -> list[str]:
        return self._jobs[path] + self._others[path]

    def expiry(self, row: Stored) -> float | None:
        """Returns the upload's own expiry, or the team's default retention's if nothing uses it."""
        if isinstance(row, FileRow) and row.expires_at is not None:
            return row.expires_at
        if not (team := self._settings) or not team.retention_days or self.of(path_of(row)):
            return None
        released_at = row.released_at if isinstance(row, FileRow) else None
        since = max(row.created_at, released_at or 0, team.retention_since or 0)
        return since + team.retention_days * _SECONDS_PER_DAY

    def described(self, row: Stored) -> HeldUpload:
        return HeldUpload(
            id=row.id,
            kind="file" if isinstance(row, FileRow) else "bundle",
            name=row.filename if isinstance(row, FileRow) else "",
            user_id=row.user,
            bytes=row.size,
            created_at=timestamp(row.created_at),
            expires_at=_shown(self.expiry(row)),
            used_by=self.of(path_of(row)),
        )


def path_of(row: Stored) -> str:
    return f"files/{row.id}" if isinstance(row, FileRow) else f"bundles/{row.manifest_hash}"


def stored_uploads(session: Session, team: str) -> list[Stored]:
    """Returns the team's files and bundles, newest first."""
    rows: list[Stored] = [*session.scalars(select(FileRow).filter_by(team=team))]
    rows += session.scalars(select(BundleRow).filter_by(team=team))
    return sorted(rows, key=lambda row: -row.created_at)


def read_holdings(service: Service, team: str) -> Holdings:
    quota.measure_jobs(service, team)
    with service.database.reading() as session:
        uses = Uses(session, team)
        sending = session.scalars(select(UploadRow).filter_by(team=team, status="pending"))
        uploads = [*map(_in_parts, sending), *map(uses.described, stored_uploads(session, team))]
        query = select(JobRow).filter_by(team=team, deleted_at=None).order_by(JobRow.number.desc())
        jobs = [_held(job, uses) for job in session.scalars(query) if job.stored_bytes != 0]
        return Holdings(team=teams.describe(session, team), uploads=uploads, jobs=jobs)


def _in_parts(row: UploadRow) -> HeldUpload:
    return HeldUpload(
        id=row.id,
        kind="parts",
        name=row.filename,
        user_id=row.user,
        bytes=row.size,
        created_at=timestamp(row.created_at),
        expires_at=timestamp(row.expires_at),
        used_by=[],
    )


def _held(job: JobRow, uses: Uses) -> HeldJob:
    return HeldJob(
        id=job.id,
        name=job.name,
        user_id=job.user,
        state=State(job.state),
        bytes=job.stored_bytes or job.reserved_bytes or 0,
        model_bytes=job.model_bytes or 0,
        created_at=timestamp(job.created_at),
        expires_at=_shown(retention.deletion_time(job)),
        used_by=uses.of(f"jobs/{job.id}"),
    )


def _shown(seconds: float | None) -> str | None:
    return None if seconds is None else timestamp(seconds)
