"""A docstring's entries become the descriptions of a tool's parameters."""

import logging
import random
import re
import subprocess
import sys
from typing import Annotated

import pytest
from pydantic import Field

from dalsegno import Agent, Context, Decision, Ensemble, Review, Task, tool
from dalsegno.testing import ScriptedModel, call

GOOGLE = """Find a tide.

Args:
    port (str): The harbour's name,
        in English.
    days: How far ahead.

Returns:
    A time.
"""
NUMPY = """Find a tide.

Parameters
----------
port : str
    The harbour's name,
    in English.
days : int, optional
    How far ahead.

Returns
-------
A time.
"""
SPHINX = """Find a tide.

:param str port: The harbour's name,
    in English.
:param days: How far ahead.
:type days: int

A time.
"""
CRAMPED = GOOGLE.replace("\n\nArgs:\n", "\nArgs:\n\n")


def documented(docstring, **options):
    def tide(port: str, ctx: Context, days: int = 1) -> str:
        return "06:40"

    tide.__doc__ = docstring
    return tool(tide, **options)


def described(schema):
    properties = schema.parameters["properties"].items()
    return {name: " ".join(each["description"].split()) for name, each in properties if "description" in each}


@pytest.mark.parametrize(
    ("docstring", "rest"),
    [
        (GOOGLE, "Find a tide.\n\nReturns:\n    A time."),
        (CRAMPED, "Find a tide.\nReturns:\n    A time."),
        (NUMPY, "Find a tide.\n\nReturns\n-------\nA time."),
        (SPHINX, "Find a tide.\n\nA time."),
    ],
)
def test_each_style_reaches_the_model_once(docstring, rest):
    model = ScriptedModel("Done.")
    Ensemble([Task("When?", agent=Agent("Pilot", model=model, tools=[documented(docstring)]))]).run()
    (sent,) = model.requests[0].tools
    assert described(sent) == {"port": "The harbour's name, in English.", "days": "How far ahead."}
    assert sent.description == rest


def test_a_fields_description_wins_and_the_entry_stays_in_the_text():
    @tool
    def tide(
        port: Annotated[str, Field(description="A UN/LOCODE.")], days: int = Field(1, description="Ahead.")
    ):
        """Find a tide.

        Args:
            port: Never a river.
            days: Ahead.
        """

    assert described(tide.schema) == {"port": "A UN/LOCODE.", "days": "Ahead."}
    assert tide.schema.description == "Find a tide.\n\nArgs:\n    port: Never a river."


def test_a_type_that_says_more_than_the_annotation_is_kept():
    schema = documented(NUMPY.replace("port : str", "port : {'Cork', 'Brest'}")).schema
    assert described(schema)["port"].endswith("in English. ({'Cork', 'Brest'})")


def test_a_description_hides_the_docstring():
    schema = documented(GOOGLE, description="Tides.").schema
    assert (schema.description, described(schema)) == ("Tides.", {})


def test_a_careless_docstring_loses_no_word_repeats_none_and_logs_nothing(caplog):
    caplog.set_level(logging.DEBUG)
    lines = [
        *(
            "Args:",
            "Parameters\n----------",
            "Returns:",
            "",
            "",
            "@",
            "    @",
            "        @",
            "    :",
            ":param",
        ),
        *("    port: @", "    days (@): @", "    gone: @", "    port, days: @", "    ctx: @", "    port - @"),
        *("port : @", "days", ":param port: @", ":param @ days: @", ":type port: @", "    days: @ (\\1 {x}"),
    ]
    rng, moved = random.Random(14), 0
    for _ in range(600):
        numbers = iter(range(100))
        text = "\n".join(["Summary.", *rng.choices(lines, k=rng.randint(1, 9))])
        text = re.sub("@", lambda _, numbers=numbers: f"w{next(numbers)}", text)
        schema = documented(text).schema
        sent = " ".join([schema.description, *described(schema).values()])
        assert sorted(re.findall(r"w\d+", sent)) == sorted(re.findall(r"w\d+", text)), text
        moved += bool(described(schema))
    assert moved > 80
    assert caplog.records == []


def test_a_run_from_before_entries_were_moved_is_unchanged_and_keeps_its_approval(monkeypatch):
    def voyage(*script):
        agent = Agent("Pilot", model=ScriptedModel(*script), tools=[documented(GOOGLE, review=Review())])
        return Ensemble([Task("When?", agent=agent)])

    with monkeypatch.context() as earlier:
        earlier.setattr("dalsegno.spec.tools.with_parameter_descriptions", lambda schema, hints: schema)
        pipeline = voyage(call("tide", port="Cork"))
        pipeline.run(run_id="r")
        (review,) = pipeline.runs.pending()
        pipeline.runs.decide(review.id, Decision.approve())
    output = voyage("Done.").resume("r")
    assert (output.raw, output.stale, len(output.effects)) == ("Done.", False, 1)


def test_griffe_is_imported_only_for_a_docstring_with_entries():
    program = "import sys, dalsegno; dalsegno.ask_human.schema; sys.exit('griffe' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
