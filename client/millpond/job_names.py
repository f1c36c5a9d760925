"""Decides whether a word is a folder or a job, where a command takes either."""

import os
from collections.abc import Callable
from contextlib import closing

from millpond.job_client import JobClient
from millpond_platform.common.errors import NotFoundError, ServiceError
from millpond_platform.spec.job import JOB_ID

_PATH_STARTS = ("/", "./", "../", "~")


def job_or_location(name: str, resolve: Callable[[str], str] | None = None) -> str:
    """Returns the id of the job that `name` stands for, or else `name` itself.

    A folder wins over a job. A file does not, since a job is named after its data by default.
    Without `resolve`, the service is asked only if MILLPOND_API_KEY is set.
    """
    if needs_no_lookup(name) or not (resolve or os.environ.get("MILLPOND_API_KEY")):
        return name
    try:
        return (resolve or _resolve)(name)
    except NotFoundError:
        return name  # its reader says what is missing, or finds it on the Hub
    except ServiceError as error:
        raise ServiceError(f"{name!r:.200} is no folder, so it may be a job. {error}") from None


def needs_no_lookup(name: str) -> bool:
    """Whether this is a whole id, a folder, a bucket, or written as only a path would be."""
    is_path = name.startswith(_PATH_STARTS) or "://" in name
    # Not pathlib, which raises on a name that is too long for a file.
    return is_path or bool(JOB_ID.fullmatch(name)) or os.path.isdir(name)  # noqa: PTH112


def weighted_job(text: str, locate: Callable[[str], str] = job_or_location) -> str:
    """Looks up the job in `JOB_OR_DIR=WEIGHT`. A name may hold `=` too, as a sweep's do."""
    name, _, weight = text.rpartition("=")
    if name and needs_no_lookup(name.strip()):
        return text
    if (found := locate(text)) != text or not name:
        return found
    return f"{locate(name.strip())}={weight}"


def teacher_named(name: str, locate: Callable[[str], str] = job_or_location) -> str:
    """Looks up a teacher. A run's folder is made absolute, or it would pass for a Hub name."""
    is_a_model = "/" not in name and os.path.exists(f"{name}/config.json")  # noqa: PTH110
    if os.path.isdir(name) and not is_a_model:  # noqa: PTH112 (a service may have registered that)
        return os.path.realpath(name)
    return locate(name)


def _resolve(name: str) -> str:
    with closing(JobClient(None, None, None)) as client:
        return client.resolve(name)
