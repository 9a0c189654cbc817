"""Files on their way from a LangChain tool, and to a LangChain chat model."""

import asyncio
import json
from base64 import b64encode

import pytest
from langchain_core import tools as lc
from support.chat_models import anthropic, openai

from dalsegno import Agent, Ensemble, Failure, File, Task
from dalsegno.models import Message, Request, ToolCall, ToolSchema
from dalsegno.models.langchain import LangChainModel
from dalsegno.testing import ScriptedModel, ScriptedServer, call

pytestmark = pytest.mark.usefixtures("clock")

CHART = File(data=b"\x89PNG\r\n\x1a\n a chart of the harbour")
PERMIT = File(data=b"%PDF-1.7 a permit for the berth", name="permit.pdf")
PNG, PDF = (b64encode(file.data).decode() for file in (CHART, PERMIT))
TEXT = {"type": "text", "text": "Booked"}


def told(result, **options):
    @lc.tool(**options)
    def book() -> object:
        """Book a berth."""
        return result

    model = ScriptedModel(call("book"), "Done.")
    output = Ensemble([Task("Book", agent=Agent("Pilot", model=model, tools=[book]))]).run()
    message = model.requests[-1].messages[-1]
    assert (len(output.effects), output.degraded) == (1, "left out" in message.text)
    assert PNG not in message.text
    assert PDF not in message.text
    return message


@pytest.mark.parametrize(
    ("block", "file"),
    [
        ({"type": "image", "base64": PNG, "mime_type": "image/png"}, CHART),
        ({"type": "image", "source_type": "base64", "data": PNG, "mime_type": "image/png"}, CHART),
        ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}, CHART),
        ({"type": "image", "data": PNG, "mimeType": "image/png"}, CHART),
        ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}, CHART),
        ({"type": "image_url", "image_url": f"data:image/png;base64,{PNG}"}, CHART),
        ({"type": "file", "base64": PDF, "mime_type": "application/pdf", "filename": "permit.pdf"}, PERMIT),
        (PERMIT, PERMIT),
    ],
)
def test_a_tools_blocks_reach_the_model_as_files(block, file):
    message = told([TEXT, block])
    assert message.files == (file,)
    assert message.text.index("Booked") < message.text.index(file.name)
    assert told(block).files == (file,)


def test_audio_is_named_and_the_image_beside_it_is_kept():
    blocks = [{"type": kind, "base64": PNG, "mime_type": f"{kind}/x"} for kind in ("audio", "image")]
    message = told((blocks, "an artifact"), response_format="content_and_artifact")
    assert message.files == (CHART,)
    assert "left out: audio/x" in message.text


def test_a_link_to_an_image_is_passed_on_and_not_fetched():
    message = told([TEXT, {"type": "image", "url": "http://127.0.0.1:9/chart.png"}])
    assert (message.files, "Booked" in message.text, "/chart.png" in message.text) == ((), True, True)


@pytest.mark.parametrize(
    "data", [[{"type": "file", "data": "notes"}, 4], {"type": "image", "size": 3}, [[1]]]
)
def test_data_that_only_looks_like_blocks_stays_as_it_is(data):
    assert json.loads(told(data).text) == data


def complete(chat_model, *messages):
    tools = tuple(ToolSchema(name, name, {"type": "object", "properties": {}}) for name in ("chart", "tide"))
    return asyncio.run(LangChainModel(chat_model).complete(Request("", messages, tools)))


@pytest.mark.parametrize(
    ("make", "image", "pdf"),
    [
        (
            openai,
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
            {"file": {"file_data": f"data:application/pdf;base64,{PDF}", "filename": "permit.pdf"}},
        ),
        (
            anthropic,
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}},
        ),
    ],
)
def test_a_chat_model_is_sent_files_and_those_of_tools_follow_all_the_results(make, image, pdf):
    with ScriptedServer("Seen.") as server:
        reply = complete(
            make(server),
            Message("user", "Read this.", files=(PERMIT,)),
            Message("assistant", "", (ToolCall("a", "chart", "{}"), ToolCall("b", "tide", "{}"))),
            Message("tool", "A chart.", tool_call_id="a", files=(CHART,)),
            Message("tool", "06:40", tool_call_id="b"),
        )
    assert (reply.text, server.rejections) == ("Seen.", [])
    sent = server.requests[0].body["messages"]
    assert sent[0]["content"][0].items() >= pdf.items()
    assert (sent[-1]["role"], sent[-1]["content"][-1]) == ("user", image)
    assert "chart (call a)" in sent[-1]["content"][-2]["text"]


def test_a_model_whose_profile_has_no_images_is_not_called():
    with ScriptedServer() as server, pytest.raises(Failure, match="takes no image/png") as caught:
        complete(openai(server, profile={"image_inputs": False}), Message("user", "See.", files=(CHART,)))
    assert (caught.value.kind, server.requests) == ("bad_request", [])
