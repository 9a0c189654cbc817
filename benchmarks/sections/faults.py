"""The fault table: how a three-task run ends when its second task meets each fault."""

import asyncio
import io
import logging
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack

from benchmarks import workload
from benchmarks.contenders import ADAPTED, PLAIN_PEERS, RECOVERING_PEERS
from benchmarks.faults import CUT_OFF, FAULTS, KEY, PASSWORD
from benchmarks.harness import Harness, Trial
from benchmarks.tables import Target, print_heading, print_table, title
from benchmarks.trial import OUTCOMES, TrialContext, ending, warm_up

TURNS = 2
TOOL_TIMEOUT = 10
SECRETS = {"echo": f"{KEY}-echo", "password": PASSWORD}

_armed = {"drop.2", "hang.2", "password.2", "after.2"}
_effects: Counter[str] = Counter()


async def read(book: str, page: int) -> str:
    """Read one page of a book."""
    _effects[book] += 1
    if book in _armed:
        _armed.remove(book)
        if book == "hang.2":
            await asyncio.Event().wait()
        where = f"postgresql://app:{PASSWORD}@db/books" if book == "password.2" else "the library"
        raise ConnectionResetError(f"Lost the connection to {where}")
    return await workload.read(book, page)


async def trial(context: TrialContext) -> dict[str, dict[str, object]]:
    """The faults run side by side. Each has its own key and pipeline, so none trips another's breaker."""
    log = io.StringIO()
    logging.basicConfig(stream=log, level=logging.WARNING)
    async with AsyncExitStack() as stack:
        pipelines = {}
        for run in ["warm-up", *FAULTS]:
            timeout = TOOL_TIMEOUT if run == "hang" else None
            has_effect = run in FAULTS and FAULTS[run].has_effect
            pipeline = context.pipeline(
                tasks=3, tool=read, key=f"{KEY}-{run}", tool_timeout=timeout, has_effect=has_effect
            )
            pipelines[run] = await stack.enter_async_context(pipeline)
        await warm_up(pipelines["warm-up"])
        endings = await asyncio.gather(*(ending(pipelines[run], run, TURNS) for run in FAULTS))
    stored = b"".join(path.read_bytes() for path in context.folder.iterdir()).decode("latin-1")
    results = {}
    for run, (outcome, error) in zip(FAULTS, endings, strict=True):
        places = {
            "traceback": "".join(traceback.format_exception(error)),
            "log": log.getvalue(),
            "store": stored,
        }
        leaks = [place for place, text in places.items() if run in SECRETS and SECRETS[run] in text]
        effects = _effects[f"{run}.2"] if FAULTS[run].has_effect else None
        if outcome == "right" and effects not in (None, 1):
            outcome = "silently wrong"
        results[run] = {
            "outcome": outcome,
            "error": error and type(error).__name__,
            "leaks": leaks,
            "effects": effects,
        }
    return results


def report(harness: Harness) -> Iterator[Target]:
    tables = {
        "Faults, with defaults": harness.among("dalsegno", *PLAIN_PEERS, "sdk"),
        "Faults, with dalsegno's adapters": harness.among(*ADAPTED),
        "Faults, with opt-in recovery": harness.among(*RECOVERING_PEERS),
    }
    trials = harness.side_by_side(trial, [name for names in tables.values() for name in names])
    for done in trials.values():
        done.result["password"]["leaks"] += ["request"] * done.seen["password"]
    conditions = (
        "A run of three tasks meets the fault in its second. In brackets, that task's requests, of which it "
        f"needs {TURNS} when nothing goes wrong. If the tool has a side effect, the task's effects follow, "
        "and a run is right only if its answers are and the effect happened once."
    )
    for heading, names in tables.items():
        if names:
            print_heading(heading, conditions)
            rows = [
                [fault.title, *(_cell(trials[name], run) for name in names)] for run, fault in FAULTS.items()
            ]
            for outcome in OUTCOMES:
                rows.append([f"**Total {outcome}**", *(_total(trials[name], outcome) for name in names)])
            print_table(["Fault", *map(title, names)], rows)
    for name in harness.among("dalsegno", *ADAPTED):
        good = sum(_is_as_promised(trials[name], run) for run in FAULTS)
        goal = f"Faults, {title(name)}: each is cured or is a prompt typed error, with no leak"
        yield Target(goal, f"{good} of {len(FAULTS)}", good == len(FAULTS))


def _cell(done: Trial, run: str) -> str:
    result, requests = done.result[run], done.requests(f"{run}.2")
    if requests >= CUT_OFF:
        return f"**still going** ({requests})"
    outcome = "**silently wrong**" if result["outcome"] == "silently wrong" else result["outcome"]
    error = f" `{result['error']}`" if result["error"] else ""
    leaks = f", **secret in the {' and '.join(result['leaks'])}**" if result["leaks"] else ""
    effects = "" if result["effects"] is None else f", effects: {result['effects']}"
    return f"{outcome}{error} ({requests}){effects}{leaks}"


def _is_as_promised(done: Trial, run: str) -> bool:
    result, allowed = done.result[run], FAULTS[run].requests
    if result["leaks"] or result["effects"] not in (None, 1):
        return False
    if allowed is None:
        return result["outcome"] == "right"
    is_prompt = done.requests(f"{run}.2") <= allowed and not done.requests(f"{run}.3")
    return result["outcome"] == "typed error" and is_prompt


def _total(done: Trial, outcome: str) -> int:
    ended = [run for run in FAULTS if done.requests(f"{run}.2") < CUT_OFF]
    return sum(done.result[run]["outcome"] == outcome for run in ended)
