"""Wrapped clients on a real server. The prompt is easy enough for a model of 135M parameters."""

import os
from types import SimpleNamespace

import pytest
from docs.pages import block
from support.sdk_loops import APIS, user

from dalsegno import workflow
from dalsegno.integrations.clients import wrap

URL = os.environ.get("DALSEGNO_LIVE_URL", "")
QUESTION = "What is the capital of France?"

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(not URL, reason="set DALSEGNO_LIVE_URL, DALSEGNO_LIVE_MODEL and DALSEGNO_LIVE_KEY"),
]

ASKING = '        reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=tools)'
OPTIONS = 'model=os.environ["DALSEGNO_LIVE_MODEL"], messages=messages, tools=tools, temperature=0'
WHOLE = f"        reply = client.chat.completions.create({OPTIONS})"
STREAMED = f"""\
        with client.chat.completions.stream({OPTIONS}) as events:
            reply = events.get_final_completion()"""


@pytest.mark.parametrize("asking", [WHOLE, STREAMED], ids=["whole", "streamed"])
def test_the_pages_first_example_runs(asking, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{URL}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", os.environ["DALSEGNO_LIVE_KEY"])
    example, names = block("clients.md", "py"), {"os": os, "__name__": "example"}
    assert ASKING in example
    exec(example.replace(ASKING, asking), names)
    output = names["checkout"].run({"order": QUESTION})
    assert "Paris" in output.raw
    assert not output.degraded
    assert output.usage.input_tokens > 0


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
def test_each_api_streams_its_text_in_pieces(api):
    plain = api.client(SimpleNamespace(url=URL)).with_options(api_key=os.environ["DALSEGNO_LIVE_KEY"])
    options = api.options(user(QUESTION), model=os.environ["DALSEGNO_LIVE_MODEL"], stream=True)
    del options["tools"]

    def pieces():
        events = api.endpoint(wrap(plain)).create(**options, extra_body={"temperature": 0})
        return [*filter(None, map(api.piece, events))]

    output = workflow(pieces).run()
    assert len(output.parsed) > 1
    assert "Paris" in "".join(output.parsed)
    assert output.usage.output_tokens > 0
