"""Decides which step of the journal a requested step is, or gives it a new name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dalsegno.errors import ValidationError
from dalsegno.journal.events import StepStarted
from dalsegno.journal.state import RunState
from dalsegno.runtime.records import with_fields
from dalsegno.workflows import drift, sequencer
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.history import effects_of
from dalsegno.workflows.sequencer import Concession, Stall
from dalsegno.workflows.steps import StepRequest

if TYPE_CHECKING:
    from dalsegno.workflows.function_run import FunctionRun

MAX_STEPS = 100_000
MAX_DEPTH = 50


Found = tuple[str, StepStarted | None]  # a step's name, and its start if that has yet to be recorded


async def look_up(function: FunctionRun, step: StepRequest, branch: Branch) -> Found:
    replay, history, receivers = function.replay, function.replay.history, function.steps.receivers
    start = _start_of(function, step, branch)
    name = history.find(start, receivers)
    if name is None and history.has_equal(start):
        name = await _find_moved(function, start, branch)
    if name:
        recorded = replay.run.steps[name].started
        receivers.note_match(start, recorded)
        history.note_match(start, recorded)
        history.reach(name)
        replay.sequencer.mark_passed([sequencer.start_of(name)])
        is_changed = recorded.signature != step.signature and not replay.is_dry
        if is_changed and await _starts_over(function, step, name):
            return name, with_fields(start, task=name)
        return name, None
    if step.key is None:
        await replay.setbacks.await_cancelled(step, branch)
    if step.child and (earlier := replay.setbacks.earlier_try(start, step, branch)):
        _refuse_to_repeat(replay.run, earlier)
    if replay.is_dry:
        await replay.sequencer.hold(branch, lambda: False)
    if receivers.has_lost_its_record(start):
        await replay.stop_here(drift.other_receiver_error(replay.run, step))
    if history.size >= MAX_STEPS:
        problem = f"It has taken {MAX_STEPS:,} steps, which is the limit. For many items, use map."
        await replay.stop_here(function.misuse(problem))
    if step.child and function.depth >= MAX_DEPTH:
        problem = f"Its children are {MAX_DEPTH} deep, which is the limit. Write a loop instead."
        await replay.stop_here(function.misuse(problem))
    name = history.new_name(function.parent, step.planned.name)
    return name, with_fields(start, task=name, replaces=history.find_replaced(start))


def _refuse_to_repeat(run: RunState, child: str) -> None:
    """Nothing shows whether the function has undone a failed child's side effects, or relies on them."""
    calls = (call for name in run.descendants(child) for call in effects_of(run, name))
    acted = (call for call in calls if call.took_effect or call.is_unsettled or call.used_key)
    if tools := dict.fromkeys(call.intent.tool for call in acted if call.intent):
        error = run.steps[child].error
        ending = f"failed ({error['problem']})" if error else "was cancelled"
        raise ValidationError(
            f"The child {child!r} {ending} after it had called {', '.join(tools)}, which another try would "
            "repeat. Retry its steps inside it, or let its error out: a resume goes on from where it "
            "stopped. To start it from scratch on purpose, give each try a key."
        )


def _start_of(function: FunctionRun, step: StepRequest, branch: Branch) -> StepStarted:
    return StepStarted(
        task="",
        kind=step.kind,
        subject=step.subject,
        signature=step.signature,
        receiver=step.receiver,
        has_other_receivers=function.steps.receivers.has_several(step.subject),
        parent=function.parent,
        key=step.key,
        branch=branch.path,
        count=branch.count(function.parent + step.signature) if step.key is None else 0,
        arguments=step.arguments,
    )


async def _find_moved(function: FunctionRun, start: StepStarted, branch: Branch) -> str | None:
    """An equal step that was recorded elsewhere is this one only if its own branch can't come for it."""
    history, receivers = function.replay.history, function.steps.receivers

    def concession(stall: Stall) -> Concession:
        is_moved = history.find_moved(start, branch, receivers, is_stuck=stall is not Stall.TIMED_OUT)
        return Concession.MOVED_STEP if is_moved else Concession.NEW_STEP

    stall = await function.replay.sequencer.hold(
        branch, lambda: not history.has_equal(start), concession=concession, timeout=sequencer.PATIENCE
    )
    return stall and history.find_moved(start, branch, receivers, is_stuck=stall is not Stall.TIMED_OUT)


async def _starts_over(function: FunctionRun, step: StepRequest, name: str) -> bool:
    """Whether a keyed step whose arguments have changed is taken again."""
    run = function.replay.run
    was, is_over, has_acted = run.steps[name].started, run.tasks[name].is_over, bool(effects_of(run, name))
    if (has_acted and (was.kind == "call" or was.kind != step.kind)) or (step.declares_effect and is_over):
        function.replay.history.unreached_effects.add(name)
        is_after_retry = function.replay.has_retried()
        await function.replay.stop_here(
            drift.changed_effect_error(run, name, step, is_after_retry=is_after_retry)
        )
    if was.kind != step.kind or step.kind == "review":
        return True
    return not (is_over or has_acted or step.kind == "run")
