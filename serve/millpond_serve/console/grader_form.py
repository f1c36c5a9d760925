"""The graders of the form for a new job: uploaded ones, or those of an earlier job."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import IO

from sqlalchemy.orm import Session
from starlette.datastructures import UploadFile

from millpond_platform.admission import inputs
from millpond_platform.common.errors import NotFoundError, RecipeError, RequestError
from millpond_platform.spec import grader_input
from millpond_platform.spec.document_files import document_in
from millpond_platform.spec.grader_input import GraderJson
from millpond_platform.spec.graders import parse_python
from millpond_platform.store.job_names import named_job
from millpond_platform.store.tables import FileRow
from millpond_serve.console.form_files import FORM_SECONDS, blamed_on, opened, spec_of
from millpond_serve.console.job_fields import (
    FUNCTIONS_FIELD,
    GRADER_FIELD,
    JOB_FIELD,
    MODEL_FIELD,
    REWARD_FIELD,
)
from millpond_serve.web.routing import Call


def keep_grader(call: Call, field: str, file: UploadFile) -> FileRow:
    """Stores a posted grader, once it is known to be readable. Nothing in it is run."""
    path = PureWindowsPath(file.filename or "")
    name, ending = f"{path.name:.200}", path.suffix.lower()
    if field == GRADER_FIELD and ending == ".py":
        raise RecipeError(f"{name} is Python. Choose it under “Reward functions”.")
    if field == REWARD_FIELD and ending != ".py":
        raise RecipeError(f"{name} is not a .py file. JSON or YAML goes under “Grader file”.")
    if field == GRADER_FIELD:
        _grader_in(file.file, name)
    elif not parse_python(grader_input.source_in(file.file, name), name).body:
        raise RecipeError(f"{name} is empty. Give a file that defines a reward function.")
    # With an ending, it would be taken for data of that format.
    stored_as = path.stem[:100].replace(".", "-")
    return inputs.store_upload(
        call.service, call.caller, stored_as, "fine-tune", file.file, FORM_SECONDS
    )


def graders_of(call: Call, typed: Mapping[str, str]) -> list[GraderJson]:
    graders = _of_job(call, typed[JOB_FIELD]) if JOB_FIELD in typed else []
    functions = [line for line in typed.get(FUNCTIONS_FIELD, "").splitlines() if line.strip()]
    if REWARD_FIELD in typed:
        with opened(call, typed, REWARD_FIELD) as (name, file):
            source = grader_input.source_in(file, f"{name}.py")
        with blamed_on(FUNCTIONS_FIELD):
            for function, weight in map(grader_input.split_weight, functions or [""]):
                function = function.rpartition(":")[2]  # as a message, or --reward, writes it
                graders.append(grader_input.reward_in(source, f"{name}.py", function, weight))
    elif functions:
        message = "Choose the Python file that defines the functions that you have named."
        raise RequestError("invalid_request", message, REWARD_FIELD)
    if GRADER_FIELD in typed:
        with opened(call, typed, GRADER_FIELD) as (name, file):
            graders.append(_grader_in(file, name))
    if MODEL_FIELD in typed:
        with blamed_on(MODEL_FIELD):
            job_id, weight = grader_input.split_weight(typed[MODEL_FIELD])
        graders.append(
            {"kind": "reward_model", "name": "reward_model", "location": job_id, "weight": weight}
        )
    with blamed_on(FUNCTIONS_FIELD if functions else REWARD_FIELD):
        return grader_input.named_apart(graders)


def with_job_id(session: Session, team: str, text: str) -> str:
    """Looks up the job in `JOB=WEIGHT`. A name may hold `=` too, as a sweep's do."""
    name, _, weight = text.rpartition("=")
    try:
        return named_job(session, team, text, MODEL_FIELD).id
    except NotFoundError:
        if not name:
            raise
    return f"{named_job(session, team, name, MODEL_FIELD).id}={weight}"


def _grader_in(file: IO[bytes], name: str) -> GraderJson:
    document = document_in(file, name, "grader")
    return grader_input.grader_of(document, name, PureWindowsPath(name).stem)


def _of_job(call: Call, job_id: str) -> list[GraderJson]:
    with call.service.database.reading() as session:
        graders = spec_of(session, call.team, job_id, REWARD_FIELD).recipe.millpond.graders
    if not graders:
        message = f"{job_id} has no graders, or they were deleted with it. Choose their files."
        raise RequestError("invalid_request", message, REWARD_FIELD)
    return [grader.wire() for grader in graders]
