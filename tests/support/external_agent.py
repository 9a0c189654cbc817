"""The least that another framework's agent could be."""

import asyncio
import inspect
import json

from dalsegno.models import Message, Request, ToolSchema
from dalsegno.models.corrections import corrected
from dalsegno.workflows.external import (
    ExternalModel,
    ExternalTool,
    ModelCall,
    Session,
    current_host,
    declared_tool,
)


class Sender(ExternalModel):
    def __init__(self, model, request):
        self.name, self._model, self._request = model.name, model, request

    async def send(self, correction, on_text):
        messages = corrected(self._request.messages, correction) if correction else self._request.messages
        return await self._model.complete(Request("", messages, self._request.tools))


async def run_agent(model, *tools, prompt="Go"):
    session, messages = Session(current_host("The agent")), [Message("user", prompt)]
    functions = {each.__name__: each for each in tools}

    async def answer(asked):
        if asked.name not in functions:
            return Message("tool", "No such tool.", tool_call_id=asked.id)
        function = functions[asked.name]
        external = ExternalTool(
            name=asked.name,
            invoke=lambda arguments: function(**arguments),
            parameters={"properties": {name: {} for name in inspect.signature(function).parameters}},
            declared=declared_tool(function),
        )
        outcome = await session.call(asked, external)
        return Message("tool", outcome.text or json.dumps(outcome.data), tool_call_id=asked.id)

    while True:
        request = Request("", tuple(messages), tuple(ToolSchema(name, "", {}) for name in functions))
        asking = ModelCall(
            agent="Agent",
            request=request,
            models=[Sender(model, request)],
            key=[each.text for each in messages],
            step_tools=functions,
        )
        reply = await session.ask(asking)
        if not reply.tool_calls:
            return reply.text
        messages += [reply, *await asyncio.gather(*map(answer, reply.tool_calls))]
