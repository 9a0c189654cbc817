"""Run the benchmarks and print Markdown. The exit code is 1 if a target is missed, and 2 if a trial fails."""

import argparse
import os
import platform
import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.harness import TrialError, open_harness
from benchmarks.sections import (
    adapters,
    concurrency,
    conversations,
    disk,
    effects,
    faults,
    kill,
    load,
    scripts,
    startup,
    steps,
    store,
    tokens,
    turns,
)
from benchmarks.tables import Target, print_heading, print_targets

SECTIONS = {
    "turns": turns.report,
    "effects": effects.report,
    "tokens": tokens.report,
    "adapters": adapters.report,
    "startup": startup.report,
    "store": store.report,
    "steps": steps.report,
    "concurrency": concurrency.report,
    "conversations": conversations.report,
    "disk": disk.report,
    "faults": faults.report,
    "load": load.report,
    "kill": kill.report,
    "locate": partial(scripts.report, scripts.LOCATE),
    "dashboard": partial(scripts.report, scripts.DASHBOARD),
}
PACKAGES = (
    "dalsegno",
    "openai",
    "langchain",
    "langgraph",
    "langgraph-checkpoint-sqlite",
    "pydantic-ai-slim",
    "dbos",
    "openai-agents",
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"by default, all of: {' '.join(SECTIONS)}")
    parser.add_argument(
        "--with", dest="only", nargs="+", default=[], choices=CONTENDERS, metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the harness itself")
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="where to save cProfile data")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}. Choose from: {' '.join(SECTIONS)}")
    return options


def conditions() -> str:
    return (
        f"{time.strftime('%Y-%m-%d')}, {platform.system()} on {platform.machine()}, {os.cpu_count()} cores, "
        f"load average {os.getloadavg()[0]:.1f} at the start. Python {platform.python_version()}, "
        f"{', '.join(f'{package} {version(package)}' for package in PACKAGES)}."
    )


def main() -> int:
    options, start = parse(), time.monotonic()
    targets: list[Target] = []
    has_failed = False
    print_heading("Conditions", conditions() + " **Quick sizes: not for quoting.**" * options.quick)
    with open_harness(only=options.only, is_quick=options.quick, profiles=options.profile) as harness:
        for section in options.sections or SECTIONS:
            began = time.monotonic()
            try:
                targets += SECTIONS[section](harness)
            except TrialError as error:
                print(error, file=sys.stderr)
                targets.append(Target(f"The section `{section}` runs", "a trial failed", is_met=False))
                has_failed = True
            print(f"[{section}: {time.monotonic() - began:.0f} s]", file=sys.stderr)
    print_heading("Targets", f"The run took {time.monotonic() - start:.0f} s.")
    print_targets(targets)
    return 2 if has_failed else int(any(target.is_required and not target.is_met for target in targets))


if __name__ == "__main__":
    sys.exit(main())
