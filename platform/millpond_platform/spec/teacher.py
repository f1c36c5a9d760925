"""The other model that `opd` learns from, as it is pinned in a plan."""

from typing import Annotated, Self

from millpond_platform.common.documents import UNLESS_USED, Document
from millpond_platform.packing.fast_paths import FastPath
from millpond_platform.spec.base_models import is_on_hub, job_of
from millpond_platform.spec.recipe import BaseModelPin
from millpond_platform.spec.targets import WHOLE, Quantised

TEACHER_FIELD = "recipe.millpond.teacher"
CANNOT_TEACH = "is a reward model, which scores replies and cannot write them. Name another."


class TeacherAdapter(Document):
    location: str  # a folder, or on a service a job
    sha256: str
    rank: int
    expert_rank: int
    target_modules: tuple[str, ...]
    quantised: Quantised


class Teacher(Document):
    name: str  # which on a service is never a path
    base_model: BaseModelPin  # the teacher itself, or what its adapter lies on
    adapter: Annotated[TeacherAdapter | None, UNLESS_USED] = None
    fast_paths: tuple[FastPath, ...]  # that it allows
    # What its adapter calls the base, where the name above is a folder on the server.
    base_name: Annotated[str | None, UNLESS_USED] = None

    @property
    def quantised(self) -> Quantised:
        return self.adapter.quantised if self.adapter else WHOLE

    @property
    def is_on_hub(self) -> bool:
        return is_on_hub(self.base_model)

    @property
    def base_job(self) -> str | None:
        """Returns the fully tuned job whose model is the teacher, or the base of its adapter."""
        return job_of(self.base_model)

    def with_base_named(self, name: str) -> Self:
        pin = self.base_model.model_copy(update={"id": name})
        return self.model_copy(update={"base_model": pin})

    def for_publication(self) -> Self:
        """Leaves out the folder of its base model, which may be one that an operator registered."""
        return self.with_base_named(self.base_name or self.name)


def name_and_revision(given: str) -> tuple[str, str | None]:
    """Splits `NAME@REVISION`, which names a model on the Hub. A path stays whole."""
    name, _, revision = given.partition("@")
    return (given, None) if given.startswith("/") else (name, revision or None)
