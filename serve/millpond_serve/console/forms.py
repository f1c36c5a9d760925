"""Reads a posted form, and refuses one that the console did not give to this browser."""

import hmac
import math
from collections.abc import AsyncIterator, Mapping
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException

from millpond_platform.common.errors import RequestError

FORM_LIMITS = {"max_files": 8, "max_fields": 256}
MAX_QUERY_LENGTH = 3_000  # proxies refuse much longer headers


class ForgedFormError(RequestError):
    def __init__(self) -> None:
        super().__init__(
            "forged_form",
            "The form came from another site, or from a session that has ended, so nothing was "
            "done. Open its page again, with cookies allowed, and send it from there.",
        )


async def verified_form(request: Request) -> AsyncIterator[FormData]:
    """Yields the form once its token is checked. Every route depends on it, so none can forget."""
    if request.method == "GET":
        yield FormData()
        return
    try:
        form = await request.form(**FORM_LIMITS)
    except HTTPException as error:
        raise RequestError("invalid_form", f"The form cannot be read: {error.detail}") from None
    try:
        session, token = request.scope.get("console_session"), texts(form).get("csrf", "")
        if not (session and token.isascii() and hmac.compare_digest(token, session.csrf_token)):
            raise ForgedFormError
        yield form
    finally:
        await form.close()


Posted = Annotated[FormData, Depends(verified_form)]


def texts(form: FormData) -> dict[str, str]:
    return {name: value for name, value in form.items() if isinstance(value, str)}


def number(typed: str, field: str, label: str) -> float:
    """Reads a finite number. Its bounds are checked by whatever takes it."""
    try:
        value = float(typed)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        message = f"{label} is {typed!r:.80}. Give a number, such as 2 or 0.5."
        raise RequestError("invalid_request", message, field)
    return int(value) if value.is_integer() else value


def cap(typed: Mapping[str, str]) -> float:
    field = "maximumSpendUsd"
    amount = number(typed.get(field, "").strip().removeprefix("$"), field, "The cap")
    if amount <= 0:
        raise RequestError("invalid_request", f"The cap is {amount}. Give one above 0.", field)
    return amount
