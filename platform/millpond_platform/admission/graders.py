"""Checks that a job's graders can run on the service, and pins the reward models among them."""

import time
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from millpond_platform.common.errors import RecipeError, RequestError
from millpond_platform.grading.runner import require_runnable
from millpond_platform.results.adapter import ARCHIVE
from millpond_platform.results.file_list import MODEL_LIST
from millpond_platform.scheduler import retention
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.graders import Grader, RewardModelGrader
from millpond_platform.spec.job import JOB_ID, JobSpec
from millpond_platform.store import owned
from millpond_platform.store.tables import JobRow, OutputRow

GRADERS_FIELD = "recipe.millpond.graders"


def with_checked_graders(service: Service, team: str, spec: JobSpec) -> JobSpec:
    recipe = spec.recipe
    require_usable(recipe.graders)
    with service.database.reading() as session:
        graders = tuple(
            pinned(session, team, one, f"{GRADERS_FIELD}.{index}")
            if isinstance(one, RewardModelGrader)
            else one
            for index, one in enumerate(recipe.millpond.graders)
        )
    options = recipe.millpond.model_copy(update={"graders": graders})
    return spec.model_copy(update={"recipe": recipe.model_copy(update={"millpond": options})})


def require_usable(graders: Sequence[Grader]) -> None:
    try:
        require_runnable(graders, is_sandboxed=True)
    except RecipeError as error:  # whose field may be a path within one grader
        raise (
            error if str(error.field).startswith(GRADERS_FIELD) else error.at(GRADERS_FIELD)
        ) from None


def pinned(session: Session, team: str, grader: RewardModelGrader, field: str) -> RewardModelGrader:
    """Returns the grader with its weights' hash. It must be one of the team's own jobs."""
    if not JOB_ID.fullmatch(grader.location):
        message = f"{grader.location!r:.200} is no job's id. Name the job of a reward model."
        raise RecipeError(message).at(field)
    job = owned.find(session, JobRow, team, grader.location, field=field)
    if job.method != "reward_model":
        raise RecipeError(f"{job.id} is not a reward model. Name the job of one.").at(field)
    if grader.sha256 not in (
        None,
        actual := published_weights(session, job, "reward model", field),
    ):
        message = f"The weights of {job.id} hash to {actual}. Give that hash, or none."
        raise RequestError("content_hash_mismatch", message, field)
    return grader.model_copy(update={"sha256": actual})


def published_weights(session: Session, job: JobRow, what: str, field: str) -> str:
    """Returns the hash of a job's weights, and refuses a job that has none."""
    query = select(OutputRow.output).filter_by(job_id=job.id)
    if not (output := session.scalar(query.where(OutputRow.path.in_([ARCHIVE, MODEL_LIST])))):
        message = f"{job.id} is {job.state}, and has published no {what}. Name one that has."
        raise RecipeError(message).at(field)
    if not retention.is_kept(job, time.time()):
        raise RecipeError(retention.why_gone(job)).at(field)
    return str(output["metadata"]["adapterSha256"])
