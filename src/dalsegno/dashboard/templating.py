"""Turning values into HTML. Stored text is only ever text here."""

import json
import re
import shlex
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

import dalsegno.amounts as amounts
from dalsegno.dashboard import wording
from dalsegno.runtime.clock import current_clock

# Control characters but tab and line breaks, the overrides of writing direction, and lone surrogates.
_DECEPTIVE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(page: str, **values: Any) -> str:
    html = _templates.get_template(f"{page}.html").render(page=page, **values)
    return _DECEPTIVE.sub(lambda match: ascii(match[0])[1:-1], html)


def run_url(run_id: str) -> str:
    return f"/run?{urlencode({'id': run_id})}"


def _pretty(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)


def _seconds_until(moment: datetime) -> float:
    return moment.timestamp() - current_clock().now()


def _time(moment: datetime, text: str) -> Markup:
    exact = f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return Markup('<time datetime="{}" title="{}">{}</time>').format(moment.isoformat(), exact, text)


def _ago(moment: datetime) -> Markup:
    age = -_seconds_until(moment)
    return _time(moment, "just now" if age < 10 else f"{amounts.length(age)} ago")


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(amounts=amounts, wording=wording)
_templates.filters |= {
    "run_url": run_url,
    "pretty": _pretty,
    "ago": _ago,
    "clock": lambda moment: _time(moment, f"{moment.astimezone():%H:%M:%S}"),
    "seconds_until": _seconds_until,
    "shell": shlex.quote,
    "number": "{:,}".format,
}
