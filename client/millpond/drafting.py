"""The part of `Client` that turns keywords into a short request, and prices and queues it."""

import logging
import uuid
from collections.abc import Callable
from os import PathLike
from typing import Any

from pydantic.alias_generators import to_camel

from millpond import parents
from millpond.connection import reworded
from millpond.graders import with_graders_read
from millpond.job_client import JOBS, JobClient, JobRef
from millpond.job_names import job_or_location, teacher_named
from millpond.keywords import expanded, in_python_words, read_options
from millpond.options import Data, Options
from millpond.sweeps import SweepClient
from millpond.transfers import upload_file
from millpond.uploads import upload_data
from millpond_platform.common.display import printable
from millpond_platform.results.adapter import nothing_published
from millpond_platform.spec.inheritance import inherited
from millpond_platform.wire.native import Quote, SubmittedJob
from millpond_platform.wire.openai.files import File
from millpond_platform.wire.openpond.estimate import Estimate
from millpond_platform.wire.openpond.job import Job
from millpond_platform.wire.sweeps import SweepQuote

_Draft = dict[str, Any]  # the JSON of a short request


class DraftingClient(SweepClient):
    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        team: str | None = None,
        *,
        on_note: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(url, api_key, team)
        self._on_note: Callable[[str], None] = lambda note: (on_note or _log_note)(
            self._reword(note)
        )

    def upload(self, path: str | PathLike[str]) -> File:
        """Uploads a file, unless the team has already uploaded the same one under this name."""
        return upload_file(self._connection, expanded(path))

    def _reword(self, message: str) -> str:
        return in_python_words(message)

    def _quote(self, draft: _Draft, on_estimate: Callable[[Estimate], None] | None) -> Quote:
        quote = self._connection.post(Quote, "/v1/millpond/quotes", json=draft)
        for note in dict.fromkeys(quote.notes):
            self._on_note(note)
        if on_estimate:
            on_estimate(quote.estimate)
        return quote

    def _quote_sweep(self, draft: _Draft, route: str = "/v1/millpond/sweep-quotes") -> SweepQuote:
        quote = self._connection.post(SweepQuote, route, json=draft)
        for note in quote.notes:
            self._on_note(note)
        return quote

    def _queue(self, draft: _Draft) -> Job:
        return self._connection.post_idempotent(SubmittedJob, JOBS, json=draft).job

    def _draft(self, data: Data, max_usd: float, options: Options) -> _Draft:
        """Uploads the data and any parent, and returns the short request for them."""
        with reworded(self._reword):
            return self._short_request(data, max_usd, self._settings(options))

    def _settings(self, options: Options) -> dict[str, Any]:
        """Checks the keywords, reads the files that they name, and looks up their jobs."""
        settings = with_graders_read(read_options(options), self._job_or_location)
        if settings.get("reuse"):
            settings["reuse"] = self.resolve(settings["reuse"])
        if settings.get("resume_from") is not None:
            settings["resume_from"] = self._job_or_location(settings["resume_from"])
        if (teacher := settings.get("teacher")) is not None:
            find = self._job_or_location
            is_text = isinstance(teacher, str)
            settings["teacher"] = teacher_named(teacher, find) if is_text else find(teacher)
        return settings

    def _short_request(self, data: Data, max_usd: float, settings: dict[str, Any]) -> _Draft:
        objective = settings.pop("objective", None) or None
        others = (settings.pop(split, None) for split in ("held_out", "kept_out"))
        uploaded = upload_data(self.upload, self._on_note, data, *others)
        draft = {
            "name": settings.pop("name", None) or uploaded.job_name,
            "idempotencyKey": settings.pop("idempotency_key", None) or str(uuid.uuid4()),
            "maximumSpendUsd": max_usd,
            "maximumWallSeconds": settings.pop("max_seconds", None),
            "gpuSelection": objective and {"mode": "automatic", "objective": objective},
            **uploaded.fields(),
        }
        if (parent := settings.pop("resume_from", None)) is not None:
            known = parent_settings(self, parent)
            if not (recipe := settings.get("recipe")):
                settings = inherited(known, settings) | settings
            if not (recipe or {}).get("baseModel"):
                settings["model"] = settings.get("model") or known.get("baseModel")
            if not parents.is_job(parent):
                with parents.archived(parent) as archive:
                    parent = self.upload(archive).id
            draft["resumeFrom"] = parent
        draft["exportApproved"] = settings.pop("export_approved", True)
        for key in ("model", "recipe", "retention_days", "gpu", "reuse"):
            draft[to_camel(key)] = settings.pop(key, None)
        draft["settings"] = {to_camel(key): value for key, value in settings.items()}
        return draft

    def _job_or_location(self, given: JobRef | PathLike[str]) -> str:
        if isinstance(given, PathLike):
            return str(expanded(given).absolute())
        if isinstance(given, str):
            return job_or_location(given, self.resolve)
        return self.resolve(given)


def parent_settings(client: JobClient, name: str) -> dict[str, Any]:
    """Returns the base model and the LoRA settings of a parent that the service can use."""
    if parents.is_job(name):
        for output in client.outputs(name).outputs:
            if output.kind == "adapter":
                return output.metadata
        raise nothing_published(name, client.job(name).state)
    parents.require_uploadable(name, settings := parents.settings_at(name))
    return settings


def _log_note(note: str) -> None:
    """Logs a note with control characters escaped, since it may quote a column's name."""
    logging.getLogger("millpond").warning("%s", printable(note))
