"""What a run does with replies that are no answers, and how it reads outputs, arguments and results."""

import io
import itertools
import json
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from ipaddress import ip_network
from typing import Annotated, Any, Literal, NotRequired

import pydantic
import pytest
from support.model_calls import anthropic_message, completion
from support.pipelines import agent, fails, kinds, last_said, solo
from typing_extensions import TypedDict

from dalsegno import Agent, AgentExecutionError, Ensemble, Failure, Recovery, Task, TaskExecutionError, tool
from dalsegno.testing import ScriptedServer, call, http, truncated

AS_TEXT = '<tool_call>{"name": "moor", "arguments": {"berth": 4}}</tool_call>'


@pytest.fixture
def moored():
    return []


@pytest.fixture
def moor(moored):
    def moor(berth: int) -> str:
        moored.append(berth)
        return "Moored."

    return moor


def test_a_call_in_text_is_not_run_and_the_model_is_told(moor, moored):
    worker = agent(AS_TEXT, call("moor", berth=5), "Done.", tools=[moor])
    output = solo(worker).run()
    assert (output.raw, moored, output.degraded) == ("Done.", [5], False)
    assert (output.usage.model_calls, output.usage.output_tokens) == (3, 60)
    assert "written as text" in last_said(worker, 1)
    assert worker.model.requests[1].tools
    assert [message.role for message in worker.model.requests[2].messages] == ["user", "assistant", "tool"]


@pytest.mark.parametrize(("recovery", "requests"), [(Recovery.none(), 1), (Recovery(attempts=3), 3)])
def test_corrections_stay_within_the_attempts(moor, recovery, requests):
    worker = agent(*[AS_TEXT] * 9, tools=[moor], recovery=recovery)
    error = fails(AgentExecutionError, solo(worker).run)
    assert (error.failure.kind, len(worker.model.requests)) == ("malformed_output", requests)
    assert len(worker.model.requests[-1].messages) <= 2


def test_a_fallback_is_not_told_of_the_first_models_mistake(moor):
    spare = agent("Done.").model
    worker = agent(*[AS_TEXT] * 6, tools=[moor], fallback_models=[spare])
    assert solo(worker).run().degraded
    assert len(spare.requests[0].messages) == 1


@pytest.mark.parametrize(
    ("provider", "name", "settings"),
    [
        ("openai", "mistral-large", {}),
        ("openai", "gemini-3", {}),
        ("anthropic", "claude", {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
    ],
)
def test_an_empty_turn_after_a_tool_is_corrected_in_a_way_that_providers_accept(
    moor, provider, name, settings
):
    with ScriptedServer(call("moor", berth=1), "", "", call("moor", berth=2), "Done.") as server:
        worker = Agent("Pilot", model=getattr(server, provider)(name), tools=[moor], settings=settings)
        assert solo(worker).run().raw == "Done."
    first, again, corrected, last = (request.body["messages"] for request in server.requests[1:])
    assert again == first
    assert server.rejections == []
    assert [turn["role"] for turn in corrected[-2:]] == ["assistant", "user"]
    assert "was empty" in str(corrected[-1])
    assert not settings or last[-2]["content"][0]["type"] == "thinking"


def test_thinking_is_journaled_and_reaches_no_later_task_or_manager():
    helper = agent("<think>A secret.</think>At six.", role="Helper")
    manager = agent(call("delegate_to_helper", task="When?"), "A secret.</think>Six.", delegates=[helper])
    writer = agent("Written.")
    tasks = [Task("Ask", name="ask", agent=manager), Task("Write", name="write", agent=writer)]
    ensemble = Ensemble(tasks)
    output = ensemble.run(run_id="r")
    assert (last_said(manager), output.completed_outputs[0].raw) == ("At six.", "Six.")
    assert "secret" not in last_said(writer)
    events = ensemble.runs.events("r")
    assert [e.data["reasoning"] for e in events if e.type == "model_replied"].count("A secret.") == 2


@pytest.mark.parametrize(
    "step",
    [truncated("<think>Hm.</think>At"), Failure("truncated", "Cut.", partial_text="<think>Hm.</think>At")],
)
def test_partial_text_has_no_thinking_and_is_withheld_from_a_guarded_task(step):
    assert fails(AgentExecutionError, solo(agent(step)).run).failure.partial_text == "At"
    guarded = solo(agent(step), output_guardrails=[lambda _: None])
    assert fails(AgentExecutionError, guarded.run).failure.partial_text is None


def test_the_adapters_default_limit_counts():
    with ScriptedServer(anthropic_message(usage={"input_tokens": 9, "output_tokens": 16_000})) as server:
        error = fails(AgentExecutionError, solo(Agent("Pilot", model=server.anthropic())).run)
    assert (error.failure.kind, error.output.usage.output_tokens) == ("truncated", 16_000)


def test_a_scripted_answer_is_whole_under_any_limit():
    assert solo(agent("At six.", settings={"max_tokens": 20})).run().raw == "At six."


@pytest.mark.parametrize(("cached", "expected"), [(0, ["context_overflow"]), (30_000, [])])
def test_a_result_that_the_server_cut_is_clipped_unless_the_rest_was_cached(cached, expected):
    def logbook() -> str:
        return "Calm sea and a light wind. " * 5000

    usage = {
        "prompt_tokens": 4096,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    with ScriptedServer(call("logbook"), completion(usage=usage), "Calm.") as server:
        output = solo(Agent("Pilot", model=server.openai(), tools=[logbook])).run()
    assert (kinds(output), output.degraded) == (expected, bool(expected))


@pytest.mark.parametrize(("settings", "expected"), [({}, [1, 2]), ({"n": 3}, [])])
def test_calls_in_later_choices_are_read_unless_they_are_alternatives(moor, moored, settings, expected):
    def calling(berth):
        made = {"id": f"c{berth}", "function": {"name": "moor", "arguments": json.dumps({"berth": berth})}}
        return {"message": {"tool_calls": [made]}, "finish_reason": "tool_calls"}

    choices = [
        {"message": {"content": "On it."}, "finish_reason": "stop"},
        calling(1),
        calling(2),
        calling(2),
    ]
    with ScriptedServer(http(200, {"choices": choices}), "Done.") as server:
        solo(Agent("Pilot", model=server.openai(), tools=[moor], settings=settings)).run()
    assert moored == expected


@dataclass
class Cargo:
    hazards: list[str] = field(default_factory=list)


class Crew(TypedDict):
    cook: NotRequired[str]


class Notes(pydantic.BaseModel, extra="allow"):
    seen: bool = False


class Ship(pydantic.BaseModel):
    home_port: str = pydantic.Field("", validation_alias=pydantic.AliasChoices("homePort", "port"))
    holds: list[Cargo] = []
    crew: Crew | None = None
    notes: Notes = Notes()


class Renamed(pydantic.BaseModel):
    type: str = ""
    default: int = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def lower_keys(cls, data):
        return {key.lower(): value for key, value in data.items()}


@pytest.mark.parametrize(
    ("output_type", "answer", "key"),
    [
        (Cargo, {"Hazards": ["fuel"]}, "Hazards"),
        (Crew, {"chef": "Ann"}, "chef"),
        (Ship, {"ship": {"port": "Brest"}}, "ship"),
        (Ship, {"holds": [{"hazard": ["fuel"]}]}, "holds.0.hazard"),
        (Ship, {"crew": {"chef": "Ann"}}, "crew.chef"),
        (dict[str, Cargo], {"aft": {"hazard": []}}, "aft.hazard"),
        (Renamed, {"Kind": "tug"}, "kind"),
    ],
)
def test_an_unknown_key_beside_a_default_goes_back(output_type, answer, key):
    worker = agent(json.dumps(answer), "{}")
    solo(worker, output_type=output_type).run()
    assert f"({key})" in last_said(worker)


@pytest.mark.parametrize(
    ("output_type", "answer"),
    [
        (Cargo, {"hazards": [], "comment": "No default was taken."}),
        (Ship, {"homePort": "Brest"}),
        (Ship, {"port": "Brest", "notes": {"anything": 1}}),
        (Ship, {"home_port": "Brest"}),
        (Cargo | Crew, {"cook": "Ann"}),
        (Renamed, {"Type": "tug"}),
    ],
)
def test_other_keys_pass(output_type, answer):
    assert kinds(solo(agent(json.dumps(answer)), output_type=output_type).run()) == []


class Fee(pydantic.BaseModel):
    kind: Literal["fee"]
    value: float


class Flag(pydantic.BaseModel):
    kind: Literal["flag"]
    value: bool


def given(annotation, text):
    """What a tool with one parameter of this type gets, and what the model is told."""
    got = []

    def take(value: annotation = None) -> None:
        got.append(value)

    worker = agent(call("take", text), "Done.", tools=[take])
    solo(worker).run()
    return got, last_said(worker)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((float, v) for v in ["NaN", "-Infinity", "1e999", '"NaN"', '" inf"', '"1e999"', "true", "9" * 400]),
        (int | None, "false"),
        (Literal[1, 2], "true"),
        (float | date, '"nan"'),
        (Any, '{"a": [NaN]}'),
        (list[int], '"[1, true]"'),
        (tuple[bool, int], "[true, true]"),
        (dict[str, list[float]], '{"a": [1, "inf"]}'),
        (Fee | Flag, '{"kind": "fee", "value": true}'),
    ],
    ids=lambda each: str(each)[:30],
)
def test_what_is_no_number_reaches_no_tool(annotation, value):
    got, told = given(annotation, f'{{"value": {value}}}')
    assert got == []
    assert "number" in told


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (list[int] | None, "[4, 5]", [4, 5]),
        (list[Cargo], ['{"hazards": "[\\"fuel\\"]"}'], [Cargo(["fuel"])]),
        (list[int] | str, "[4, 5]", "[4, 5]"),
        (Any, "[4, 5]", "[4, 5]"),
        (Annotated[list[int], pydantic.BeforeValidator(json.loads)], "[4]", [4]),
        (str, "NaN", "NaN"),
        (float, "2.5", 2.5),
        (int | bool, True, True),
        (Fee | Flag, {"kind": "flag", "value": True}, Flag(kind="flag", value=True)),
        (str, "a\ud835 🎼 \\ud835", "a\ufffd 🎼 \\ud835"),
    ],
)
def test_arguments_are_read_as_meant(annotation, value, expected):
    assert given(annotation, json.dumps({"value": value}))[0] == [expected]


def test_null_and_an_object_in_a_string_are_arguments():
    assert given(int, "null")[0] == [None]
    assert given(int, json.dumps('{"value": 4}'))[0] == [4]


@pytest.mark.parametrize("annotation", [Any, dict, dict[str, Annotated[str, pydantic.Field(min_length=1)]]])
@pytest.mark.parametrize("result", [{"title": "a\ud835"}, {"a\ud835": "title"}], ids=["value", "key"])
def test_a_lone_surrogate_stops_nothing(annotation, result):
    def scrape() -> annotation:
        return result

    ensemble = solo(agent(call("scrape"), '{"hazards": ["a\ud835"]}', tools=[scrape]), output_type=Cargo)
    output = ensemble.run({"page": "\udc00"}, run_id="r")
    assert (kinds(output), output.parsed) == ([], Cargo(["a\ufffd"]))
    assert ensemble.resume("r").parsed == output.parsed


class Rows(pydantic.BaseModel):
    rows: Iterable[int]


class Endless:
    def __iter__(self):
        raise AssertionError("It was read.")


async def stream():
    yield 1


@pytest.mark.parametrize(
    ("annotation", "wrap"),
    [
        (Any, lambda rows: {"rows": [(rows,)]}),
        (Any, lambda rows: {map(str, rows)}),
        (Any, lambda rows: deque([Cargo(rows)])),
        (Any, lambda rows: {"rows": rows}.values()),
        (Any, lambda rows: Notes(more=rows)),
        (Rows, lambda rows: Rows(rows=rows)),
        (Iterable[int], lambda rows: rows),
        (dict[str, list[int]], lambda rows: {"rows": (row for row in rows)}),
        (list[int], lambda _: Endless()),
        (Any, lambda _: [stream()]),
        (Any, lambda _: {"file": io.StringIO("text")}),
        (list[int], lambda _: range(10**12)),
        (Any, lambda _: {"rows": range(10**30)}),
    ],
)
def test_an_iterator_at_any_depth_is_refused_unread(annotation, wrap):
    rows = itertools.count()

    def export() -> annotation:
        return wrap(rows)

    error = fails(TaskExecutionError, solo(tool(export, idempotent=True)).run)
    assert "an iterator" in str(error) or "over 1,000,000 values" in str(error)
    assert next(rows) == 0


@pytest.mark.parametrize(
    ("annotation", "value", "raw"),
    [
        (Iterable[int], [1, 2], "[1, 2]"),
        (list[int], range(2), "[0, 1]"),
        (Any, {"net": ip_network("10.0.0.0/8")}, '{"net": "10.0.0.0/8"}'),
    ],
)
def test_a_result_with_a_known_end_is_kept(annotation, value, raw):
    def export() -> annotation:
        return value

    assert solo(export).run().raw == raw
