"""The steps that a loop takes for its model follow the rules for a model's calls."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool

import httpx2
import pytest
from integrations.agents import sdk_loop
from openai import OpenAI
from support.payments import paying
from support.pipelines import fails
from support.sdk_loops import APIS, async_loop, loop, user

from dalsegno import (
    AgentExecutionError,
    Decision,
    Failure,
    Flow,
    MaxIterationsExceededError,
    OutcomeUnknownError,
    Review,
    Runs,
    SyncFlow,
    TaskExecutionError,
    ValidationError,
    tool,
    workflow,
)
from dalsegno.integrations.clients import wrap
from dalsegno.models import ToolCall
from dalsegno.testing import ScriptedServer, call, http

pytestmark = pytest.mark.usefixtures("clock")
each_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)
CHAT, RESPONSES, _ = APIS.values()
PAY = call("pay", amount=5)


def hosting(server, pay, answer=None, api=CHAT):
    def host():
        return loop(api, wrap(api.client(server), tools=[pay]), answer or pay)

    return workflow(host)


def telling(pay):
    def answer(**arguments):
        try:
            return pay(**arguments)
        except Exception as error:
            return f"Error: {error}"

    return answer


@each_api
def test_a_repeated_side_effect_gets_the_recorded_result_and_degrades_the_run(api):
    pay, paid = paying()
    with ScriptedServer(PAY, PAY, http(401), "Paid.") as server:
        fails(AgentExecutionError, hosting(server, pay, api=api).run, run_id="r")
        output = hosting(server, pay, api=api).resume("r")
    assert (paid, output.degraded) == ([5], True)
    assert str(server.requests[-1].body).count("paid 5") == 2


def test_a_new_user_message_allows_the_same_side_effect_again():
    pay, paid = paying()

    def host():
        client, history = wrap(CHAT.client(server), tools=[pay]), user()
        history.append({"role": "assistant", "content": loop(CHAT, client, pay, history=history)})
        return loop(CHAT, client, pay, history=[*history, *user("Again")])

    with ScriptedServer(PAY, "Paid.", PAY, "Paid.") as server:
        assert not workflow(host).run().degraded
    assert paid == [5, 5]


def test_a_loop_is_followed_through_previous_response_id():
    pay, paid = paying()
    asked = {"type": "function_call", "call_id": "c", "name": "pay", "arguments": '{"amount": 5}'}
    said = {"type": "message", "content": [{"type": "output_text", "text": "Paid."}]}
    bodies = (
        {"id": f"r{n}", "status": "completed", "output": [x]} for n, x in enumerate([asked, asked, said])
    )
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=next(bodies)))
    plain = OpenAI(api_key="the-test-api-key", http_client=httpx2.Client(transport=transport))

    def host():
        client, more = wrap(plain, tools=[pay]), {}
        while calls := RESPONSES.calls(got := client.responses.create(**RESPONSES.options(user(), **more))):
            told = RESPONSES.turns(got, [(id, pay(**arguments)) for id, arguments in calls])[-1:]
            more = {"previous_response_id": got.id, "input": told}

    assert workflow(host).run().degraded
    assert paid == [5]


@pytest.mark.parametrize("stream", [False, True])
def test_two_loops_on_one_client_stay_apart_though_their_calls_are_alike(stream):
    pay, paid = paying()
    runs = []

    def respond(request):
        return "Paid." if request.messages[-1].role == "tool" else ToolCall("call_0", "pay", '{"amount": 5}')

    async def host(flow):
        async with wrap(CHAT.client(server, True), tools=[pay]) as client:
            loops = (async_loop(CHAT, client, partial(flow.call, pay), stream=stream) for _ in range(2))
            runs.append(await asyncio.gather(*loops))
        await flow.review("Fine?")

    with ScriptedServer(respond=respond) as server:
        (review,) = workflow(host).run(run_id="r").pending_reviews
        Runs().decide(review.id, Decision.approve())
        assert not workflow(host).resume("r").degraded
    assert (paid, len(server.requests), runs) == ([5, 5], 4, [["Paid."] * 2] * 2)


@pytest.mark.parametrize(("later", "is_degraded"), [([PAY], False), ([], True)])
@pytest.mark.parametrize("first", ["fails", "is mistaken"])
def test_a_failure_that_the_loop_catches_degrades_the_run_until_it_is_made_good(first, later, is_degraded):
    pay, paid = paying(*[Failure("bad_request", "Not now.")] * (first == "fails"))
    with ScriptedServer(PAY if first == "fails" else call("pay", sum=5), *later, "Done.") as server:
        assert hosting(server, pay, telling(pay)).run().degraded == is_degraded
    assert paid == [5] * len(later)


def test_a_loop_cannot_swallow_an_unknown_outcome():
    pay, paid = paying(TimeoutError())
    with ScriptedServer(PAY, "Paid.") as server:
        host = hosting(server, pay, telling(pay))
        fails(OutcomeUnknownError, host.run, run_id="r")
        Runs().settle("r", done=True, result="paid by hand")
        assert (host.resume("r").raw, paid) == ("Paid.", [5])
    assert server.requests[-1].body["messages"][-1]["content"] == "paid by hand"


def test_a_review_parks_the_loop():
    pay, paid = paying(review=Review("Pay?"))
    with ScriptedServer(PAY, "Paid.") as server:
        (review,) = hosting(server, pay).run(run_id="r").pending_reviews
        assert paid == []
        Runs().decide(review.id, Decision.approve())
        assert (hosting(server, pay).resume("r").raw, paid) == ("Paid.", [5])


def test_a_call_that_is_answered_with_no_step_is_labelled_for_good():
    pay, _ = paying()

    def answer(amount):
        return pay.function(amount) if amount == 5 else pay(amount)

    with ScriptedServer(PAY, call("pay", amount=6), "Paid.") as server:
        output = hosting(server, pay, answer).run()
    assert output.degraded
    assert "took no step for it" in str(output.failures)


def test_a_requested_tool_is_a_step_in_a_thread_pool():
    pay, paid = paying()
    with ScriptedServer(PAY, PAY, "Paid.") as server, ThreadPoolExecutor() as pool:
        hosting(server, pay, lambda amount: pool.submit(pay, amount).result()).run()
    assert paid == [5]


def test_a_requested_tool_is_refused_in_a_thread_where_it_would_be_no_step():
    pay, paid = paying()

    def cured(flow):
        client = wrap(CHAT.client(server), tools=[pay])
        return loop(CHAT, client, lambda **arguments: threads.apply(flow.call, [pay], arguments))

    def answer(amount):
        threads.apply(pay, [99])  # someone else's call
        return threads.apply(pay, [amount])

    with ScriptedServer(PAY, PAY, PAY, "Paid.") as server, ThreadPool(1) as threads:
        assert "flow.call(pay, ...)" in str(fails(ValidationError, hosting(server, pay, answer).run))
        assert paid == [99]
        assert workflow(cured).run().degraded
        assert paid == [99, 5]
        assert pay(5) == "paid 5"


@pytest.mark.parametrize("stream", [False, True])
def test_a_rollback_undoes_the_loops_side_effects_and_asks_nothing(stream):
    undone = []
    pay, _ = paying(undo=undone.append)

    @workflow
    async def host():
        return await sdk_loop.run(server.url, [pay], "Go", stream=stream)

    with ScriptedServer(PAY, http(401)) as server:
        fails(AgentExecutionError, host.run, run_id="r")
        host.rollback("r")
    assert (undone, len(server.requests)) == (["paid 5"], 2)


def inside_a_tool(server, pay, answer=None):
    def delegate() -> str:
        return loop(CHAT, wrap(CHAT.client(server), tools=[pay]), answer or pay)

    def host(flow: SyncFlow):
        return flow.call(delegate)

    return workflow(host)


def test_a_loop_inside_a_tool_gets_the_same_side_effect_once():
    pay, paid = paying()
    with ScriptedServer(PAY, PAY, call("pay", amount=6), "Paid.") as server:
        assert (inside_a_tool(server, pay).run().degraded, paid) == (True, [5, 6])
    with ScriptedServer(PAY, "Paid.") as server:
        assert not inside_a_tool(server, pay).run().degraded


def test_an_async_loop_inside_a_tool_gets_the_same_side_effect_once():
    paid = []

    @tool
    async def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    async def delegate() -> str:
        return await async_loop(CHAT, wrap(CHAT.client(server, is_async=True), tools=[pay]), pay)

    async def host(flow: Flow):
        return await flow.call(delegate)

    with ScriptedServer(PAY, PAY, "Paid.") as server:
        assert (workflow(host).run().degraded, paid) == (True, [5])


def test_a_loop_inside_a_tool_is_stopped_when_it_goes_round():
    pay, paid = paying()
    with ScriptedServer(*[PAY] * 20) as server:
        error = fails(OutcomeUnknownError, inside_a_tool(server, pay).run)
    assert ("in a loop" in str(error), paid) == (True, [5])


@pytest.mark.parametrize(("error", "tries"), [(Failure("bad_request", "No."), 2), (TimeoutError(), 1)])
def test_a_failure_that_a_loop_inside_a_tool_catches_degrades_the_run(error, tries):
    tried = []

    @tool
    def pay(amount: int) -> str:
        tried.append(amount)
        raise error

    with ScriptedServer(PAY, PAY, "Paid.") as server:
        assert (inside_a_tool(server, pay, telling(pay)).run().degraded, len(tried)) == (True, tries)


def paying_on(turns):
    return [call("pay", amount=n) for n in range(turns)]


@each_api
@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_never_stops_calling_is_stopped_and_a_higher_limit_goes_on(api, stream):
    (pay, paid), limit = paying(), {"max_iterations": 25}

    @workflow
    def host():
        return loop(api, wrap(api.client(server), tools=[pay], **limit), pay, stream=stream)

    with ScriptedServer(*paying_on(26), "Paid.") as server:
        for _ in range(2):
            assert "raise max_iterations" in str(fails(MaxIterationsExceededError, host.run, run_id="r"))
            assert len(server.requests) == 25
        limit["max_iterations"] = 27
        output = host.resume("r")

    assert (output.raw, output.degraded, paid) == ("Paid.", False, [*range(26)])


def test_the_limit_on_turns_holds_inside_a_step_and_is_for_one_users_message():
    api, (pay, paid) = APIS["chat"], paying(idempotent=True)

    def converse():
        client, history = wrap(api.client(server), tools=[pay], max_iterations=2), user()
        for words in ["Go on", None, None]:
            reply = api.endpoint(client).create(**api.options(history))
            history += api.turns(reply, [(id, pay(**arguments)) for id, arguments in api.calls(reply)])
            history += [{"role": "user", "content": words}] * bool(words)
        api.endpoint(client).create(**api.options(history))

    with ScriptedServer(*paying_on(3)) as server:
        host = workflow(lambda flow: flow.call(tool(converse, idempotent=True)), name="host")
        assert "used its 2 turns" in str(fails(TaskExecutionError, host.run))

    assert paid == [0, 1, 2]
    assert "max_iterations" in str(fails(ValidationError, wrap, api.client(server), max_iterations=0))
