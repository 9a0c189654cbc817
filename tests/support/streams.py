"""Read stream events as a page would."""

from collections import defaultdict


def shown(events):
    """Each task's pieces of text that stand after every `discard`. A finished call begins a new piece."""
    pieces = defaultdict(lambda: [""])
    for event in events:
        if event.type == "text":
            pieces[event.task_name][-1] += event.text
        elif event.type == "discard":
            pieces[event.task_name][-1] = ""
        elif event.type == "tool_finished":
            pieces[event.task_name].append("")
    return {name: kept for name, texts in pieces.items() if (kept := [text for text in texts if text])}


def types(events):
    """The events' types, with neighbouring pieces of text counted once."""
    names = [event.type for event in events]
    return [name for n, name in enumerate(names) if name != "text" or names[n - 1] != "text"]


def all_text(events):
    return "".join(event.text for event in events)


def until_error(stream):
    """The events, and the error that ended them."""
    events = []
    try:
        events.extend(stream)
    except Exception as error:
        return events, error
    raise AssertionError(f"The stream ended without an error: {events[-1]}")
