"""Render the pages. Stored text is always escaped."""

import re
import shlex
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from dalsegno import formatting
from dalsegno.dashboard import labels
from dalsegno.failures import REDACTED
from dalsegno.journal.codec import as_indented_text, as_text
from dalsegno.runtime.clock import current_clock

_LINK = re.compile(r' (?:href|src|action|formaction)="(?=/)')  # no stored text matches: its `"` is escaped


def render_page(page: str, root: str, **values: Any) -> str:
    """Render a template, and put the paths that it links to under `root`."""
    html = formatting.plain(_templates.get_template(f"{page}.html").render(page=page, **values))
    return _LINK.sub(lambda link: link[0] + root, html)


def run_url(run_id: str) -> str:
    return f"/run?{urlencode({'id': run_id})}"


def _seconds_until(moment: datetime) -> float:
    return moment.timestamp() - current_clock().now()


def _time(moment: datetime, text: str) -> Markup:
    exact = f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return Markup('<time datetime="{}" title="{}">{}</time>').format(moment.isoformat(), exact, text)


def _ago(moment: datetime) -> Markup:
    age = -_seconds_until(moment)
    return _time(moment, "just now" if age < 10 else f"{formatting.duration(age)} ago")


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(labels=labels, formatting=formatting, redacted=REDACTED)
_templates.filters |= {
    "run_url": run_url,
    "pretty": as_indented_text,
    "as_text": as_text,
    "ago": _ago,
    "day": lambda moment: f"{moment.astimezone():%Y-%m-%d}",
    "clock": lambda moment: _time(moment, f"{moment.astimezone():%H:%M:%S}"),
    "seconds_until": _seconds_until,
    "shell": shlex.quote,
    "number": "{:,}".format,
}
