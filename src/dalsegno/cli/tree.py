"""A run as a tree: its tasks, and under each its attempts, waits, fallbacks and reviews."""

from collections import defaultdict
from collections.abc import Sequence

from rich.text import Text
from rich.tree import Tree

from dalsegno.cli.lines import line
from dalsegno.cli.terminal import preview, spent, standing, styled
from dalsegno.journal.state import as_text
from dalsegno.outputs import EnsembleOutput, Event


def run_tree(run: EnsembleOutput, events: Sequence[Event], *, verbose: bool) -> Tree:
    started = events[0].at.astimezone()
    title = Text.assemble(styled(f"{run.pipeline} {run.run_id}  ", "bold"), standing(run))
    facts = [f"{started:%Y-%m-%d %H:%M:%S}", spent(run.usage), *(f"{k}={v}" for k, v in run.labels.items())]
    tree = Tree(title + styled(f"\n{' · '.join(facts)}", "dim"), guide_style="dim")
    if verbose:
        tree.add(styled(f"inputs: {as_text(events[0].data['inputs'])}", "dim"))

    by_task: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.task_name:
            by_task[event.task_name].append(event)
    claims = [event for event in events if event.type in ("run_started", "run_resumed")]
    for name in dict.fromkeys([*claims[-1].data["tasks"], *by_task]):
        branch = tree.add(_heading(run, name, by_task[name]))
        _Branch(branch, verbose).draw(by_task[name], resumes=[claim.seq for claim in claims[1:]])
        for output in (*run.completed_outputs, *run.pending_outputs):
            if output.task_name == name and output.raw:
                branch.add(styled(f"= {output.raw if verbose else preview(output.raw)}", "italic"))
    return tree


def _heading(run: EnsembleOutput, name: str, events: Sequence[Event]) -> Text:
    heading = styled(f"{name}  ", "bold")
    if name in run:
        output = run[name]
        heading += styled("done, degraded", "yellow") if output.degraded else styled("done", "green")
        return heading + styled(f"  {spent(output.usage)}" if output.usage.model_calls else "", "dim")
    if name in run.missing:
        return heading + styled(f"no output: {preview(run.missing[name])}", "yellow")
    if any(call.task_name == name for call in run.unsettled_calls):
        return heading + styled("outcome unknown", "red")
    if any(review.task_name == name for review in run.pending_reviews):
        return heading + styled("waiting for review", "yellow")
    if not events:
        return heading + styled("not started", "dim")
    return heading + (
        styled("failed", "red") if events[-1].type == "task_failed" else styled("unfinished", "yellow")
    )


class _Branch:
    """One task's events. A delegate's go under the call to it."""

    def __init__(self, node: Tree, verbose: bool) -> None:
        self._verbose = verbose
        self._scopes = {"": node}
        self._calls: dict[str, tuple[str, dict[str, str]]] = {}  # by id: its scope, and what the model asked

    def draw(self, events: Sequence[Event], resumes: Sequence[int]) -> None:
        previous = events[0].seq if events else 0
        for event in events:
            if any(previous < seq < event.seq for seq in resumes):
                self._scopes[""].add(styled("· resumed", "dim"))
            previous = event.seq
            for n, request in enumerate(event.data.get("tool_calls", ()), 1):
                self._calls[f"{event.seq}.{n}"] = event.data["scope"], request
            if text := line(event, in_full=self._verbose):
                scope, request = self._calls.get(
                    event.data.get("call") or "", (event.data.get("scope", ""), {})
                )
                node = self._node(scope).add(text)
                for detail in _details(event, request) if self._verbose else ():
                    node.add(styled(detail, "dim"))

    def _node(self, scope: str) -> Tree:
        if scope not in self._scopes:
            parent, request = self._calls[scope]
            self._scopes[scope] = self._node(parent).add(styled(request["name"], "bold"))
        return self._scopes[scope]


def _details(event: Event, request: dict[str, str]) -> list[str]:
    """Replies and handlers' results are left out: a guardrail may have blocked them."""
    data = event.data
    if event.type == "call_finished" and request:
        return [f"arguments: {request['arguments']}", f"result: {preview(as_text(data['result']), 2000)}"]
    if event.type in ("attempt_failed", "task_failed") and (
        data.get("call") or data["failure"]["category"] == "severe"
    ):
        return [data["failure"]["traceback"].rstrip()] if data["failure"]["traceback"] else []
    return []
