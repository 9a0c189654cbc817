"""Call a model directly, and write providers' replies."""

import asyncio

from dalsegno.failures import classify
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.testing import ScriptedServer, http

SEARCH = ToolSchema("search", "Search.", {"type": "object", "properties": {"query": {"type": "string"}}})


def request(*messages, system="Be brief.", **fields):
    turns = [Message("user", message) if isinstance(message, str) else message for message in messages]
    return Request(system, tuple(turns or [Message("user", "Hello")]), **fields)


def ask(model, *messages, **fields):
    return asyncio.run(model.complete(request(*messages, **fields)))


def failure_of(model, *messages, **fields):
    """The failure that the ladder would see, raised or returned."""
    try:
        return ask(model, *messages, **fields).flaw()
    except Exception as error:
        return classify(error)


def sent(provider, *messages, name="scripted", **fields):
    """The body that an adapter sends, once the server has accepted it."""
    with ScriptedServer("Fine.") as server:
        ask(getattr(server, provider)(name), *messages, **fields)
    return server.requests[0].body


def read(provider, step, name="scripted", **options):
    """The reply that an adapter makes of a step."""
    with ScriptedServer(step) as server:
        return ask(getattr(server, provider)(name, **options))


def turn(reply):
    """A reply and the results of its calls, as history."""
    said = Message("assistant", reply.text, reply.tool_calls, provider_data=reply.provider_data)
    return [said, *(Message("tool", "Found.", tool_call_id=call.id) for call in reply.tool_calls)]


def completion(finish_reason="stop", *, usage=None, choice=None, **message):
    first = {"message": {"content": "Text", **message}, "finish_reason": finish_reason, **(choice or {})}
    return http(200, {"choices": [first], "usage": usage})


def anthropic_message(stop_reason="end_turn", *, content=({"type": "text", "text": "Text"},), **fields):
    return http(200, {"content": content, "stop_reason": stop_reason, **fields})
