"""A support chat in the browser. It survives a lost connection, a reload and a `kill -9` of this server.

    pip install fastapi uvicorn
    python examples/support/app.py   # then open http://127.0.0.1:8000, and ask for a refund of A-1002

The page can't approve a refund. The manager does, in another terminal:

    dalsegno ui

PORT sets another port, and MODEL a real model.
"""

import asyncio
import hashlib
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Body, Cookie, Depends, FastAPI, HTTPException, Query
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse
from fastapi.sse import EventSourceResponse
from pipeline import chat

from dalsegno import (
    ChatMessage,
    RunBusyError,
    RunMismatchError,
    StreamEvent,
    TaskExecutionError,
    ValidationError,
)
from dalsegno.workers import Worker

log = logging.getLogger("support")


@asynccontextmanager
async def with_a_worker(app: FastAPI) -> AsyncIterator[None]:
    """The worker carries on each turn that a manager has answered, or that a crash has interrupted."""
    worker = Worker(chat)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(worker.arun())
        yield
        worker.stop()


app = FastAPI(lifespan=with_a_worker, openapi_url=None)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])


def own_thread(support_session: Annotated[str, Cookie(min_length=32)]) -> str:
    """Name the thread by a hash of the cookie, so that nobody who reads the store can pose as a customer."""
    return hashlib.sha256(support_session.encode()).hexdigest()[:24]


Thread = Annotated[str, Depends(own_thread)]


@app.get("/")
def page(support_session: Annotated[str, Cookie()] = "") -> FileResponse:
    response = FileResponse(Path(__file__).with_name("index.html"), headers={"Cache-Control": "no-store"})
    if len(support_session) < 32:
        response.set_cookie("support_session", secrets.token_urlsafe(32), httponly=True, samesite="lax")
    return response


@app.get("/messages")
async def history(thread: Thread) -> list[dict]:
    return [public_message(message) for message in await chat.ahistory(thread)]


@app.post("/messages", response_class=EventSourceResponse)
async def send(
    thread: Thread,
    id: Annotated[str, Body(pattern=r"^[0-9a-f-]{1,36}$")],
    text: Annotated[str, Body(max_length=4000)],
) -> AsyncIterator[dict]:
    """Stream the reply. The turn goes on if the reader leaves, and the same id never starts a second one."""
    try:
        async for event in chat.astream(thread, text, message_id=id):
            yield public_event(event)
    except RunBusyError:
        yield {"type": "busy"}
    except (ValidationError, RunMismatchError) as error:  # empty text, or a used id with new text
        log.warning("%s", error)
        yield {"type": "refused"}
    except TaskExecutionError as error:  # the page learns from the history that the turn has failed
        log.error("%s", error)


async def own_turn(thread: Thread, id: str) -> str:
    for message in await chat.ahistory(thread):
        if message.message_id == id:
            return message.run_id
    raise HTTPException(404, "This conversation has no such message.")


@app.get("/messages/{id}/events", response_class=EventSourceResponse)
async def follow(
    run_id: Annotated[str, Depends(own_turn)], after: Annotated[int, Query(ge=0)] = 0
) -> AsyncIterator[dict]:
    """Go on with a reply from the last event that the page has had."""
    async for event in chat.runs.afollow(run_id, after=after):
        yield public_event(event)


# Events and messages also hold reviews, failures and tools' results. The customer gets only these fields.


def public_event(event: StreamEvent) -> dict:
    return {name: getattr(event, name) for name in ("type", "seq", "text", "tool_name", "call_id", "outcome")}


def public_message(message: ChatMessage) -> dict:
    names = ("role", "text", "message_id", "status", "exit_reason", "degraded")
    refunds = [each.arguments for each in message.effects if each.tool_name == "refund" and not each.undone]
    return {**{name: getattr(message, name) for name in names}, "refunds": refunds}


if __name__ == "__main__":
    chat.pipeline.check()  # a missing API key stops the server here
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ.get("PORT", 8000)))
