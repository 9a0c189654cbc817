"""A function tries an agent again after a setback that was no step's. A person decides on its side effect."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from itertools import zip_longest

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.chat_models import openai
from support.processes import wait_until
from support.sdk_loops import APIS, loop, user
from support.workflows import answer, crash_once, crashed

from dalsegno import Decision, ExitReason, TaskExecutionError, tool, workflow
from dalsegno.integrations.clients import wrap
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.integrations.openai_agents import durable
from dalsegno.integrations.pydantic_ai import Durability
from dalsegno.testing import ScriptedServer, call, http, stalled

FRAMEWORKS = ["pydantic_ai_agent", "openai_agents_agent", "langchain_agent"]
each_framework = pytest.mark.parametrize("module", FRAMEWORKS)
each_way_in = pytest.mark.parametrize("module", [*FRAMEWORKS, "sdk_loop"])
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
each_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)

UNTRACED = agents.RunConfig(tracing_disabled=True)
QUESTION = {"messages": "Refund"}
NO = http(400, {"error": {"message": "No."}})
CHAT = APIS["chat"]
ASKED, BOTH_MADE = ([30], ["refund"]), ([30, 30], [])


def refund_once(request):
    return "Done." if request.messages[-1].role == "tool" else call("refund", amount=30)


class Desk:
    """Has an agent asked twice for a refund. `time_out` ends the first try."""

    def __init__(
        self, in_refund=lambda: asyncio.sleep(0), respond=refund_once, after_rejection=ExitReason.COMPLETED
    ):
        self.paid, self._in_refund, self._respond = [], in_refund, respond
        self._after_rejection = after_rejection
        self.errors = []  # keeping an error keeps the first try's generators open

    def tools(self):
        async def refund(amount: int) -> str:
            """Pay the customer back."""
            self.paid.append(amount)
            await self._in_refund()
            return "receipt 7"

        return [refund]

    def refund(self, amount: int) -> str:
        """Pay the customer back."""
        self.paid.append(amount)
        return "receipt 7"

    def agent(self, *tools, middleware=(), **options):
        middleware = [*middleware, RecoveryMiddleware()]
        return create_agent(openai(self.server), [self.refund, *tools], middleware=middleware, **options)

    def time_out(self):
        with suppress(RuntimeError):  # the first try is over
            self._timeout.reschedule(0)

    def twice(self, attempt, **options):
        async def serve():
            try:
                async with asyncio.timeout(None) as self._timeout:
                    await attempt(self.server.url, is_first=True)
            except Exception as error:
                self.errors.append(error)
            await attempt(self.server.url, is_first=False)

        def serve_sync():
            try:
                attempt(self.server.url, is_first=True)
            except Exception as error:
                self.errors.append(error)
            attempt(self.server.url, is_first=False)

        return self.once(serve if asyncio.iscoroutinefunction(attempt) else serve_sync, **options)

    def once(self, function, *, resumes=True, crashes=False):
        """Return the refunds, and the tools that a person is asked about. The person rejects each."""
        serve = workflow(function, name="serve")
        with ScriptedServer(respond=self._respond) as self.server:
            if crashes:
                crashed(serve)
            reviews = (serve.resume("r") if crashes else serve.run(run_id="r")).pending_reviews
            if reviews and resumes:
                output = answer(serve, decision=Decision.reject("It is paid."))
                assert output.exit_reason == self._after_rejection
        return self.paid, [review.tool_name for review in reviews]


def asking(module, desk, stream, **first):
    run = import_module(f"integrations.agents.{module}").run

    async def attempt(url, is_first):
        await run(url, desk.tools(), "Refund", stream=stream, **first if is_first else {})

    return attempt


@each_way_in
@either_way
def test_with_no_setback_the_second_run_is_no_retry(module, stream):
    assert (desk := Desk()).twice(asking(module, desk, stream)) == BOTH_MADE


def clerk(url, tools, needs_approval=False, **options):
    client = OpenAIProvider(base_url=f"{url}/v1", api_key="test-key").client
    model = agents.OpenAIChatCompletionsModel("m", client)
    tools = [agents.function_tool(each, needs_approval=needs_approval) for each in tools]
    return durable(agents.Agent("Clerk", model=model, tools=tools, **options))


def test_equal_streams_that_one_task_starts_together_are_no_retries():
    async def attempt(url, is_first):
        agent = clerk(url, desk.tools())
        for run in [agents.Runner.run_streamed(agent, "Refund", run_config=UNTRACED) for _ in range(2)]:
            async for _ in run.stream_events():
                pass

    desk = Desk()
    assert desk.twice(attempt) == ([30] * 4, [])


@each_framework
@either_way
def test_after_the_frameworks_limit_on_turns(module, stream):
    assert (desk := Desk()).twice(asking(module, desk, stream, has_one_turn=True)) == ASKED


@each_framework
@either_way
def test_after_a_timeout_that_falls_inside_the_tool(module, stream):
    async def outlast_the_timeout():
        desk.time_out()
        await asyncio.sleep(0.3)

    desk = Desk(outlast_the_timeout)  # a replay does not enter the tool, so it would have no timeout
    assert desk.twice(asking(module, desk, stream), resumes=False) == ASKED


@each_framework
def test_after_an_error_of_the_streams_reader(module):
    def show(event):
        if "Done" in repr(event):
            raise ConnectionError

    desk = Desk()
    assert desk.twice(asking(module, desk, True, on_event=show)) == ASKED


def failing_once(setback=NO):
    """A model that asks for the refund after each user's message, and meets the setback after the first."""
    setbacks = [setback]

    def respond(request):
        if not request.tools:
            return "Billing."
        is_told = request.messages[-1].role == "tool"
        return setbacks.pop() if is_told and setbacks else refund_once(request)

    return respond


@each_way_in
def test_another_agent_on_the_same_message_does_not_stand_for_the_retry(module):
    async def attempt(url, is_first):
        await import_module(f"integrations.agents.{module}").run(url, [], "Refund")
        await asking(module, desk, False)(url, is_first)

    desk = Desk(respond=failing_once())
    assert desk.twice(attempt, resumes=False) == ASKED


@each_way_in
def test_a_person_is_asked_once_for_each_unfinished_run(module):
    @workflow
    async def serve():
        for _ in range(3):
            with suppress(TaskExecutionError):
                await asking(module, desk, False)(desk.server.url, False)

    desk = Desk()
    with ScriptedServer(respond=failing_once()) as desk.server:
        [review] = serve.run(run_id="r").pending_reviews
        assert "another customer" in review.prompt
        assert (answer(serve, decision=Decision.approve()).is_complete, desk.paid) == (True, [30] * 3)


@each_way_in
@pytest.mark.parametrize("falls", ["in the tool", "in a request"])
def test_after_a_cancel_of_a_task_that_is_never_awaited(module, falls):
    async def serve():
        first = asyncio.create_task(asking(module, desk, False)(desk.server.url, True))
        await has_paid.wait()
        if falls == "in a request":
            await asyncio.to_thread(wait_until, lambda: len(desk.server.requests) == 2)
        first.cancel()
        await asking(module, desk, False)(desk.server.url, False)

    async def in_refund():
        has_paid.set()
        await asyncio.sleep(0.2 if falls == "in the tool" else 0)

    respond = refund_once if falls == "in the tool" else failing_once(stalled())
    desk, has_paid = Desk(in_refund, respond), asyncio.Event()
    assert desk.once(serve, resumes=False) == ASKED


@each_way_in
def test_after_a_failed_request_in_a_task_that_goes_on_to_other_work(module):
    async def serve():
        async def worker():
            with suppress(TaskExecutionError):
                await asking(module, desk, False)(desk.server.url, True)
            has_failed.set()
            await asyncio.Future()

        has_failed, task = asyncio.Event(), asyncio.create_task(worker())
        await has_failed.wait()
        await asking(module, desk, False)(desk.server.url, False)
        task.cancel()

    desk = Desk(respond=failing_once())
    assert desk.once(serve, resumes=False) == ASKED


def test_an_agent_with_another_name_that_stands_in_is_a_retry():
    async def attempt(url, is_first):
        agent = clerk(url, desk.tools()).clone(name="Clerk" if is_first else "Backup")
        await agents.Runner.run(agent, "Refund", run_config=UNTRACED)

    desk = Desk(respond=failing_once())
    assert desk.twice(attempt) == ASKED


@pytest.mark.parametrize("second", ["Refund", "Try again"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_run_that_goes_on_with_a_failed_ones_conversation_is_its_retry(second, fails):
    async def serve():
        agent, session = clerk(desk.server.url, desk.tools()), agents.SQLiteSession("1")
        for text in ("Refund", second):
            with suppress(TaskExecutionError):
                await agents.Runner.run(agent, text, session=session, run_config=UNTRACED)

    desk = Desk(respond=failing_once() if fails else refund_once)
    assert desk.once(serve) == (ASKED if fails else BOTH_MADE)


@pytest.mark.parametrize("framework", ["pydantic-ai", "LangChain", "OpenAI Agents"])
def test_a_retry_may_have_other_system_messages(framework):
    async def attempt(url, is_first):
        system = "It is 9:00." if is_first else "It is 9:01."
        if framework == "LangChain":
            await desk.agent().ainvoke({"messages": [("system", system), ("user", "Refund")]})
        elif framework == "OpenAI Agents":
            items = [{"role": "developer", "content": system}, {"role": "user", "content": "Refund"}]
            await agents.Runner.run(clerk(url, desk.tools()), items, run_config=UNTRACED)
        else:
            await typed_clerk(url, desk.tools(), system_prompt=system).run("Refund")

    desk = Desk(respond=failing_once())
    assert desk.twice(attempt) == ASKED


def typed_clerk(url, tools, *capabilities, **options):
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="test-key"))
    return pydantic_ai.Agent(model, tools=tools, capabilities=[*capabilities, Durability()], **options)


async def validated(url, tools, check):
    agent = typed_clerk(url, tools)

    @agent.output_validator
    async def validate(text: str) -> str:
        await check()
        return text

    return (await agent.run("Refund")).output


async def guarded(url, tools, check):
    @agents.output_guardrail
    async def guard(context, agent, output):
        await check()
        return agents.GuardrailFunctionOutput(None, False)

    agent = clerk(url, tools, output_guardrails=[guard])
    return (await agents.Runner.run(agent, "Refund", run_config=UNTRACED)).final_output


@pytest.mark.parametrize("run", [validated, guarded])
def test_after_a_timeout_that_falls_inside_a_check_of_the_answer(run):
    async def attempt(url, is_first):
        async def check():
            if is_first:
                desk.time_out()
                await asyncio.Future()

        return await run(url, desk.tools(), check)

    desk = Desk()
    assert desk.twice(attempt) == ASKED


def fail_if(condition):
    if condition:
        raise ConnectionError


def test_after_a_timeout_on_the_job_that_runs_the_agent():
    def serve():
        first = pool.submit(desk.agent().invoke, QUESTION)
        wait_until(lambda: desk.paid)
        with suppress(TimeoutError):
            first.result(timeout=0)
        go.set()
        wait_until(first.done)
        desk.agent().invoke(QUESTION)

    go = threading.Event()
    desk = Desk(respond=lambda request: (not desk.paid or go.wait(5)) and refund_once(request))
    with ThreadPoolExecutor(1) as pool:
        assert desk.once(serve, resumes=False) == ASKED


def test_after_a_timeout_on_the_thread_that_runs_the_agent():
    """A cancel does not reach the thread, so the first try goes on to its end."""

    def respond(request):
        if desk.paid and not is_left.is_set():
            loops[0].call_soon_threadsafe(desk.time_out)
            assert is_left.wait(10)
        return refund_once(request)

    async def attempt(url, is_first):
        loops.append(asyncio.get_running_loop())
        if not is_first:
            is_left.set()
            assert await asyncio.to_thread(has_ended.wait, 10)
        await asyncio.to_thread(lambda: (desk.agent().invoke(QUESTION), has_ended.set()))

    desk, loops, is_left, has_ended = Desk(respond=respond), [], threading.Event(), threading.Event()
    assert desk.twice(attempt, resumes=False) == ASKED


@pytest.mark.parametrize("fails", [False, True])
def test_after_an_error_of_pydantic_ais_reader_at_the_last_event_before_the_result(fails):
    async def attempt(url, is_first):
        async with typed_clerk(url, desk.tools()).run_stream_events("Refund") as events:
            async for event in events:
                if isinstance(event, pydantic_ai.PartEndEvent) and "Done" in repr(event):
                    await asyncio.to_thread(wait_until, lambda: events.result)
                    fail_if(fails and is_first)

    desk = Desk()
    assert desk.twice(attempt) == (ASKED if fails else BOTH_MADE)


@pytest.mark.parametrize("fails", [False, True])
def test_a_second_run_from_one_stored_state_is_a_retry_if_the_first_has_failed(fails):
    @agents.output_guardrail
    async def guard(context, agent, output):
        return agents.GuardrailFunctionOutput(fail_if(fails and context.context["is_first"]), False)

    async def serve():
        agent = clerk(desk.server.url, desk.tools(), needs_approval=True, output_guardrails=[guard])
        stored = (await agents.Runner.run(agent, "Refund", run_config=UNTRACED)).to_state().to_json()
        for is_first in (True, False):
            state = await agents.RunState.from_json(agent, stored, context_override={"is_first": is_first})
            state.approve(*state.get_interruptions())
            with suppress(ConnectionError):
                await agents.Runner.run(agent, state, run_config=UNTRACED)

    desk = Desk()
    assert desk.once(serve) == (ASKED if fails else BOTH_MADE)


# A loop around a wrapped client


def paying_desk(last="Done."):
    """A loop has no result to give its model for a rejected call, so that ends the run."""
    return Desk(
        respond=lambda request: last if len(request.messages) > 1 else call("pay", amount=30),
        after_rejection=ExitReason.USER_EXIT_EARLY,
    )


def payer(desk, api=CHAT, is_async=False):
    pay = tool(desk.refund, name="pay")
    return wrap(api.client(desk.server, is_async), tools=[pay]), pay


def test_after_an_error_of_a_loop_between_a_call_and_its_next_request():
    def attempt(url, is_first):
        client, pay = payer(desk)
        loop(CHAT, client, lambda amount: (pay(amount), fail_if(is_first))[0])

    desk = paying_desk()
    assert desk.twice(attempt) == ([30], ["pay"])


@each_api
@pytest.mark.parametrize("leaves_at", ["the text", "the last event"])
def test_a_loops_stream_has_ended_once_its_reader_has_the_last_event(api, leaves_at):
    def attempt(url, is_first):
        client, pay = payer(desk, api)
        reply = api.endpoint(client).create(**api.options(user()))
        history = user() + api.turns(reply, [(id, pay(**arguments)) for id, arguments in api.calls(reply)])
        for event in api.endpoint(client).create(**api.options(history), stream=True):
            fail_if(is_first and leaves_at == "the text" and api.piece(event))
            if any(word in repr(event) for word in ("='stop'", "'response.completed'", "'message_stop'")):
                return

    desk = paying_desk()
    assert desk.twice(attempt) == (([30], ["pay"]) if leaves_at == "the text" else BOTH_MADE)


def test_after_an_error_of_an_async_loops_reader():
    async def attempt(url, is_first):
        client, pay = payer(desk, is_async=True)
        reply = await client.chat.completions.create(**CHAT.options(user()))
        results = [(id, await asyncio.to_thread(pay, **arguments)) for id, arguments in CHAT.calls(reply)]
        options = CHAT.options(user() + CHAT.turns(reply, results))
        async for event in await client.chat.completions.create(**options, stream=True):
            fail_if(is_first and CHAT.piece(event))

    desk = paying_desk()
    assert desk.twice(attempt) == ([30], ["pay"])


@pytest.mark.parametrize("allow_repeats", [False, True])
def test_a_loop_that_stops_at_a_call_of_a_plain_function_has_not_ended(allow_repeats):
    def attempt(url, is_first):
        pay, history = tool(desk.refund, name="pay", allow_repeats=allow_repeats), user()
        create = wrap(CHAT.client(desk.server), tools=[pay], idempotent=["look_up"]).chat.completions.create
        offers = [*CHAT.tools, {"type": "function", "function": {"name": "look_up", "parameters": {}}}]
        while (calls := CHAT.calls(reply := create(**CHAT.options(history, tools=offers))))[0][1]:
            history += CHAT.turns(reply, [(id, pay(**arguments)) for id, arguments in calls])
        fail_if(is_first)  # as `look_up` may

    desk = paying_desk(call("look_up"))
    assert desk.twice(attempt) == (BOTH_MADE if allow_repeats else ([30], ["pay"]))


@pytest.mark.parametrize("fails", [False, True])
def test_a_users_message_in_the_middle_of_a_loop_does_not_end_it(fails):
    def attempt(url, is_first):
        client, pay = payer(desk)
        reply = client.chat.completions.create(**CHAT.options(user()))
        told = CHAT.turns(reply, [(id, pay(**arguments)) for id, arguments in CHAT.calls(reply)])
        history = user() + told + user("Be brief.")
        for _ in client.chat.completions.create(**CHAT.options(history), stream=True):
            fail_if(fails and is_first)

    desk = paying_desk()
    assert desk.twice(attempt) == (([30], ["pay"]) if fails else BOTH_MADE)


@pytest.mark.parametrize("fails", [False, True])
def test_a_message_that_is_added_after_a_failed_request_starts_a_retry(fails):
    def serve():
        client, pay = payer(desk)
        history = []
        for _ in range(2):
            history += user()
            reply = client.chat.completions.create(**CHAT.options(history))
            history += CHAT.turns(reply, [(id, pay(**arguments)) for id, arguments in CHAT.calls(reply)])
            if fails:
                with suppress(TaskExecutionError):
                    client.chat.completions.create(**CHAT.options(history))

    desk = Desk(respond=lambda r: NO if r.messages[-1].role == "tool" else call("pay", amount=30))
    assert desk.once(serve, resumes=False) == (([30], ["pay"]) if fails else BOTH_MADE)


def test_equal_loops_that_one_thread_takes_in_step_are_no_retries():
    def serve():
        client, pay = payer(desk)
        replies = [client.chat.completions.create(**CHAT.options(user())) for _ in range(2)]
        results = [[(id, pay(**arguments)) for id, arguments in CHAT.calls(reply)] for reply in replies]
        for reply, told in zip(replies, results, strict=True):
            client.chat.completions.create(**CHAT.options(user() + CHAT.turns(reply, told)))

    desk = paying_desk()
    assert desk.once(serve) == BOTH_MADE


# LangChain's streams and chains


@pytest.mark.parametrize("mode", ["updates", "messages"])
@pytest.mark.parametrize("fails", [True, False])
def test_a_sync_stream_that_a_kept_error_holds_open_has_not_ended(mode, fails):
    def attempt(url, is_first):
        parts = desk.agent().stream(QUESTION, stream_mode=mode)
        for part in parts:
            fail_if(fails and is_first and "Done" in repr(part))

    desk = Desk()
    assert desk.twice(attempt) == (ASKED if fails else BOTH_MADE)


@pytest.mark.parametrize("is_in_chain", [False, True])
@pytest.mark.parametrize("is_behind", [False, True])
def test_after_an_error_of_a_reader_of_events_however_far_the_graph_has_got(is_in_chain, is_behind):
    async def attempt(url, is_first):
        has_ended = asyncio.Event()

        async def note_end(run):
            has_ended.set()

        runnable = desk.agent() | RunnableLambda(len) if is_in_chain else desk.agent()
        events = runnable.with_alisteners(on_end=note_end).astream_events(QUESTION)
        async for event in events:
            if is_first and event["event"] == "on_tool_end":
                await (has_ended.wait() if is_behind else asyncio.sleep(0))
                raise ConnectionError

    desk = Desk()
    assert desk.twice(attempt) == ASKED


@pytest.mark.parametrize("options", [{}, {"include_names": ["nothing"]}], ids=["all", "none"])
def test_a_reader_of_events_that_has_had_the_last_one_has_not_failed(options):
    async def attempt(url, is_first):
        async for event in desk.agent().astream_events(QUESTION, **options):
            if event["event"] == "on_chain_end" and not event["parent_ids"]:
                return

    desk = Desk()
    assert desk.twice(attempt) == BOTH_MADE


def graph_of(*agents):
    nodes = [(f"agent {n}", RunnableLambda(lambda _: QUESTION) | each) for n, each in enumerate(agents)]
    return StateGraph(MessagesState).add_sequence(nodes).set_entry_point("agent 0").compile()


@pytest.mark.parametrize("is_async", [False, True])
def test_after_an_error_of_the_reader_of_a_graph_around_the_agent(is_async):
    def attempt_sync(url, is_first):
        parts = graph_of(desk.agent()).stream(QUESTION)
        for _ in parts:
            fail_if(is_first)

    async def attempt(url, is_first):
        parts = graph_of(desk.agent()).astream(QUESTION, stream_mode="messages", subgraphs=True)
        async for part in parts:
            fail_if(is_first and "receipt" in repr(part))

    desk = Desk()
    assert desk.twice(attempt if is_async else attempt_sync) == ASKED


@pytest.mark.parametrize("method", ["astream", "astream_events"])
def test_equal_runs_in_one_stream_are_no_retries(method):
    async def attempt(url, is_first):
        async for _ in getattr(graph_of(desk.agent(), desk.agent()), method)(QUESTION):
            pass

    desk = Desk()
    assert desk.twice(attempt) == ([30] * 4, [])


@pytest.mark.parametrize("method", ["invoke", "batch", "ainvoke", "abatch", "astream_events"])
def test_after_with_retry_has_caught_the_error_of_a_later_part_of_the_chain(method):
    def chain():
        faults = [True]
        parser = RunnableLambda(lambda state: fail_if(faults and faults.pop()))
        return (desk.agent() | parser).with_retry(wait_exponential_jitter=False)

    def serve_sync():
        getattr(chain(), method)(given)

    async def serve():
        if method != "astream_events":
            await getattr(chain(), method)(given)
            return
        async for _ in RunnableLambda(chain().ainvoke).astream_events(given):
            pass

    desk, given = Desk(), [QUESTION] if "batch" in method else QUESTION
    assert desk.once(serve if method.startswith("a") else serve_sync) == ASKED


def test_a_failed_runs_error_is_not_kept_after_its_workflow():
    def serve():
        try:
            agent.invoke(QUESTION)
        except TaskExecutionError as error:
            errors.append(weakref.ref(error))

    desk, errors = Desk(), []
    with ScriptedServer(respond=failing_once()) as desk.server:
        agent = desk.agent()
        workflow(serve).run()
    assert desk.paid == [30]
    wait_until(lambda: (gc.collect(), errors[0]())[1] is None)  # the run's threads may still be returning


# What is no retry


@each_way_in
def test_equal_runs_in_a_gather_are_no_retries(module):
    async def serve():
        await asyncio.gather(*(asking(module, desk, True)(desk.server.url, False) for _ in range(2)))

    desk = Desk()
    assert desk.once(serve) == BOTH_MADE


def test_equal_runs_in_the_threads_of_a_batch_are_no_retries():
    """The second starts when the first has paid, and pays while the first waits for its model."""

    def respond(request):
        if len(desk.paid) == 1 and request.messages[-1].role == "tool":
            has_paid.set()
            wait_until(lambda: len(desk.paid) == 2)
        return refund_once(request)

    def ask(is_second):
        assert not is_second or has_paid.wait(10)
        return desk.agent().invoke(QUESTION)

    def serve():
        RunnableLambda(ask).batch([False, True])

    desk, has_paid = Desk(respond=respond), threading.Event()
    assert desk.once(serve) == BOTH_MADE


@pytest.mark.parametrize("method", ["stream", "astream", "astream_events"])
def test_equal_streams_that_one_reader_takes_in_step_are_no_retries(method):
    def streams():
        return [getattr(desk.agent(), method)(QUESTION) for _ in range(2)]

    def serve_sync():
        assert [*zip_longest(*streams())]

    async def serve():
        both = streams()
        while any([await anext(each, None) for each in both]):
            pass

    desk = Desk()
    assert desk.once(serve_sync if method == "stream" else serve) == BOTH_MADE


async def approved_in_langchain(desk, check):
    asks = HumanInTheLoopMiddleware({"refund": True})
    agent, thread = desk.agent(middleware=[asks], checkpointer=InMemorySaver()), {"thread_id": "1"}
    await agent.ainvoke(QUESTION, {"configurable": thread})
    approval = Command(resume={"decisions": [{"type": "approve"}]})
    async for _ in agent.astream(approval, {"configurable": thread}):
        check()


async def approved_in_openai_agents(desk, check):
    @agents.output_guardrail
    async def guard(context, agent, output):
        return agents.GuardrailFunctionOutput(check(), False)

    agent = clerk(desk.server.url, desk.tools(), needs_approval=True, output_guardrails=[guard])
    state = (result := await agents.Runner.run(agent, "Refund", run_config=UNTRACED)).to_state()
    state.approve(result.interruptions[0])
    await agents.Runner.run(agent, state, run_config=UNTRACED)


async def approved_in_pydantic_ai(desk, check):
    refund = pydantic_ai.Tool(*desk.tools(), requires_approval=True)
    agent = typed_clerk(desk.server.url, [refund], output_type=[str, pydantic_ai.DeferredToolRequests])
    paused = await agent.run("Refund")
    results = paused.output.build_results(approve_all=True)
    async with agent.run_stream(message_history=paused.all_messages(), deferred_tool_results=results) as run:
        await run.get_output()
        check()


@pytest.mark.parametrize("run", [approved_in_langchain, approved_in_openai_agents, approved_in_pydantic_ai])
@pytest.mark.parametrize("fails", [False, True])
def test_a_run_that_goes_on_after_its_frameworks_approval_is_retried_only_if_it_fails(run, fails):
    async def attempt(url, is_first):
        await run(desk, lambda: fail_if(fails and is_first and desk.paid))

    desk = Desk()
    assert desk.twice(attempt) == (ASKED if fails else BOTH_MADE)


def test_a_run_that_hands_over_to_its_parent_graph_has_ended():
    def hand_over():
        """Hand over."""
        return Command(goto="clerk", graph=Command.PARENT)

    async def attempt(url, is_first):
        graph = StateGraph(MessagesState).add_node("agent", desk.agent(hand_over)).set_entry_point("agent")
        await graph.add_node("clerk", lambda state: {}).compile().ainvoke(QUESTION)

    desk = Desk(respond=lambda r: call("hand_over") if r.messages[-1].role == "tool" else refund_once(r))
    assert (desk.twice(attempt), desk.errors) == (BOTH_MADE, [])


async def none_from_pydantic_ai(url, tools):
    def finish() -> None:
        """Finish."""

    return (
        await typed_clerk(url, tools, output_type=pydantic_ai.ToolOutput(finish, name="finish")).run("Go")
    ).output


async def none_from_openai_agents(url, tools):
    def finish() -> None:
        """Finish."""

    def stop(context, results):
        return agents.ToolsToFinalOutputResult(results[0].tool.name == "finish", None)

    agent = clerk(url, [*tools, finish], tool_use_behavior=stop, output_type=int | None)
    async for _ in (result := agents.Runner.run_streamed(agent, "Go", run_config=UNTRACED)).stream_events():
        pass
    return result.final_output


@pytest.mark.parametrize("run", [none_from_pydantic_ai, none_from_openai_agents])
def test_a_run_that_ends_on_a_call_and_has_no_output_has_ended(run):
    async def attempt(url, is_first):
        assert await run(url, desk.tools()) is None

    desk = Desk(respond=lambda r: call("finish") if r.messages[-1].role == "tool" else refund_once(r))
    assert (desk.twice(attempt), desk.errors) == (BOTH_MADE, [])


@pytest.mark.parametrize("fails", [False, True])
def test_a_delegates_end_is_not_its_callers(fails):
    def respond(request):
        is_first_turn = request.messages[-1].role != "tool"
        return (
            call("ask", input="Refund")
            if is_first_turn and request.tools[0].name == "ask"
            else refund_once(request)
        )

    async def attempt(url, is_first):
        delegate = clerk(url, desk.tools()).as_tool("ask", "Ask.", on_stream=lambda event: None)
        run = agents.Runner.run_streamed(clerk(url, []).clone(tools=[delegate]), "Go", run_config=UNTRACED)
        async for event in run.stream_events():
            fail_if(fails and is_first and getattr(event, "name", "") == "tool_output")

    desk = Desk(respond=respond)
    assert desk.twice(attempt) == (ASKED if fails else BOTH_MADE)


def test_an_agent_inside_a_step_is_no_earlier_try_of_one_outside():
    @tool
    def peek() -> None:
        next(part for part in desk.agent().stream(QUESTION) if "tools" in part)

    def serve():
        peek()
        desk.agent().invoke(QUESTION)

    desk = Desk()
    assert desk.once(serve) == BOTH_MADE


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("run", ["a loop", "events"])
def test_a_resume_after_a_crash_between_the_tries_decides_alike(run, fails):
    async def attempt(url, is_first):
        if not is_first:
            crash()
        if run == "a loop":
            client, pay = payer(desk)
            paying = lambda amount: (pay(amount), fail_if(fails and is_first))[0]  # noqa: E731
            await asyncio.to_thread(loop, CHAT, client, paying)
            return
        async for event in desk.agent().astream_events(QUESTION):
            fail_if(fails and is_first and "Done" in repr(event["data"].get("chunk")))

    desk, crash = paying_desk() if run == "a loop" else Desk(), crash_once()
    paid, asked = desk.twice(attempt, crashes=True)
    assert (paid, len(asked)) == (([30], 1) if fails else ([30, 30], 0))
