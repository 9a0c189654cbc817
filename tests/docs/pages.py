"""The pages of the documentation, and their fenced blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}

_FENCE = re.compile(r"^[ >]*(`{3,}|~{3,}) *(\S*)[^\n]*\n(.*?)^[ >]*\1", re.M | re.S)


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def fences(page):
    """The language and the content of each block."""
    return [(language, content) for _, language, content in _FENCE.findall(text(page))]


def blocks(page, language):
    return [content for its_language, content in fences(page) if its_language == language]


def block(page, language, number=1):
    """Give literal arguments: test_coverage.py reads these calls to see which blocks have a test."""
    return blocks(page, language)[number - 1]


def commands(script):
    """The lines of a shell block, without comments."""
    return [command for line in script.splitlines() if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def filled_in(example, values):
    """The example with the test's own addresses and secrets in place of the page's."""
    for url in re.findall(r"""\w+://[^\s"']+""", example):
        assert url.startswith(tuple(values)), f"The example would reach {url}."
    for theirs, ours in values.items():
        assert theirs in example
        example = example.replace(theirs, ours)
    return example


def gist(output):
    """Output without what differs from run to run: ids, waits, and where its lines are wrapped."""
    output = re.sub(r"\b[0-9a-f]{8,}\b", "ID", output)
    return " ".join(re.sub(r"wait=[\d.]+", "wait=TIME", output).split())
