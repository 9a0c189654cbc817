"""A run's timeline, drawn as a tree."""

from collections.abc import Sequence

from rich.text import Text
from rich.tree import Tree

from dalsegno.cli.lines import STYLES, item_line
from dalsegno.cli.terminal import preview, status_text, styled
from dalsegno.formatting import spent
from dalsegno.journal.codec import as_text
from dalsegno.redacted_runs import RedactedRun
from dalsegno.timeline.items import TimelineItem
from dalsegno.timeline.states import TaskStatus
from dalsegno.timeline.tasks import OmittedSteps, StepSummary, TaskTimeline

_LONGEST_DETAIL = 2000
_LONGEST_IN_HEADING = 60


def run_tree(shown: RedactedRun, *, verbose: bool, all_steps: bool = False) -> Tree:
    run, started = shown.run, shown.entries[0].at.astimezone()
    title = Text.assemble(styled(f"{run.pipeline} {run.run_id}  ", "bold"), status_text(run))
    facts = [f"{started:%Y-%m-%d %H:%M:%S}", spent(run.usage), *(f"{k}={v}" for k, v in run.labels.items())]
    tree = Tree(title + styled(f"\n{' · '.join(facts)}", "dim"), guide_style="dim")
    if verbose:
        tree.add(styled(f"inputs: {as_text(shown.inputs)}", "dim"))
    _add_tasks(tree, shown.tasks(all_steps=all_steps), verbose)
    return tree


def _add_tasks(tree: Tree, tasks: Sequence[TaskTimeline | OmittedSteps], verbose: bool) -> None:
    for task in tasks:
        if isinstance(task, OmittedSteps):
            tree.add(styled(f"… {task}. --all shows them.", "dim"))
            continue
        branch = tree.add(_heading(task, verbose))
        if verbose and task.step:
            _add_details(branch, {"prompt": task.step.prompt, "arguments": task.step.arguments})
        _add_tasks(branch, task.children, verbose)
        _add_items(branch, task.items, verbose)
        if raw := task.output and task.output.raw:
            branch.add(styled(f"= {raw if verbose else preview(raw)}", "italic"))


def _heading(task: TaskTimeline, verbose: bool) -> Text:
    text = styled(f"{task.name or 'The workflow'}  ", "bold")
    reason, style = "" if task.status is TaskStatus.SKIPPED else task.reason, STYLES[task.status.tone]
    if task.step:
        text += styled(task.status, style) + styled(f"  {_step_text(task.step)}")
        text += styled(f" → {reason if verbose else preview(reason)}" if reason else "", style)
    else:
        text += styled(f"{task.status}: {preview(reason)}" if reason else task.status, style)
    is_repeated = task.step and task.usage.model_calls == 1 and not task.children  # by the call's own line
    if task.usage.model_calls and task.status in (TaskStatus.DONE, TaskStatus.DEGRADED) and not is_repeated:
        text += styled(f"  {spent(task.usage)}", "dim")
    return text


def _step_text(step: StepSummary) -> str:
    label = step.label(_LONGEST_IN_HEADING)
    return f"{label}: {preview(step.prompt, _LONGEST_IN_HEADING)}" if step.prompt else label


def _add_items(task: Tree, items: Sequence[TimelineItem], verbose: bool) -> None:
    """A delegate's items go under the call to it."""
    delegates: dict[str, Tree] = {}
    for item in items:
        if item.is_minor:
            continue
        branch = task
        for request in item.within:
            if request.id not in delegates:
                delegates[request.id] = branch.add(styled(request.name, "bold"))
            branch = delegates[request.id]
        node = branch.add(item_line(item, in_full=verbose))
        for name, value in item.details.items() if verbose else ():
            shown = preview(as_text(value), _LONGEST_DETAIL) if name == "result" else value
            node.add(styled(shown if name == "traceback" else f"{name}: {shown}", "dim"))


def _add_details(step: Tree, details: dict[str, object]) -> None:
    """Add what the heading had to cut."""
    for name, value in details.items():
        if len(as_text(value)) > _LONGEST_IN_HEADING:
            step.add(styled(f"{name}: {preview(as_text(value), _LONGEST_DETAIL)}", "dim"))
