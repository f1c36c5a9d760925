"""Says where a pinned model comes from, for a plan and for its teacher alike."""

from millpond_platform.spec.job import JOB_ID
from millpond_platform.spec.recipe import BaseModelPin

_SHA256_DIGITS = 64


def is_on_hub(pin: BaseModelPin) -> bool:
    """Whether the model is the Hub's, whose revisions are shorter than a folder's SHA-256."""
    return len(pin.revision) != _SHA256_DIGITS


def job_of(pin: BaseModelPin) -> str | None:
    """Returns the fully tuned job whose model this is, if it is such a model."""
    return pin.id if JOB_ID.fullmatch(pin.id) and not is_on_hub(pin) else None
