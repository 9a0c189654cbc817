"""A run's timeline, drawn as a tree."""

from collections.abc import Sequence

from rich.text import Text
from rich.tree import Tree

from dalsegno.cli.lines import STYLES, line
from dalsegno.cli.terminal import preview, status_text, styled
from dalsegno.formatting import spent
from dalsegno.journal.codec import as_text
from dalsegno.outputs import EnsembleOutput
from dalsegno.redacted_runs import RedactedRun
from dalsegno.timeline import Step, TaskTimeline

_LONGEST_RESULT = 2000


def run_tree(shown: RedactedRun, *, verbose: bool) -> Tree:
    run, started = shown.run, shown.events[0].at.astimezone()
    title = Text.assemble(styled(f"{run.pipeline} {run.run_id}  ", "bold"), status_text(run))
    facts = [f"{started:%Y-%m-%d %H:%M:%S}", spent(run.usage), *(f"{k}={v}" for k, v in run.labels.items())]
    tree = Tree(title + styled(f"\n{' · '.join(facts)}", "dim"), guide_style="dim")
    if verbose:
        tree.add(styled(f"inputs: {as_text(shown.inputs)}", "dim"))
    for chapter in shown.task_timelines:
        branch = tree.add(_heading(run, chapter))
        _draw(branch, chapter.steps, verbose)
        if raw := chapter.output and chapter.output.raw:
            branch.add(styled(f"= {raw if verbose else preview(raw)}", "italic"))
    return tree


def _heading(run: EnsembleOutput, chapter: TaskTimeline) -> Text:
    name = chapter.name
    why = f": {preview(run.missing[name])}" if chapter.standing == "no output" else ""
    record = styled(f"{name}  ", "bold") + styled(chapter.standing + why, STYLES[chapter.tone])
    if name in run and run[name].usage.model_calls:
        record += styled(f"  {spent(run[name].usage)}", "dim")
    return record


def _draw(task: Tree, steps: Sequence[Step], verbose: bool) -> None:
    """A delegate's steps go under the call to it."""
    delegates: dict[str, Tree] = {}
    for step in steps:
        if not (text := line(step, in_full=verbose)):
            continue
        branch = task
        for request in step.within:
            if request.id not in delegates:
                delegates[request.id] = branch.add(styled(request.name, "bold"))
            branch = delegates[request.id]
        node = branch.add(text)
        for name, value in step.details.items() if verbose else ():
            shown = preview(as_text(value), _LONGEST_RESULT) if name == "result" else value
            node.add(styled(shown if name == "traceback" else f"{name}: {shown}", "dim"))
