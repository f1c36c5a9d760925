"""Counts the storage that a team uses, and refuses an upload or a job that would pass its quota.

A finished job's folder is measured once. An unfinished job counts as the most that it may write,
so a quota never has to stop one.
"""

from sqlalchemy import func, select, union_all, update
from sqlalchemy.orm import Session

from millpond_platform.common.errors import RequestError
from millpond_platform.common.units import file_size
from millpond_platform.planning.work import PlannedJob
from millpond_platform.results.adapter import ARCHIVE
from millpond_platform.results.file_list import MODEL_FOLDER, MODEL_LIST
from millpond_platform.runs.checkpoints import most_at_once
from millpond_platform.runs.scorer_files import SCORER_ARCHIVE
from millpond_platform.scheduler.service import Service
from millpond_platform.store.tables import BundleRow, FileRow, JobRow, TeamRow, UploadRow
from millpond_platform.system.storage import Storage

WEIGHTS = ("adapter", ARCHIVE, MODEL_FOLDER, MODEL_LIST, SCORER_ARCHIVE, "checkpoints")
JOB_NEEDS = "With its checkpoints, the job may need"
_JOB_BYTES = func.coalesce(JobRow.stored_bytes, JobRow.reserved_bytes, 0)
_NAMED = 3


def bytes_to_write(planned: PlannedJob, storage: Storage) -> int:
    """Returns the most that a job's tokens, checkpoints and published weights take at once."""
    work = next(iter(planned.work.values()))
    copied = sum(storage.size(one) for one in planned.stored_paths() if one.startswith("tokens/"))
    if not work.steps:
        return copied
    saved = work.checkpoint_bytes * min(most_at_once(is_full=work.is_full), work.steps)
    # An adapter is published in fp32, as a folder and as an archive of it.
    published = 8 if not work.is_full else 4 if work.execution.precision == "fp32" else 2
    return copied + saved + published * work.trained_parameters


def measure_jobs(service: Service, team: str) -> None:
    """Records the sizes of the finished jobs whose folders have changed. Hold no transaction."""
    unmeasured = select(JobRow.id, JobRow.event_count).filter_by(team=team, stored_bytes=None)
    unmeasured = unmeasured.filter_by(deleted_at=None).where(JobRow.completed_at.is_not(None))
    for name, events in service.database.rows(unmeasured):
        files = service.run_folder_of(team, name).storage.files_in("")
        sizes = {path: size for path, (size, _) in files.items()}
        weights = sum(size for path, size in sizes.items() if path.partition("/")[0] in WEIGHTS)
        # Whatever deletes a part of the folder also adds an event.
        unchanged = update(JobRow).filter_by(id=name, event_count=events, deleted_at=None)
        with service.database.writing() as session:
            session.execute(unchanged.values(stored_bytes=sum(sizes.values()), model_bytes=weights))


def used_bytes(session: Session, team: str) -> int:
    sums = [
        select(func.sum(FileRow.size)).filter_by(team=team),
        select(func.sum(BundleRow.size)).filter_by(team=team),
        select(func.sum(UploadRow.size)).filter_by(team=team, status="pending"),
        select(func.sum(_JOB_BYTES)).where(JobRow.team == team),
    ]
    return sum(int(session.scalar(query) or 0) for query in sums)


def free_bytes(service: Service, team: str) -> int | None:
    """Returns what is left of the team's quota, or None if it has none."""
    with service.database.reading() as session:
        if (quota := session.scalar(select(TeamRow.quota_bytes).filter_by(team=team))) is None:
            return None
        measure_jobs(service, team)
        return max(quota - used_bytes(session, team), 0)


def check_room(service: Service, team: str, needed: int, what: str) -> None:
    """Refuses early, and reserves nothing."""
    if (free := free_bytes(service, team)) is not None and needed > free:
        with service.database.writing() as session:
            require_room(session, team, needed, what)


def check_room_for(service: Service, team: str, *jobs: PlannedJob) -> None:
    """Refuses early jobs that do not fit together."""
    if free_bytes(service, team) is not None:
        needed = sum(bytes_to_write(job, service.storage(team)) for job in jobs)
        many = f"With their checkpoints, the {len(jobs)} jobs may need"
        check_room(service, team, needed, many if jobs[1:] else JOB_NEEDS)


def warnings(service: Service, team: str, *jobs: PlannedJob) -> list[str]:
    """Returns the refusal that the jobs would get now, for their estimate."""
    try:
        check_room_for(service, team, *jobs)
    except RequestError as refusal:
        return [str(refusal)]
    return []


def require_room(session: Session, team: str, needed: int, what: str) -> None:
    """Refuses `what` if it would pass the quota. Add it in this transaction, which has the lock."""
    settings = session.get(TeamRow, team, with_for_update=True)
    if not settings or (quota := settings.quota_bytes) is None:
        return
    if (used := used_bytes(session, team)) + needed <= quota:
        return
    fix = "Ask the operator for a larger one."
    if needed <= quota:
        largest = _largest(session, team)
        first = f"with `millpond delete`. The largest are {largest}" if largest else "by waiting"
        fix = (
            f"Free {file_size(used + needed - quota)} {first}. `millpond files` lists everything, "
            "and the operator can raise the quota."
        )
    raise RequestError(
        "storage_quota_exceeded",
        f"{what} {file_size(needed)}, and your team uses {file_size(used)} of its storage quota "
        f"of {file_size(quota)}. {fix}",
    )


def _largest(session: Session, team: str) -> str:
    """Names the largest things that can be deleted now."""
    sized = union_all(
        select(FileRow.id, FileRow.size).filter_by(team=team),
        select(BundleRow.id, BundleRow.size).filter_by(team=team),
        select(JobRow.id, JobRow.stored_bytes).filter_by(team=team),
    ).subquery()
    query = select(sized).where(sized.c.size > 0).order_by(sized.c.size.desc()).limit(_NAMED)
    return ", ".join(f"{name} ({file_size(size)})" for name, size in session.execute(query))
