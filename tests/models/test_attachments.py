import asyncio
import base64
import json
import random

import pytest
from support.model_calls import SEARCH, request
from support.raw_server import RawServer

from dalsegno import File
from dalsegno.failures import classify
from dalsegno.models import Message, ToolCall

IMAGE = File(data=b"\x89PNG\r\n\x1a\n" + random.Random(1).randbytes(600), name="scan.png")
PDF = File(data=b"%PDF-1.4 an invoice", name="invoice")
IMAGE_64, PDF_64 = (base64.b64encode(file.data).decode() for file in (IMAGE, PDF))
IMAGE_URL, PDF_URL = f"data:image/png;base64,{IMAGE_64}", f"data:application/pdf;base64,{PDF_64}"

PARTS = {
    "chat": [
        {"type": "image_url", "image_url": {"url": IMAGE_URL}},
        {"type": "file", "file": {"filename": "invoice.pdf", "file_data": PDF_URL}},
    ],
    "responses": [
        {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"},
        {"type": "input_file", "filename": "invoice.pdf", "file_data": PDF_URL},
    ],
    "messages": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE_64}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": PDF_64},
            "title": "invoice",
        },
    ],
}
RESULTS = (
    Message("user", "Go"),
    Message("assistant", "", (ToolCall("a", "search", "{}"), ToolCall("b", "search", "{}"))),
    Message("tool", "One", tool_call_id="a", files=(IMAGE,)),
    Message("tool", "Two", tool_call_id="b"),
)


def exchange(api, *messages, name="m", answer=({"error": "No."}, 400)):
    """The turns that were sent, and the failure that the answer makes."""

    async def main():
        async with RawServer() as server:
            server.answer(*answer)
            try:
                failure = (await server.model(api, name).complete(request(*messages, tools=(SEARCH,)))).flaw()
            except Exception as error:
                failure = classify(error)
            return server.requests[0].get("messages") or server.requests[0]["input"], failure

    return asyncio.run(main())


@pytest.mark.parametrize("api", PARTS)
def test_joined_turns_keep_their_files(api):
    turns, _ = exchange(api, Message("user", "One", files=(IMAGE,)), Message("user", "Two", files=(PDF,)))
    assert [part for part in turns[-1]["content"] if part.get("text") != "One\n\nTwo"] == PARTS[api]


def test_on_chat_a_results_file_follows_the_last_result():
    turns, _ = exchange("chat", *RESULTS, "And then?")
    assert [turn["role"] for turn in turns[-3:]] == ["tool", "tool", "user"]
    words, file = turns[-1]["content"]
    assert words["text"].endswith("[scan.png, from the tool call a]\n\nAnd then?")
    assert file == PARTS["chat"][0]
    turns, _ = exchange("chat", *RESULTS, name="mistral-small")
    assert [turn["role"] for turn in turns[-3:]] == ["tool", "assistant", "user"]


def test_elsewhere_a_result_holds_its_file():
    assert exchange("responses", *RESULTS)[0][-2]["output"][1] == PARTS["responses"][0]
    claude, other = (exchange("messages", *RESULTS, name=name)[0][-1] for name in ("claude-opus-5", "m"))
    assert claude["content"][0]["content"][1] == other["content"][2] == PARTS["messages"][0]


def test_an_answer_from_a_server_that_drops_pdfs_is_no_answer():
    answer = (
        {"content": [{"type": "text", "text": "42"}], "stop_reason": "end_turn"},
        200,
        "Server: llama.cpp\r\n",
    )
    assert exchange("messages", Message("user", "Sum?", files=(PDF,)), answer=answer)[1].kind == "bad_request"
    assert exchange("messages", Message("user", "Sum?", files=(IMAGE,)), answer=answer)[1] is None


@pytest.mark.parametrize(
    "echo", [IMAGE_URL, IMAGE_64[:90], IMAGE_64[200:], f"{IMAGE_64[:24]}...{IMAGE_64[-24:]}"]
)
def test_an_error_quotes_no_file(echo):
    _, failure = exchange("chat", *RESULTS, answer=({"error": {"message": f"Bad {echo} here"}}, 400))
    assert failure.message.endswith("[Base64] here")
    assert echo[-20:] not in json.dumps(failure.to_dict())
