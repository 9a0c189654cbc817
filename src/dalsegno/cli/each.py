"""`run --each` runs the pipeline for each line of a file, and prints a JSON line for each run."""

import json
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dalsegno.cli.endings import exit_code
from dalsegno.cli.terminal import console, preview, stdout_reserved, styled
from dalsegno.engine.run_ids import RunIds
from dalsegno.errors import RunMismatchError, ValidationError
from dalsegno.formatting import counted, spent
from dalsegno.outputs import EnsembleOutput, Usage
from dalsegno.pipeline import Pipeline
from dalsegno.spec.data import MAX_TEXT

MAX_PROBLEMS = 20


def run_batch_file(
    pipeline: Pipeline,
    path: Path,
    shared: dict[str, str],
    mapping: Callable[..., Generator[EnsembleOutput, None, None]],
    *,
    key: str | None,
    batch: str | None,
    strict: bool,
) -> int:
    """Return the worst exit code of all the runs. `mapping` is `pipeline.map` with its other options."""
    screen, totals = console(stderr=True), _Totals(strict)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    with TemporaryFile("w+", encoding="utf-8") as checked:  # a pipe can be read only once
        total = _copy_checked(pipeline, path, shared, RunIds(pipeline.name, key, batch), checked)
        checked.seek(0)
        outputs = mapping(map(json.loads, checked), key=key, batch=batch)
        bar = Progress(*columns, console=screen, redirect_stdout=False, disable=not screen.is_terminal)
        try:
            with stdout_reserved() as results, closing(outputs), bar:
                counter = bar.add_task("", total=total)
                for output in outputs:
                    print(json.dumps(output.to_dict()), file=results, flush=True)
                    totals.add(output)
                    bar.update(counter, advance=1, description=str(totals))
        except RunMismatchError:  # the same command again would not help
            raise
        except BaseException:
            screen.print(styled(totals.summary(total)), soft_wrap=True)
            raise
    screen.print(styled(totals.summary(total)), soft_wrap=True)
    return min(totals.exit_codes - {0}, default=0)


class _Totals:
    def __init__(self, strict: bool) -> None:
        self.exit_codes: set[int] = set()
        self._strict = strict
        self._endings: Counter[str] = Counter()
        self._labelled: Counter[str] = Counter()
        self._usage = Usage()
        self._first: dict[str, EnsembleOutput] = {}

    def add(self, output: EnsembleOutput) -> None:
        ending = output.exit_reason or output.status
        self.exit_codes.add(exit_code(output, strict=self._strict))
        self._endings[ending] += 1
        self._labelled += Counter(degraded=int(output.degraded), stale=int(output.stale))
        self._usage += output.usage
        if not output.is_complete:
            self._first.setdefault(ending, output)

    def __str__(self) -> str:
        counts = [f"{count:,} {ending}" for ending, count in self._endings.most_common()]
        labelled = ", ".join(f"{count:,} {label}" for label, count in self._labelled.items())
        return ", ".join(counts) + (f" ({labelled})" if labelled else "")

    def summary(self, total: int) -> str:
        lines = [f"{counted(total, 'item')}: {str(self) or 'none finished'} · {spent(self._usage)} in all"]
        for ending, output in self._first.items():
            lines.append(f"First {ending}: {output.run_id}. {preview(output.cause or '', 300)}")
        if self._endings["completed"] < total:
            lines.append("Run the same command again to go on with what is unfinished.")
        return "\n".join(lines)


def _copy_checked(pipeline: Pipeline, path: Path, shared: dict[str, str], ids: RunIds, copy: IO[str]) -> int:
    """Check every line before anything is spent, and return how many items there are."""
    total = 0
    problems: list[str] = []
    with closing(ids):
        for number, line in _lines(path):
            try:
                item = pipeline.program.accept(shared | _parsed(line))
                ids.of(item)
            except ValidationError as error:
                problems += [f"{path}, line {number}: {problem}" for problem in error.problems]
                if len(problems) >= MAX_PROBLEMS:
                    break
            else:
                total += 1
                print(json.dumps(item), file=copy)
    if problems or not total:
        raise ValidationError(*problems or [f"{path} has no items. Give one JSON object on each line."])
    return total


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT + 1), ""), 1):
                if len(line) > MAX_TEXT:
                    raise ValidationError(
                        f"{path}, line {number}: over {MAX_TEXT:,} characters. Split it up."
                    )
                if line.strip():
                    yield number, line.strip()
    except UnicodeDecodeError:
        raise ValidationError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ValidationError(f"{path} can't be read ({error.strerror}). Check the path.") from None


def _parsed(line: str) -> dict[str, Any]:
    try:
        item = json.loads(line)
    except json.JSONDecodeError as error:
        fault = f"not JSON ({error.msg} at column {error.colno})"
    except (ValueError, RecursionError):
        fault = "a number is too long, or it is nested too deep"
    else:
        if isinstance(item, dict):
            return item
        fault = "not a JSON object"
    raise ValidationError(f"{fault}. Give one JSON object on each line.")
