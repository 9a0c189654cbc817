"""No block on any page goes without a test."""

import ast
from collections import Counter

from docs.pages import PAGES, ROOT, blocks, commands, fences


def asked_for():
    """The page, language and number in each call of `block`, in the tests of the docs."""
    for file in [*ROOT.glob("tests/docs/test_*.py"), *ROOT.glob("tests/live/test_docs*.py")]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "block":
                yield (*map(ast.literal_eval, node.args), 1)[:3]


def needing_a_test_of_their_own(page):
    seen = Counter()
    for language, content in fences(page):
        seen[language] += 1
        is_of_the_program = language in ("python", "text") and blocks(page, "python")
        is_only_make = language == "sh" and all(line.startswith("make ") for line in commands(content))
        if not (is_of_the_program or is_only_make):
            yield page, language, seen[language]


def test_every_block_has_a_test():
    pages = PAGES.keys() - {"tutorial.md"}  # test_tutorial.py takes all of its blocks in turn
    needed = {each for page in pages for each in needing_a_test_of_their_own(page)}
    assert needed == set(asked_for()), "CONTRIBUTING.md says how a block gets its test."
