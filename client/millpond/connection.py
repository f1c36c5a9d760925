"""Sends requests to the service, and raises its error replies as Millpond's errors."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from millpond.json_values import as_json
from millpond_platform.common.errors import (
    ConflictError,
    HubUnavailableError,
    InputError,
    MillpondError,
    NotFoundError,
    RequestError,
    ServiceError,
)
from millpond_platform.common.messages import Message

_Model = TypeVar("_Model", bound=BaseModel)

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT = httpx.Timeout(60, connect=10)
# The service may take as long as its limit on checking data, and others may be ahead of us.
_NO_READ_TIMEOUT = httpx.Timeout(None, connect=10)
_PAUSES = (0.25, 1)
_MAX_BUSY_SECONDS = 120


class _BusyError(ServiceError):
    pass


def _retried(send: Callable[[], _Model]) -> _Model:
    for pause in _PAUSES:
        try:
            return send()
        except ServiceError:
            time.sleep(pause)
    return send()


@contextmanager
def reworded(reword: Callable[[str], str]) -> Iterator[None]:
    """Rewords the message of any refusal that is raised within."""
    try:
        yield
    except InputError as error:
        error.message = Message(reword(str(error)))
        raise


class Connection:
    """`reword` is given each refusal's message, to name settings as this caller knows them."""

    def __init__(
        self,
        url: str | None,
        api_key: str | None,
        team: str | None,
        reword: Callable[[str], str] = str,
    ) -> None:
        self._reword = reword
        self.url = (url or os.environ.get("MILLPOND_URL") or DEFAULT_URL).strip().rstrip("/")
        key = (api_key or os.environ.get("MILLPOND_API_KEY", "")).strip()
        team = (team or os.environ.get("MILLPOND_TEAM", "")).strip()
        if not key:
            raise InputError("No API key was given. Set MILLPOND_API_KEY to one from the operator.")
        if not (key + team).isascii() or not (key + team).isprintable():
            raise InputError("MILLPOND_API_KEY or MILLPOND_TEAM has a stray character. Retype it.")
        headers = {"Authorization": f"Bearer {key}"}
        if team:
            headers["X-OpenPond-Team-Id"] = team
        try:
            base = httpx.URL(self.url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise InputError(f"MILLPOND_URL {self.url!r} is not a URL. Write it as {DEFAULT_URL}.")
        self._http = httpx.Client(base_url=base, headers=headers, timeout=_TIMEOUT)

    def close(self) -> None:
        self._http.close()

    def get(self, model: type[_Model], path: str, **query: Any) -> _Model:
        return _retried(partial(self._request, model, "GET", path, params=query))

    def post(self, model: type[_Model], path: str, **content: Any) -> _Model:
        return self.send(model, "POST", path, **content)

    def send(self, model: type[_Model], method: str, path: str, **content: Any) -> _Model:
        """Sends, and tries again while the service is too busy, since it has then done nothing."""
        if "json" in content:
            with reworded(self._reword):
                content["json"] = as_json(content["json"])
        deadline = time.monotonic() + _MAX_BUSY_SECONDS
        while True:
            try:
                return self._request(model, method, path, timeout=_NO_READ_TIMEOUT, **content)
            except _BusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_PAUSES[-1])

    def post_idempotent(self, model: type[_Model], path: str, **content: Any) -> _Model:
        """Posts a request that may safely arrive twice, and tries again after any fault."""
        return _retried(partial(self.post, model, path, **content))

    def events(self, path: str, document: Any) -> Iterator[str]:
        """Posts, and yields the data of each server-sent event of the reply."""
        body = {"content": json.dumps(document), "headers": {"Content-Type": "application/json"}}
        with self.stream("POST", path, timeout=_NO_READ_TIMEOUT, **body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield line.removeprefix("data: ")

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        if not path.startswith("/v1/"):  # the key goes to no other place, whatever a reply says
            raise ServiceError(f"The service named {path!r:.100}, which is not one of its routes.")
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._error(response)
                yield response
        except httpx.HTTPError as error:
            raise ServiceError(
                f"Cannot reach {self.url} ({str(error) or type(error).__name__}). Start "
                "`millpond serve`, or set MILLPOND_URL."
            ) from None

    def _request(self, model: type[_Model], method: str, path: str, **options: Any) -> _Model:
        with self.stream(method, path, **options) as response:
            try:
                return model.model_validate_json(response.read())
            except ValidationError:
                raise self._unexpected_reply(response) from None

    def _error(self, response: httpx.Response) -> MillpondError:
        try:
            body = response.json()
            fault = body.get("error", body)
            field = fault.get("param") or fault.get("details", {}).get("field")
            code, message = fault["code"], fault["message"]
        except (ValueError, KeyError, AttributeError):
            return self._unexpected_reply(response)
        if response.status_code in (408, 429):
            return _BusyError(message)
        if response.status_code >= 500:
            is_hub = code == HubUnavailableError.code
            return HubUnavailableError(message) if is_hub else ServiceError(message)
        kind = {404: NotFoundError, 409: ConflictError}.get(response.status_code, RequestError)
        return kind(code, self._reword(message), field)

    def _unexpected_reply(self, response: httpx.Response) -> ServiceError:
        return ServiceError(
            f"{self.url} answered with status {response.status_code}, but not as Millpond does. It "
            "may be starting, or a proxy may have refused the request. Check MILLPOND_URL."
        )
