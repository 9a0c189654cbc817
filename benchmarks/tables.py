"""Print the report as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.contenders import CONTENDERS


@dataclass(frozen=True)
class Target:
    """A goal and its measurement. Missing it fails the run if it `is_required`."""

    goal: str
    measured: str
    is_met: bool
    is_required: bool = True


def title(name: str) -> str:
    return CONTENDERS[name].title


def print_heading(heading: str, conditions: str = "") -> None:
    print(f"### {heading}\n\n{conditions}".rstrip(), end="\n\n", flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [columns, ["---"] * len(columns), *rows]:
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def print_targets(targets: Iterable[Target]) -> None:
    rows = ([target.goal, target.measured, "yes" if target.is_met else "**no**"] for target in targets)
    print_table(["Target", "Measured", "Met"], rows)
