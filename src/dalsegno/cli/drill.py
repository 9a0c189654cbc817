"""The command that rehearses faults on a recorded run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text
from typer import Argument, Exit, Option

from dalsegno import testing
from dalsegno.cli import options
from dalsegno.cli.targets import load
from dalsegno.cli.terminal import console, print_json, stdout_reserved, styled
from dalsegno.formatting import counted
from dalsegno.testing.drills.report import DrillReport, Trial, Verdict, abbreviated

MANY_FAULTS = 6

_STYLES = dict(zip(Verdict, ("green", "yellow", "cyan", "bold red"), strict=True))

Outcomes = tuple[tuple[str, Verdict, bool], ...]  # each fault, its verdict, and whether that was assumed


def drill(
    target: options.TargetArgument,
    run: Annotated[
        str | None,
        Argument(metavar="[RUN]", help="A completed run; by default the latest.", show_default=False),
    ] = None,
    fault: Annotated[
        list[str] | None, Option(metavar="NAME", help="Inject only this fault; repeatable.")
    ] = None,
    every_step: Annotated[bool, Option("--every-step", help="Don't sample the steps of long tasks.")] = False,
    fail_on: Annotated[
        Verdict | None, Option(case_sensitive=False, help="Exit with 1 on this verdict, or a worse one.")
    ] = None,
    real_deps: Annotated[
        bool, Option("--real-deps", help="Call a workflow's deps function, if its own code reads flow.deps.")
    ] = False,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Replay a completed run with a fault at each step, and see what would happen. No model or tool runs."""
    pipeline, errors = load(target, store), console(stderr=True)
    with stdout_reserved(), errors.status("Drilling") as status:  # a workflow's function may print
        report = testing.drill(
            pipeline,
            run,
            faults=fault,
            every_step=every_step,
            real_deps=real_deps,
            on_progress=lambda done, total: status.update(f"Drilling: trial {done:,} of {total:,}"),
        )
    if as_json:
        print_json(report.to_dict())
    else:
        _print_report(console(), report)
    if fail_on and (failed := report.at_least(fail_on)):
        errors.print(f"--fail-on {fail_on}: {counted(len(failed), 'trial')} came out that badly or worse.")
        raise Exit(1)


def _print_report(screen: Console, report: DrillReport) -> None:
    size = f"{counted(report.steps, 'step')}, {counted(len(report.trials), 'trial')}"
    screen.print(styled(f"Drill of {report.pipeline}, on run {report.run_id}: {size}", "bold"))
    screen.print(f"Faults: {', '.join(dict.fromkeys(trial.fault for trial in report.trials))}\n", style="dim")
    screen.print(_table(report.trials))
    counts = Counter(trial.verdict for trial in report.trials)
    totals = (Text(f"{counts[verdict]:,} ") + _label(verdict) for verdict in Verdict if counts[verdict])
    screen.print(Text("\n") + Text(" · ").join(totals))
    _print_list(screen, "Assumed", "*", report.assumed)
    _print_list(screen, "Notes", "-", report.notes)
    _print_list(screen, "Advice", "-", report.advice)


def _print_list(screen: Console, title: str, bullet: str, items: list[str]) -> None:
    if items:
        grid = Table.grid(padding=(0, 1))
        for item in items:
            grid.add_row(bullet, styled(item))
        screen.print(styled(f"\n{title}", "bold"), Padding(grid, (0, 0, 0, 2), expand=False), sep="")


def _table(trials: list[Trial]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("TASK", overflow="fold", max_width=24)
    table.add_column("STEP", overflow="fold", max_width=32)
    table.add_column("VERDICT", no_wrap=True)
    table.add_column("FAULTS", overflow="fold")
    for (step, outcomes), tasks in _rows(trials).items():
        cells = [styled(abbreviated(tasks, 2)), styled(step)]
        for verdict, faults in _lines(outcomes):
            table.add_row(*cells, verdict, faults)
            cells = [Text(), Text()]
    return table


def _rows(trials: list[Trial]) -> dict[tuple[str, Outcomes], list[str]]:
    """The tasks of each row. Calls of one model or tool with equal verdicts share a row across tasks."""
    steps: defaultdict[tuple[str, str], dict[int, Outcomes]] = defaultdict(dict)
    for trial in trials:
        by_number = steps[trial.task, f"{trial.kind} {trial.name}"]
        outcome = (trial.fault, trial.verdict, bool(trial.assumed))
        by_number[trial.number] = (*by_number.get(trial.number, ()), outcome)
    rows: defaultdict[tuple[str, Outcomes], list[str]] = defaultdict(list)
    for (task, step), by_number in steps.items():
        for outcomes in dict.fromkeys(by_number.values()):
            numbers = [str(number) for number, each in by_number.items() if each == outcomes]
            which = "" if len(numbers) == len(by_number) else f" #{abbreviated(numbers)}"
            rows[step + which, outcomes].append(task)
    return rows


def _lines(outcomes: Outcomes) -> Iterator[tuple[Text, str]]:
    """The faults of each verdict. The longest list is only counted, unless it calls for a person."""
    faults: defaultdict[tuple[Verdict, bool], list[str]] = defaultdict(list)
    for fault, verdict, is_assumed in outcomes:
        faults[verdict, is_assumed].append(fault)
    commonest = max(faults, key=lambda key: len(faults[key]))
    is_counted = len(faults[commonest]) >= MANY_FAULTS and commonest[0] is not Verdict.NEEDS_A_PERSON
    for key in sorted(faults, key=lambda key: (is_counted and key == commonest, -key[0].rank)):
        names = ", ".join(faults[key])
        if is_counted and key == commonest:
            names = f"{'the other' if len(faults) > 1 else 'all'} {len(faults[key])} faults"
        yield _label(key[0]) + ("*" if key[1] else ""), names


def _label(verdict: Verdict) -> Text:
    return Text(verdict.replace("_", " "), _STYLES[verdict])
