"""A model that answers from a script."""

from dalsegno.failures import classify_response
from dalsegno.models import Model, Reply, Request
from dalsegno.testing.script import HttpReply, Responder, Script, Step


class ScriptedModel(Model):
    """Answers each request with the next step, then with `respond`, or else raises an `AssertionError`.

    A scripted answer or call reports 100 input tokens, 20 output tokens and $0.001.

    Attributes:
        requests: Every request so far, in order.
    """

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
        self.requests.append(request)
        response = await self._script.next_response(request)
        if isinstance(response, HttpReply):
            body = (
                response.body.decode(errors="replace") if isinstance(response.body, bytes) else response.body
            )
            raise classify_response(response.status, response.headers, body)
        if isinstance(response, BaseException):
            raise response
        return response

    def __repr__(self) -> str:
        return f"<ScriptedModel {self.name}>"
