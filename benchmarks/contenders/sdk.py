"""A loop of one's own around OpenAI's client."""

import asyncio
import json

from openai import AsyncOpenAI

from benchmarks.contenders.floor import READ
from benchmarks.contenders.pipeline import TURN_LIMIT, Pipeline, Setup
from benchmarks.workload import INSTRUCTIONS, MODEL


class Loop(Pipeline):
    """As such loops do, it tells the model of any error in a call."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.client = AsyncOpenAI(base_url=setup.url, api_key=setup.key)

    async def ask(self, prompt: str, book: str) -> str:
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": prompt}]
        tools = [{"type": "function", "function": READ}]
        for _ in range(self.setup.max_turns or TURN_LIMIT):
            reply = await self.client.chat.completions.create(model=MODEL, messages=messages, tools=tools)
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message)
            for call in message.tool_calls:
                result = await self._answer(call.function)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        raise RuntimeError("The model took too many turns.")

    async def _answer(self, call) -> str:
        try:
            function = {"read": self.setup.tool}[call.name]
            async with asyncio.timeout(self.setup.tool_timeout):
                return await function(**json.loads(call.arguments))
        except Exception as error:
            return f"Error: {error}"
