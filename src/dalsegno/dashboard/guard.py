"""Who may see and change anything: every request passes here first."""

import hmac
import re
from urllib.parse import quote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dalsegno.errors import ValidationError

_TOKEN = re.compile(r"[\w.~-]{16,}", re.ASCII)
_LOOPBACK = re.compile(
    r"(?:127\.0\.0\.1|localhost|\[::1\])(?::(\d{1,5}))?", re.ASCII
)  # a tunnel has any port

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


def check_token(token: str) -> None:
    if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise ValidationError(
            "The dashboard's token is too weak, or can't stand in a link. "
            "Give 16 or more letters, digits, dots, dashes or underscores."
        )


class Guard:
    """A script shows the token with each request. A browser shows it once, and gets a cookie for it."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        self._session = hmac.new(token.encode(), b"session", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_hardened(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._intercept(Request(scope)) if scope["type"] == "http" else None
        await (answer or self._app)(scope, receive, send_hardened)

    def _intercept(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not (address := _LOOPBACK.fullmatch(host)):
            return PlainTextResponse("The dashboard answers only to 127.0.0.1 and localhost.", 403)
        if origin not in (None, f"{request.scope['scheme']}://{host}"):
            return PlainTextResponse("This request came from another site, so it was refused.", 403)

        cookie = f"dalsegno-{address[1] or 80}"  # browsers share a host's cookies among its ports
        is_reading = request.method in ("GET", "HEAD")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _matches(bearer, self._token):
            return None
        if is_reading and _matches(request.query_params.get("token"), self._token):
            return self._sign_in(request, cookie)
        if not _matches(request.cookies.get(cookie), self._session):
            return PlainTextResponse(
                "This needs the dashboard's token. Open the link that `dalsegno ui` printed.",
                401,
                {"www-authenticate": "Bearer"},
            )
        if not is_reading and origin is None:
            return PlainTextResponse("This request does not say where it came from, so it was refused.", 403)
        return None

    def _sign_in(self, request: Request, cookie: str) -> Response:
        """The redirect takes the token out of the address bar before any page can pass it on."""
        path = "/" + quote(request.scope["path"].lstrip("/"))
        query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
        response = RedirectResponse(f"{path}?{query}" if query else path, 303)
        response.set_cookie(cookie, self._session, httponly=True, samesite="lax")
        return response


def _matches(given: str | None, secret: str) -> bool:
    return given is not None and given.isascii() and hmac.compare_digest(given, secret)
