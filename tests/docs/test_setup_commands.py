"""Commands that install or that take minutes are not run. What they name must exist."""

import re
import shlex
import subprocess
import sys
import tomllib

from docs.pages import PAGES, ROOT, block, blocks, commands, text

EVERYTHING = "\n".join(map(text, PAGES))


def is_accepted_by_the_benchmarks(arguments):
    parse = [sys.executable, "-c", "from benchmarks.__main__ import parse; parse()"]
    return subprocess.run([*parse, *arguments], cwd=ROOT).returncode == 0


def test_make_has_every_target_that_is_named():
    targets = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.M)[1].split()
    named = re.findall(r"`make ([\w-]+)", EVERYTHING)
    named += [
        line.split()[1]
        for page in PAGES
        for script in blocks(page, "sh")
        for line in commands(script)
        if line.startswith("make ")
    ]
    assert "demo" in named
    assert set(named) <= set(targets)


def test_every_extra_that_is_named_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    lists = re.findall(r'pip install "\.\[(.*?)\]"', EVERYTHING) + re.findall(r"`(\w+)`\sextra", EVERYTHING)
    assert set(",".join(lists).split(",")) <= set(extras)


def test_the_benchmarks_take_the_sections_and_options_that_are_shown():
    (command,) = commands(block("CONTRIBUTING.md", "sh", 2))
    program, arguments = command.split(" -m benchmarks ")
    assert f"{program} -m benchmarks" in (ROOT / "Makefile").read_text()
    assert is_accepted_by_the_benchmarks(shlex.split(arguments))
    assert is_accepted_by_the_benchmarks(" ".join(re.findall(r'ONLY="(.*?)"', EVERYTHING)).split())
