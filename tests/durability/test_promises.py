"""The five promises, through any mix of faults, crashes and decisions."""

import json
import shutil
import tempfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support.sizes import sizes
from support.trip import (
    INPUTS,
    RECEIPTS,
    REVIEW_TIMEOUT,
    UNBROKEN,
    UNDOS,
    WatchedStore,
    World,
    recorded_calls,
    results,
    see_through,
    settle_truthfully,
    trip,
)

from dalsegno import (
    Decision,
    EnsembleError,
    Failure,
    OutcomeUnknownError,
    Recovery,
    ReviewClosedError,
    RunMismatchError,
    Status,
    StoreError,
    TaskExecutionError,
)
from dalsegno.models import Reply
from dalsegno.testing import FakeClock, truncated

ATTEMPTS, MAX_WAIT = 3, 60
SECRET = "sk-proj-4f9Qx7LmT2vB8nR5cW1zK6hJ3dY0aS9e"
TEXT = f"Refused https://example.test/?api_key={SECRET}"

MODEL_FAULTS = {
    "overloaded": lambda: Failure("overloaded", TEXT),
    "long wait": lambda: Failure("rate_limit", TEXT, retry_after=MAX_WAIT + 1),
    "quota": lambda: Failure("quota", TEXT),
    "cut off": lambda: truncated("HALF AN ANSWER"),
    "empty": lambda: Reply(" "),
    "bug": lambda: KeyError(TEXT),
}
TOOL_FAULTS = {  # a refusal is honest only before the effect
    ("enter", "overloaded"): lambda: Failure("overloaded", TEXT),
    ("enter", "invalid"): lambda: Failure("bad_request", TEXT),
    ("enter", "lost"): lambda: ConnectionResetError(TEXT),
    ("leave", "lost"): lambda: ConnectionResetError(TEXT),
    ("leave", "timeout"): lambda: TimeoutError(TEXT),
    ("leave", "invalid"): lambda: ValueError(TEXT),
    ("leave", "bug"): lambda: KeyError(TEXT),
}
HOPELESS = {"long wait", "quota", "cut off", "bug", "invalid"}

turns = st.sampled_from(["Booker-1", "Booker-3", "Booker-5", "Manager-2", "Clerk-1", "Clerk-2", "Writer-1"])
tools = st.sampled_from(["search", *RECEIPTS, *UNDOS])
model_faults, tool_faults = st.sampled_from(list(MODEL_FAULTS)), st.sampled_from(list(TOOL_FAULTS))
times = st.sampled_from([1, ATTEMPTS, 99])
deaths = st.none() | st.integers(1, 8) | st.integers(1, 50)
DECISIONS = [
    Decision.approve(),
    Decision.revise("Look again."),
    Decision.edit("Edited by hand"),
    Decision.reject("No."),
    Decision.stop(),
]


class MortalWorld(World):
    """After `points_left` more points the process is as good as dead: nothing is written any more."""

    points_left = None

    def reach(self, point):
        if self.points_left is not None:
            self.points_left -= 1
            if self.points_left <= 0 and point.startswith(("before", "after")):
                raise StoreError("The disk is gone. Put it back, then resume.")
        return super().reach(point)


class Trip(RuleBasedStateMachine):
    """Every rule applies in every state, so what Hypothesis draws does not depend on how threads race."""

    def __init__(self):
        super().__init__()
        self.clock = FakeClock().__enter__()
        self.world = MortalWorld(tempfile.mkdtemp())
        self.events, self.finished, self.errors = [], {}, []
        self.lines_seen = 0
        self.allowed = set()  # the tasks whose review someone approved, or edited, in time
        self.is_edited = self.is_rejected = False

    @initialize(
        at_once=st.sampled_from([1, 2]),
        keep_going=st.booleans(),
        model_trouble=st.lists(st.tuples(turns, model_faults, times), min_size=1, max_size=2),
        tool_trouble=st.lists(st.tuples(tools, tool_faults, times), min_size=1, max_size=2),
        death=deaths,
    )
    def start(self, at_once, keep_going, model_trouble, tool_trouble, death):
        self.ensemble = trip(
            self.world,
            WatchedStore(self.world, ":memory:"),
            spare_model=True,
            max_concurrency=at_once,
            keep_going=keep_going,
            recovery=Recovery(attempts=ATTEMPTS, max_wait=MAX_WAIT),
        )
        self.runs = self.ensemble.runs
        self.ensemble.submit(INPUTS, run_id="trip")
        for trouble in model_trouble:
            self.a_model_fails(*trouble)
        for trouble in tool_trouble:
            self.a_tool_fails(*trouble)
        self.resume(death)

    @property
    def output(self):
        return self.runs.get("trip")

    # What goes wrong

    @rule(turn=turns, fault=model_faults, count=times)
    def a_model_fails(self, turn, fault, count):
        self._arm("enter", turn, fault, MODEL_FAULTS[fault], count)

    @rule(name=tools, fault=tool_faults, count=times)
    def a_tool_fails(self, name, fault, count):
        self._arm(fault[0], name, fault[1], TOOL_FAULTS[fault], count)

    def _arm(self, side, name, fault, make, count):
        steps = iter(range(count))

        def strike():
            if next(steps, None) is None:
                return None
            if fault in HOPELESS:
                self.world.note(f"hopeless {name}")
            if isinstance(step := make(), Exception):
                raise step
            return step

        self.world.faults[f"{side} {name}"] = strike

    @rule()
    def the_deadline_passes(self):
        requests = self.output.pending_reviews
        self.clock.advance(REVIEW_TIMEOUT)
        for request in requests:
            assert not self._try_to_decide(request, Decision.approve())
        if requests and not self.output.unsettled_calls:
            assert self.output.status is Status.FINISHED

    # What people do

    @rule(death=deaths)
    def resume(self, death):
        before, calls = self.output, len(self.world.calls)
        ending = self._mortally(self.ensemble.resume, death)
        if before.rolled_back or before.unsettled_calls or before.is_complete:
            assert self.world.calls[calls:] == []
        if before.rolled_back:
            assert isinstance(ending, RunMismatchError)
        elif isinstance(ending, TaskExecutionError):
            assert isinstance(ending, OutcomeUnknownError) == bool(self.output.unsettled_calls)
            assert results(ending) == results(self.output)
            assert self.output.exit_reason == "error"
        elif not isinstance(ending, StoreError):
            assert not before.unsettled_calls
            assert ending.to_dict() == self.output.to_dict()

    @rule(decision=st.sampled_from(DECISIONS))
    def decide(self, decision):
        for request in self.output.pending_reviews:
            if decision.action in request.actions:
                assert self._try_to_decide(request, decision)
                assert not self._try_to_decide(request, Decision.approve())

    def _try_to_decide(self, request, decision):
        try:
            self.runs.decide(request.id, decision)
        except ReviewClosedError as error:
            self.errors.append(error)
            return False
        if decision.action in ("approve", "edit"):
            self.allowed.add(request.task_name)
        self.is_edited |= decision.action == "edit"
        self.is_rejected |= decision.action == "reject"
        return True

    @rule()
    def settle(self):
        settle_truthfully(self.runs, self.world)

    @rule(decision=st.sampled_from([Decision.approve()] * 4 + DECISIONS), death=deaths)
    def attend_and_resume(self, decision, death):
        self.settle()
        self.decide(decision)
        self.resume(death)

    @rule(death=deaths)
    def approve_and_resume(self, death):
        self.attend_and_resume(Decision.approve(), death)

    @rule()
    def cancel(self):
        before, after = self.output, self.runs.cancel("trip")
        if not before.rolled_back and not before.unsettled_calls:
            assert after.exit_reason == (before.exit_reason or "user_exit_early")

    @rule(death=deaths)
    def roll_back(self, death):
        before = self.output
        if "pay" not in self.allowed and not before.unsettled_calls and not before.exit_reason:
            return  # or few runs would live long enough to be interesting
        ending = self._mortally(self.ensemble.rollback, death)
        if before.unsettled_calls and not before.rolled_back:
            assert isinstance(ending, OutcomeUnknownError)
            assert not self.output.rolled_back
        elif not isinstance(ending, StoreError) and ending.is_complete:
            self._check_all_undone()

    def _mortally(self, advance, death):
        self.world.points_left = death
        try:
            return advance("trip")
        except EnsembleError as error:
            self.errors.append(error)
            return error
        finally:
            self.world.points_left = None

    # The promises

    @invariant()
    def the_promises_hold(self):
        output, events = self.output, self.runs.events("trip")
        lines = self.world.lines("enter", "hopeless")[self.lines_seen :]
        self._no_failure_passes_for_a_success(output, events)
        self._recorded_work_is_kept_and_not_paid_for_again(output, events, lines)
        self._no_effect_is_repeated()
        self._all_is_bounded(lines)
        self._every_ending_explains_itself(output, events)
        self.events, self.finished = events, results(output)
        self.lines_seen += len(lines)

    def _no_failure_passes_for_a_success(self, output, events):
        assert output.is_complete or output.raw is None
        assert not (output.is_complete and output.unsettled_calls)
        for task in output.completed_outputs:
            assert "HALF AN ANSWER" not in task.raw
            assert task.raw.strip()
            if task.task_name != "summary" and not task.degraded and not self.is_edited:
                assert task.raw == UNBROKEN[task.task_name]
        if any(event.data.get("model") == "spare" for event in events):
            assert output.degraded
        if output.is_complete and not output.degraded:
            assert sorted(self.world.effects) == sorted(RECEIPTS)
            assert self.is_edited or results(output) == UNBROKEN
        assert "flight" not in output or "flight" in self.allowed
        assert "pay" not in self.world.calls or "pay" in self.allowed

    def _recorded_work_is_kept_and_not_paid_for_again(self, output, events, lines):
        assert events[: len(self.events)] == self.events
        assert self.finished.items() <= results(output).items()
        assert set(Counter(recorded_calls(events)).values()) <= {1}
        made = {line.split()[1].removeprefix("spare-") for line in lines}
        assert not made & set(recorded_calls(self.events))

    def _no_effect_is_repeated(self):
        effects = self.world.effects
        assert len(effects) == len(set(effects))
        assert all(UNDOS[name] in effects for name in effects if name in UNDOS)

    def _all_is_bounded(self, lines):
        assert max(self.clock.sleeps, default=0) <= MAX_WAIT
        assert max(Counter(lines).values(), default=0) <= ATTEMPTS
        for at, line in enumerate(lines):
            if line.startswith("hopeless"):
                assert line.replace("hopeless", "enter") not in lines[at:]

    def _every_ending_explains_itself(self, output, events):
        assert output.status is not Status.RUNNING
        assert (output.status is Status.FINISHED) == (output.exit_reason is not None)
        assert output.is_complete or (output.cause and output.next_step)
        for error in self.errors:
            if isinstance(error, TaskExecutionError):
                assert all(part in str(error) for part in (error.task_name, "Saved: ", "Next: "))
        said = json.dumps([output.to_dict(), *(event.to_dict() for event in events[len(self.events) :])])
        assert SECRET not in said + "".join(f"{error!r}{error}" for error in self.errors)
        self.errors.clear()

    def _check_all_undone(self):
        effects = set(self.world.effects)
        assert {UNDOS[name] for name in effects & set(UNDOS)} == effects & set(RECEIPTS)

    def teardown(self):
        """Whatever has happened, the run can still be brought to a clean end."""
        try:
            self.world.faults.clear()
            if hasattr(self, "runs"):
                self._finish()
        finally:
            self.clock.__exit__()
            shutil.rmtree(self.world.store_path.parent)

    def _finish_without_the_rejected(self):
        with pytest.raises(AssertionError, match="Not run: "):
            see_through(self.ensemble, self.world)
        assert "pay" not in self.world.effects

    def _finish(self):
        if not self.output.rolled_back:
            if self.is_rejected:
                self._finish_without_the_rejected()
            else:
                see_through(self.ensemble, self.world)
            self.allowed |= {"flight", "pay"}
            self.the_promises_hold()
        self.settle()
        assert self.ensemble.rollback("trip").is_complete
        self._check_all_undone()
        self._no_effect_is_repeated()


@pytest.mark.parametrize("examples", sizes(10, 40))
def test_the_promises_hold(examples):
    search = settings(
        max_examples=examples,
        stateful_step_count=20,
        phases=[Phase.generate],  # shrinking would take minutes, and twenty steps are readable as they are
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Trip, settings=search)
