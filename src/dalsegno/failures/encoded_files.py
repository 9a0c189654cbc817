"""Take files' Base64 out of an error's text. A server may quote the request that it refuses."""

import re

_RUN = r"[A-Za-z0-9+/=\\.…]"  # with the dots of a quotation that was shortened
# What follows a data URL's header, or how a PNG, a JPEG, a GIF, a WebP and a PDF begin.
_FILE = re.compile(rf"(?:(?<=;base64,)|iVBORw0KGg|/9j/|R0lGOD|UklGR|JVBERi){_RUN}{{8,}}+")
_LONG_RUN = re.compile(r"[A-Za-z0-9+/]{256,}+={0,2}")
_PLACEHOLDER = "[Base64]"


def without_base64(text: str) -> str:
    return _LONG_RUN.sub(_unless_plain, _FILE.sub(_PLACEHOLDER, text))


def _unless_plain(run: re.Match[str]) -> str:
    return run[0] if run[0].lower() == run[0] or run[0].upper() == run[0] else _PLACEHOLDER
