"""Move what a docstring says of each parameter into the tool's schema.

griffe drops the lines that it can't read. So the docstring is never rebuilt from what griffe returns: each
entry that it has read is cut out of the text, and all else stays as it was written.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from dalsegno.models import ToolSchema

Style = Literal["google", "numpy", "sphinx"]

_TITLE = r"(?i:(?:keyword |other )?(?:args|arguments|params|parameters))"
_FIELD = r":(?:param|parameter|arg|argument|key|keyword)"
_GOOGLE_HEADING = rf"^{_TITLE}: *\n"
_NUMPY_HEADING = rf"^{_TITLE} *\n-+ *\n"

# For each style: what shows that a docstring uses it, and what comes before the text of an entry.
_STYLES: dict[Style, tuple[str, str]] = {
    "google": (_GOOGLE_HEADING, r"^ +{name} *(?:\((?P<type>.*?)\))? *:"),
    "numpy": (_NUMPY_HEADING, r"^{name} *(?::(?P<type>.*))?\n"),
    "sphinx": (rf"^{_FIELD} ", rf"^{_FIELD} +(?:(?P<type>[^:\n]+) )?{{name}} *:"),
}
# A heading with no entry left: no indented line follows it, or only another heading does.
_EMPTY_SECTION = re.compile(
    rf"{_GOOGLE_HEADING}(?!\n* +\S)\n*|{_NUMPY_HEADING}\n*(?=\Z|.+\n-+ *$)", re.MULTILINE
)


def with_parameter_descriptions(tool: ToolSchema, hints: Mapping[str, Any]) -> ToolSchema:
    """Return the schema with the description's entries moved to their parameters.

    An entry stays where it is if it names no parameter, or one that has a different description already.
    """
    text, properties = f"{tool.description}\n", dict(tool.parameters["properties"])
    for style, (sign, head) in _STYLES.items():
        for name, said in _entries(text, style).items() if re.search(sign, text, re.MULTILINE) else ():
            words = r"\s+".join(map(re.escape, said.split()))
            entry = re.search(rf"{head.format(name=re.escape(name))}\s*{words} *\n", text, re.MULTILINE)
            if not entry or name not in properties or properties[name].get("description", said) != said:
                continue
            rest, type_field = _without_type_field(text[: entry.start()] + text[entry.end() :], name)
            remark = f"{entry['type'] or ''} {type_field}".strip()
            if not _only_repeats(remark, hints.get(name, "")):
                said = f"{said} ({remark})"
            if properties[name].get("description", said) == said:
                text, properties[name] = rest, {**properties[name], "description": said}
    if properties == tool.parameters["properties"] and text == f"{tool.description}\n":
        return tool
    description = re.sub(r"\n{3,}", "\n\n", _EMPTY_SECTION.sub("", text)).strip()
    return replace(tool, description=description, parameters={**tool.parameters, "properties": properties})


def _entries(text: str, style: Style) -> dict[str, str]:
    import griffe

    # griffe wants a summary, a blank line before a heading, and none after it.
    tidy = re.sub(rf"({_GOOGLE_HEADING}|{_NUMPY_HEADING})\n*", r"\n\1", text, flags=re.MULTILINE)
    sections = []
    with suppress(Exception):  # the model then gets the docstring as it is
        sections = griffe.Docstring(f"Summary.\n\n{tidy}").parse(style, warnings=False)
    kinds = griffe.DocstringSectionKind.parameters, griffe.DocstringSectionKind.other_parameters
    entries = {p.name: p.description.strip() for each in sections if each.kind in kinds for p in each.value}
    if style == "sphinx":  # griffe takes the paragraphs after the last field for a part of it
        entries = {name: said.partition("\n\n")[0] for name, said in entries.items()}
    return {name: said for name, said in entries.items() if said}


def _without_type_field(text: str, name: str) -> tuple[str, str]:
    """Cut out Sphinx's `:type name:` line, and return the rest and what the line said."""
    field = re.search(rf"^:type +{re.escape(name)} *:(.*)\n(?! +\S)", text, re.MULTILINE)
    return (text.replace(field[0], "", 1), field[1].strip()) if field else (text, "")


def _only_repeats(remark: str, hint: object) -> bool:
    """Whether an entry's type, such as "list of str, optional", adds nothing to the annotation."""
    known = re.findall(r"\w+", f"{hint} optional none or of".lower())
    return set(re.findall(r"\w+", remark.lower())) <= set(known)
