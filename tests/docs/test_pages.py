"""The pages are whole: their links lead somewhere, and nothing is left out."""

import re

import pytest
from docs.pages import PAGES, ROOT, text

from dalsegno import errors
from dalsegno.journal import events


@pytest.mark.parametrize("name", sorted(PAGES))
def test_every_link_leads_somewhere(name):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", text(name))
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", sorted(PAGES))
def test_every_link_to_a_section_finds_its_heading(name):
    page = PAGES[name]
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text(name))
    assert [(to, anchor) for to, anchor in links if anchor not in anchors(page.parent / (to or name))] == []


def test_the_readme_lists_every_page():
    readme = text("README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_error_and_every_event_is_documented():
    named = [name for name in vars(errors) if re.fullmatch(r"[A-Z]\w+Error", name)]
    assert [name for name in named if f"`{name}`" not in text("errors.md")] == []
    stored_format = (ROOT / "docs/reference/events.md").read_text(encoding="utf-8")
    assert [name for name in events.TYPES if f"`{name}`" not in stored_format] == []
