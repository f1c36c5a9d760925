"""The part of `Client` that lists and deletes what a team keeps, and manages teams."""

from contextlib import suppress
from types import EllipsisType
from urllib.parse import quote

from millpond.job_client import JobClient, JobRef
from millpond_platform.common.errors import ConflictError, InputError
from millpond_platform.common.units import bytes_in
from millpond_platform.results.holdings import (
    DeletedBundle,
    Holdings,
    JobDeletion,
    JobDeletions,
    Team,
    Teams,
)
from millpond_platform.wire.openai.files import DeletedFile, File, Upload

_TEAMS = "/v1/millpond/operator/teams"


class StorageClient(JobClient):
    def files(self) -> Holdings:
        """Returns the team's uploads and jobs with their sizes, and its use of its quota."""
        return self._connection.send(Holdings, "GET", "/v1/millpond/files")

    def preview_deletion(
        self, *job_ids: JobRef, model_only: bool = False, keep_uploads: bool = False
    ) -> list[JobDeletion]:
        """Returns what deleting these jobs would take and leave, in an order that works."""
        if not (ids := list(map(self.resolve, job_ids))):
            return []
        route = "/v1/millpond/deletion-preview"
        query = {"job": ids, "modelOnly": model_only, "keepUploads": keep_uploads}
        return self._connection.send(JobDeletions, "GET", route, params=query).jobs

    def delete_job(
        self, job_id: JobRef, *, keep_uploads: bool = False, cancel: bool = False
    ) -> JobDeletion:
        """Deletes a job for good, with the uploads that nothing else uses. Its spend stays.

        An unfinished job is refused, unless `cancel` asks to end it first.
        """
        job_id = self.resolve(job_id)
        if cancel:
            self.preview_deletion(job_id, keep_uploads=keep_uploads)  # a refusal cancels nothing
            with suppress(ConflictError):  # it has ended
                self.cancel(job_id)
            self.wait(job_id)
        route, query = self._route(job_id, "", "millpond"), {"keepUploads": keep_uploads}
        return self._connection.send(JobDeletion, "DELETE", route, params=query)

    def delete_model(self, job_id: JobRef) -> JobDeletion:
        """Deletes a finished job's weights and checkpoints. Its scores, logs and data stay."""
        route = self._route(job_id, "/model", "millpond")
        return self._connection.send(JobDeletion, "DELETE", route)

    def delete_file(self, file_id: str | File) -> None:
        """Deletes an upload with every copy of its rows, given any upload's id from `files`."""
        name = _segment(file_id.id if isinstance(file_id, File) else file_id)
        if name.startswith("upload-"):
            self._connection.post(Upload, f"/v1/uploads/{name}/cancel")
        elif name.startswith("bundle-"):
            self._connection.send(DeletedBundle, "DELETE", f"/v1/millpond/bundles/{name}")
        else:
            self._connection.send(DeletedFile, "DELETE", f"/v1/files/{name}")

    def teams(self) -> list[Team]:
        """Returns every team with its storage and its settings. It needs an operator's key."""
        return self._connection.send(Teams, "GET", _TEAMS).teams

    def set_team(
        self,
        team: str,
        *,
        retention_days: int | EllipsisType | None = ...,
        quota: int | str | EllipsisType | None = ...,
    ) -> Team:
        """Changes the settings that are given. None removes one, and a quota may be "500 GB"."""
        quota = bytes_in(quota, "quota") if isinstance(quota, str) else quota
        given = {"retentionDays": retention_days, "quotaBytes": quota}
        change = {name: value for name, value in given.items() if value is not ...}
        return self._connection.send(Team, "PATCH", f"{_TEAMS}/{_segment(team)}", json=change)

    def delete_team(self, team: str) -> Team:
        """Deletes a team for good. Its state is "deleting" until its cancelled jobs have ended."""
        return self._connection.send(Team, "DELETE", f"{_TEAMS}/{_segment(team)}")


def _segment(name: str) -> str:
    if not name.strip() or "/" in name:  # it would name another route
        raise InputError(f"{name!r:.200} is not the name of an upload or a team.")
    return quote(name.strip(), safe="", errors="replace").replace(".", "%2E")
