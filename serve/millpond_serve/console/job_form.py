"""The form for a new job. What was typed travels with each request, so no draft is stored."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlencode

from millpond_platform.admission import inputs
from millpond_platform.common.documents import parse
from millpond_platform.common.errors import NotFoundError, RequestError
from millpond_platform.scheduler.documents import JobDocuments
from millpond_platform.scheduler.outputs import what_is_published
from millpond_platform.spec.inheritance import inherited
from millpond_platform.spec.job import JOB_ID
from millpond_platform.spec.methods import METHODS
from millpond_platform.spec.recipe_input import as_qualification
from millpond_platform.spec.run_options import QUALIFY_GROUPS
from millpond_platform.spec.settings import SETTINGS
from millpond_platform.store.job_names import named_job
from millpond_platform.store.tables import Json
from millpond_platform.wire.native import Draft
from millpond_serve.console.field_values import UNSTRIPPED, kind_of, value_of
from millpond_serve.console.form_files import data_of, template_of
from millpond_serve.console.forms import MAX_QUERY_LENGTH, cap, number
from millpond_serve.console.grader_form import graders_of, with_job_id
from millpond_serve.console.job_fields import (
    FORM_SETTINGS,
    GRADER_FIELDS,
    KEPT_FIELDS,
    MODEL_FIELD,
    PARENT_FIELD,
    RECIPE_FIELD,
    SIDE_FIELDS,
    TEMPLATE_FIELD,
    UNGRADED_SAMPLES,
)
from millpond_serve.console.recipe_form import recipe_of
from millpond_serve.web.routing import Call

_FIRST_STEP = (
    *(*KEPT_FIELDS, *GRADER_FIELDS, "model", PARENT_FIELD, RECIPE_FIELD),
    *(one.key for one in FORM_SETTINGS),
)
_COUNTS = {"retentionDays": "The number of days", "maximumWallSeconds": "The time limit"}
_SECOND_STEP = ("name", "gpu", "maximumSpendUsd", *_COUNTS)
_UNSTRIPPED = (*UNSTRIPPED, RECIPE_FIELD)  # YAML's first line may be indented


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

    def changed(self, **typed: str) -> Self:
        return type(self)(self.typed | typed)

    def with_new_key(self) -> Self:
        """Gives the form a new idempotency key, so it makes one job however often it is sent."""
        return self.changed(once=f"form-{uuid.uuid4()}")

    def with_job_ids(self, call: Call) -> Self:
        """Replaces jobs' names with their ids, since the new job may come to share a name."""
        found = {}
        with call.service.database.reading() as session:
            if (name := self.typed.get(PARENT_FIELD)) and not name.startswith("file-"):
                found[PARENT_FIELD] = named_job(session, call.team, name, PARENT_FIELD).id
            if MODEL_FIELD in self.typed and SETTINGS["samples"].applies_to(kind_of(self.typed)):
                found[MODEL_FIELD] = with_job_id(session, call.team, self.typed[MODEL_FIELD])
            if (name := self.typed.get("teacher")) and self.typed.get("method") == "opd":
                with suppress(NotFoundError):  # then it names a model
                    found["teacher"] = named_job(session, call.team, name, "teacher").id
        return self.changed(**found)

    def draft_to_price(self, call: Call) -> Draft:
        return parse(Draft, self._first_step_request(call))

    def draft_to_submit(self, call: Call, *, qualifies: bool) -> Draft:
        typed = self.typed
        second_step = {
            "idempotencyKey": typed.get("once"),
            "name": typed.get("name"),
            "gpu": typed.get("gpu"),
            "maximumSpendUsd": cap(typed),
            **{key: number(typed[key], key, name) for key, name in _COUNTS.items() if key in typed},
        }
        request: dict[str, Any] = self._first_step_request(call) | second_step
        if qualifies:  # with a key of its own, so that the same form can then submit the job
            request["idempotencyKey"] = typed.get("once") and f"{typed['once']}-qualification"
            request["recipe"] = as_qualification(request["recipe"], QUALIFY_GROUPS)
            request["settings"] = {"method": "sft"} | request["settings"]
        return parse(Draft, request)

    def _first_step_request(self, call: Call) -> dict[str, Any]:
        typed = self.typed
        if "trainingFile" not in typed:
            raise RequestError("invalid_request", "Choose a file to train on.", "trainingFile")
        recipe, parent = recipe_of(call, typed, lambda _: None), self._parent(call)
        if not (model := typed.get("model") or parent.get("baseModel")):
            raise RequestError("invalid_request", "Name a model.", "model")
        return {
            **{field: data_of(call, typed, field) for field in SIDE_FIELDS},
            "model": model,
            "recipe": recipe or None,
            "resumeFrom": typed.get(PARENT_FIELD),
            "settings": self._settings(call, recipe, parent),
        }

    def _settings(self, call: Call, recipe: Json, parent: Json) -> dict[str, Any]:
        # A field that does not apply is hidden, but the browser still sends what it holds.
        kind = kind_of(self.typed)
        given = {
            one.name: value_of(one, text)
            for one in FORM_SETTINGS
            if one.applies_to(kind) and (text := self.typed.get(one.key))
        }
        given = inherited(parent, given) | given
        settings = {SETTINGS[name].key: value for name, value in given.items()}
        if TEMPLATE_FIELD in self.typed:
            settings[TEMPLATE_FIELD] = template_of(call, self.typed)
        if SETTINGS["samples"].applies_to(kind):  # a reward model has no replies to grade
            own = own if isinstance(own := recipe.get("millpond"), dict) else {}
            samples = any(one.samples and name == kind["method"] for name, one in METHODS.items())
            if graders := graders_of(call, self.typed):
                settings["graders"] = graders
            elif not (samples or own.get("graders") or "samples" in own):
                settings.setdefault("samples", UNGRADED_SAMPLES)
        return settings

    def _parent(self, call: Call) -> Json:
        """Returns the base model and the LoRA settings of the job to continue from, if any."""
        if not JOB_ID.fullmatch(name := self.typed.get(PARENT_FIELD, "")):
            return {}
        with call.service.database.reading() as session:
            inputs.find_parent(session, call.team, name, will_export=False)
            planned = JobDocuments.read(session, name).planned
        return {"baseModel": planned.recipe.base_model.id} | what_is_published(planned.plan)
