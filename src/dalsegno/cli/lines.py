"""An event in one line, for live progress and for the tree of `show`."""

from typing import Any

from rich.text import Text

from dalsegno.cli.terminal import preview, styled, tokens_and_cost
from dalsegno.failures import Failure
from dalsegno.outputs import Event, Usage

_MOVES = {"fall_back": "falling back", "give_up": "giving up", "skip": "trying the next"}
_AFTER_FAILURE = {
    "stop": "",
    "fall_back": "; its fallback takes over",
    "go_on": "; optional, so the run goes on",
}
_TOLD = {
    "correction": "answer sent back",
    "reminder": "reminded of a required delegate",
    "loop_warning": "warned that it is repeating itself",
    "revision": "asked to revise",
}
_VERDICTS = {
    "reused": "not run again; got its recorded result",
    "invalid": "invalid call, sent back",
    "failed": "the model was told that it failed",
    "declined": "declined",
    "sent_back": "sent back by the reviewer",
    "over_cap": "refused, over its cap",
}


def line(event: Event, *, in_full: bool = False) -> Text | None:
    """`None` for an event that says nothing new to a person."""
    data = event.data
    failure = Failure.from_dict(data["failure"]) if data.get("failure") else None
    why = "" if failure is None else failure.message if in_full else preview(failure.message)
    match event.type:
        case "model_replied":
            return _reply(data)
        case "attempt_failed" if failure:
            status = f" (HTTP {failure.status_code})" if failure.status_code else ""
            move = _MOVES.get(data["move"], f"retrying in {data['wait']:.1f} s")
            head = styled(f"✗ {failure.source}: {failure.kind}{status}", "red")
            return Text.assemble(head, styled(f" → {move}", "yellow"), styled(f"  {why}", "dim"))
        case "model_told":
            return styled(f"↩ {_TOLD[data['purpose']]}", "yellow") + styled(f"  {why}", "dim")
        case "call_finished":
            name = f"{data['fallback']}, in place of {data['tool']}" if data["fallback"] else data["tool"]
            undo = "undo: " if data["call"].startswith("undo") else ""
            return styled(f"✓ {undo}{name}") + styled(
                f"  {data['seconds']:.1f} s{', late' * data['late']}", "dim"
            )
        case "call_answered" if data["verdict"] in _VERDICTS:
            return styled(f"↩ {data['tool']}: {_VERDICTS[data['verdict']]}", "yellow") + styled(
                f"  {why}", "dim"
            )
        case "call_settled":
            return styled(
                f"call {data['call']} settled as {'done' if data['done'] else 'not done'} by {data['by']}"
            )
        case "review_requested":
            return styled(f"? review of {data['tool'] or 'the task'} asked for", "cyan")
        case "review_decided":
            return styled(f"{data['action']}, by {data['by']}", "cyan")
        case "review_expired":
            return styled("nobody answered in time", "yellow")
        case "task_failed":
            return styled(f"✗ {data['error']}{_AFTER_FAILURE[data['then']]}", "bold red")
        case "task_reset":
            return styled("starts over", "yellow")
    return None


def _reply(data: dict[str, Any]) -> Text:
    text = styled(f"✓ {data['model']}")
    for label, holds in (("fallback", data["fallback"]), ("context clipped", data["clipped_to"])):
        if holds:
            text.append(f" ({label})", "yellow")
    return text + styled(f"  {tokens_and_cost(Usage(**data['usage']))}, {data['seconds']:.1f} s", "dim")
