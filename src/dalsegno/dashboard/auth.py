"""Authentication, origin checks and security headers. Every request passes through here first.

A browser sends a host's cookies to all of its ports, and thus to any local server. So it is given the
pages under a root, which is a first path segment derived from the token, and a cookie for that path only.
"""

import hmac
import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dalsegno.dashboard.templating import render_page
from dalsegno.errors import ValidationError

_TOKEN = re.compile(r"[\w.~-]{16,}", re.ASCII)
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.ASCII)  # a tunnel has any port
_ROOT = "/[0-9a-f]{24}"  # static/root.js has this pattern too
_SIGN_IN_SCRIPT = "/static/root.js"
_NEEDS_TOKEN = "This needs the dashboard's token. Open the link that `dalsegno ui` printed."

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
        self._session = hmac.new(tokens.main.encode(), b"cookie", "sha256").hexdigest()
        self._root = "/" + hmac.new(tokens.main.encode(), b"root", "sha256").hexdigest()[:24]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        mount = scope.get("root_path", "")
        request = Request({**scope, "root_path": mount + _root_of(scope["path"].removeprefix(mount))})
        refusal = _refuse_foreign(request)

        async def send_hardened(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if self._is_link(request) and not refusal:
                    headers.append("set-cookie", self._cookie_for(request))
            await send(message)

        await (refusal or self._intercept(request) or self._app)(request.scope, receive, send_hardened)

    def _is_link(self, request: Request) -> bool:
        return _matches(request.query_params.get("token"), self._tokens.main)

    def _intercept(self, request: Request) -> Response | None:
        """Return the answer to a request that is not to reach the pages."""
        is_reading, path = request.method in ("GET", "HEAD"), _path_of(request)
        if self._is_link(request):  # a script may keep no cookies, so it gets the page itself
            return self._without_token(request) if is_reading and _is_browser(request) else None
        if _matches(_bearer(request), self._tokens.main) or (is_reading and path == _SIGN_IN_SCRIPT):
            return None
        if is_reading and path == "/metrics" and _matches(_bearer(request), self._tokens.metrics):
            return None
        if not _matches(request.cookies.get(_cookie_name(request)), self._session):
            challenge = {"www-authenticate": "Bearer"}
            if is_reading and _is_browser(request):
                return HTMLResponse(render_page("sign_in", "", message=_NEEDS_TOKEN), 401, challenge)
            return PlainTextResponse(_NEEDS_TOKEN, 401, challenge)
        if not is_reading and "origin" not in request.headers:
            return PlainTextResponse("This request does not say where it came from, so it was refused.", 403)
        return None

    def _root_for(self, request: Request) -> str:
        """Another application may have mounted this one under a path."""
        return quote(re.sub(f"{_ROOT}$", "", request.scope["root_path"])) + self._root

    def _cookie_for(self, request: Request) -> str:
        """Browsers ignore `Port`. Python's cookie jars obey it, so a script needs no root."""
        place = (
            f"Path={self._root_for(request)}/" if _is_browser(request) else f"Path=/; Port={_port(request)}"
        )
        return f"{_cookie_name(request)}={self._session}; {place}; HttpOnly; SameSite=Lax"

    def _without_token(self, request: Request) -> Response:
        """The redirect takes the token out of the address bar before any page can pass it on."""
        path = self._root_for(request) + quote(_path_of(request))
        query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
        return RedirectResponse(f"{path}?{query}" if query else path, 303)


def _refuse_foreign(request: Request) -> Response | None:
    """Refuse a request that was meant for another host, or that another site has caused."""
    host = request.headers.get("host", "")
    if not _LOOPBACK.fullmatch(host):
        return PlainTextResponse("The dashboard answers only to 127.0.0.1 and localhost.", 403)
    if request.headers.get("origin") not in (None, f"{request.scope['scheme']}://{host}"):
        return PlainTextResponse("This request came from another site, so it was refused.", 403)
    return None


def _root_of(path: str) -> str:
    """Any root is accepted, as an old bookmark's is: it only decides whether a browser sends the cookie."""
    return found[0] if (found := re.match(f"{_ROOT}(?=/)", path)) else ""


def _path_of(request: Request) -> str:
    return str(request.scope["path"].removeprefix(request.scope["root_path"]))


def _is_browser(request: Request) -> bool:
    """An old browser shows only by what it accepts. Some scripts' clients accept `text/html` too."""
    headers = request.headers
    return headers.get("sec-fetch-mode") == "navigate" or "application/xhtml+xml" in headers.get("accept", "")


def _port(request: Request) -> str:
    port = request.headers["host"].rpartition(":")[2]
    return port if port.isdigit() else "80"


def _cookie_name(request: Request) -> str:
    """The name includes the port, so that one cookie jar can be signed in to several dashboards."""
    return f"dalsegno-session-{_port(request)}"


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
