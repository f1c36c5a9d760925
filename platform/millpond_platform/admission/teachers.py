"""Decides which teachers a request may name: those of its team's jobs, and any allowed model."""

from millpond_platform.admission import models
from millpond_platform.admission.graders import published_weights
from millpond_platform.common.errors import MillpondError, RecipeError
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.scheduler.service import Service
from millpond_platform.spec.job import JOB_ID, JobSpec
from millpond_platform.spec.teacher import CANNOT_TEACH, TEACHER_FIELD, name_and_revision
from millpond_platform.store import owned
from millpond_platform.store.tables import JobRow
from millpond_platform.system.settings import ServiceSettings
from millpond_platform.system.storage import Storage


def require_usable_teacher(service: Service, team: str, spec: JobSpec) -> None:
    """Holds a job to the rules for the model that it began with. This may ask the Hub."""
    if not (name := spec.recipe.millpond.teacher):
        return
    if JOB_ID.fullmatch(name):
        with service.database.reading() as session:
            job = owned.find(session, JobRow, team, name, field=TEACHER_FIELD)
            if job.method == "reward_model":
                raise RecipeError(f"{job.id} {CANNOT_TEACH}").at(TEACHER_FIELD)
            published_weights(session, job, "adapter or model", TEACHER_FIELD)
            as_student = JobDocuments.read(session, job.id).spec
    else:
        as_student = _as_student(spec, name, service.settings)
    try:
        models.require_public_or_named(as_student, service.settings)
    except MillpondError as error:
        raise error.at(TEACHER_FIELD) from None


def locate_teacher(spec: JobSpec, settings: ServiceSettings, team: Storage) -> str | None:
    """Returns a job's folder, a registered one, or a name on the Hub."""
    if not (name := spec.recipe.millpond.teacher):
        return None
    if JOB_ID.fullmatch(name):
        return team.under(f"jobs/{name}").location
    found = models.locate(_as_student(spec, name, settings), settings)
    return found if name in settings.local_models else name


def _as_student(spec: JobSpec, name: str, settings: ServiceSettings) -> JobSpec:
    registered = name if name in settings.local_models else None
    model, revision = name_and_revision(name)
    changes = {"id": model, "revision": revision, "tokenizer_revision": revision}
    pin = spec.recipe.base_model.model_copy(update=changes)
    recipe = spec.recipe.model_copy(update={"base_model": pin})
    return spec.model_copy(update={"recipe": recipe, "registered_model": registered})
