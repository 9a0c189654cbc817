"""A run's timeline, drawn as a tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.text import Text
from rich.tree import Tree

from dalsegno.cli.lines import STYLES, item_line
from dalsegno.cli.terminal import preview, status_text, styled
from dalsegno.formatting import local_time, spent
from dalsegno.journal.codec import as_text
from dalsegno.redacted_runs import RedactedRun
from dalsegno.timeline.items import TimelineItem
from dalsegno.timeline.states import TaskStatus
from dalsegno.timeline.tasks import OmittedSteps, StepSummary, TaskTimeline

_LONGEST_DETAIL = 2000
_LONGEST_IN_HEADING = 60


@dataclass(frozen=True)
class _Options:
    verbose: bool
    full: bool
    has_dates: bool  # the run spans several days


def run_tree(shown: RedactedRun, *, verbose: bool, all_steps: bool = False, full: bool = False) -> Tree:
    run, first, last = shown.run, shown.entries[0].at.astimezone(), shown.entries[-1].at.astimezone()
    options = _Options(verbose, full, has_dates=first.date() != last.date())
    title = Text.assemble(styled(f"{run.pipeline} {run.run_id}  ", "bold"), status_text(run))
    span = f"{local_time(first)} to {local_time(last)}" if options.has_dates else local_time(first)
    facts = [span, spent(run.usage), *(f"{k}={v}" for k, v in run.labels.items())]
    tree = Tree(title + styled(f"\n{' · '.join(facts)}", "dim"), guide_style="dim")
    if verbose and shown.inputs is not None:
        tree.add(styled(f"inputs: {as_text(shown.inputs)}", "dim"))
    _add_tasks(tree, shown.tasks(all_steps=all_steps), options)
    return tree


def _add_tasks(tree: Tree, tasks: Sequence[TaskTimeline | OmittedSteps], options: _Options) -> None:
    for task in tasks:
        if isinstance(task, OmittedSteps):
            tree.add(styled(f"… {task}. --all shows them.", "dim"))
            continue
        branch = tree.add(_heading(task, options.verbose))
        if options.verbose and task.step:  # add what the heading had to cut
            given = {"prompt": task.step.prompt, "arguments": task.step.arguments}
            _add_details(
                branch, {n: v for n, v in given.items() if len(as_text(v)) > _LONGEST_IN_HEADING}, options
            )
        _add_tasks(branch, task.children, options)
        _add_items(branch, task.items, options)
        if raw := task.output and task.output.raw:
            branch.add(styled(f"= {raw if options.verbose else preview(raw)}", "italic"))


def _heading(task: TaskTimeline, verbose: bool) -> Text:
    text = styled(f"{task.name or 'The workflow'}  ", "bold")
    reason = "" if task.status is TaskStatus.SKIPPED else task.reason
    style = STYLES[task.status.tone]
    if task.step:
        text += styled(task.status, style) + styled(f"  {_step_text(task.step)}")
        text += styled(f" → {reason if verbose else preview(reason)}" if reason else "", style)
    else:
        text += styled(f"{task.status}: {preview(reason)}" if reason else task.status, style)
    is_repeated = task.step and not task.children and [i.usage for i in task.items if i.usage] == [task.usage]
    if task.usage.model_calls and not is_repeated:  # by the line of its one call
        text += styled(f"  {spent(task.usage)}", "dim")
    return text


def _step_text(step: StepSummary) -> str:
    label = step.label(_LONGEST_IN_HEADING)
    return f"{label}: {preview(step.prompt, _LONGEST_IN_HEADING)}" if step.prompt else label


def _add_items(task: Tree, items: Sequence[TimelineItem], options: _Options) -> None:
    """A delegate's items go under the call to it."""
    delegates: dict[str, Tree] = {}
    day = None
    for item in items:
        if item.is_minor:
            continue
        branch, at = task, item.at.astimezone()
        for request in item.within:
            if request.id not in delegates:
                delegates[request.id] = branch.add(styled(request.name, "bold"))
            branch = delegates[request.id]
        if options.has_dates and at.date() != day:
            day = at.date()
            branch.add(styled(local_time(at), "bold dim"))
        node = branch.add(item_line(item, in_full=options.verbose))
        if options.verbose:
            _add_details(node, item.details, options)


def _add_details(node: Tree, details: Mapping[str, object], options: _Options) -> None:
    for name, value in details.items():
        text = as_text(value)
        if name != "traceback" and not options.full and len(text) > _LONGEST_DETAIL:
            text = f"{text[:_LONGEST_DETAIL]}… --full shows all {len(text):,} characters."
        node.add(styled(text if name == "traceback" else f"{name}: {text}", "dim"))
