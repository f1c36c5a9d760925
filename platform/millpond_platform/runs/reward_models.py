"""Finds the published reward model that a grader names, and refuses one that has changed."""

from typing import NamedTuple

from millpond_platform.common.errors import FolderError, RecipeError
from millpond_platform.common.messages import say
from millpond_platform.runs.adapter_base import base_of
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.published import PublishedAdapter, PublishedModel, read_published
from millpond_platform.spec.graders import RewardModelGrader
from millpond_platform.spec.job import JOB_ID
from millpond_platform.spec.recipe import BaseModelPin


class RewardModel(NamedTuple):
    location: str
    published: PublishedAdapter | PublishedModel

    @property
    def base(self) -> BaseModelPin:
        return base_of("reward model", self.location, self.published.plan)


def location_of(spec: RewardModelGrader, run: RunFolder) -> str:
    """Returns the folder of a run's reward model. A job's lies beside the run's own."""
    is_job = JOB_ID.fullmatch(spec.location)
    return run.storage.beside(spec.location).location if is_job else spec.location


def read_reward_model(spec: RewardModelGrader, location: str) -> RewardModel:
    try:
        published = read_published(location)
    except FolderError as error:
        raise RecipeError(f"The reward model {spec.name!r} cannot be read. {error}") from None
    if not published.plan.heads:
        message = "{location} is not a reward model. Name a run of {--method} reward_model."
        raise RecipeError(say(message, location=spec.location))
    if spec.sha256 not in (None, published.sha256):
        raise RecipeError(
            f"The reward model {spec.location} has changed: it is pinned to {spec.sha256}, but its "
            f"weights hash to {published.sha256}. Put the pinned ones back, or start a new run."
        )
    return RewardModel(location, published)
