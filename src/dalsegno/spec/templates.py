"""`{name}` is a placeholder, `{{name}}` is the literal `{name}`, and every other brace is just a brace."""

import re
from collections.abc import Mapping
from typing import Any

from dalsegno.journal.codec import as_text

_PLACEHOLDER = re.compile(r"\{(\{[^\W\d]\w*+\})\}|\{([^\W\d]\w*+)\}")
_NAME_IN_BRACES = re.compile(r"\{[^\W\d]\w*+\}")


def variables(template: str) -> list[str]:
    return [name for _, name in _PLACEHOLDER.findall(template) if name]


def render(template: str, values: Mapping[str, Any]) -> str:
    """Fill the placeholders in one pass, so a value's braces are never read. Unknown names stay."""

    def fill(match: re.Match[str]) -> str:
        literal, name = match.groups()
        return as_text(values[name]) if name in values else literal or match[0]

    return _PLACEHOLDER.sub(fill, template)


def escaped(text: str) -> str:
    """Return the template that renders as exactly this text."""
    return _NAME_IN_BRACES.sub(r"{\g<0>}", text)
