"""Checks that the adapters read every reply in a file of real ones, and take no cut stream for a success.

Usage: python .ci/score_recorded_replies.py REPLIES.jsonl.gz

Each line holds an `id`, the `api`, whether the reply was `streamed`, the `request` (or null), the `reply`,
and the `text` and `calls` that it should be read as. Each reply goes from a local server through an adapter
and the checks. A stream is also sent in random pieces, and cut at each event before its finish.
Exits with 1 on any miss.
"""

import argparse
import asyncio
import gzip
import json
import random
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.raw_server import RawServer

from dalsegno import Failure
from dalsegno.models import Message, Model, Reply, Request, ToolSchema
from dalsegno.models.checks import check_model_reply
from dalsegno.models.settings import TOKEN_LIMITS

Row = dict[str, Any]

TEXT_KEYS = ("system", "instructions", "input", "content", "text", "arguments", "output")
FINISH = re.compile(rb'"finish_reason": ?"\w|"type": ?"(message_stop|response\.completed)"')
LARGEST_PIECES = (40, 2_000)  # bytes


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


async def streamed(model: Model, request: Request) -> Reply:
    pieces: list[str] = []
    reply = await model.stream(request, pieces.append)
    if "".join(pieces) != reply.text:
        raise AssertionError(f"The pieces {pieces} do not add up to {reply.text!r}.")
    return reply


def split(stream: bytes, largest: int, seed: str) -> list[bytes]:
    rng, pieces, start = random.Random(seed), [], 0
    while start < len(stream):
        pieces.append(stream[start : (start := start + rng.randint(1, largest))])
    return pieces


async def play(row: Row, server: RawServer, counts: Counter[str]) -> str | None:
    model, request = server.model(row["api"]), request_of(row)
    if not row["streamed"]:
        server.answer(row["reply"])
        return mistake(row, await model.complete(request), request)
    stream = row["reply"].encode()
    server.stream(stream)
    reply = await streamed(model, request)
    counts["streams"] += 1
    for largest in LARGEST_PIECES:
        server.stream(*split(stream, largest, row["id"]))
        if await streamed(model, request) != reply:
            return f"it is read differently in pieces of up to {largest} bytes"
    events = re.split(rb"(?<=\n\n)|(?<=\r\n\r\n)", stream)
    for cut in range(next(n for n, event in enumerate(events) if FINISH.search(event)) + 1):
        server.stream(b"".join(events[:cut]))
        counts["cuts"] += 1
        try:
            if not check_model_reply(await streamed(model, request), request).failure:
                return f"it passes when cut after {cut} events"
        except Failure:
            continue
    return mistake(row, reply, request)


async def play_all(rows: list[Row], counts: Counter[str]) -> list[str]:
    wrong = []
    async with RawServer() as server:
        for row in rows:
            try:
                problem = await play(row, server, counts)
            except Failure as failure:
                problem = f"raised {failure}"
            wrong += [f"{row['id']}: {problem}"] if problem else []
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description="Play recorded replies through the adapters.")
    parser.add_argument("replies", type=Path, help="a gzipped JSON Lines file")
    with gzip.open(parser.parse_args().replies) as lines:
        rows = [json.loads(line) for line in lines]
    counts: Counter[str] = Counter()
    wrong = asyncio.run(play_all(rows, counts))
    passed = f"{len(rows) - len(wrong)} of {len(rows)} replies pass"
    print(*wrong, f"{passed}, with {counts['streams']} streams cut in {counts['cuts']} places", sep="\n")
    return 1 if wrong or not counts["cuts"] else 0


if __name__ == "__main__":
    sys.exit(main())
