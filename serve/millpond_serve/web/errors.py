"""Turns any error into a reply in the route's own protocol, with a code, message and field."""

import json
import logging
import secrets
from typing import Any

from sqlalchemy.exc import OperationalError, TimeoutError
from starlette.responses import Response

from millpond_platform.common.errors import (
    ConflictError,
    FolderError,
    InputError,
    MillpondError,
    NotFoundError,
    RequestError,
    ServiceError,
)
from millpond_platform.store.journal import shortened
from millpond_platform.wire.openai.common import OpenAiError, OpenAiFault
from millpond_platform.wire.openpond.job import ApiError

_STATUSES = {
    "invalid_json": 400,
    "nesting_too_deep": 400,
    "invalid_form": 400,
    "unauthenticated": 401,
    "insufficient_funds": 402,
    "team_mismatch": 403,
    "operator_only": 403,
    "storage_quota_exceeded": 403,
    "placement_owner_mismatch": 403,
    "not_job_owner": 403,
    "export_not_approved": 403,
    "route_not_found": 404,
    "method_not_allowed": 405,
    "unsupported_version": 406,
    "request_timeout": 408,
    "payload_too_large": 413,
    "unsupported_media_type": 415,
    "too_many_requests": 429,
    "internal_error": 500,
    "chat_timeout": 504,
}
RETRY_SECONDS = {408: 1, 429: 1, 503: 5}  # by the status of a request that may be sent again
_LIKE_OPENAI = ("/v1/files", "/v1/uploads", "/v1/fine_tuning", "/v1/chat", "/v1/models")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_log = logging.getLogger("ray.serve")


def json_response(document: Any, status: int = 200) -> Response:
    return Response(
        json.dumps(document, separators=(",", ":")), status, media_type="application/json"
    )


def error_response(path: str, raised: BaseException) -> Response:
    request_id = secrets.token_hex(8)
    if isinstance(raised, FolderError):
        raised = raised.outage or raised
    error = raised if isinstance(raised, MillpondError) else _unexpected(raised, request_id)
    status, message = _status(error), shortened(str(error))
    body: OpenAiError | ApiError
    if path.startswith(_LIKE_OPENAI):
        # Scripts catch the package's BadRequestError. Callers of /v1/files already count on 422.
        status = 400 if status == 422 and not path.startswith("/v1/files") else status
        kind = _OPENAI_TYPES.get(
            status, "server_error" if status >= 500 else "invalid_request_error"
        )
        fault = OpenAiFault(message=message, type=kind, param=error.field, code=error.code)
        body = OpenAiError(error=fault)
    else:
        family = "modelProject" if path.startswith("/v1/model-projects") else "training"
        body = ApiError(
            schema_version=f"openpond.{family}ApiError.v2",
            code=error.code,
            message=message,
            retryable=status in RETRY_SECONDS,
            request_id=request_id,
            details={"field": error.field} if error.field else {},
        )
    response = json_response(body.model_dump(), status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status in (409, 504) and isinstance(body, OpenAiError):
        response.headers["X-Should-Retry"] = "false"  # or the openai package would retry in vain
    return response


def _status(error: MillpondError) -> int:
    if isinstance(error, NotFoundError):
        return 404
    if isinstance(error, ConflictError):
        return 409
    return _STATUSES.get(error.code, 422 if isinstance(error, InputError) else 503)


def _unexpected(raised: BaseException, request_id: str) -> MillpondError:
    _log.error("Request %s failed.", request_id, exc_info=raised)
    found = f"The operator will find request {request_id} in the service's log."
    if isinstance(raised, OperationalError | TimeoutError | OSError):
        return ServiceError(f"The database or the storage cannot be used now. Try again. {found}")
    return RequestError("internal_error", f"The service failed, through no fault of yours. {found}")
