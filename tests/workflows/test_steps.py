"""Each kind of step, and what a workflow takes and returns."""

import asyncio
import threading
import time
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import partial, wraps

import pytest
from pydantic import BaseModel
from support.pipelines import agent, fails, names
from support.workflows import answer, asked, crash_once, crashed, echo, payments, step_names

from dalsegno import (
    Context,
    Decision,
    Failure,
    Flow,
    GuardrailViolationError,
    Review,
    RunMismatchError,
    SyncFlow,
    tool,
    workflow,
)
from dalsegno.testing import call


class Plan(BaseModel):
    questions: list[str]


@dataclass
class Quote:
    price: float
    until: date


def test_a_resume_returns_each_recorded_result_and_calls_nothing_again():
    planner, researcher = agent('{"questions": ["moon", "sun"]}', role="Planner"), echo()
    (pay, paid), crash = payments(), crash_once()

    @workflow
    async def report(flow: Flow, topic: str) -> list[str]:
        plan = await flow.ask(planner, f"Split up: {topic}", output_type=Plan)
        notes = await asyncio.gather(*(flow.ask(researcher, each) for each in plan.questions))
        receipt = await flow.call(pay, topic)
        crash()
        return [*notes, receipt]

    crashed(report, {"topic": "tides"})
    assert report.runs.get("r").status == "interrupted"
    output = report.resume("r")

    assert output.parsed == ["moon #1", "sun #2", "receipt for tides"]
    assert (output.is_complete, output.degraded, output.usage.model_calls) == (True, False, 3)
    assert (asked(researcher), paid) == (["moon", "sun"], ["tides"])
    assert names(output.completed_outputs) == ["Planner", "Echo", "Echo#2", "pay"]
    assert [(each.tool_name, each.arguments) for each in output.effects] == [
        ("pay", {"what": "tides", "amount": 1})
    ]


def test_a_complete_run_is_not_called_again():
    calls = []

    @workflow
    def count() -> Quote:
        calls.append(1)
        return Quote(2.5, date(2027, 1, 1))

    outputs = [count.run(run_id="r"), count.run(run_id="r"), count.resume("r")]

    assert [each.parsed for each in outputs] == [Quote(2.5, date(2027, 1, 1))] * 3
    assert count.runs.get("r").parsed == {"price": 2.5, "until": "2027-01-01"}
    assert calls == [1]


def test_inputs_fill_the_parameters_with_their_types():
    @workflow
    async def typed(day: date, plan: Plan, flow: Flow, count: int = 3) -> str:
        return f"{day.year} {plan.questions[0]} {count} {flow.run_id} {flow.deps}"

    output = typed.run({"day": "2027-03-04", "plan": {"questions": ["why"]}}, run_id="r", deps="db")

    assert output.raw == "2027 why 3 r db"


def test_a_plain_def_runs_in_a_thread_and_its_flow_blocks():
    writer, (pay, paid), threads = echo(), payments(), []

    @workflow
    def letter(flow: SyncFlow, to: str) -> str:
        threads.append(threading.current_thread())
        text = flow.review("Send it?", flow.ask(writer, f"Write to {to}"))
        return flow.call(pay, text)

    async def main():
        return await letter.arun({"to": "Ada"}, run_id="r")

    assert asyncio.run(main()).status == "waiting"
    assert answer(letter, decision=Decision.edit("Dear Ada")).raw == "receipt for Dear Ada"
    assert (asked(writer), paid) == (["Write to Ada"], ["Dear Ada"])
    assert threading.main_thread() not in threads


def test_a_prompt_is_no_template():
    reader = echo()

    @workflow
    async def read(flow: Flow, topic: str):
        await flow.review('Is {topic} or {"a": {1}} fine?')
        return await flow.ask(reader, 'Explain {topic} and {"a": {1}}', expected_output="A {list}")

    assert read.run({"topic": "x"}, run_id="r").pending_reviews[0].prompt == 'Is {topic} or {"a": {1}} fine?'
    assert answer(read).raw == 'Explain {topic} and {"a": {1}} #1'
    assert "A {list}" in reader.model.requests[0].messages[0].text


def test_ask_takes_the_options_of_a_task(clock):
    def is_short(output):
        return None if len(output.raw) < 6 else "Be short."

    worker = agent("Much too long", "Short", Failure("quota", "Spent."), Failure("bad_request", "No."))

    @workflow(agents=[worker])
    async def options(flow: Flow):
        return [
            await flow.ask("Analyst", "One", output_guardrails=[is_short], name="one"),
            await flow.ask(worker, "Two", fallback=lambda ctx, failure: f"no {failure.kind}"),
            await flow.ask(worker, "Three", optional=True),
            await flow.ask(worker, "Four", only_if=lambda ctx: False),
        ]

    output = options.run()

    assert (output.parsed, output.degraded) == (["Short", "no quota", None, None], True)
    assert output.completed_outputs[0].task_name == "one"


def test_an_input_guardrail_is_raised_in_the_function():
    worker = echo()

    @workflow
    async def guarded(flow: Flow):
        await flow.ask(worker, "One", input_guardrails=[lambda ctx: "No."])

    fails(GuardrailViolationError, guarded.run)
    assert asked(worker) == []


def test_an_agent_goes_on_inside_its_conversation():
    (pay, paid), lines = payments(review=Review()), ["Paid."]
    clerk = agent(call("pay", what="rent"), *lines, tools=[pay])

    @workflow
    async def bills(flow: Flow):
        return await flow.ask(clerk, "Pay the rent")

    assert bills.run(run_id="r").pending_reviews[0].arguments["what"] == "rent"
    assert (answer(bills).raw, paid, clerk.model.unused) == ("Paid.", ["rent"], [])


def test_a_call_returns_its_typed_result_both_live_and_replayed():
    def quote(item: str, /, *extras: str, rush: bool = False, **more: int) -> Quote:
        return Quote(len(item) + len(extras) + rush + sum(more.values()), date(2027, 1, 1))

    seen, crash = [], crash_once()

    @workflow
    async def shop(flow: Flow):
        seen.append(await flow.call(partial(quote, "pen"), "red", rush=True, tip=5))
        crash()

    crashed(shop)
    shop.resume("r")

    assert seen == [Quote(10, date(2027, 1, 1))] * 2


def test_changing_a_result_changes_nothing_on_record():
    seen, crash = [], crash_once()

    def rows():
        return {"rows": [1]}

    @workflow
    async def careless(flow: Flow):
        result = await flow.call(rows)
        result["rows"].append(2)
        seen.append(result)
        crash()

    crashed(careless)

    assert careless.resume("r").completed_outputs[0].parsed == {"rows": [1]}
    assert seen == [{"rows": [1, 2]}] * 2


def test_a_step_changes_no_argument_of_the_functions_but_may_change_the_deps():
    def discount(quote: Quote, sold: list) -> None:
        quote.price -= 30
        sold.append(quote.price)

    @workflow
    async def careless(flow: Flow, quote: Quote):
        await flow.call(discount, quote, flow.deps["sold"], key="discount")
        return quote.price

    deps = {"sold": []}

    assert careless.run({"quote": Quote(100, date(2027, 1, 1))}, deps=deps).parsed == 100
    assert deps == {"sold": [70]}


def test_a_builtin_and_a_decorated_tool_can_be_steps():
    pay, paid = payments()

    @wraps(pay)
    async def logged(*args, **kwargs):
        return await pay(*args, **kwargs)

    @workflow
    async def job(flow: Flow):
        return await flow.review("Fine?", await flow.call(logged, f"{await flow.call(time.time)}"))

    job.run(run_id="r")

    assert answer(job).raw == f"receipt for {paid[0]}"
    assert step_names(job) == ["time", "pay", "review"]


def test_a_called_function_gets_the_context_and_a_key_that_outlasts_a_retry(clock):
    keys = []

    @tool(idempotent=True)
    def charge(amount: int, ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise ConnectionResetError
        return f"{amount} by {ctx.deps}"

    @workflow
    async def twice(flow: Flow):
        return [await flow.call(charge, 5), await flow.call(charge, 5)]

    assert twice.run(deps="card").parsed == ["5 by card"] * 2
    assert keys[0] == keys[1] != keys[2]


def test_a_method_can_be_a_step():
    class Shop:
        def __init__(self):
            self.sold = []

        def sell(self, item: str) -> int:
            self.sold.append(item)
            return len(self.sold)

    crash, shop = crash_once(), Shop()

    @workflow
    async def selling(flow: Flow):
        counts = [await flow.call(shop.sell, item) for item in "ab"]
        crash()
        return counts

    crashed(selling)

    assert (selling.resume("r").parsed, shop.sold) == ([1, 2], ["a", "b"])


@pytest.mark.parametrize("is_async", [True, False])
def test_calling_a_tool_is_a_step_also_from_other_code(is_async):
    sent, crash = [], crash_once()

    @tool
    def send(text: str) -> int:
        sent.append(text)
        return len(sent)

    @tool
    async def asend(text: str) -> int:
        return send(text)  # a tool inside a step is a plain call

    async def notify():
        return await asend("a") + await asyncio.to_thread(send, "b")

    async def with_async():
        total = await notify()
        crash()
        return total

    def with_sync():
        total = send("a") + asyncio.run(asend("b"))
        crash()
        return total

    notifier = workflow(with_async if is_async else with_sync)
    crashed(notifier)

    assert (notifier.resume("r").parsed, sent) == (3, ["a", "b"])
    assert sorted(step_names(notifier)) == ["asend", "send"]
    assert send("outside") == 3


def test_a_called_tool_is_reviewed_and_may_be_edited():
    pay, paid = payments(review=Review())

    @workflow
    async def bills():
        return await pay("rent", amount=900)

    (request,) = bills.run(run_id="r").pending_reviews
    assert (request.arguments, paid) == ({"what": "rent", "amount": 900}, [])
    assert answer(bills, decision=Decision.edit('{"what": "gas", "amount": 9}')).raw == "receipt for gas"
    assert bills.runs.get("r").effects[0].arguments == {"what": "gas", "amount": 9}


@pytest.mark.parametrize("decision", [Decision.reject("No."), Decision.stop()])
@pytest.mark.parametrize("is_tool", [True, False])
def test_a_rejection_or_a_stop_ends_the_run(decision, is_tool):
    pay, paid = payments(review=Review() if is_tool else None)

    @workflow
    async def refund(flow: Flow):
        if not is_tool:
            await flow.review("Is a refund due?")
        await pay("refund")
        await flow.call(paid.append, "told the customer")

    refund.run(run_id="r")
    output = answer(refund, decision=decision)

    assert (output.exit_reason, output.raw, paid) == ("user_exit_early", None, [])


def test_a_rejection_stands_until_a_resume_retries_it():
    @workflow
    async def asking(flow: Flow):
        return await flow.review("Fine?", "text")

    asking.run(run_id="r")
    answer(asking, decision=Decision.reject("No."))

    assert asking.resume("r").exit_reason == "user_exit_early"
    assert asking.resume("r", retry_failed=True).status == "waiting"
    assert answer(asking).raw == "text"


def test_a_reviewer_decides_without_a_park():
    @workflow(reviewer=lambda request: Decision.edit(request.output.raw.upper()))
    async def shout(flow: Flow):
        return await flow.review("Fine?", "text")

    assert shout.run().raw == "TEXT"


def test_reviews_in_parallel_branches_are_all_asked_at_once():
    @workflow
    async def both(flow: Flow):
        return await asyncio.gather(flow.review("First?", "a"), flow.review("Second?", "b"))

    assert [each.prompt for each in both.run(run_id="r").pending_reviews] == ["First?", "Second?"]
    assert [each.prompt for each in answer(both).pending_reviews] == ["Second?"]
    assert answer(both).parsed == ["a", "b"]


def test_a_review_that_runs_out_of_time_ends_the_run(clock):
    @workflow
    async def hurried(flow: Flow):
        try:
            await flow.review("Fine?", timeout=60)
        except Exception:
            return "went on"

    hurried.run(run_id="r")
    clock.advance(61)

    assert hurried.resume("r").exit_reason == "timeout"


def test_the_time_is_recorded(clock):
    times = []

    @workflow
    async def timed(flow: Flow):
        times.append(flow.now())
        await flow.review("Go on?")
        times.append(await flow.now())

    started = datetime.fromtimestamp(clock.now(), UTC)
    timed.run(run_id="r")
    clock.advance(3600)
    answer(timed)

    assert [round((each - started).total_seconds()) for each in times] == [0, 0, 3600]


def test_a_run_belongs_to_its_workflows_name_and_version():
    def make(name="job", version=1):
        return workflow(lambda flow: flow.call(str.upper, f"v{version}"), name=name, version=version)

    make().run(run_id="r")

    assert "belongs to the workflow 'job'" in str(fails(RunMismatchError, make("other").resume, "r"))
    assert (make().resume("r").stale, make(version=2).resume("r").stale) == (False, True)


def test_map_runs_a_workflow_for_each_item_and_only_once():
    pay, paid = payments()

    @workflow
    async def bill(what: str) -> str:
        return await pay(what)

    items = [{"what": "gas"}, {"wrong": 1}, {"what": "rent"}]
    for _ in range(2):
        assert [each.raw for each in bill.map(items)] == ["receipt for gas", None, "receipt for rent"]
    assert sorted(paid) == ["gas", "rent"]


def test_a_wide_gather_records_its_first_results_before_it_has_started_every_step():
    @tool
    async def pay(number: int) -> int:
        return number

    @workflow(store=":memory:")
    async def pay_all() -> list[int]:
        return await asyncio.gather(*map(pay, range(500)))

    assert pay_all.run(run_id="r").parsed == [*range(500)]
    events = [*pay_all.runs.events("r")]
    started = [event for event in events if event.type == "step_started"]
    assert [event.data["arguments"]["number"] for event in started] == [*range(500)]
    assert next(event.seq for event in events if event.type == "call_finished") < started[-1].seq
