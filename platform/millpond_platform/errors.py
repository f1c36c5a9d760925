"""Every failure that Millpond can explain. A message names the cause and the fix."""

import shlex


class MillpondError(Exception):
    code = "error"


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


class CapacityError(InputError):
    code = "insufficient_capacity"


class RunError(MillpondError):
    """A run started and did not finish."""

    code = "run_failed"


class NonFiniteError(RunError):
    code = "non_finite_loss"


class MemoryLimitError(RunError):
    code = "memory_limit_exceeded"


class OutOfMemoryError(RunError):
    code = "out_of_memory"

    @classmethod
    def of(cls, token_budget: int) -> "OutOfMemoryError":
        return cls(
            f"A worker ran out of memory with a budget of {token_budget:,} tokens. Free some, or "
            "start again with a lower --max-length, or with millpond.tokenBudget or "
            "millpond.activationCheckpointing in the recipe."
        )


class StorageError(RunError):
    code = "storage_failed"

    @classmethod
    def of(cls, error: OSError, folder: object) -> "StorageError":
        return cls(
            f"A file could not be read or written ({error}). Put that right. {_go_on(folder)}"
        )


class WallTimeError(RunError):
    code = "wall_time_exceeded"

    @classmethod
    def of(cls, milliseconds: int, folder: object) -> "WallTimeError":
        limit = f"resourceLimits.wallTimeMs of {milliseconds:,}"
        return cls(f"The run reached its time limit, a {limit}. {_go_on(folder)}")


class WorkersUnavailableError(RunError):
    code = "workers_unavailable"


class RunInterruptedError(RunError):
    code = "interrupted"

    @classmethod
    def of(cls, folder: object) -> "RunInterruptedError":
        return cls(f"The run was interrupted. {_go_on(folder)}")


class WorkerLostError(RunError):
    code = "worker_failed"

    @classmethod
    def of(cls, cause: str, log: str, folder: object) -> "WorkerLostError":
        return cls(
            f"Training failed: {cause.rstrip('.')}. The details are in {log}. {_go_on(folder)}"
        )


def _go_on(folder: object) -> str:
    return f"`millpond resume {shlex.quote(str(folder))}` goes on from the last checkpoint."
