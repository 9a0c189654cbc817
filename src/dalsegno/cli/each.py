"""`run --each` runs the pipeline for each item of a file, and prints a JSON line for each."""

import json
import shlex
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dalsegno.cli.endings import Commands, exit_code, worst_exit_code
from dalsegno.cli.failed_file import FailedFile, writing_failed
from dalsegno.cli.item_files import ItemFile
from dalsegno.cli.terminal import console, preview, stdout_reserved, tell
from dalsegno.engine.batch import NotStarted
from dalsegno.engine.batch_budget import RAISE_THE_BUDGET
from dalsegno.engine.program import OnChange
from dalsegno.engine.run_ids import RunIds
from dalsegno.errors import RunMismatchError, ValidationError
from dalsegno.formatting import counted, dollars, spent
from dalsegno.outputs import EnsembleOutput, ExitReason, Need, Usage
from dalsegno.pipeline import Pipeline
from dalsegno.spec.budget import Budget
from dalsegno.tables import open_text

MAX_PROBLEMS = 20

_STOPPED = 3  # the exit code
_WAITS_FOR = {Need.SETTLING: "an unknown outcome to settle", Need.REVIEW: "a review to answer"}


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """The command's options. `shared` has the inputs that every item gets."""

    path: Path
    encoding: str
    shared: dict[str, str]
    labels: dict[str, str]
    key: str | None
    batch: str | None
    concurrency: int
    on_change: OnChange
    max_cost: float | None
    failed: Path | None
    strict: bool
    commands: Commands


class _Item(NamedTuple):
    entry: Any  # as the file has it
    inputs: dict[str, Any]
    first_id: str  # of the items that are equal to it
    occurrence: int


def run_batch_file(pipeline: Pipeline, options: BatchOptions) -> int:
    """Return the worst exit code of all the runs."""
    budget = None if options.max_cost is None else Budget(max_cost=options.max_cost)
    with TemporaryFile("w+", encoding="utf-8") as checked, ExitStack() as stack:  # a pipe is read only once
        with open_text(options.path, options.encoding) as file:
            items = ItemFile(file, options.path, pipeline.program, options.key)
            total = _copy_checked(pipeline, items, options, checked)
        checked.seek(0)
        failed = None
        if options.failed:
            writing = writing_failed(options.failed, options.path, items.layout, options.encoding)
            failed = stack.enter_context(writing)
        totals = _Totals(total, options, failed)
        try:
            _print_each(_results(pipeline, checked, options, budget), totals)
        except (RunMismatchError, ValidationError):  # the same command again would not help
            raise
        except BaseException:
            tell(totals.summary())
            raise
    tell(totals.summary())
    return worst_exit_code(totals.exit_codes)


def _copy_checked(pipeline: Pipeline, items: ItemFile, options: BatchOptions, copy: IO[str]) -> int:
    """Check every item before anything is spent, and return how many there are."""
    total = 0
    problems: list[str] = []
    with closing(RunIds(pipeline.name, options.key, options.batch)) as ids:
        for line, entry in items:
            try:
                inputs = items.inputs(entry)
                first_id, occurrence = ids.count(pipeline.program.accept(options.shared | inputs))
            except ValidationError as error:
                problems += [f"{options.path}, line {line}: {problem}" for problem in error.problems]
                if len(problems) >= MAX_PROBLEMS:
                    break
            else:
                total += 1
                print(json.dumps(_Item(items.layout and entry, inputs, first_id, occurrence)), file=copy)
    if problems and items.layout:
        headings = preview(", ".join(items.layout.headings), 200)
        problems.append(f"{options.path} was read as CSV, with the headings: {headings}")
    if problems or not total:
        advice = "Give JSON Lines, a JSON array of objects, or CSV with a line of headings."
        raise ValidationError(*problems or [f"{options.path} has no items. {advice}"])
    return total


def _results(
    pipeline: Pipeline, checked: IO[str], options: BatchOptions, budget: Budget | None
) -> Generator[tuple[_Item, EnsembleOutput], None, None]:
    under_way: deque[_Item] = deque()

    def inputs() -> Iterator[dict[str, Any]]:
        for line in checked:
            under_way.append(item := _Item(*json.loads(line)))
            yield options.shared | item.inputs

    outputs = pipeline.map(
        inputs(),
        key=options.key,
        concurrency=options.concurrency,
        budget=budget,
        labels=options.labels,
        batch=options.batch,
        on_change=options.on_change,
    )
    with closing(outputs):
        for output in outputs:
            yield under_way.popleft(), output


def _print_each(results: Generator[tuple[_Item, EnsembleOutput], None, None], totals: "_Totals") -> None:
    screen = console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=screen, redirect_stdout=False, disable=not screen.is_terminal)
    with stdout_reserved() as stdout, closing(results), bar:
        counter = bar.add_task("", total=totals.total)
        for item, output in results:
            print(json.dumps(output.to_dict()), file=stdout, flush=True)
            totals.add(item, output)
            bar.update(counter, advance=1, description=str(totals))


def _need_for_a_person(output: EnsembleOutput) -> Need | None:
    """Return what a person has to do before running the item again can help."""
    if output.unsettled_calls and output.needs_human_review:
        return Need.SETTLING
    return Need.REVIEW if output.pending_reviews else None


class _Totals:
    def __init__(self, total: int, options: BatchOptions, failed: FailedFile | None) -> None:
        self.total, self._options, self._failed = total, options, failed
        self.exit_codes: set[int] = set()
        self._endings: Counter[str] = Counter()
        self._labelled: Counter[str] = Counter()
        self._usage = Usage()
        self._first: dict[str, EnsembleOutput] = {}
        self._needs: Counter[Need] = Counter()
        self._first_with: dict[Need, EnsembleOutput] = {}
        self._left, self._is_capped = 0, False

    def add(self, item: _Item, output: EnsembleOutput) -> None:
        is_left = isinstance(output, NotStarted)
        ending = "not started" if is_left else output.exit_reason or output.status
        self.exit_codes.add(_STOPPED if is_left else exit_code(output, strict=self._options.strict))
        self._endings[ending] += 1
        self._labelled += Counter(degraded=int(output.degraded), stale=int(output.stale))
        self._usage += output.usage
        is_held_back = output.next_step == RAISE_THE_BUDGET
        self._left += is_held_back or not output.is_complete
        self._is_capped |= is_held_back
        if not output.is_complete:
            self._first.setdefault(ending, output)
        if need := _need_for_a_person(output):
            self._needs[need] += 1
            self._first_with.setdefault(need, output)
        if self._failed and output.exit_reason in (ExitReason.ERROR, ExitReason.TIMEOUT):
            self._failed.add(*item)

    def __str__(self) -> str:
        counts = [f"{count:,} {ending}" for ending, count in self._endings.most_common()]
        labelled = ", ".join(f"{count:,} {label}" for label, count in self._labelled.items())
        return ", ".join(counts) + (f" ({labelled})" if labelled else "")

    def summary(self) -> str:
        lines = [
            f"{counted(self.total, 'item')}: {str(self) or 'none finished'} · {spent(self._usage)} in all"
        ]
        for ending, output in self._first.items():
            lines.append(f"First {ending}: {output.run_id}. {' '.join((output.cause or '').split())}")
        for need in self._needs:
            lines += self._next_steps(need)
        if self._is_capped:
            lines.append(self._after_the_cap())
        elif self._needs:
            others = self.total - self._endings["completed"] - self._needs.total()
            rest = f" It goes on with the other {counted(others, 'unfinished item')} either way."
            lines.append(f"After that, run the same command again.{rest if others else ''}")
        elif self._endings["completed"] < self.total:
            lines.append("Run the same command again to go on with what is unfinished.")
        if self._failed and self._failed.count:
            files = shlex.join(["--each", str(self._failed.path), "--failed", str(self._failed.next_path)])
            lines.append(
                f"{self._failed.path} has the {counted(self._failed.count, 'failed item')}. "
                f"To redo only those, keep the other options and give: {files}"
            )
        return "\n".join(lines)

    def _next_steps(self, need: Need) -> list[str]:
        commands, first, count = self._options.commands, self._first_with[need], self._needs[need]
        listing = commands.line("runs", "--pipeline", first.pipeline, "--need", need)
        return [
            f"{counted(count, 'item')} can't go on without a person, with {_WAITS_FOR[need]}:",
            *(f"  {line}" for line in commands.next_for(first, ())),
            *([f"  {listing}  # lists the others"] if count > 1 else []),
        ]

    def _after_the_cap(self) -> str:
        left, cap = counted(self._left, "item"), dollars(self._options.max_cost or 0)
        stop = f"The cap of {cap} stopped the batch with {left} left."
        if self._options.batch:
            return f"{stop} To go on, run the same command with a higher --max-cost."
        return (
            f"{stop} The same command goes on, and may spend as much again: only a --batch keeps its count."
        )
