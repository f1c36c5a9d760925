"""Authenticates the console's requests by a signed session cookie, and sets security headers."""

import hashlib
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from anyio import move_on_after
from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from millpond_platform.common.errors import RequestError
from millpond_platform.scheduler.service import Service
from millpond_platform.store.keys import find_signed_in
from millpond_serve.console.forms import FORM_LIMITS, MAX_QUERY_LENGTH, ForgedFormError, texts
from millpond_serve.console.rendering import Refusal, redirect, render
from millpond_serve.web.routing import ASSETS, HOME

SIGN_IN = f"{HOME}/sign-in"
COOKIE = "millpond_session"
LIFETIME_SECONDS = 12 * 3600

# For reading the form of someone who is not signed in. So few bytes never reach the disk.
_MAX_BYTES, _MAX_SECONDS = 256 << 10, 10

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Session:
    """A browser's session. Before sign-in, it only holds the sign-in form's CSRF token."""

    sign_in: str | None = None  # a token that the database holds
    csrf_token: str = field(default_factory=lambda: secrets.token_urlsafe(24))


def _read_session(service: Service, request: Request) -> Session | None:
    try:
        signed = request.cookies.get(COOKIE, "")
        return Session(*_signer(service).loads(signed, max_age=LIFETIME_SECONDS))
    except BadData:
        return None


def with_session_cookie(request: Request, response: Response, session: Session) -> Response:
    response.set_cookie(
        COOKIE,
        _signer(request.app.state.service).dumps([session.sign_in, session.csrf_token]),
        max_age=LIFETIME_SECONDS,
        path=HOME,
        secure=_is_behind_tls(request),
        httponly=True,
        samesite="lax",  # so that a link to a job opens it
    )
    return response


def _signer(service: Service) -> URLSafeTimedSerializer:
    return URLSafeTimedSerializer(
        service.session_secret, signer_kwargs={"digest_method": hashlib.sha256}
    )


def _is_behind_tls(request: Request) -> bool:
    """Whether the browser uses HTTPS. Its Origin header tells, even if a proxy does not."""
    schemes = [request.headers.get(name, "") for name in ("x-forwarded-proto", "origin")]
    return any(scheme.startswith("https") for scheme in (request.scope["scheme"], *schemes))


class SignInFirst(Response):
    """Redirects to the sign-in page, at an address that keeps what the refused form held."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wanted = await _page_to_return_to(Request(scope, _bounded(receive)))
        onward = "" if wanted in ("", HOME) else f"?{urlencode({'next': wanted})}"
        await redirect(SIGN_IN + onward)(scope, receive, send)


async def _page_to_return_to(request: Request) -> str:
    """Returns the page's address with what was typed, from which the page refills its form."""
    sent = await _typed(request) if request.method == "POST" else {}
    query = urlencode({name: text for name, text in sent.items() if text and name != "csrf"})
    if not 0 < len(query) <= MAX_QUERY_LENGTH:
        query = request.scope["query_string"].decode("latin-1")
    return f"{quote(request.scope['path'])}?{query}".removesuffix("?")


async def _typed(request: Request) -> dict[str, str]:
    with move_on_after(_MAX_SECONDS), suppress(HTTPException, ClientDisconnect):
        async with request.form(**FORM_LIMITS) as form:
            return texts(form)
    return {}


def _bounded(receive: Receive) -> Receive:
    size = 0

    async def receiving() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        return message if size <= _MAX_BYTES else {"type": "http.disconnect"}

    return receiving


def authenticate(service: Service, scope: Scope) -> None:
    """Sets the request's caller. It is looked up each time, so revoking a key ends its sessions."""
    request, path = Request(scope), scope["path"]
    if path == "/" or path.startswith(f"{ASSETS}/"):
        return
    # Another port of this host is the same site, and could have planted a cookie.
    site = request.headers.get("sec-fetch-site")
    if request.method != "GET" and site in ("cross-site", "same-site"):
        raise ForgedFormError
    session = scope["console_session"] = _read_session(service, request)
    token = session.sign_in if session else None
    if token and (caller := find_signed_in(service.database, token)):
        scope["caller"] = caller
    elif path != SIGN_IN:
        raise RequestError("unauthenticated", "Sign in first.")


def with_security_headers(message: Message, path: str) -> Message:
    if message["type"] == "http.response.start":
        # Pages show users' rows, which must not stay in a browser's cache past their retention.
        caching = "no-cache" if path.startswith(f"{ASSETS}/") else "no-store"
        MutableHeaders(scope=message).update(_HEADERS | {"Cache-Control": caching})
    return message


def refusal(scope: Scope, raised: BaseException) -> Response:
    request, refused = Request(scope), Refusal.of(raised)
    if isinstance(raised, ForgedFormError):
        refused = refused._replace(status=403)
    return SignInFirst() if refused.status == 401 else render(request, "refused.html", refused)
