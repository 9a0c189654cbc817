"""Post to a webhook's URL, signed as the Standard Webhooks specification says."""

import base64
import hmac
import time
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from dalsegno.errors import ValidationError
from dalsegno.failures import classify, register_secret
from dalsegno.validation import is_url


class _NoRedirects(HTTPRedirectHandler):
    """A redirected POST would become a GET, and its 200 would pass for a delivery."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


class Endpoint:
    """The only holder of the URL. It posts with urllib, since httpx logs the URL of each request."""

    def __init__(self, url: str, timeout: float, secret: str | None) -> None:
        if not (is_url(url) and url.isascii() and len(url.split()) == 1):
            raise ValidationError("Webhook: url is not an http:// or https:// address. Give the whole URL.")
        parts = urlsplit(url.strip())
        login, _, host = parts.netloc.rpartition("@")
        self.timeout, self._signer = timeout, None if secret is None else Signer(secret)
        self._url = parts._replace(netloc=host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "dalsegno"}
        if login:
            self._headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        if parts.path.strip("/") or parts.query:
            register_secret(self._url)

    def webhook(self, body: bytes, message_id: str) -> None:
        """Post once. A failure is named after this method, and has no text that could quote the URL."""
        signed = self._signer.headers(message_id, int(time.time()), body) if self._signer else {}
        request = Request(self._url, body, self._headers | signed)
        try:
            build_opener(_NoRedirects).open(request, timeout=self.timeout).close()
        except Exception as error:
            failure = classify(error)
            status = failure.status_code
            message = "It was refused." if status else f"{type(getattr(error, 'reason', error)).__name__}."
        else:
            return
        raise failure.replace(message=message, partial_text=None, traceback=None)


class Signer:
    """The only holder of a webhook's secret, which is base64 with or without `whsec_` before it."""

    def __init__(self, secret: str) -> None:
        encoded = secret.strip().removeprefix("whsec_").rstrip("=") if isinstance(secret, str) else ""
        try:
            self._key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        except ValueError:
            self._key = b""
        if not self._key:
            raise ValidationError(
                "Webhook: secret is not a Standard Webhooks secret. Give whsec_ and then base64, "
                "such as what `openssl rand -base64 32` prints."
            )
        register_secret(encoded)

    def headers(self, message_id: str, timestamp: int, body: bytes) -> dict[str, str]:
        mac = hmac.digest(self._key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
        return {
            "webhook-id": message_id,
            "webhook-timestamp": str(timestamp),
            "webhook-signature": f"v1,{base64.b64encode(mac).decode()}",
        }
