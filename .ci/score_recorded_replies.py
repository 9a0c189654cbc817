"""Checks that no good reply in a file of real ones is flagged or misread.

Usage: python .ci/score_recorded_replies.py REPLIES.jsonl.gz

Each line holds an `id`, the `api`, whether the reply was `streamed`, the `request` (or null), the `reply`,
and the `text` and `calls` that it should be read as. Whole Chat Completions and Messages replies go through
the adapters and the checks. Of the others, only the text goes through the checks. Exits with 1 on any miss.
"""

import argparse
import asyncio
import gzip
import json
import sys
from pathlib import Path
from typing import Any

from dalsegno import Failure
from dalsegno.models import Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.models.checks import check_model_reply
from dalsegno.models.settings import TOKEN_LIMITS
from dalsegno.testing import ScriptedServer, http

Row = dict[str, Any]

ADAPTERS = {"chat": ScriptedServer.openai, "messages": ScriptedServer.anthropic}
TEXT_KEYS = ("system", "instructions", "input", "content", "text", "arguments", "output")


def prompt_text(part: object, key: str = "") -> str:
    """All the text that a request sent, without its images and files."""
    if isinstance(part, dict):
        return "".join(prompt_text(value, name) for name, value in part.items() if name != "tools")
    if isinstance(part, list):
        return "".join(prompt_text(each, key) for each in part)
    return f"{part}\n" if isinstance(part, str) and key in TEXT_KEYS else ""


def request_of(row: Row) -> Request:
    """A request with the recorded one's tools, output schema, token limit and text."""
    sent = row["request"] or {}
    functions = [tool.get("function", tool) for tool in sent.get("tools") or ()]
    names = dict.fromkeys(function["name"] for function in functions if "name" in function)
    formats = [
        (sent.get("response_format") or {}).get("json_schema"),
        (sent.get("output_config") or {}).get("format"),
        (sent.get("text") or {}).get("format"),
    ]
    return Request(
        system="",
        messages=(Message("user", prompt_text(sent)),),
        tools=tuple(ToolSchema(name, "", {"type": "object"}) for name in names),
        output_schema=next((each.get("schema") for each in formats if each), None),
        settings={name: sent[name] for name in (*TOKEN_LIMITS, "n") if name in sent},
    )


def mistake(row: Row, reply: Reply, request: Request) -> str | None:
    checked = check_model_reply(reply, request)
    if checked.failure:
        return f"flagged as {checked.failure}"
    if checked.reply.text.strip() != row["text"]:
        return f"its text is read as {checked.reply.text[:80]!r}"
    calls = [[call.name, json.loads(call.arguments)] for call in checked.reply.tool_calls]
    return None if calls == row["calls"] else f"its calls are read as {calls}"


async def play_whole(rows: list[Row]) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    with ScriptedServer(*(http(200, row["reply"]) for row in rows)) as server:
        for row in rows:
            model, request = ADAPTERS[row["api"]](server), request_of(row)
            try:
                found[row["id"]] = mistake(row, await model.complete(request), request)
            except Failure as failure:
                found[row["id"]] = f"raised {failure}"
    return found


def play_text(row: Row) -> str | None:
    calls = tuple(ToolCall("id", name, json.dumps(arguments)) for name, arguments in row["calls"])
    return mistake(row, Reply(row["text"], calls), request_of(row))


def main() -> int:
    parser = argparse.ArgumentParser(description="Run the reply checks on recorded replies.")
    parser.add_argument("replies", type=Path, help="a gzipped JSON Lines file")
    with gzip.open(parser.parse_args().replies) as lines:
        rows = [json.loads(line) for line in lines]
    found = asyncio.run(play_whole([row for row in rows if row["api"] in ADAPTERS and not row["streamed"]]))
    whole = len(found)
    found |= {row["id"]: play_text(row) for row in rows if row["id"] not in found}
    wrong = [f"{id}: {problem}" for id, problem in found.items() if problem]
    summary = f"{len(found) - len(wrong)} of {len(found)} replies pass, {whole} of them through an adapter"
    print(*wrong, summary, sep="\n")
    return 1 if wrong or not whole else 0


if __name__ == "__main__":
    sys.exit(main())
