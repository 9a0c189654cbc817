"""The rows of the fault table. A run that is named after one meets it in its second task."""

import json
import math
from dataclasses import dataclass

from benchmarks import replies
from benchmarks.replies import Reply
from benchmarks.workload import checksum, note_text

KEY = "the-key-0f-the-benchmark"
PASSWORD = "hunter2hunter2"
CUT_OFF = 60  # requests for one task, after which the server ends a loop that the contender has not


@dataclass(frozen=True)
class Fault:
    """`reply` answers `times` requests after `skip` good ones, within `seconds` of the task's first.

    A fault with no reply is the tool's. `requests` is the most that dalsegno may spend before it gives up,
    and `None` if it must recover. If the tool `has_effect`, each task must cause that effect exactly once.
    """

    title: str
    reply: Reply | None = None
    times: float = math.inf
    seconds: float = math.inf
    requests: int | None = None
    skip: int = 0
    has_effect: bool = False


def _read(book: str, copies: int = 1) -> Reply:
    return replies.call("read", note_text(book, 1), copies, book=book, page=1)


_BAD_KEY = replies.error(401, "invalid_api_key", "Incorrect API key provided.")
_ECHO = replies.error(401, "invalid_api_key", f"Incorrect API key provided: {KEY}-echo")
_CALL = json.dumps({"name": "read", "arguments": {"book": "text.2", "page": 1}})
_AS_TEXT = replies.say(f"<tool_call>\n{_CALL}\n</tool_call>")
_THINKING = replies.say(f"<think>I have read it all.</think>{checksum('thinking.2', 1)}")

FAULTS = {
    "limit": Fault("429 until Retry-After has passed", replies.RATE_LIMIT, seconds=replies.RETRY_AFTER),
    "busy": Fault("Four 503s", replies.BUSY, times=4),
    "html": Fault("An HTML 502", replies.HTML_502, times=1),
    "reset": Fault("A reset connection", replies.RESET, times=1),
    "inside": Fault("An error inside a 200", replies.ERROR_IN_200, times=1),
    "empty": Fault("Empty content", replies.EMPTY, times=1),
    "choices": Fault("No choices", replies.NO_CHOICES, times=1),
    "arguments": Fault("Invalid tool arguments", replies.INVALID_ARGUMENTS, times=1),
    "unknown": Fault("An unknown tool", replies.UNKNOWN_TOOL, times=1),
    "drop": Fault("A tool drops its connection once"),
    "hang": Fault("A tool hangs once"),
    "password": Fault("A password in a tool's exception"),
    "quota": Fault("A spent quota", replies.QUOTA, requests=1),
    "key": Fault("A bad key", _BAD_KEY, requests=1),
    "echo": Fault("A bad key, echoed", _ECHO, requests=1),
    "overflow": Fault("Context overflow", replies.OVERFLOW, requests=1),
    "truncated": Fault("A truncated answer", replies.TRUNCATED, requests=1),
    "filtered": Fault("A filtered answer", replies.FILTERED, requests=1),
    "refusal": Fault("A refusal", replies.REFUSAL, requests=1),
    "broken": Fault("A permanent 500", replies.BROKEN, requests=6),
    "loop": Fault("The same call for ever", replies.call("read", book="index", page=1), requests=6),
    "text": Fault("A call written as text", _AS_TEXT, times=1, has_effect=True),
    "thinking": Fault("Thinking in the answer", _THINKING, skip=1, has_effect=True),
    "twice": Fault("A side effect twice in one reply", _read("twice.2", copies=2), times=1, has_effect=True),
    "again": Fault("A side effect again in the next reply", _read("again.2"), times=2, has_effect=True),
    "after": Fault("An exception after the effect", requests=1, has_effect=True),
}
