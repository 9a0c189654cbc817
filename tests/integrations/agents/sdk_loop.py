"""An ordinary loop around OpenAI's client."""

import asyncio
import inspect
import json

from openai import AsyncOpenAI

from dalsegno import Tool, tool
from dalsegno.integrations.clients import wrap
from dalsegno.models.formats.chat import function_tool


async def run(url, tools, prompt, *, instructions="Be brief.", stream=False, durable=True):
    declared = [each if isinstance(each, Tool) else tool(each) for each in tools]
    functions = {each.name: each if durable else each.function for each in declared}
    options = {"tools": [function_tool(each.schema) for each in declared]} if tools else {}
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": prompt}]
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="test-key") as client:
        completions = (wrap(client, tools=declared) if durable else client).chat.completions
        while True:
            if stream:
                async with completions.stream(model="gpt-4o-mini", messages=messages, **options) as events:
                    reply = await events.get_final_completion()
            else:
                reply = await completions.create(model="gpt-4o-mini", messages=messages, **options)
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message)
            for call in message.tool_calls:
                result = await _answer(functions, call.function)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def _answer(functions, call):
    try:
        function, arguments = functions[call.name], json.loads(call.arguments)
        if inspect.iscoroutinefunction(getattr(function, "function", function)):
            result = await function(**arguments)
        else:
            result = await asyncio.to_thread(function, **arguments)
    except Exception as error:
        return f"Error: {error}"
    return result if isinstance(result, str) else json.dumps(result, default=str)
