"""Remove the secrets from a PostgreSQL URL. This needs no driver."""

import re
from urllib.parse import unquote

from dalsegno.errors import ValidationError
from dalsegno.failures import register_secret

_URL = re.compile(
    r"(?P<scheme>postgres(?:ql)?)://(?:(?P<user>[^:@/?]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<place>[^@?]*)(?:\?(?P<query>[^@]*))?"
)
_SECRET_OPTION = re.compile(r"password|secret|_key$")


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def without_secrets(url: str) -> str:
    """Return the URL without its secrets. It reaches the same store when `$PGPASSWORD` is set.

    The secrets are also registered for redaction in all later failure text.
    """
    parts = _URL.fullmatch(url)
    options = (
        [option.partition("=") for option in parts["query"].split("&")] if parts and parts["query"] else []
    )
    if parts is None or not all(equals for _, equals, _ in options):
        raise unreadable()  # libpq would take a piece of the password for a host or an option, and quote it
    kept = []
    for name, _, value in [("password", "=", parts["password"] or ""), *options]:
        if _SECRET_OPTION.search(unquote(name)):
            register_secret(value)
            register_secret(unquote(value))
        else:
            kept.append(f"{name}={value}")
    user = f"{parts['user']}@" if parts["user"] else ""
    return f"{parts['scheme']}://{user}{parts['place']}{'?' * bool(kept)}{'&'.join(kept)}"


def unreadable() -> ValidationError:
    return ValidationError(
        "The store's URL can't be read. It takes a user, a password, a host, a port, a database and libpq's "
        "options. Percent-encode any @, /, & or % in them, or give the password in $PGPASSWORD."
    )
