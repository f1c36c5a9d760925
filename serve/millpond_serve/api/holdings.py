"""/v1/millpond: what a team keeps in the storage, and deleting it."""

from typing import Annotated

from fastapi import Query

from millpond_platform.results.holdings import DeletedBundle, Holdings, JobDeletion, JobDeletions
from millpond_platform.scheduler import erasure, job_deletion
from millpond_platform.scheduler.holdings import read_holdings
from millpond_serve.web.routing import Calling, Router, slow

router = Router(prefix="/v1/millpond", tags=["Millpond's own"])

_Jobs = Annotated[list[str], Query(max_length=200, description="An id. May be repeated.")]
_KeepUploads = Annotated[bool, Query(alias="keepUploads", description="Leave its uploads.")]
_ModelOnly = Annotated[bool, Query(alias="modelOnly", description="For deleting only its model.")]


@router.get("/files")
@slow
def list_holdings(call: Calling) -> Holdings:
    """Lists the team's uploads and jobs with their sizes, and its use of its quota."""
    return read_holdings(call.service, call.team)


@router.get("/deletion-preview")
@slow
def preview_deletion(
    call: Calling, job: _Jobs, model_only: _ModelOnly = False, keep_uploads: _KeepUploads = False
) -> JobDeletions:
    """Says what deleting these jobs would take and leave, and deletes nothing."""
    plans = job_deletion.preview(
        call.service, call.team, job, model_only=model_only, keep_uploads=keep_uploads
    )
    return JobDeletions(jobs=plans)


@router.delete("/jobs/{job_id}")
@slow
def delete_job(call: Calling, job_id: str, keep_uploads: _KeepUploads = False) -> JobDeletion:
    """Deletes a job that has ended, with the uploads that nothing else uses. Its spend stays."""
    return job_deletion.delete_job(call.service, call.team, job_id, keep_uploads=keep_uploads)


@router.delete("/jobs/{job_id}/model")
@slow
def delete_model_of_job(call: Calling, job_id: str) -> JobDeletion:
    """Deletes a job's weights and checkpoints, and keeps the rest of it."""
    return job_deletion.delete_model(call.service, call.team, job_id)


@router.delete("/bundles/{bundle_id}")
@slow
def delete_bundle(call: Calling, bundle_id: str) -> DeletedBundle:
    """Deletes a staged bundle that no job uses."""
    erasure.delete_bundle(call.service, call.team, bundle_id)
    return DeletedBundle(id=bundle_id)
