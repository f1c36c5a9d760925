"""Reads what a job or a folder says of its run, for comparing it or sending it to a tracker."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from millpond_platform.errors import FolderError, NotFoundError
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.lineage import PLAN_FILE
from millpond_platform.runs.model_card import RECORD_FILE, Record
from millpond_platform.runs.plan import Plan
from millpond_platform.runs.request import settings_in
from millpond_platform.scoring.comparison import Entrant

if TYPE_CHECKING:
    from millpond.client import Client


def of_job(client: "Client", job_id: str) -> Entrant:
    detail, result = client.describe(job_id), None
    with suppress(NotFoundError):  # it has not ended, never ran, or has been deleted
        result = client.result(job_id)
    job, settings = detail.job, settings_in(detail.submission["job"]["recipe"])
    return Entrant(job.id, job.state, result, settings, job.accrued_spend_usd)


def of_folder(location: str) -> Entrant:
    """A run's folder, or a downloaded one."""
    folder = RunFolder(location)
    if not (result := folder.result()) and not folder.exists():
        raise FolderError(
            f"{location} holds no result.json. Give a job's id, or the --out of `millpond train` "
            "or `millpond download`."
        )
    return Entrant(location, result.status if result else "unfinished", result, _settings(folder))


def _settings(folder: RunFolder) -> dict[str, Any]:
    if folder.exists():
        run = folder.run()
        plan, pattern = run.plan, run.settings.answer_regex
    else:
        adapter = folder.storage.under("adapter")
        try:
            plan = Plan.model_validate_json(adapter.read(PLAN_FILE))
            pattern = Record.model_validate_json(adapter.read(RECORD_FILE)).answer_regex
        except (OSError, ValidationError):
            return {}
    own = {"quantize": plan.quantize, "answerRegex": pattern}
    return settings_in(plan.model_dump(mode="json") | {"millpond": own})
