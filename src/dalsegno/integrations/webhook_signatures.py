"""Sign a post as the Standard Webhooks specification says."""

import base64
import hmac

from dalsegno.errors import ValidationError
from dalsegno.failures import register_secret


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
