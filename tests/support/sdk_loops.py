"""One loop for each API of the SDKs, written as their own docs write it."""

import json

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"amount": {"type": "integer"}}}


class Chat:
    tools = ({"type": "function", "function": {"name": "pay", "parameters": SCHEMA}},)
    history, final = "messages", "get_final_completion"

    def client(self, server, is_async=False, **options):
        kind = openai.AsyncOpenAI if is_async else openai.OpenAI
        return kind(base_url=f"{server.url}/v1", api_key="the-test-api-key", **options)

    def endpoint(self, client):
        return client.chat.completions

    def options(self, history, **more):
        return {"model": "gpt-4o-mini", self.history: history, "tools": self.tools, **more}

    def text(self, reply):
        return reply.choices[0].message.content

    def piece(self, event):
        return event.choices[0].delta.content

    def calls(self, reply):
        return [(c.id, json.loads(c.function.arguments)) for c in reply.choices[0].message.tool_calls or ()]

    def turns(self, reply, results):
        told = ({"role": "tool", "tool_call_id": id, "content": text} for id, text in results)
        return [reply.choices[0].message, *told]


class Responses(Chat):
    tools = ({"type": "function", "name": "pay", "parameters": SCHEMA, "strict": False},)
    history, final = "input", "get_final_response"

    def endpoint(self, client):
        return client.responses

    def text(self, reply):
        return reply.output_text

    def piece(self, event):
        return event.delta if event.type == "response.output_text.delta" else None

    def calls(self, reply):
        return [(c.call_id, json.loads(c.arguments)) for c in reply.output if c.type == "function_call"]

    def turns(self, reply, results):
        told = ({"type": "function_call_output", "call_id": id, "output": text} for id, text in results)
        return [*reply.output, *told]


class Messages(Chat):
    tools = ({"name": "pay", "input_schema": SCHEMA},)
    final = "get_final_message"

    def client(self, server, is_async=False, **options):
        kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        return kind(base_url=server.url, api_key="the-test-api-key", **options)

    def endpoint(self, client):
        return client.messages

    def options(self, history, **more):
        return super().options(history, **{"model": "claude-haiku-4-5", "max_tokens": 500, **more})

    def text(self, reply):
        return "".join(block.text for block in reply.content if block.type == "text")

    def piece(self, event):
        return getattr(getattr(event, "delta", None), "text", None)

    def calls(self, reply):
        return [(block.id, block.input) for block in reply.content if block.type == "tool_use"]

    def turns(self, reply, results):
        told = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
        return [{"role": "assistant", "content": reply.content}, {"role": "user", "content": told}]


APIS = {"chat": Chat(), "responses": Responses(), "messages": Messages()}


def user(text="Go"):
    return [{"role": "user", "content": text}]


def loop(api, client, pay, *, stream=False, history=None, seen=None):
    history, endpoint = history or user(), api.endpoint(client)
    while True:
        if stream:
            with endpoint.stream(**api.options(history)) as events:
                reply = getattr(events, api.final)()
        else:
            reply = endpoint.create(**api.options(history))
        if seen is not None:
            seen.append(reply)
        if not api.calls(reply):
            return api.text(reply)
        history += api.turns(reply, [(id, pay(**arguments)) for id, arguments in api.calls(reply)])


async def async_loop(api, client, pay, *, stream=False, history=None, seen=None):
    history, endpoint = history or user(), api.endpoint(client)
    while True:
        if stream:
            async with endpoint.stream(**api.options(history)) as events:
                reply = await getattr(events, api.final)()
        else:
            reply = await endpoint.create(**api.options(history))
        if seen is not None:
            seen.append(reply)
        if not api.calls(reply):
            return api.text(reply)
        history += api.turns(reply, [(id, await pay(**arguments)) for id, arguments in api.calls(reply)])
