"""An agent fails after a side effect, and a child lies between that try and the next. A person decides."""

import asyncio
from contextlib import suppress
from importlib import import_module

import pytest
from support.workflows import answer, crash_once, crashed

from dalsegno import Agent, Context, Decision, Flow, Recovery, TaskExecutionError, tool, workflow
from dalsegno.models import OpenAIModel
from dalsegno.testing import ScriptedServer, call, http

FRAMEWORKS = ["pydantic_ai_agent", "openai_agents_agent", "langchain_agent"]
each_way_in = pytest.mark.parametrize("module", ["ask", *FRAMEWORKS, "sdk_loop"])
two_ways_in = pytest.mark.parametrize("module", ["ask", "pydantic_ai_agent"])
NO = http(400, {"error": {"message": "No."}})


@tool(idempotent=True)
def log() -> None:
    """A step between two tries."""


class Shop:
    """Its agent refunds, and then meets the next of `setbacks` in place of answering."""

    def __init__(self, module, setbacks=(NO,)):
        self.paid, self._module, self._setbacks = [], module, list(setbacks)
        self.tools = [self.refund]

        @workflow
        async def raising(flow: Flow, n: int):
            await self.ask(flow)

        @workflow
        async def catching(flow: Flow, n: int):
            with suppress(Exception):
                await self.ask(flow)

        @workflow
        async def nested(flow: Flow, n: int):
            with suppress(TaskExecutionError):
                await flow.run(raising, {"n": n})

        self.children = {"raising": raising, "catching": catching, "nested": nested}

    async def refund(self, amount: int) -> str:
        """Pay the customer back."""
        self.paid.append(amount)
        return "receipt 7"

    def respond(self, request):
        if request.messages[-1].role != "tool":
            return call("refund", amount=30)
        return self._setbacks.pop(0) if self._setbacks else "Done."

    async def ask(self, flow, prompt="Refund", **options):
        if self._module == "ask":
            model = OpenAIModel("m", base_url=f"{self.server.url}/v1", api_key="test-key")
            return await flow.ask(Agent("Clerk", model=model, tools=self.tools), prompt)
        run = import_module(f"integrations.agents.{self._module}").run
        return await run(self.server.url, self.tools, prompt, **options)

    def tries(self, *places, **options):
        async def serve(flow: Flow):
            for n, place in enumerate(places):
                with suppress(TaskExecutionError):
                    await (self.ask(flow) if place == "parent" else flow.run(self.children[place], {"n": n}))
                await flow.call(log)
                if n == 0 and options.get("crashes"):
                    crash()

        crash = crash_once()
        return self.serve(serve, **options)

    def serve(self, function, *, crashes=False):
        """Return the refunds, and how often a person is asked. The person rejects each."""
        serve, asked = workflow(function, name="serve"), 0
        with ScriptedServer(respond=self.respond) as self.server:
            if crashes:
                crashed(serve)
            output = serve.run(run_id="r")
            while output.pending_reviews:
                assert serve.resume("r").pending_reviews == output.pending_reviews
                output, asked = answer(serve, decision=Decision.reject("It is paid.")), asked + 1
                assert output.is_complete or output.pending_reviews or self._module == "sdk_loop"
        return self.paid, asked


@each_way_in
@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize(
    "places", ["raising parent", "raising raising", "catching catching", "nested parent", "parent raising"]
)
def test_the_second_try_does_not_refund_unasked(module, places, crashes):
    assert Shop(module).tries(*places.split(), crashes=crashes) == ([30], 1)


@two_ways_in
@pytest.mark.parametrize(
    "places",
    ["raising parent parent", "raising catching parent", "parent catching raising", "catching parent nested"],
)
def test_nor_does_the_third(module, places):
    assert Shop(module, [NO, NO]).tries(*places.split()) == ([30], 2)


@two_ways_in
@pytest.mark.parametrize(
    "places", ["raising parent parent", "catching catching catching", "parent raising raising"]
)
def test_a_run_after_the_retry_has_ended_is_a_new_one(module, places):
    assert Shop(module).tries(*places.split()) == ([30, 30], 1)


@each_way_in
def test_with_no_setback_no_run_is_a_retry(module):
    assert Shop(module, []).tries("parent", "raising", "catching", "parent") == ([30] * 4, 0)


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("module", FRAMEWORKS)
def test_the_child_catches_the_frameworks_own_error(module, crashes):
    shop, crash = Shop(module, []), crash_once() if crashes else lambda: None

    @workflow
    async def child(flow: Flow):
        with suppress(Exception):
            await shop.ask(flow, has_one_turn=True)

    async def serve(flow: Flow):
        await flow.run(child)
        crash()
        await shop.ask(flow)

    assert shop.serve(serve, crashes=crashes) == ([30], 1)


@two_ways_in
def test_the_parent_cancels_the_child(module):
    shop, timeouts = Shop(module, []), []

    async def refund(amount: int) -> str:
        """Pay the customer back."""
        timeouts[-1].reschedule(0)
        return await shop.refund(amount)

    @workflow
    async def child(flow: Flow):
        await shop.ask(flow)

    async def serve(flow: Flow):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.05 if timeouts else None) as timeout:
                timeouts.append(timeout)
                await flow.run(child)
        await shop.ask(flow)

    shop.tools = [refund]
    assert shop.serve(serve) == ([30], 1)


@two_ways_in
@pytest.mark.parametrize("differs_by", ["key", "prompt"])
def test_a_child_with_a_key_or_another_prompt_is_no_retry(module, differs_by):
    shop = Shop(module)

    async def serve(flow: Flow):
        await flow.run(shop.children["catching"], {"n": 0})
        if differs_by == "key":
            await flow.run(shop.children["catching"], {"n": 0}, key="afresh")
        else:
            await shop.ask(flow, "Refund another")

    assert shop.serve(serve) == ([30, 30], 0)


@two_ways_in
def test_a_keyed_call_that_may_have_arrived_is_not_sent_under_another_key_unasked(module):
    shop = Shop(module)

    @tool(idempotent=True, recovery=Recovery(attempts=1))
    async def refund(amount: int, ctx: Context) -> str:
        """Pay the customer back."""
        shop.paid.append(ctx.idempotency_key)
        raise TimeoutError

    shop.tools = [refund]
    keys, asked = shop.tries("raising", "parent")

    assert (len(keys), asked) == (1, 1)


@each_way_in
def test_an_approved_repeat_is_made_once_and_no_resume_gets_past_a_rejection(module):
    shop = Shop(module, [NO, NO])

    @workflow
    async def serve(flow: Flow):
        for n in range(2):
            await flow.run(shop.children["catching"], {"n": n})
        await shop.ask(flow)
        await flow.review("Is that all?")

    with ScriptedServer(respond=shop.respond) as shop.server:
        serve.run(run_id="r")
        answer(serve)
        answer(serve, decision=Decision.reject("It is paid."))
        for retry_failed in False, True, False:
            serve.resume("r", retry_failed=retry_failed)

    assert shop.paid == [30, 30]


@each_way_in
@pytest.mark.parametrize("turns", [0, 3])
@pytest.mark.parametrize("retry_by", ["parent", "child"])
def test_the_parent_cancels_the_child_and_does_not_await_it(module, turns, retry_by):
    shop, is_paying = Shop(module, []), asyncio.Event()

    async def refund(amount: int) -> str:
        """Pay the customer back."""
        is_paying.set()
        await asyncio.sleep(0.2)
        return await shop.refund(amount)

    @workflow
    async def serve(flow: Flow):
        first = asyncio.create_task(flow.run(shop.children["raising"], {"n": 0}))
        await is_paying.wait()
        first.cancel()
        for _ in range(turns):
            await asyncio.sleep(0)
        await (shop.ask(flow) if retry_by == "parent" else flow.run(shop.children["raising"], {"n": 1}))

    shop.tools = [refund]
    with ScriptedServer(respond=shop.respond) as shop.server:
        assert (len(serve.run().pending_reviews), shop.paid) == (1, [30])
