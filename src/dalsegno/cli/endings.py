"""How a run's ending reads at the terminal: its cause, what is saved, and the exact command to go on."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from dalsegno.call_texts import inside_lines
from dalsegno.cli.terminal import preview, status_text, styled
from dalsegno.errors import saved_tasks
from dalsegno.formatting import counted, local_time, spent
from dalsegno.journal.codec import as_text
from dalsegno.journal.locations import printable_location
from dalsegno.outputs import EnsembleOutput, ExitReason, ReviewRequest, Status, effects_text
from dalsegno.redacted_runs import RedactedRun
from dalsegno.timeline.resumes import ResumeChoice
from dalsegno.timeline.states import TaskStatus

_MOST_REASONS = 20
_EXIT_CODES: dict[ExitReason | Status, int] = {
    ExitReason.COMPLETED: 0,
    ExitReason.ERROR: 1,
    ExitReason.USER_EXIT_EARLY: 3,
    ExitReason.TIMEOUT: 4,
    Status.WAITING: 5,
}


def exit_code(run: EnsembleOutput, *, strict: bool) -> int:
    if strict and run.is_complete and run.degraded:
        return 1
    return _EXIT_CODES.get(run.exit_reason or run.status, 1)


def worst_exit_code(codes: set[int]) -> int:
    """Of the codes other than 0, a lower one is worse."""
    return min(codes - {0}, default=0)


@dataclass(frozen=True)
class Commands:
    """Writes command lines that reach the same store as the one that is running."""

    store: str | None
    target: str
    next_command: str = "resume"

    @classmethod
    def for_run(cls, store: str | None, shown: RedactedRun) -> "Commands":
        """For a command that loads no pipeline. A file under the working folder has its short path."""
        return cls(store, (shown.target or "TARGET").removeprefix(f"{Path.cwd()}{os.sep}"))

    def line(self, *words: str) -> str:
        return shlex.join(
            ["dalsegno", *words, *(["--store", printable_location(self.store)] if self.store else [])]
        )

    def next_for(self, run: EnsembleOutput, choices: Sequence[ResumeChoice]) -> list[str]:
        if run.is_complete or run.status is Status.RUNNING:
            return []
        lines = []
        for call in run.unsettled_calls:
            which = ["--call", call.id] if len(run.unsettled_calls) > 1 else []
            done, retry = f"if {call.tool_name} took effect", "if it did not"
            if call.done_inside:
                done, retry = f"once the rest of {call.tool_name} is done", "once its effects are undone"
            lines += [
                f"{self.line('settle', run.run_id, '--done', *which)}  # {done}",
                f"{self.line('settle', run.run_id, '--retry', *which)}  # {retry}",
            ]
        for review in run.pending_reviews:
            which = ["--request", review.id]  # so that the line can never answer a later question
            others = ", ".join(f"--{action}" for action in review.actions[1:])
            lines.append(f"{self.line('review', run.run_id, '--approve', *which)}  # or {others}")
        if not run.rolled_back:
            resume = self.next_command, self.target, run.run_id
            lines += [self.line(*resume, *choice.options) + choice.comment for choice in choices]
        elif run.exit_reason is not ExitReason.USER_EXIT_EARLY:
            lines.append(self.line("rollback", self.target, run.run_id))
        return lines


def print_ending(console: Console, shown: RedactedRun, commands: Commands) -> None:
    run = shown.run
    for failure in run.side_errors[:3]:
        console.print(styled(f"Side error in {failure}", "yellow"))
    if run.is_complete:
        recovered = f", {counted(len(run.failures), 'failure')} on the way" if run.failures else ""
        console.print(
            styled(f"Run {run.run_id} ") + status_text(run) + styled(f": {spent(run.usage)}{recovered}")
        )
        if run.stale:
            console.print(styled("  Stale: the pipeline has changed since this result was made.", "yellow"))
        for reason in filter(None, [*_why_degraded(shown), shown.concerns]):
            console.print(styled(f"  {reason}", "yellow"))
    elif run.status is not Status.RUNNING:
        border = "red" if run.exit_reason is ExitReason.ERROR else "yellow"
        title = styled(f"Run {run.run_id}: ") + status_text(run)
        console.print(Panel(_ending_table(run), title=title, title_align="left", border_style=border))
        for command in commands.next_for(run, shown.resume_choices):  # unframed and unwrapped, to be copied
            console.print(styled(f"  {command}", "bold"), soft_wrap=True)


def _why_degraded(shown: RedactedRun) -> list[str]:
    run, steps = shown.run, shown.steps_with(TaskStatus.CAUGHT, TaskStatus.WAIVED)
    reasons = [
        *(
            f"{o.task_name}: {', '.join(dict.fromkeys(o.recovery_path))}"
            for o in run.completed_outputs
            if o.degraded
        ),
        *(f"{name}: {preview(why)}" for name, why in run.missing.items()),
    ]
    rest = len(reasons) + len(steps) - _MOST_REASONS
    for name, status in list(steps.items())[:_MOST_REASONS]:
        reasons.append(": ".join(filter(None, [name, status, preview(shown.reason(name))])))
    return [*reasons[:_MOST_REASONS], f"… and {rest:,} more"] if rest > 0 else reasons


def _ending_table(run: EnsembleOutput) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Cause", styled(run.cause or ""))
    for call in run.unsettled_calls:
        details = f"{call.tool_name} {preview(as_text(call.arguments), 500)}\n"
        details += f"idempotency key {call.idempotency_key}"
        inside = inside_lines(call.done_inside, call.begun_inside)
        more = "".join(f"\n{line}" for line in inside if line not in (run.cause or ""))
        table.add_row("Call", styled(f"{details}, started {local_time(call.started_at)}{more}"))
    for review in run.pending_reviews:
        table.add_row("Review", request_text(review, with_deadline=True))
    table.add_row("Saved", styled(f"{saved_tasks(run.completed_outputs)} · {spent(run.usage)}"))
    if run.effects:
        table.add_row("Effects", styled(effects_text(run.effects)))
    table.add_row("Next", styled(run.next_step or ""))
    return table


def request_text(request: ReviewRequest, *, with_deadline: bool) -> RenderableType:
    """Format a review request in full, since nobody should approve what they were not shown."""
    parts: list[Text] = [styled(request.prompt, "bold")]
    if request.problem:
        parts.append(styled(f"The last edit was refused: {request.problem}", "red"))
    if request.tool_name:
        parts.append(styled(f"{request.tool_name} {as_text(request.arguments or '')}"))
    if request.output and (request.output.raw or request.output.degraded):
        parts.append(styled("(degraded) " * request.output.degraded, "yellow") + styled(request.output.raw))
    if with_deadline and request.deadline:
        parts.append(styled(time_left(request.deadline), "yellow"))
    return Group(*parts)


def time_left(deadline: datetime) -> str:
    return f"{timedelta(seconds=max(0, round((deadline - datetime.now(UTC)).total_seconds())))} left"
