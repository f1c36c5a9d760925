"""The team's files, and the pages that confirm a deletion."""

from fastapi import APIRouter
from starlette.responses import Response

from millpond_platform.common.errors import NotFoundError
from millpond_platform.scheduler import deletion, erasure, job_deletion
from millpond_platform.scheduler.holdings import read_holdings
from millpond_serve.console.forms import Posted
from millpond_serve.console.rendering import redirect, render
from millpond_serve.web.routing import HOME, Calling, slow

router = APIRouter(prefix=HOME)

_FILES = f"{HOME}/files"


@router.get("/files")
@slow
def list_files(call: Calling) -> Response:
    return render(call.request, "files.html", held=read_holdings(call.service, call.team))


@router.get("/files/{name}/delete")
@slow
def confirm_upload(call: Calling, name: str) -> Response:
    for upload in read_holdings(call.service, call.team).uploads:
        if upload.id == name and upload.kind != "parts":
            return render(call.request, "delete_upload.html", upload=upload)
    raise NotFoundError.of("file", name)


@router.post("/files/{name}/delete")
@slow
def delete_upload(call: Calling, name: str) -> Response:
    remove = erasure.delete_bundle if name.startswith("bundle-") else deletion.delete_file
    remove(call.service, call.team, name)
    return redirect(_FILES)


@router.get("/jobs/{job_id}/delete")
@router.get("/jobs/{job_id}/delete-model")
@slow
def confirm_job(call: Calling, job_id: str) -> Response:
    model_only = call.request.scope["path"].endswith("-model")
    [plan] = job_deletion.preview(call.service, call.team, [job_id], model_only=model_only)
    return render(call.request, "delete_job.html", plan=plan)


@router.post("/jobs/{job_id}/delete")
@slow
def delete_job(call: Calling, job_id: str, form: Posted) -> Response:
    job_deletion.delete_job(call.service, call.team, job_id, keep_uploads="keepUploads" in form)
    return redirect(HOME)


@router.post("/jobs/{job_id}/delete-model")
@slow
def delete_model(call: Calling, job_id: str) -> Response:
    return redirect(f"{HOME}/jobs/{job_deletion.delete_model(call.service, call.team, job_id).id}")
