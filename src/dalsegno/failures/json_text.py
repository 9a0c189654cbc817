"""Read a text that may be JSON."""

import json
from contextlib import suppress
from typing import Any


def json_in(text: object) -> Any:
    """The JSON object or array that this text is, else `None`."""
    if isinstance(text, str) and text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return None
