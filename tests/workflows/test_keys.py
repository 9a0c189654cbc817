"""Which recorded step a step is."""

import asyncio
import random
from contextlib import suppress
from functools import partial

import pytest
from pydantic import SecretStr
from support.pipelines import fails
from support.workflows import answer, asked, crash_once, crashed, echo, payments, step_names

from dalsegno import (
    Flow,
    RunMismatchError,
    ValidationError,
    tool,
    workflow,
)


def counter(**options):
    """A tool that returns how often it has been called."""
    calls = []

    async def count(what=None) -> int:
        calls.append(what)
        return len(calls)

    return tool(count, **options), calls


def test_identical_steps_are_separate_steps():
    (count, calls), crash = counter(), crash_once()

    @workflow
    async def thrice():
        numbers = [await count(), await count()]
        crash()
        return [*numbers, await count()]

    crashed(thrice)

    assert (thrice.resume("r").parsed, len(calls)) == ([1, 2, 3], 3)
    assert step_names(thrice) == ["count", "count#2", "count#3"]


def test_arguments_are_the_same_however_they_are_written():
    (count, calls), crash = counter(), crash_once()
    spellings = iter([lambda: count({"a": {3, 1, 2}, "b": 1}), lambda: count(what={"b": 1, "a": {2, 3, 1}})])

    @workflow
    async def spelled():
        await next(spellings)()
        crash()

    crashed(spelled)

    assert spelled.resume("r").is_complete
    assert len(calls) == 1


def test_no_branch_gets_the_result_of_an_equal_step_in_another():
    (count, _), crash, seen = counter(), crash_once(), []
    pauses = {"a": 0, "b": 0.05}

    async def branch(name):
        await asyncio.sleep(pauses[name])
        return await count()

    @workflow
    async def twins():
        seen.append(await asyncio.gather(branch("a"), branch("b")))
        crash()

    crashed(twins)
    pauses.update(a=0.05, b=0)
    twins.resume("r")

    assert seen == [[1, 2], [1, 2]]


def test_a_branch_that_had_not_come_to_an_equal_step_takes_its_own():
    (count, calls), crash = counter(), crash_once()
    pauses = [5, 0]

    async def branch(number):
        await asyncio.sleep(pauses[number])
        result = await count()
        crash()
        return result

    @workflow
    async def twins():
        return await asyncio.gather(branch(0), branch(1))

    crashed(twins)
    pauses[:] = 0, 0.05

    assert (twins.resume("r").parsed, len(calls)) == ([2, 1], 2)


def test_the_result_of_a_branch_that_a_replay_cancels_goes_to_no_other():
    (count, _), crash, pauses = counter(idempotent=True), crash_once(), [0]

    async def branch():
        await asyncio.sleep(pauses[0])
        await count()

    @workflow
    async def hasty():
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.create_task(branch()), 0.05 if pauses[0] else None)
        crash()
        return await count()

    crashed(hasty)
    pauses[0] = 30

    assert hasty.resume("r").parsed == 2


def test_recorded_results_come_back_in_the_order_in_which_they_finished():
    worker, crash, orders = echo(delays={"a": 0.12, "b": 0.06}), crash_once(), []

    @workflow
    async def race(flow: Flow):
        orders.append([await each for each in asyncio.as_completed([flow.ask(worker, x) for x in "abc"])])
        crash()

    crashed(race)
    race.resume("r")

    assert [each[0] for each in orders[0]] == ["c", "b", "a"]
    assert orders[1] == orders[0]


def test_workers_that_share_a_queue_get_their_own_items_again():
    pauses, paid, crash, seen = random.Random(1), [], crash_once(), []

    @tool
    async def pay(item: int) -> int:
        await asyncio.sleep(pauses.random() / 50)
        paid.append(item)
        return item * 10

    @workflow
    async def pool():
        queue, results = list(range(12)), []

        async def work():
            while queue:
                results.append(await pay(queue.pop()))

        await asyncio.gather(work(), work(), work())
        seen.append(results)
        crash()

    crashed(pool)
    pool.resume("r")

    assert (sorted(paid), seen[1]) == (list(range(12)), seen[0])


@pytest.mark.parametrize("idempotent", [True, False])
def test_workers_that_take_other_items_in_a_replay_get_those_items_results(idempotent):
    (count, calls), crash, pauses, seen = counter(idempotent=idempotent), crash_once(), random.Random(2), []

    @workflow
    async def pool():
        queue, results = asyncio.Queue(), {}

        async def work():
            while True:
                await asyncio.sleep(pauses.random() / 100)
                item = await queue.get()
                results[item] = await count(item)
                queue.task_done()

        workers = [asyncio.create_task(work()) for _ in range(3)]
        for item in range(12):
            queue.put_nowait(item)
        await queue.join()
        for each in workers:
            each.cancel()
        seen.append(results)
        crash()

    crashed(pool)

    assert (pool.resume("r").degraded, sorted(calls), seen[1]) == (False, list(range(12)), seen[0])


class Customer:
    def __init__(self, name, charges):
        self.name, self.charges = name, charges

    def charge(self, amount: int) -> str:
        self.charges.append(self.name)
        return f"receipt for {self.name}"


def charging(names, charges, crash_after):
    crash = crash_once()

    @workflow
    async def billing(flow: Flow):
        receipts = {}
        for name in names:
            receipts[name] = await flow.call(Customer(name, charges).charge, 500)
            if len(receipts) == crash_after:
                crash()
        return receipts

    crashed(billing)
    return billing


def test_equal_calls_on_other_objects_keep_their_own_results():
    names, charges = ["ann", "bob", "cy"], []
    billing = charging(names, charges, crash_after=2)
    names[:2] = "bob", "ann"

    assert billing.resume("r").parsed == {name: f"receipt for {name}" for name in names}
    assert charges == ["ann", "bob", "cy"]


@pytest.mark.parametrize("crash_after", [1, 2])
def test_another_order_of_objects_charges_nobody_twice(crash_after):
    names, charges = ["ann", "bob", "cy"], []
    billing = charging(names, charges, crash_after)
    names[:] = "cy", "ann", "bob"

    fails(RunMismatchError, billing.resume, "r")
    assert charges == ["ann", "bob"][:crash_after]


def test_a_client_may_change_between_resumes():
    client = Customer("session 1", [])

    @workflow
    async def billing(flow: Flow):
        for _ in range(3):
            await flow.call(client.charge, 500)
            await flow.review("Go on?")

    billing.run(run_id="r")
    for number in (2, 3, 4):
        client.name = f"session {number}"
        output = answer(billing)

    assert (output.is_complete, client.charges) == (True, ["session 1", "session 2", "session 3"])


def test_agents_of_one_role_keep_their_own_answers():
    agents, crash = [echo(goal="French"), echo(goal="German")], crash_once()
    agents[1].model.requests.append(None)  # so that its answer differs

    @workflow
    async def translating(flow: Flow):
        answers = {each.goal: await flow.ask(each, "Translate") for each in agents}
        crash()
        return answers

    crashed(translating)
    agents.reverse()

    assert translating.resume("r").parsed == {"French": "Translate #1", "German": "Translate #2"}


def test_a_functions_own_key_parameter_is_not_taken_for_the_steps():
    def put(value: str, key: str = "default") -> str:
        return key

    def storing(step):
        return workflow(step, name="storing").run()

    assert "partial(put, key=...)" in str(
        fails(ValidationError, storing, lambda flow: flow.call(put, "v", key="a"))
    )
    assert storing(lambda flow: flow.call(partial(put, key="a"), "v", key="b")).raw == "a"


def test_a_semaphore_does_not_hold_up_a_replay():
    (pay, paid), crash = payments(0.002), crash_once()

    @workflow
    async def limited():
        limit = asyncio.Semaphore(2)

        async def one(item):
            async with limit:
                receipt = await pay(item)
            if item == "e":
                crash()
            return receipt

        return await asyncio.gather(*map(one, "abcdefgh"))

    crashed(limited)

    assert limited.resume("r").parsed == [f"receipt for {item}" for item in "abcdefgh"]
    assert sorted(paid) == list("abcdefgh")


def test_a_step_that_moves_into_a_task_is_still_the_same_step():
    (pay, paid), crash, is_parallel = payments(), crash_once(), []

    @workflow
    async def refactored():
        both = await asyncio.gather(pay("a"), pay("b")) if is_parallel else [await pay("a"), await pay("b")]
        crash()
        return both

    crashed(refactored)
    is_parallel.append(True)

    assert (refactored.resume("r").parsed, paid) == (["receipt for a", "receipt for b"], ["a", "b"])


@pytest.mark.parametrize(
    ("function", "argument", "flaw"),
    [
        (lambda value: "ok", 1, "is a lambda"),
        (None, object(), "not JSON data"),
        (None, [SecretStr("hunter2hunter2")], "a secret"),
        (None, {"api_key": "sk-abcdefghijklmnopqrstuvwxyz123456"}, "a secret"),
    ],
)
def test_what_cannot_be_told_apart_needs_a_key(function, argument, flaw):
    given, keys = [], [None]

    def use(value):
        given.append(value)
        return "ok"

    @workflow
    async def using(flow: Flow):
        return await flow.call(function or use, argument, key=keys[0])

    error = fails(ValidationError, using.run, run_id="r")
    assert (flaw in str(error), "key=" in str(error), given) == (True, True, [])
    keys[0] = "use"

    assert using.resume("r").raw == "ok"
    assert given == ([] if function else [argument])
    assert not any(secret in str(using.runs.events("r")) for secret in ("hunter2", "abcdefghij"))


def test_a_key_may_be_used_once():
    pay, paid = payments()

    @workflow
    async def looping(flow: Flow):
        for item in "ab":
            await flow.call(pay, item, key="pay")

    assert "'pay' was used twice" in str(fails(ValidationError, looping.run))
    assert paid == ["a"]


def test_a_keyed_step_returns_what_is_recorded_whatever_its_arguments():
    worker, (count, calls), crash, words = echo(), counter(idempotent=True), crash_once(), iter("abcd")

    @workflow
    async def keyed(flow: Flow):
        both = [await flow.ask(worker, next(words), key="ask"), await flow.call(count, next(words), key=7)]
        crash()
        return both

    crashed(keyed)

    assert (keyed.resume("r").parsed, asked(worker), calls) == (["a #1", 1], ["a"], ["b"])


def test_a_keyed_side_effect_with_other_arguments_is_a_mismatch():
    (pay, paid), crash, amounts = payments(), crash_once(), [5]

    @workflow
    async def keyed(flow: Flow):
        try:
            await flow.call(pay, "rent", amounts[0], key="rent")
        except Exception:
            await pay("instead")
        crash()

    crashed(keyed)
    amounts[0] = 6
    message = str(fails(RunMismatchError, keyed.resume, "r"))
    amounts[0] = 5

    assert ("amount=5" in message, "amount=6" in message) == (True, True)
    assert (keyed.resume("r").is_complete, paid) == (True, ["rent"])


@pytest.mark.parametrize("key", ["publish", None])
def test_an_approval_does_not_cover_another_text(key):
    texts = ["first"]

    @workflow
    async def publishing(flow: Flow):
        return await flow.review("Publish?", texts[0], key=key)

    publishing.run(run_id="r")
    texts[0] = "second"

    assert [each.output.raw for each in answer(publishing).pending_reviews] == ["second"]
    texts[0] = "third"
    assert [each.output.raw for each in publishing.resume("r").pending_reviews] == ["third"]
    assert answer(publishing).raw == "third"


def test_a_new_function_with_a_recorded_ones_name_repeats_no_side_effect():
    sent = []

    class Mail:
        @staticmethod
        def send(text):
            sent.append("mail")

    class Sms:
        @staticmethod
        def send(text):
            sent.append("sms")

    channels = [Mail]

    @workflow
    async def notify(flow: Flow):
        for channel in channels:
            await flow.call(channel.send, "Hello")
        await flow.review("Done?")

    notify.run(run_id="r")
    channels.insert(0, Sms)

    fails(RunMismatchError, answer, notify)
    assert sent == ["mail"]
