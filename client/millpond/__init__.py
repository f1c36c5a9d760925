"""Millpond: self-hosted fine-tuning on Ray. `Client` talks to a running service."""

from millpond.client import Client, Job
from millpond.options import Options
from millpond.sources.arguments import Source
from millpond.sweeps import Sweep
from millpond_platform.common.errors import (
    ConflictError,
    InputError,
    MillpondError,
    NotFoundError,
    ServiceError,
)

__version__ = "0.1.0"

__all__ = [
    "Client",
    "ConflictError",
    "InputError",
    "Job",
    "MillpondError",
    "NotFoundError",
    "Options",
    "ServiceError",
    "Source",
    "Sweep",
]
