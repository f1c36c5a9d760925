"""Every failure that Millpond can explain. A message names the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from millpond_platform.common.messages import Message, Names, say


class MillpondError(Exception):
    """A failure with a code, a message and, where one value is at fault, that value's path."""

    code = "error"
    field: str | None = None

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = Message(message)

    def __str__(self) -> str:
        return str(self.message)

    def at(self, field: str) -> Self:
        self.field = field
        return self

    def with_names(self, names: Names) -> Self:
        """Fills the message's slots with a reader's own names."""
        self.message = self.message.render(names)
        return self


@contextmanager
def blaming(field: str, kind: type[MillpondError]) -> Iterator[None]:
    """Gives `field` to each error of this kind that is raised within and has none."""
    try:
        yield
    except kind as error:
        error.field = error.field or field
        raise


class InputError(MillpondError):
    """The request was refused, and asking again unchanged cannot help."""

    code = "invalid_input"


class RecipeError(InputError):
    code = "invalid_recipe"


class DataError(InputError):
    code = "invalid_data"


class ModelError(InputError):
    code = "invalid_model"


class FolderError(InputError):
    code = "invalid_run_folder"

    @property
    def outage(self) -> OSError | None:
        """Returns the storage's own error, if that is the cause and may pass."""
        cause = self.__context__
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
            return cause
        return None


class ParentError(InputError):
    code = "invalid_parent"


class ClusterError(InputError):
    code = "invalid_cluster"


class CapacityError(InputError):
    code = "insufficient_capacity"


class RequestError(InputError):
    """A refusal by the service, under a code of its own."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code, self.field = code, field
        self.args = (code, message, field)  # which unpickling calls the class with


class NotFoundError(RequestError):
    """Something does not exist, or is another team's. The two look alike."""

    @classmethod
    def of(cls, kind: str, name: str, field: str | None = None) -> "NotFoundError":
        message = f"Your team has no {kind} {name!r:.200}. Check the id, and the key's team."
        return cls(f"{kind}_not_found", message, field)


class ConflictError(RequestError):
    """The request is valid, but conflicts with the current state."""


class ServiceError(MillpondError):
    """The service could not start, or could not do its part."""

    code = "service_unavailable"


class HubUnavailableError(ServiceError):
    """The Hugging Face Hub is down or is limiting requests. The same request may work later."""

    code = "hub_unavailable"


class RunError(MillpondError):
    """A run started and did not finish."""

    code = "run_failed"


class TrainingError(RunError):
    """The training code raised an error that another attempt would raise again."""

    code = "training_failed"


class NonFiniteError(RunError):
    code = "non_finite_loss"


class NoSignalError(RunError):
    """No group's rewards have differed, so there is nothing to learn from."""

    code = "no_signal"


class MemoryLimitError(RunError):
    code = "memory_limit_exceeded"


class OutOfMemoryError(RunError):
    code = "out_of_memory"

    @classmethod
    def of(cls, token_budget: int) -> Self:
        message = (
            "A worker ran out of memory with a budget of {budget:,} tokens. The next attempt takes "
            "half; if that is not enough, lower {--max-length}, or use a larger GPU."
        )
        return cls(say(message, budget=token_budget))


class TooLargeError(RunError):
    """A run is out of memory, and no setting that uses less is left to try."""

    code = "too_large"


class ResumableError(RunError):
    """The run stopped for a reason that may pass, so it can go on from its last checkpoint."""


class StorageError(ResumableError):
    code = "storage_failed"

    @classmethod
    def of(cls, error: OSError) -> Self:
        return cls(f"A file could not be read or written ({error}). Check the storage.")


class GraderError(ResumableError):
    """A grader cannot start, or has stopped giving rewards."""

    code = "grader_failed"


class WallTimeError(ResumableError):
    code = "wall_time_exceeded"

    @classmethod
    def of(cls, milliseconds: int) -> Self:
        limit = f"resourceLimits.wallTimeMs of {milliseconds:,}"
        return cls(f"The run reached its time limit ({limit}).")


class CapError(ResumableError):
    """A cap in dollars or seconds was reached. The code says which."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.args = code, (code, message)


class WorkersUnavailableError(RunError):
    code = "workers_unavailable"


class RunInterruptedError(ResumableError):
    code = "interrupted"

    def __init__(self, message: str = "The run was interrupted.") -> None:
        super().__init__(message)


class HungError(ResumableError):
    code = "worker_hung"


class WorkerLostError(ResumableError):
    code = "worker_failed"


class BadRowError(Exception):
    """A row cannot be trained as it was meant. The rest of the file may be fine."""

    def __init__(self, field: str | None, fault: str, fix_in_a_file: str = "") -> None:
        """A chat request is checked as a row is, so advice that only suits a file is kept apart."""
        super().__init__(field, fault, fix_in_a_file)
        self.field, self.fault, self.fix_in_a_file = field, fault, fix_in_a_file

    def __str__(self) -> str:
        return f"{self.field or 'The row'} {self.reason}"

    @property
    def reason(self) -> str:
        return self.fault + " " + self.fix_in_a_file if self.fix_in_a_file else self.fault


@contextmanager
def naming_subject(subject: str) -> Iterator[None]:
    """Says which of an evaluation's subjects an error is about."""
    try:
        yield
    except MillpondError as error:
        error.message = Message(f"Cannot score {subject}. ", error.message)
        raise
