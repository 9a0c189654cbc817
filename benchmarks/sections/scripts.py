"""The benchmarks that have no peers. Each is a script of its own, which exits 1 if it misses its limits."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.harness import Harness
from benchmarks.tables import Target, print_heading


@dataclass(frozen=True)
class Script:
    heading: str
    method: str
    path: str
    quick_sizes: tuple[str, ...]


LOCATE = Script(
    "The location assistant",
    "Loading the gazetteer, one question, and a large address file.",
    "benchmarks/locate.py",
    ("1000",),
)
DASHBOARD = Script(
    "The dashboard on a large store",
    "CPU of each view, on two stores of copies of real journals. One is ten times the other.",
    "benchmarks/dashboard.py",
    ("200", "2000"),
)


def report(script: Script, harness: Harness) -> Iterator[Target]:
    print_heading(script.heading, script.method)
    process = harness.python(script.path, *(script.quick_sizes if harness.is_quick else ()), statuses=(0, 1))
    print(f"```text\n{process.output}```\n")
    yield Target(
        f"{script.heading}: the limits of `{script.path}`", f"exit {process.status}", not process.status
    )
