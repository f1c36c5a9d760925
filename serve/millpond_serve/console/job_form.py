"""The form for a new job. What was typed travels with each request, so no draft is stored."""

import uuid
from collections.abc import Mapping
from typing import IO, Any, Self
from urllib.parse import urlencode

from starlette.datastructures import UploadFile

from millpond_platform.admission import inputs
from millpond_platform.common.documents import parse
from millpond_platform.common.errors import RequestError
from millpond_platform.common.hashes import file_sha256
from millpond_platform.scheduler import retention
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recipe import Recipe
from millpond_platform.spec.recipe_input import as_qualification, complete_recipe
from millpond_platform.spec.run_options import QUALIFY_GROUPS
from millpond_platform.spec.settings import SETTINGS, Setting
from millpond_platform.store import owned
from millpond_platform.store.tables import FileRow, JobRow
from millpond_platform.wire.native import Draft
from millpond_serve.console.forms import MAX_QUERY_LENGTH, cap, number
from millpond_serve.console.grader_form import graders_of, keep_grader
from millpond_serve.console.job_fields import (
    DATA_FIELDS,
    FORM_SETTINGS,
    GRADER_FIELDS,
    GRADER_UPLOADS,
    JOB_FIELD,
    TEMPLATE_FIELD,
    UNGRADED_SAMPLES,
    UPLOAD_FIELDS,
)
from millpond_serve.web.routing import Call

MAX_TEMPLATE_BYTES = 48 << 10
_TEMPLATE_NAME = "chat-template"  # with an ending, it would be taken for data of that format

_FIRST_STEP = (*UPLOAD_FIELDS, *GRADER_FIELDS, "model", *(one.key for one in FORM_SETTINGS))
_SECOND_STEP = ("name", "gpu", "maximumSpendUsd", "retentionDays")
_REQUIRED = {"trainingFile": "Choose a file to train on.", "model": "Name a model."}
_KEY_PREFIX = "form-"
_ANY_GRADER = {"kind": "pattern", "name": "any", "pattern": "."}
_UNSTRIPPED = ("answerRegex",)


def keep_upload(call: Call, field: str, file: UploadFile) -> FileRow:
    """Stores a posted file, unless the team already has the same one."""
    if field in GRADER_UPLOADS:
        return keep_grader(call, field, file)
    name, limit = file.filename or "", call.service.settings.max_upload_bytes
    if field == TEMPLATE_FIELD:
        _template_in(file.file)
        file.file.seek(0)
        name = _TEMPLATE_NAME
    elif (file.size or 0) > limit:
        message = (
            f"{name:.255} is over the limit of {limit:,} bytes. Upload a part, or compress it."
        )
        raise RequestError("payload_too_large", message)
    # A second copy would belong to no job, and so outlive the retention of the first.
    digest = file_sha256(file.file)
    same = (FileRow.sha256 == digest, FileRow.filename == name, FileRow.expires_at.is_(None))
    with call.service.database.reading() as session:
        known = owned.first(session, FileRow, call.team, *same)
    file.file.seek(0)
    return known or inputs.store_upload(call.service, call.caller, name, "fine-tune", file.file)


def _stored_template(call: Call, file_id: str) -> str:
    """Reads an upload as a template. It must be exportable, since the check shows its text."""
    with call.service.database.reading() as session:
        upload = owned.find(session, FileRow, call.team, file_id, field=TEMPLATE_FIELD)
        retention.require_exportable(session, call.team, inputs.path_of(upload))
    with call.service.storage(call.team).open(inputs.path_of(upload)) as file:
        return _template_in(file)


def _template_in(file: IO[bytes]) -> str:
    content = file.read(MAX_TEMPLATE_BYTES + 1)
    try:
        source = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        source = ""
    is_json = source.lstrip().startswith('{"')
    if len(content) > MAX_TEMPLATE_BYTES or is_json or "messages" not in source:
        message = (
            f"A chat template is Jinja that reads `messages`, in UTF-8, of at most "
            f"{MAX_TEMPLATE_BYTES >> 10} KiB. Give one such as a model's chat_template.jinja."
        )
        raise RequestError("invalid_request", message, TEMPLATE_FIELD)
    return source


class JobForm:
    def __init__(self, given: Mapping[str, str]) -> None:
        self.typed = {
            name: given[name] if name in _UNSTRIPPED else text
            for name in (*_FIRST_STEP, *_SECOND_STEP, "once")
            if (text := given.get(name, "").strip())
        }
        self.first_step = {name: self.typed[name] for name in _FIRST_STEP if name in self.typed}
        self.second_step = {name: self.typed[name] for name in _SECOND_STEP if name in self.typed}
        self.query = urlencode(self.typed)
        self.fits_in_url = len(self.query) <= MAX_QUERY_LENGTH

    @classmethod
    def of_job(cls, job: JobRow, planned: Recipe, source: dict[str, Any]) -> Self | None:
        """Refills a job's form. A job from elsewhere has none, since it may have other settings."""
        if not job.idempotency_key.startswith(_KEY_PREFIX) or planned.millpond.chat_template:
            return None
        recipe = planned.model_dump(mode="json")
        flags: dict[str, Any] = {"model": planned.base_model.id}
        # The defaults of the other settings go by these.
        flags |= {"full": True} if planned.is_full else {"rank": planned.lora.rank}
        flags |= {"method": planned.method} if planned.method != "sft" else {}
        # A method that samples is refused without graders, whichever they are.
        graded = {"graders": [_ANY_GRADER]} if planned.graders else {}
        usual = complete_recipe(None, "recipe", flags | graded, lambda _: None)
        defaults = usual.model_dump(mode="json")
        defaults["millpond"]["samples"] = usual.millpond.samples or UNGRADED_SAMPLES
        typed = {
            one.key: "\n".join(value) if isinstance(value, list) else str(value)
            for one in SETTINGS.values()
            if one.applies_to(recipe)
            and (value := one.value_in(recipe)) is not None
            and (one.name in flags or value != one.value_in(defaults))
        }
        typed |= {"name": job.name, "trainingFile": source["dataset"]["id"]}
        if planned.millpond.graders:
            typed[JOB_FIELD] = job.id
        if evaluation := source.get("evaluation"):
            typed["validationFile"] = evaluation["dataset"]["id"]
        if job.retention_days is not None:
            typed["retentionDays"] = str(job.retention_days)
        return cls(typed)

    def changed(self, **typed: str) -> Self:
        return type(self)(self.typed | typed)

    def with_new_key(self) -> Self:
        """Gives the form a new idempotency key, so it makes one job however often it is sent."""
        return self.changed(once=f"{_KEY_PREFIX}{uuid.uuid4()}")

    def draft_to_price(self, call: Call) -> Draft:
        return parse(Draft, self._first_step_request(call))

    def draft_to_submit(self, call: Call, *, qualifies: bool) -> Draft:
        typed, days = self.typed, self.typed.get("retentionDays")
        second_step = {
            "idempotencyKey": typed.get("once"),
            "name": typed.get("name"),
            "gpu": typed.get("gpu"),
            "maximumSpendUsd": cap(typed),
            "retentionDays": days and number(days, "retentionDays", "The number of days"),
        }
        request: dict[str, Any] = self._first_step_request(call) | second_step
        if qualifies:  # with a key of its own, so that the same form can then submit the job
            request["idempotencyKey"] = typed.get("once") and f"{typed['once']}-qualification"
            request["recipe"] = as_qualification(None, QUALIFY_GROUPS)
            request["settings"] = {"method": "sft"} | request["settings"]
        return parse(Draft, request)

    def uploads(self, call: Call) -> dict[str, FileRow]:
        """Returns the form's uploads, except any that is deleted or is another team's."""
        with call.service.database.reading() as session:
            found = {
                field: owned.first(session, FileRow, call.team, FileRow.id == self.typed[field])
                for field in UPLOAD_FIELDS
                if field in self.typed
            }
        return {field: row for field, row in found.items() if row}

    def _first_step_request(self, call: Call) -> dict[str, Any]:
        for field, fix in _REQUIRED.items():
            if field not in self.typed:
                raise RequestError("invalid_request", fix, field)
        # A field that does not apply is hidden, but the browser still sends what it holds.
        kind = {
            "method": self.typed.get("method", "sft"),
            "parameterization": "full" if "full" in self.typed else "lora",
        }
        settings: dict[str, Any] = {
            one.key: _value(one, text)
            for one in FORM_SETTINGS
            if one.applies_to(kind) and (text := self.typed.get(one.key))
        }
        if file_id := self.typed.get(TEMPLATE_FIELD):
            settings[TEMPLATE_FIELD] = _stored_template(call, file_id)
        if SETTINGS["samples"].applies_to(kind):  # a reward model has no replies to grade
            if graders := graders_of(call, self.typed):
                settings["graders"] = graders
            elif not any(one.samples and name == kind["method"] for name, one in METHODS.items()):
                settings.setdefault("samples", UNGRADED_SAMPLES)
        named = {name: self.typed.get(name) for name in (*DATA_FIELDS, "model")}
        return named | {"settings": settings}


def _value(setting: Setting, text: str) -> Any:
    if setting.type is bool:  # a browser sends only the boxes that are ticked
        return True
    if setting.type is list:
        return [line.strip() for line in text.splitlines() if line.strip()]
    return text if setting.type is str else number(text, setting.key, setting.label)
