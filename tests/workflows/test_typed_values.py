"""A typed value comes out of the journal as it went in, or is refused."""

from collections import deque
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, PlainSerializer, PrivateAttr
from support.workflows import answer

from dalsegno import (
    Agent,
    Context,
    Decision,
    Done,
    Ensemble,
    Failure,
    OutcomeUnknownError,
    Review,
    Task,
    TaskExecutionError,
    ValidationError,
    WorkflowError,
    tool,
    workflow,
)
from dalsegno.testing import ScriptedModel, call, drill, replay

PARIS = ZoneInfo("Europe/Paris")
SLOT = datetime(2027, 3, 27, 9, tzinfo=PARIS)  # the clocks change in the night after it


class Patch(BaseModel, frozen=True):
    email: str | None = None
    phone: str | None = None


class Ticket(Patch):
    id: UUID = Field(default_factory=uuid4)
    made: datetime = Field(default_factory=lambda: datetime.now(PARIS))


class Span(NamedTuple):
    start: datetime


@dataclass(frozen=True)
class Booking:
    span: Span
    patches: list[Patch]


def sent(patch):
    return patch.model_dump(exclude_unset=True)


def returning(annotation, value, calls=None, **options):
    def look_up() -> annotation:
        if calls is not None:
            calls.append(1)
        return value

    return tool(look_up, **options)


def seen_twice(take):
    """What `take` gets from the flow in a first run, and in the replay after a review."""
    seen = []

    @workflow
    def job(flow) -> None:
        seen.append(take(flow))
        flow.review("Go on?")

    job.run(run_id="r")
    assert answer(job).is_complete
    assert len(seen) == 2
    return seen


@pytest.mark.parametrize(
    ("annotation", "value", "view"),
    [
        (Patch, Patch(email="a"), sent),
        (datetime, SLOT.astimezone(ZoneInfo("UTC")), repr),
        (Patch, Patch(email="a", phone=None), sent),
        (Ticket, Ticket(email="a"), lambda ticket: (sent(ticket), repr(ticket))),
        (datetime, SLOT, lambda slot: (slot + timedelta(days=2)).isoformat()),
        (datetime, datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=PARIS), repr),
        (datetime, datetime(2027, 3, 28, 2, 30, tzinfo=PARIS), repr),
        (time, time(9, tzinfo=PARIS), repr),
        (dict[datetime, tuple[datetime, int]], {SLOT: (SLOT, 1)}, repr),
        (deque[datetime | None], deque([None, SLOT]), repr),
        (set[Patch], {Patch(email="a"), Patch(phone="b")}, lambda each: sorted(str(sent(p)) for p in each)),
        (Booking, Booking(Span(SLOT), [Patch(phone="b")]), lambda b: (repr(b), sent(b.patches[0]))),
        (list[float], [float("nan"), 1.0], repr),
    ],
)
def test_a_steps_result_is_what_was_returned(annotation, value, view):
    seen = seen_twice(lambda flow: flow.call(returning(annotation, value)))

    assert [*map(view, seen)] == [view(value)] * 2


def test_an_answer_keeps_its_unset_fields_and_its_generated_defaults():
    agent = Agent("Clerk", model=ScriptedModel('{"email": "a"}'))

    first, second = seen_twice(lambda flow: flow.ask(agent, "Change it", output_type=Ticket))

    assert first == second
    assert [(sent(each), each.made.tzinfo) for each in (first, second)] == [({"email": "a"}, PARIS)] * 2


def test_a_result_that_verify_found_keeps_its_zone():
    @tool(verify=lambda: Done(SLOT), verify_after=0)
    def book() -> datetime:
        raise TimeoutError

    assert [each.tzinfo for each in seen_twice(lambda flow: book())] == [PARIS] * 2


@pytest.mark.parametrize(
    ("decision", "fields"),
    [(Decision.approve(), {"email": "a"}), (Decision.edit('{"phone": "b"}'), {"phone": "b"})],
)
def test_a_reviewed_result_has_the_fields_that_its_tool_or_its_reviewer_set(decision, fields):
    look_up = returning(Patch, Patch(email="a"), idempotent=True, review=Review(when="after"))

    @workflow
    def job() -> dict:
        return sent(look_up())

    job.run(run_id="r")
    assert answer(job, decision=decision).parsed == fields


@pytest.mark.parametrize("is_child", [False, True])
@pytest.mark.parametrize("ticket", [Ticket(email="a"), {"email": "a"}])
def test_an_input_is_what_was_given(ticket, is_child):
    seen, inputs = [], {"ticket": ticket, "slot": SLOT}

    def input_names(ctx: Context) -> list[str]:
        return [*ctx.inputs]

    @workflow
    def job(flow, ticket: Ticket, slot: datetime, **others) -> None:
        seen.append((sent(ticket), ticket.made.tzinfo, slot.tzinfo, others, ticket.id))
        assert flow.call(input_names) == ["ticket", "slot"]
        flow.review("Go on?")

    @workflow
    def parent(flow) -> None:
        flow.run(job, inputs)

    pipeline = parent if is_child else job
    pipeline.run({} if is_child else inputs, run_id="r")

    assert answer(pipeline).is_complete
    assert seen == [({"email": "a"}, PARIS, PARIS, {}, seen[0][-1])] * 2


def test_a_workflows_result_is_what_it_returned():
    @workflow
    def job() -> tuple[Patch, datetime]:
        return Patch(email="a"), SLOT

    for output in (job.run(run_id="own"), job.resume("own"), *seen_twice(lambda flow: flow.run(job))):
        assert (sent(output.parsed[0]), output.parsed[1].tzinfo) == ({"email": "a"}, PARIS)
        assert output.raw == '[{"email": "a", "phone": null}, "2027-03-27T09:00:00+01:00"]'


def test_an_ensembles_guardrail_output_and_undo_get_what_was_returned():
    seen = []

    def note(patch) -> None:
        seen.append(sent(patch))

    change = returning(Patch, Patch(email="a"), undo=note)
    ensemble = Ensemble([Task("Change", handler=change, output_guardrails=[lambda out: note(out.parsed)])])
    note(ensemble.run(run_id="r").parsed)
    ensemble.rollback("r")

    assert seen == [{"email": "a"}] * 3


def test_a_recording_and_a_drill_give_the_same_values(tmp_path):
    seen = set()

    @workflow
    def job(flow, slot: datetime) -> None:
        seen.add((slot.tzinfo, flow.call(returning(datetime, SLOT, idempotent=True)).tzinfo))

    job.run({"slot": SLOT}, run_id="r")
    job.runs.export("r", tmp_path / "run.json")

    assert replay(tmp_path / "run.json", job).is_complete
    drill(job, "r")
    assert seen == {(PARIS, PARIS)}


def test_the_name_of_an_unset_field_is_not_taken_for_a_secret(tmp_path):
    class Login(BaseModel):
        password: str | None = None
        phone_number_2: str | None = None

    @workflow
    def job(flow, login: Login) -> str:
        return f"{sent(login)} {sent(flow.call(returning(Login, login)))} phone_number_2"

    assert job.run({"login": Login()}, run_id="r").to_dict()["raw"] == "{} {} phone_number_2"
    job.runs.export("r", tmp_path / "run.json")
    assert replay(tmp_path / "run.json", job).parsed == "{} {} phone_number_2"


class Quote(BaseModel):
    discount: int = Field(default=0, exclude=True)


class Offer(BaseModel):
    discount: int = Field(default=0, exclude_if=lambda discount: discount > 10)


class Deal(BaseModel):
    _discount: int = PrivateAttr(default=0)


class Basket(BaseModel):
    metadata: list[Quote | None]


@pytest.mark.parametrize("kind", [Quote, Deal, Basket])
@pytest.mark.parametrize("place", ["tool", "fallback", "ask"])
def test_a_type_that_leaves_out_a_field_is_refused_before_the_step_runs(kind, place):
    calls, agent = [], Agent("Clerk", model=ScriptedModel("{}"))
    lossy = returning(kind, None, calls)

    @workflow
    def job(flow) -> None:
        if place == "ask":
            flow.ask(agent, "Quote it", output_type=kind)
        flow.call(lossy if place == "tool" else returning(int, 1, calls, fallback=lossy))

    with pytest.raises(WorkflowError, match=r"discount.*Make it an ordinary field"):
        job.run()
    assert calls == agent.model.requests == []


def test_a_workflow_may_not_return_such_a_type():
    def job() -> Quote:
        return Quote()

    with pytest.raises(ValidationError, match="'discount' of Quote"):
        workflow(job)


def test_an_agents_tool_may_return_such_a_type():
    model = ScriptedModel(call("look_up"), "Done.")
    agent = Agent("Clerk", model=model, tools=[returning(Quote, Quote(discount=30))])

    assert seen_twice(lambda flow: flow.ask(agent, "Quote it")) == ["Done."] * 2
    assert model.requests[-1].messages[-1].text == "{}"


Rounded = Annotated[float, PlainSerializer(lambda amount: round(amount, 2))]


class Rate(BaseModel):
    percent: Rounded


class Fee(BaseModel):
    amount: str | Decimal
    notes: dict[str, Any] = {}


class Seasons(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1 + (4 <= moment.month <= 10))


@pytest.mark.parametrize(
    ("annotation", "value", "what"),
    [
        (list[Rate], [Rate(percent=1.2345)], "its Rate.percent"),
        (Annotated[list[int], PlainSerializer(lambda items: items[:1])], [1, 2], "it"),
        (str | Decimal, Decimal(1), "it"),
        (date | str, "2027-03-27", "it"),
        (Fee, Fee(amount=Decimal(1)), "its Fee.amount"),
        (datetime, SLOT.replace(tzinfo=Seasons()), "it"),
    ],
)
def test_a_result_that_would_come_back_changed_is_refused(annotation, value, what):
    with pytest.raises(TaskExecutionError, match=f"{what} would be read back as another value"):
        seen_twice(lambda flow: flow.call(returning(annotation, value, idempotent=True)))


def test_so_is_one_whose_field_is_excluded_for_its_value():
    with pytest.raises(TaskExecutionError, match="not valid as Offer"):
        seen_twice(lambda flow: flow.call(returning(Offer, Offer(discount=30), idempotent=True)))


def test_so_is_one_from_the_fallback_of_an_answer():
    agent = Agent("Clerk", model=ScriptedModel(Failure("bad_request", "No.")))

    def estimate() -> Rate:
        return Rate(percent=1.2345)

    with pytest.raises(TaskExecutionError, match="read back as another value"):
        seen_twice(lambda flow: flow.ask(agent, "Rate it", output_type=Rate, fallback=estimate))


def test_a_side_effect_with_such_a_result_is_not_repeated():
    calls = []

    with pytest.raises(OutcomeUnknownError, match="read back as another value"):
        seen_twice(lambda flow: flow.call(returning(Rate, Rate(percent=1.2345), calls)))
    assert calls == [1]


def test_an_enums_default_comes_back_as_its_value_if_the_model_asks_for_that():
    state = Enum("state", {"OPEN": "open"})

    class Ticket(BaseModel, use_enum_values=True):
        now: state = state.OPEN

    assert [each.now for each in seen_twice(lambda flow: flow.call(returning(Ticket, Ticket())))] == [
        "open"
    ] * 2


def test_an_input_whose_zone_cannot_be_stored_is_refused():
    @workflow
    def job(slot: datetime) -> None:
        pass

    with pytest.raises(ValidationError, match="Convert it"):
        job.run({"slot": SLOT.replace(tzinfo=Seasons())})


def test_an_answer_does_not_pass_through_a_serializer_that_changes_it():
    agent = Agent("Clerk", model=ScriptedModel('{"percent": 1.2345}'))

    assert seen_twice(lambda flow: flow.ask(agent, "Rate it", output_type=Rate)) == [Rate(percent=1.2345)] * 2


def test_such_an_answer_is_refused_if_a_replay_would_generate_other_defaults():
    class NumberedRate(Rate):
        id: UUID = Field(default_factory=uuid4)

    agent = Agent("Clerk", model=ScriptedModel('{"percent": 1.2345}'), max_iterations=1)

    with pytest.raises(TaskExecutionError, match="read back as another value"):
        seen_twice(lambda flow: flow.ask(agent, "Rate it", output_type=NumberedRate))


@pytest.mark.parametrize(
    ("annotation", "value", "result"),
    [
        (dict[str, Any], {"a": (SLOT, Patch())}, {"a": [SLOT.isoformat(), {"email": None, "phone": None}]}),
        (dict, {1: {2}, None: Decimal(1)}, {"1": [2], "None": "1"}),
        (list[Rate], [{"percent": 1.5}], [Rate(percent=1.5)]),
        (dict[str, str], {"a": "\ud800"}, {"a": "\ufffd"}),
    ],
)
def test_a_result_takes_its_declared_type_and_is_otherwise_json_data(annotation, value, result):
    assert seen_twice(lambda flow: flow.call(returning(annotation, value))) == [result] * 2
