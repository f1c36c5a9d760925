"""The part of `Client` that queues evaluations and reads their scores."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any, Unpack

from millpond.connection import reworded
from millpond.drafting import DraftingClient
from millpond.job_client import JobRef
from millpond.keywords import read_options
from millpond.options import Data, Options
from millpond.subjects import subjects_of, take_request
from millpond.sweeps import Sweep, sweep_named
from millpond.uploads import upload_data
from millpond_platform.common.errors import (
    ConflictError,
    InputError,
    NotFoundError,
    naming_subject,
)
from millpond_platform.results.result import Failure
from millpond_platform.results.scoreboard import Entry, Scoreboard, scoreboard
from millpond_platform.wire.sweeps import SweepDetail, SweepQuote

_EVALUATIONS, _QUOTES = "/v1/millpond/evaluations", "/v1/millpond/evaluation-quotes"
_Subject = JobRef | PathLike[str]
_Json = dict[str, Any]


class EvaluationClient(DraftingClient):
    def evaluate(
        self,
        subjects: _Subject | Sequence[_Subject],
        data: Data,
        *,
        max_usd: float,
        on_quote: Callable[[SweepQuote], None] | None = None,
        on_queued: Callable[[Sweep], None] | None = None,
        **options: Unpack[Options],
    ) -> Scoreboard:
        """Scores jobs, adapters' folders or base models on all of the data, and waits for that.

        Each subject is a job of its own, and they share `max_usd`. If one is refused, none runs.
        """
        given = [subjects] if isinstance(subjects, JobRef | PathLike) else subjects
        with reworded(self._reword):
            request = self._request(given, data, read_options(options))
        request["maximumSpendUsd"] = max_usd
        quote = self._quote_sweep(request, _QUOTES)
        if on_quote:
            on_quote(quote)
        queued = Sweep(self._connection.post_idempotent(SweepDetail, _EVALUATIONS, json=request))
        if on_queued:
            on_queued(queued)
        return self.scores([*map(self.wait, queued)])

    def scores(self, job_ids: Sequence[JobRef] | JobRef) -> Scoreboard:
        """Returns the scores of evaluations that have ended, each paired with the first.

        The id of their sweep stands for all the subjects of one evaluation.
        """
        given = [job_ids] if isinstance(job_ids, JobRef) else job_ids
        jobs = (job for one in given for job in sweep_named(self, one) or [one])
        return scoreboard([*map(self._entry, jobs)])

    def _entry(self, job_id: JobRef) -> Entry:
        detail, scoring = self.describe(job_id), None
        job = detail.job
        if not detail.is_evaluation:
            raise InputError(f"{job.id} is no evaluation. Score its weights with `millpond eval`.")
        if not job.state.is_terminal:
            raise ConflictError("job_not_finished", f"{job.id} is still {job.state}. Wait for it.")
        code, _, message = (job.terminal_reason or "").partition(": ")
        with suppress(*[NotFoundError] * bool(code)):  # one that failed may never have run
            scoring = self.result(job.id).scoring
        name = detail.recipe["millpond"]["evaluate"].get("subject") or detail.name
        return Entry(name, scoring, Failure(code=code, message=message) if code else None, job.id)

    def _request(self, subjects: Sequence[_Subject], data: Data, settings: _Json) -> _Json:
        """Uploads the data and any adapters, and returns the request without its cap."""
        if any(settings.get(key) is not None for key in ("resume_from", "held_out", "kept_out")):
            raise InputError("An evaluation takes only its subjects and its data. Name them there.")
        if settings.get("export_approved") is False:
            raise InputError(
                "An evaluation's scores could not be read without approval for export."
            )
        request, shared = take_request(settings), settings.pop("recipe", None)
        key, jobs = settings.pop("idempotency_key", None) or str(uuid.uuid4()), []
        found = zip(subjects, map(self._job_or_location, subjects), strict=True)
        located = [(one if isinstance(one, str) else at, at) for one, at in found]
        read = subjects_of(
            located, settings.pop("model", None), lambda job: self.describe(job).recipe
        )
        files = upload_data(self.upload, self._on_note, data, is_scored=True).train
        for subject in read:
            own: Any = settings | {
                "recipe": subject.recipe(shared, request),
                "resume_from": subject.parent,
            }
            with naming_subject(subject.name):
                draft = self._short_request(files, 0, self._settings(own))
            name = f"{subject.name[-90:]} on {draft['name']!s:.100}"
            jobs.append(draft | {"name": name, "idempotencyKey": None})
        return {"name": draft["name"], "idempotencyKey": key, "jobs": jobs}
