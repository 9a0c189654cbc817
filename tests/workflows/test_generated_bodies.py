"""Generated functions, with random timing, faults, real kills and drift.

A step's site is its place in the function. It travels in a context variable, so that steps with equal
arguments can be told apart here, and not by the library. WORKFLOW_SEEDS lengthens `make test-thorough`.
"""

import asyncio
import os
import random
import signal
import uuid
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from contextvars import ContextVar

import pytest
from support.processes import die
from support.sizes import thorough
from support.trip import WatchedStore, World

from dalsegno import Agent, Context, Failure, Flow, RunMismatchError, Runs, TaskExecutionError, tool, workflow
from dalsegno.testing import ScriptedModel

SEEDS = range(*map(int, os.environ.get("WORKFLOW_SEEDS", "30").split(":")))
ROUGH = 4  # executions with faults and kills. Those after them have none.
STEPS = ("pay", "pay", "look", "ask")
BLOCKS = ("all", "loop", "gather", "gather", "semaphore", "group", "wait_for", "try", "child")

site = ContextVar("site")


def generated(dice, depth=0):
    """A tree of (kind, detail, children)."""
    if depth == 3 or (depth and dice.random() < 0.3):
        return dice.choice(STEPS), dice.choice(["equal", "own"]), []
    kind = dice.choice(BLOCKS) if depth else "all"
    size = 1 if kind in ("loop", "wait_for", "child") else 2 if kind == "try" else dice.randint(2, 3)
    return kind, "", [generated(dice, depth + 1) for _ in range(size)]


def kinds_in(node):
    return {node[0]}.union(*map(kinds_in, node[2]))


class Execution:
    """One process's go at the run of a seed."""

    def __init__(self, folder, seed, number):
        plan = random.Random(seed)
        self.tree = generated(plan)
        self.drift = plan.choice([None, None, None, "prompts", "arguments", "more", "fewer"])
        self.number, self.dice = number, random.Random(f"{seed} {number}")
        self.world = World(folder)
        self.points_left = self.dice.randint(3, 60) if number < ROUGH else -1
        self.world.reach = self.reach

    def reach(self, point):
        self.points_left -= 1
        if not self.points_left:
            die()

    async def pause(self):
        await asyncio.sleep(self.dice.choice([0, 0, 0.001, 0.004, 0.012]))

    async def act(self, kind, key=""):
        self.reach("enter")
        await self.pause()
        if self.number < ROUGH and self.dice.random() < 0.12:
            raise Failure("bad_request", "Refused.")
        result = f"{site.get()}={uuid.uuid4().hex[:6]}"
        self.world.note(f"{kind} {result} {key}")
        await self.pause()
        self.reach("leave")
        if key and self.number < ROUGH and self.dice.random() < 0.04:
            raise ConnectionResetError
        return result

    def workflow(self):
        async def pay(what: str, ctx: Context) -> str:
            return await self.act("pay", ctx.idempotency_key)

        async def look(what: str) -> str:
            return await self.act("look")

        self.tools = {"pay": tool(pay, timeout=3), "look": tool(look, idempotent=True, timeout=3)}
        self.agent = Agent("Oracle", model=ScriptedModel(respond=lambda request: self.act("ask")))

        @workflow(name="generated", store=WatchedStore(self.world))
        async def body(flow: Flow, tree: list | None = None, at: str = ""):
            await self.walk(flow, tree or self.tree, at)

        self.body = body
        return body

    async def step(self, flow, kind, detail, at):
        what = at if detail == "own" else "equal"
        is_drifting = detail == "own" and random.Random(f"{at} {self.number}").random() < 0.2
        drift = self.drift if is_drifting and self.number else None
        if drift == "fewer":
            return
        if drift == "more":
            site.set(f"{at}+")
            await self.tools["look"](f"extra {at}")
        if (drift, kind) in (("prompts", "ask"), ("arguments", "pay")):
            what += f" {self.number}"
        site.set(at)
        result = await (flow.ask(self.agent, what, timeout=3) if kind == "ask" else self.tools[kind](what))
        self.world.note(f"got {at} {result} {kind} {what.replace(' ', '_')}")

    async def walk(self, flow, node, at):
        kind, detail, children = node
        parts = [(child, f"{at}.{n}") for n, child in enumerate(children * (2 if kind == "loop" else 1))]
        await self.pause()
        match kind:
            case "all" | "loop":
                for part in parts:
                    await self.walk(flow, *part)
            case "gather":
                await asyncio.gather(*(self.anonymous(flow, [part]) for part in parts))
            case "semaphore":
                slots = asyncio.Semaphore(len(parts) - 1)
                await asyncio.gather(*(self.anonymous(flow, [part], slots) for part in parts))
            case "group":
                async with asyncio.TaskGroup() as group:
                    for part in parts:
                        group.create_task(self.anonymous(flow, [part]))
            case "wait_for":
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.create_task(self.walk(flow, *parts[0])), 0.02)
            case "try":
                try:
                    await self.walk(flow, *parts[0])
                except (TaskExecutionError, ExceptionGroup):
                    await self.walk(flow, *parts[1])
            case "child":
                await flow.run(self.body, {"tree": parts[0][0], "at": parts[0][1]})
            case _:
                await self.step(flow, kind, detail, at)

    async def anonymous(self, flow, hidden, slots=None):
        """A branch whose arguments do not tell it from its siblings."""
        async with slots or nullcontext():
            await self.walk(flow, *hidden[0])


def execute(folder, seed, number):
    try:
        return Execution(folder, seed, number).workflow().run(run_id="r").exit_reason
    except (TaskExecutionError, RunMismatchError) as error:
        return f"{type(error).__name__}: {error}"


def settle(world):
    runs, paid = Runs(world.store_path), {line.split()[2]: line.split()[1] for line in world.lines("pay")}
    for call in runs.get("r").unsettled_calls if runs.list() else []:
        result = paid.get(call.idempotency_key)
        runs.settle("r", call_id=call.id, **{"done": True, "result": result} if result else {"retry": True})


@pytest.mark.parametrize("seed", [*SEEDS[:10], *map(thorough, SEEDS[10:])])
def test_no_effect_is_repeated_no_branch_gets_anothers_result_and_nothing_hangs(seed, fork, tmp_path):
    world, plan = World(tmp_path), Execution(tmp_path, seed, 0)
    (tmp_path / f"seed{seed}").touch()  # to find a failed seed's journal by
    for number in range(ROUGH + 2):
        child = fork(execute, tmp_path, seed, number)
        assert child.exit_code() in (0, -signal.SIGKILL), "It hangs."
        ending = child.result() if child.exit_code() == 0 else "killed"
        settle(world)
        if ending == "completed":
            break

    payments = Counter(line.split()[1].partition("=")[0] for line in world.lines("pay"))
    assert set(payments.values()) <= {1}
    results = defaultdict(set)
    for _, at, result, _kind, what in map(str.split, world.lines("got")):
        assert result.partition("=")[0] == at
        results[at, what].add(result)
    assert {len(each) for each in results.values()} <= {1}
    may_take_another_path = plan.drift in ("arguments", "fewer") or "wait_for" in kinds_in(plan.tree)
    assert ending == "completed" or (may_take_another_path and ending.startswith("RunMismatchError")), ending
    assert len(Runs(world.store_path).get("r").effects) == payments.total()
