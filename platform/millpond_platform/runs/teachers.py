"""Finds the files of a plan's teacher, and refuses any that have changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from millpond_platform.common.errors import InputError, ModelError
from millpond_platform.common.messages import Message, Slot
from millpond_platform.models.files import ModelFiles, find_model, verify_revision
from millpond_platform.results.file_list import MODEL_FOLDER
from millpond_platform.runs.folder import RunFolder
from millpond_platform.runs.published import PublishedAdapter, read_published
from millpond_platform.spec.job import JOB_ID
from millpond_platform.spec.teacher import TEACHER_FIELD, Teacher

_RENAMED: dict[str | Slot, Slot] = {Slot("setting", "model"): Slot("setting", "teacher")}


class TeacherFiles(NamedTuple):
    teacher: Teacher
    base: ModelFiles
    adapter: PublishedAdapter | None

    @classmethod
    def of(cls, teacher: Teacher, run: RunFolder) -> "TeacherFiles":
        """Finds them, without the base's weights. A job's lie beside the run's own folder."""
        name, adapter = teacher.base_model.id, None
        if job := teacher.base_job:
            name = run.storage.beside(job).under(MODEL_FOLDER).location
        with about_the_teacher():
            if pin := teacher.adapter:
                if JOB_ID.fullmatch(location := pin.location):
                    location = run.storage.beside(location).location
                found = read_published(location)
                if not isinstance(found, PublishedAdapter) or found.sha256 != pin.sha256:
                    raise ModelError(
                        f"{teacher.name} has changed: it is pinned to {pin.sha256}, but its "
                        f"weights hash to {found.sha256}. Put them back, or start a new run."
                    )
                adapter = found
            return cls(teacher, find_model(name, teacher.base_model.revision), adapter)

    def fetched(self) -> "TeacherFiles":
        """Fetches the base's weights, and verifies them."""
        pin = self.teacher.base_model
        with about_the_teacher():
            self.base.fetch_weights()
            verify_revision(pin.id, "revision", pin.revision, self.base.revision())
        return self


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """Words a refusal that was written for any model as one of the teacher."""
    try:
        yield
    except InputError as error:
        parts = (_RENAMED.get(part, part) for part in Message(error.message).parts)
        error.message = Message("The teacher cannot be used. ", *parts)
        error.field = TEACHER_FIELD
        raise
