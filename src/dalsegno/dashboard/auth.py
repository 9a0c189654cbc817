"""Authentication, origin checks and security headers. Every request passes through here first."""

import hmac
import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dalsegno.errors import ValidationError

_TOKEN = re.compile(r"[\w.~-]{16,}", re.ASCII)
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.ASCII)  # a tunnel has any port
_COOKIE_RULES = "HttpOnly; Path=/; SameSite=Lax"

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "referrer-policy": "same-origin",  # under "no-referrer", our own forms would send `Origin: null`
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


@dataclass(frozen=True, repr=False)
class AccessTokens:
    """`main` sees and decides everything. `metrics` only reads /metrics."""

    main: str
    metrics: str | None = None

    def __post_init__(self) -> None:
        _check_strength(self.main, "dashboard's token")
        if self.metrics is not None:
            _check_strength(self.metrics, "metrics token")
        if self.metrics == self.main:
            raise ValidationError(
                "The metrics token is the dashboard's token, so a scraper could answer reviews. Give another."
            )


class AuthMiddleware:
    """A script sends the token with each request. A browser sends it once, and gets a cookie for it."""

    def __init__(self, app: ASGIApp, tokens: AccessTokens) -> None:
        self._app, self._tokens = app, tokens
        self._session = hmac.new(tokens.main.encode(), b"session", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope) if scope["type"] == "http" else None

        async def send_hardened(message: Message) -> None:
            if request and message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if self._is_link(request) and not _refuse_foreign(request):
                    headers["set-cookie"] = f"{_cookie(request)}={self._session}; {_COOKIE_RULES}"
            await send(message)

        answer = (_refuse_foreign(request) or self._intercept(request)) if request else None
        await (answer or self._app)(scope, receive, send_hardened)

    def _is_link(self, request: Request) -> bool:
        return _matches(request.query_params.get("token"), self._tokens.main)

    def _intercept(self, request: Request) -> Response | None:
        is_reading, is_metrics = request.method in ("GET", "HEAD"), request.scope["path"] == "/metrics"
        if self._is_link(request):  # any other client may keep no cookies, so it gets the page itself
            is_browser = request.headers.get("sec-fetch-mode") == "navigate"
            return _without_token(request) if is_reading and is_browser else None
        if _matches(_bearer(request), self._tokens.main):
            return None
        if is_reading and is_metrics and _matches(_bearer(request), self._tokens.metrics):
            return None
        if not _matches(request.cookies.get(_cookie(request)), self._session):
            return PlainTextResponse(
                "This needs the dashboard's token. Open the link that `dalsegno ui` printed.",
                401,
                {"www-authenticate": "Bearer"},
            )
        if not is_reading and "origin" not in request.headers:
            return PlainTextResponse("This request does not say where it came from, so it was refused.", 403)
        return None


def _refuse_foreign(request: Request) -> Response | None:
    """Refuse a request that was meant for another host, or that another site has caused."""
    host = request.headers.get("host", "")
    if not _LOOPBACK.fullmatch(host):
        return PlainTextResponse("The dashboard answers only to 127.0.0.1 and localhost.", 403)
    if request.headers.get("origin") not in (None, f"{request.scope['scheme']}://{host}"):
        return PlainTextResponse("This request came from another site, so it was refused.", 403)
    return None


def _without_token(request: Request) -> Response:
    """The redirect takes the token out of the address bar before any page can pass it on."""
    path = "/" + quote(request.scope["path"].lstrip("/"))
    query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
    return RedirectResponse(f"{path}?{query}" if query else path, 303)


def _cookie(request: Request) -> str:
    """The cookie's name includes the port, since browsers share a host's cookies among its ports."""
    port = request.headers["host"].rpartition(":")[2]
    return f"dalsegno-{port if port.isdigit() else 80}"


def _bearer(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


def _matches(given: str | None, secret: str | None) -> bool:
    return bool(given and secret and given.isascii() and hmac.compare_digest(given, secret))


def _check_strength(token: str, name: str) -> None:
    if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise ValidationError(
            f"The {name} is too weak, or can't be used in a link. "
            "Give 16 or more letters, digits, dots, dashes or underscores."
        )
