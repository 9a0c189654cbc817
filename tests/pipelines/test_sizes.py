"""Input past a limit is refused clearly, and hostile text crashes nothing."""

import itertools
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.pipelines import agent, fails, last_said, solo, step
from support.sizes import sizes, thorough

from dalsegno import (
    AgentExecutionError,
    Ensemble,
    OutcomeUnknownError,
    OutputParsingError,
    PromptTemplateError,
    Recovery,
    Task,
    ToolExecutionError,
    ValidationError,
    tool,
)

ONCE = {"recovery": Recovery.none(), "store": ":memory:"}


def nested(depth, width=1):
    value = []
    for _ in range(depth - 1):
        value = [value] * width
    return value


TOO_MUCH = {
    "16,000,000 characters": lambda: ["x" * 8_000_001] * 2,
    "1,000,000 values": lambda: nested(60, width=2),
    "4,000 digits": lambda: [-(10**5000)],
    "100 deep": lambda: nested(5000),
}


def test_a_result_that_python_cannot_write_out_is_no_refusal():
    def pay() -> int:
        return 10**5000

    fails(OutcomeUnknownError, solo(pay).run)


@pytest.mark.parametrize("limit", TOO_MUCH)
def test_inputs_and_results_past_a_limit_are_refused(limit):
    assert limit in str(fails(ValidationError, solo(lambda: 1).run, {"a": TOO_MUCH[limit]()}))
    assert limit in str(fails(ToolExecutionError, solo(tool(TOO_MUCH[limit], idempotent=True)).run))


@pytest.mark.parametrize(
    "value", ["x" * 1_000_000, thorough("x" * 15_000_000), nested(99)], ids=["long", "longest", "deep"]
)
def test_what_is_within_the_limits_is_stored_and_read_back(value):
    ensemble = solo(lambda ctx: ctx.inputs["a"])
    assert ensemble.resume(ensemble.run({"a": value}).run_id).parsed == value


def test_an_endless_result_is_refused():
    assert "iterator" in str(
        fails(ToolExecutionError, solo(tool(lambda: itertools.count(), idempotent=True)).run)
    )


def test_a_reply_past_the_limit_is_malformed():
    error = fails(AgentExecutionError, solo(agent("x" * 16_000_001), ensemble=ONCE).run)
    assert "malformed_output: The reply has over 16,000,000" in str(error)


def test_a_thousand_tasks_run_and_one_more_is_refused():
    tasks = [step(f"t{n}") for n in range(1001)]
    assert "use map" in str(fails(ValidationError, Ensemble, tasks))
    assert Ensemble(tasks[:1000], store=":memory:").run().raw == "t999"


ENDLESS_SERVER = """
import resource, socket, sys, threading
from dalsegno import Agent, AgentExecutionError, Ensemble, Recovery, Task
from dalsegno.models import OpenAIModel

def serve():
    client, _ = listener.accept()
    client.recv(65536)
    client.sendall(f"HTTP/1.1 {sys.argv[1]} X\\r\\ncontent-type: application/json\\r\\n\\r\\n".encode())
    try:
        while True:
            client.sendall(b" " * 2**20)
    except OSError:
        pass

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
listener = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=serve, daemon=True).start()
model = OpenAIModel("m", base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
try:
    Ensemble([Task("Go", agent=Agent("A", model=model))], recovery=Recovery.none()).run()
except AgentExecutionError as error:
    print(error.failure.kind)
"""


@pytest.mark.parametrize(("status", "kind"), [(200, "malformed_output"), (503, "overloaded")])
def test_an_endless_body_is_given_up_under_a_memory_cap(status, kind):
    done = subprocess.run([sys.executable, "-c", ENDLESS_SERVER, str(status)], capture_output=True, text=True)
    assert done.stdout.strip() == kind, done.stderr


@given(st.text('{}ab_1 \n"é', min_size=1).filter(str.strip))
def test_any_template_is_filled_or_its_missing_names_are_reported(template):
    worker = agent("ok")
    ensemble = Ensemble([Task(template, agent=worker)], **ONCE)
    try:
        ensemble.run()
    except PromptTemplateError as error:
        missing = error.missing_variables
        ensemble.run(dict.fromkeys(missing, "#"))
    else:
        missing = []
    assert all(f"{{{name}}}" in template for name in missing)
    assert ("#" in last_said(worker)) == bool(missing)


@given(st.text('[]{}",:\\`json1 \n', min_size=1).filter(str.strip))
def test_any_reply_is_a_value_of_the_type_or_a_parsing_error(text):
    try:
        parsed = solo(agent(text), output_type=list[int], ensemble=ONCE).run().parsed
    except OutputParsingError:
        return
    assert all(type(item) is int for item in parsed)
    assert "[" in text


@pytest.mark.parametrize("length", sizes(100_000, 1_000_000))
@pytest.mark.parametrize("unit", ["{", "{{a", "[]", '["', '[\\"', "```\n", "```a\n ", "\n ", " "], ids=repr)
def test_long_hostile_text_is_no_trouble(unit, length):
    """A pattern that backtracks would need hours for a megabyte, and so run into the test's timeout."""
    text = "x" + unit * (length // len(unit)) + "x"
    ensemble = Ensemble([Task(text, agent=agent(text), output_type=dict[str, int])], **ONCE)
    assert fails(OutputParsingError, ensemble.run).raw_output == text
