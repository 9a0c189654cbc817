"""Write requests and arguments as lines, and show how two of them differ."""

import json
import re
from collections.abc import Iterator, Sequence
from difflib import unified_diff
from itertools import takewhile
from typing import Any

from dalsegno.engine.recordings.requests import RequestData, from_lines
from dalsegno.failures import REDACTED
from dalsegno.failures.json_text import json_in

_MAX_LINES, _MAX_WIDTH = 80, 200
_CONTEXT = "  Output of the task "
_SCHEMA = "  Answer with only JSON that fits this schema:"


def request_lines(request: RequestData) -> tuple[list[str], list[list[str]]]:
    """Return the lines of what the agent is set up with, and those of each message."""
    setup = ["system:", *_text(from_lines(request["system"] or ""))]
    for tool in request["tools"] or ():
        setup += [f"tool {tool['name']}:", *_text(tool["description"]), *data_lines(tool["parameters"])]
    for name in ("output_schema", "settings"):
        setup += [f"{name}:", *data_lines(request[name])] if request[name] else []
    return setup, [[*_message(each)] for each in request["messages"]]


def _message(message: dict[str, Any]) -> Iterator[str]:
    yield f"{message['role']}{' (error)' * bool(message.get('is_error'))}:"
    yield from _text(from_lines(message["text"]))
    for call in message.get("calls", ()):
        yield from (f"  calls {call['name']}:", *_text(call["arguments"]))
    yield from (f"  file {file['name']} ({file['$file'][:12]})" for file in message.get("files", ()))


def _text(text: str) -> list[str]:
    """JSON is compared as data, since redaction may have changed its spacing."""
    if (data := json_in(text)) is not None:
        return data_lines(data)
    return [f"  {line}" for line in text.split("\n")] if text else []


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text or "{}")
    except (ValueError, RecursionError):
        return text


def data_lines(data: object) -> list[str]:
    text = json.dumps(data, indent=2, ensure_ascii=False, sort_keys=True)
    return [f"  {line}" for line in text.split("\n")]


def own_prompt(opening: Sequence[str]) -> list[str]:
    """The lines of a task's first message before the outputs of other tasks, and before its schema."""
    lines = [*takewhile(lambda line: not line.startswith((_CONTEXT, _SCHEMA)), opening)]
    return lines[:-1] if len(lines) < len(opening) else lines


def without_schema(opening: Sequence[str]) -> list[str]:
    at = opening.index(_SCHEMA) if _SCHEMA in opening else None
    return [*opening] if at is None else [*opening[: at - 1], *opening[at + 2 :]]


def are_equal(recorded: Sequence[str], now: Sequence[str]) -> bool:
    return len(recorded) == len(now) and all(map(_is_equal, recorded, now))


def _is_equal(recorded: str, now: str) -> bool:
    """What was redacted on either side matches any one word, as another secret or a test's dummy is."""
    return recorded == now or _covers(recorded, now) or _covers(now, recorded)


def _covers(redacted: str, other: str) -> bool:
    if REDACTED not in redacted:
        return False
    *parts, last = map(re.escape, redacted.split(REDACTED))
    first, *middle = parts
    pattern = first + "".join(rf"(?>\S*?{part})" for part in middle) + rf"\S*{last}"
    return re.fullmatch(pattern, other) is not None


def diff(recorded: Sequence[str], now: Sequence[str]) -> str:
    secrets = [line for line in recorded if REDACTED in line]
    now = [next((each for each in secrets if _is_equal(each, line)), line) for line in now]
    hunks = [*unified_diff(recorded, now, "recorded", "now", lineterm="")]
    lines = _narrowed(["..." if line.startswith("@@") else line for line in hunks])
    more = [f"... and {len(lines) - _MAX_LINES} more lines"] * (len(lines) > _MAX_LINES)
    return "\n".join([*lines[:_MAX_LINES], *more])


def _narrowed(lines: list[str]) -> list[str]:
    """Cut long lines. Of one that has changed, keep the part where it first differs."""
    removed, added = ([n for n, line in enumerate(lines) if n > 1 and line[0] == sign] for sign in "-+")
    starts = {}
    for old, new in zip(removed, added, strict=False):
        pairs = zip(lines[old][1:], lines[new][1:], strict=False)
        same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        starts[old] = starts[new] = same - _MAX_WIDTH // 4 if same > _MAX_WIDTH // 2 else 0

    def cut(line: str, start: int) -> str:
        if len(line) <= _MAX_WIDTH:
            return line
        end = start + _MAX_WIDTH
        return f"{line[0]}{'  ...' * bool(start)}{line[1 + start : end]}{'...' * (end < len(line))}"

    return [cut(line, starts.get(n, 0)) for n, line in enumerate(lines)]
