"""The least that a durable turn does: the SDK's raw `post`, and three synchronous commits."""

import json
import sqlite3

import httpx2
from openai import AsyncOpenAI

from benchmarks.contenders.pipeline import Pipeline, Setup
from benchmarks.workload import INSTRUCTIONS, MODEL

_PARAMETERS = {
    "type": "object",
    "properties": {"book": {"type": "string"}, "page": {"type": "integer"}},
    "required": ["book", "page"],
}
READ = {"name": "read", "description": "Read one page of a book.", "parameters": _PARAMETERS}


class Floor(Pipeline):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.client = AsyncOpenAI(base_url=setup.url, api_key=setup.key, max_retries=0)
        self.db = sqlite3.connect(setup.store)
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute("PRAGMA synchronous = FULL")
        self.db.execute("CREATE TABLE events (book TEXT, data TEXT)")

    async def ask(self, prompt: str, book: str) -> str:
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": prompt}]
        body = {"model": MODEL, "messages": messages, "tools": [{"type": "function", "function": READ}]}
        while True:
            response = await self.client.post(
                "/chat/completions", cast_to=httpx2.Response, content=json.dumps(body).encode()
            )
            reply = response.json()["choices"][0]["message"]
            self._commit(book, reply)
            if "tool_calls" not in reply:
                return reply["content"]
            [call] = reply["tool_calls"]
            self._commit(book, call)
            page = await self.setup.tool(**json.loads(call["function"]["arguments"]))
            result = {"role": "tool", "tool_call_id": call["id"], "content": page}
            self._commit(book, result)
            messages += [reply, result]

    def _commit(self, book: str, event: object) -> None:
        with self.db:
            self.db.execute("INSERT INTO events VALUES (?, ?)", (book, json.dumps(event)))


class Bare(Floor):
    """The floor without its commits. It streams as the SDK's own docs do."""

    async def ask_streaming(self, prompt: str):
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": prompt}]
        async for chunk in await self.client.chat.completions.create(
            model=MODEL, messages=messages, stream=True
        ):
            if chunk.choices:
                yield chunk.choices[0].delta.content or ""

    def _commit(self, book: str, event: object) -> None:
        pass
