"""Typed output and guardrails."""

import json
import time
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator
from support.pipelines import agent, fails, kinds, last_said, raising, solo

from dalsegno import (
    AgentExecutionError,
    Ensemble,
    GuardrailViolationError,
    OutputParsingError,
    Recovery,
    Task,
    ToolExecutionError,
    tool,
)
from dalsegno.testing import call, truncated


class Port(BaseModel):
    name: str = "unknown"
    depth: int = Field(0, alias="depthInMetres")


BREST = '{"name": "Brest }", "depthInMetres": 12}'
ONCE = {"recovery": Recovery.none(), "store": ":memory:"}


@pytest.mark.parametrize(
    "text",
    [
        BREST,
        f"```json\n{BREST}\n```",
        f'It should look like {{"name": "example"}}:\r\n```\r\n{BREST}\r\n```\r\nBye.',
        f"Sure [1], it's {{this}}: {BREST} Anything else?",
        f"```json {BREST}```",
        f"{BREST} I repeat: {BREST}",
    ],
)
def test_json_is_found_in_fences_and_prose(text):
    output = solo(agent(text), output_type=Port).run()
    assert (output.parsed, output.failures) == (Port(name="Brest }", depthInMetres=12), [])


@pytest.mark.parametrize(
    "text",
    [
        f'{{"ports": [{BREST}, ',
        f'{{"ports": {BREST},}}',
        f'Either {BREST} or {{"name": "Oslo"}}',
        "I can't say.",
        "[" * 100_000 + "x",
    ],
    ids=lambda text: text[:20],
)
def test_a_part_of_broken_json_or_one_of_several_values_is_no_answer(text):
    assert (
        fails(OutputParsingError, solo(agent(text), output_type=Port, ensemble=ONCE).run).raw_output == text
    )


@pytest.mark.parametrize(
    ("output_type", "text", "value"),
    [
        (list[int], "Here: [1, 2]", [1, 2]),
        (int, " 42\n", 42),
        (Literal["yes", "no"], "no", "no"),
        (str, "[1]", "[1]"),
    ],
)
def test_any_type_that_pydantic_validates_will_do(output_type, text, value):
    assert solo(agent(text), output_type=output_type).run().parsed == value


_prose = st.text(st.characters(codec="utf-8", exclude_characters="[]{}`"))


@given(_prose, st.dictionaries(st.text(), st.text(), min_size=1), _prose)
def test_any_object_is_found_in_any_prose(before, value, after):
    worker = agent(f"Look: {before}{json.dumps(value)}{after}")
    assert solo(worker, output_type=dict[str, str], ensemble=ONCE).run().parsed == value


@pytest.mark.parametrize("only_reads", [True, False])
def test_invalid_output_goes_back_with_the_reason_and_tools_off(only_reads):
    flaky, calls = raising(idempotent=only_reads)
    worker = agent('{"depthInMetres": "deep"}', call("flaky"), BREST, tools=[flaky])
    output = solo(worker, output_type=Port).run()
    first, repair, _ = worker.model.requests
    assert (len(first.tools), repair.tools, calls) == (1, (), [])
    assert first.output_schema == Port.model_json_schema()
    assert "depthInMetres: Input should be a valid integer" in repair.messages[-1].text
    assert (output.parsed.depth, output.degraded) == (12, not only_reads)


def test_two_corrections_at_most_and_a_resume_gets_two_more():
    worker = agent(*["no"] * 5, BREST)
    ensemble = solo(worker, output_type=Port)
    error = fails(OutputParsingError, ensemble.run)
    assert (len(worker.model.requests), kinds(error.output)) == (3, ["malformed_output"] * 3)
    assert ensemble.resume(error.run_id).parsed.depth == 12


def test_a_slow_input_guardrail_has_its_say_before_any_call():
    def slow(ctx):
        time.sleep(0.1)
        return f"{ctx.inputs['topic']} is off limits"

    worker = agent("ok")
    ensemble = solo(worker, input_guardrails=[slow], optional=True, fallback=lambda: "x")
    error = fails(GuardrailViolationError, ensemble.run, {"topic": "Pay"})
    assert (error.guardrail_type, error.violation, worker.model.requests) == (
        "input",
        "Pay is off limits",
        [],
    )
    assert not error.output.needs_human_review


def test_a_blocked_output_is_sent_back_and_only_the_mended_one_goes_on():
    worker = agent("The PIN is 1234", "I can't say", "ok")
    no_pins = [lambda output: "No PINs" if "1234" in output.raw else None]
    Ensemble([Task("1", agent=worker, output_guardrails=no_pins), Task("2", agent=worker)]).run()
    assert "No PINs" in last_said(worker, 1)
    assert "1234" not in repr(worker.model.requests[2])


@pytest.mark.parametrize(
    "guardrail", [lambda o: f"Found {o.raw!r}", lambda o: True, lambda o: "", lambda o: o]
)
def test_whatever_is_not_none_blocks_and_the_blocked_text_goes_nowhere(guardrail):
    heard = []
    worker = agent(*["The PIN is\n1234"] * 3)
    ensemble = solo(
        worker, output_guardrails=[guardrail], optional=True, ensemble={"listeners": [heard.append]}
    )
    error = fails(GuardrailViolationError, ensemble.run, run_id="r")
    assert error.guardrail_type == "output"
    assert (
        "1234"
        not in f"{error} {error.violation} {error.output.to_dict()} {[e.data.get('failure') for e in heard]}"
    )


def test_a_harmless_handler_whose_result_was_refused_runs_again_on_resume():
    results = iter(["bad", BREST])
    ensemble = solo(tool(lambda: next(results), idempotent=True), output_type=Port)
    assert ensemble.resume(fails(OutputParsingError, ensemble.run).run_id).parsed.depth == 12


def test_a_handler_with_a_side_effect_does_not():
    flaky, calls = raising(then="bad")
    ensemble = solo(flaky, output_type=Port)
    fails(OutputParsingError, ensemble.resume, fails(OutputParsingError, ensemble.run).run_id)
    assert len(calls) == 1


@pytest.mark.parametrize("text", ["Sorry, there are no figures in source [1].", "I can't help with that []"])
def test_brackets_within_an_apology_are_no_answer(text):
    fails(OutputParsingError, solo(agent(text), output_type=list[int], ensemble=ONCE).run)


def test_running_out_of_turns_does_not_let_optional_cover_a_guardrail():
    worker = agent(*['{"name": "Top secret port"}'] * 2, max_iterations=2)
    ensemble = solo(worker, output_type=Port, optional=True, output_guardrails=[lambda o: f"No: {o.parsed}"])
    assert "secret" not in str(fails(GuardrailViolationError, ensemble.run))


def test_cut_off_text_that_no_guardrail_has_seen_is_withheld():
    ensemble = solo(agent(truncated("The PIN is 12")), output_guardrails=[lambda output: None])
    assert fails(AgentExecutionError, ensemble.run).failure.partial_text is None


class Price(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


def test_an_answer_passes_through_its_types_validators_once():
    ensemble = solo(agent('{"cents": 3}'), output_type=Price)

    assert ensemble.run(run_id="r").parsed.cents == ensemble.resume("r").parsed.cents == 300


def test_a_result_that_its_validators_would_change_again_is_refused():
    def quote() -> Price:
        return Price(cents=3)

    error = fails(ToolExecutionError, solo(tool(quote, idempotent=True)).run)

    assert "validators change it each time that it is read" in str(error)


@pytest.mark.parametrize("crowd", [0, 600])
def test_an_outputs_data_hides_a_secret_of_the_inputs_that_it_repeats(crowd):
    password = f"swordfish-{crowd}"
    ids = [{"arn": f"{n * 7919**5:024x}"} for n in range(crowd)]

    def connect(config: dict) -> str:
        return f"Signed in with {config['site']['db']['login']['password']}"

    config = {"secrets": ids, "site": {"db": {"login": {"password": password}}}}
    output = Ensemble([Task("Connect", handler=connect)]).run({"config": config})

    assert (output.raw, output.to_dict()["raw"]) == (
        f"Signed in with {password}",
        "Signed in with [redacted]",
    )
