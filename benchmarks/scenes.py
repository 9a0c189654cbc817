"""The model's part in the section `conversations`. Each answer shows that the request was whole."""

import base64
import hashlib
from typing import Any

from benchmarks import replies
from benchmarks.replies import Reply
from benchmarks.workload import note_text

Messages = list[dict[str, Any]]

LOOKUPS = 4


def lookups(messages: Messages) -> Reply:
    """Ask for several lookups in one reply, and then answer with their results."""
    if results := [message["content"] for message in messages if message["role"] == "tool"]:
        return replies.say(" ".join(results))
    functions = ({"name": "look_up", "arguments": f'{{"key": {key}}}'} for key in range(LOOKUPS))
    calls = [{"id": f"lookup_{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return replies.say(None, "tool_calls", tool_calls=calls)


def scan(messages: Messages) -> Reply:
    """Answer with the hash of the image."""
    (url,) = (part["image_url"]["url"] for part in messages[-1]["content"] if part["type"] == "image_url")
    return replies.say(hashlib.sha256(base64.b64decode(url.partition(",")[2])).hexdigest())


def thread(messages: Messages) -> Reply:
    """Answer with the note whose number is that of the user's and the assistant's messages so far."""
    return replies.say(note_text("thread", sum(each["role"] in ("user", "assistant") for each in messages)))


SCENES = {scene.__name__: scene for scene in (lookups, scan, thread)}
