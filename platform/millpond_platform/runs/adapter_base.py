"""Finds the base model of a published adapter that another run uses."""

from pathlib import Path

from millpond_platform.common.errors import RecipeError
from millpond_platform.results.file_list import MODEL_FOLDER
from millpond_platform.runs.folder import RunFolder
from millpond_platform.spec.plan import Plan
from millpond_platform.spec.recipe import BaseModelPin
from millpond_platform.system.settings import Settings


def base_of(role: str, location: str, plan: Plan) -> BaseModelPin:
    """Returns the base model as `find_pinned` takes it.

    The run's own plan comes before the published one, which names no folder of a service.
    """
    if (folder := RunFolder(location)).exists():
        return folder.base_model(folder.run().plan)
    if job := plan.base_job:
        fetched = Settings.read().cache("models") / job / MODEL_FOLDER
        plan = plan.with_base_named(str(fetched))
    name = plan.base_model.id
    if not (plan.is_on_hub or "://" in name or Path(name).is_dir()):
        raise RecipeError(
            f"The {role} in {location} is an adapter for {name}, which is neither on the Hub nor a "
            "folder on this machine. Put that model there."
        )
    return plan.base_model
