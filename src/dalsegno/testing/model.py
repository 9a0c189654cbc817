"""A model that answers from a script."""

from dalsegno.failures import Failure, Kind, classify_response
from dalsegno.models import Model, Reply, Request
from dalsegno.models.base import OnText
from dalsegno.runtime.clock import current_clock
from dalsegno.testing.script import Break, EventStream, HttpReply, Responder, Script, Step, pieces

_BREAKS = {
    Break.DROPPED: (Kind.CONNECTION_LOST, "The connection dropped in the middle of the reply."),
    Break.STALLED: (Kind.TIMEOUT, "The reply stalled."),
    Break.UNFINISHED: (Kind.CONNECTION_LOST, "The reply ended with no finish."),
    Break.OVERLOADED: (Kind.OVERLOADED, "The server is overloaded."),
}


class ScriptedModel(Model):
    """Answers each request with the next step, then with `respond`, or else raises an `AssertionError`.

    A scripted answer or call reports 100 input tokens, 20 output tokens and $0.001.

    Attributes:
        requests: Every request so far, in order.
    """

    takes_files = True

    def __init__(self, *steps: Step, respond: Responder | None = None, name: str = "scripted") -> None:
        self.name = name
        self.requests: list[Request] = []
        self._script = Script(steps, respond)

    @property
    def unused(self) -> list[Step]:
        """The steps that no request has reached."""
        return self._script.unused

    @property
    def has_price(self) -> bool:
        return True

    async def complete(self, request: Request) -> Reply:
        return await self._play(request, lambda piece: None)

    async def stream(self, request: Request, on_text: OnText) -> Reply:
        if getattr(self.complete, "__func__", None) is not ScriptedModel.complete:
            return await self.complete(request)  # a subclass or a patch has its own way to answer
        return await self._play(request, on_text)

    async def _play(self, request: Request, on_text: OnText) -> Reply:
        self.requests.append(request)
        response = await self._script.next_response(request)
        if isinstance(response, HttpReply):
            raise _failure_of(response)
        if isinstance(response, BaseException):
            raise response
        for n, piece in enumerate(pieces(response.reply.text)):
            if n and response.delay:
                await current_clock().sleep(response.delay)
            on_text(piece)
        if response.fault is Break.STALLED:
            await current_clock().sleep(self.timeout)
        if response.fault:
            raise Failure(*_BREAKS[response.fault])
        return response.reply

    def __repr__(self) -> str:
        return f"<ScriptedModel {self.name}>"


def _failure_of(reply: HttpReply) -> Exception:
    if isinstance(reply.body, EventStream):
        return TypeError("An sse(...) step is in one provider's format, so it needs a ScriptedServer.")
    body = reply.body.decode(errors="replace") if isinstance(reply.body, bytes) else reply.body
    return classify_response(reply.status, reply.headers, body)
