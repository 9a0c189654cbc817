"""Requests written by hand in each provider's shape: what a script sees of them, and which are refused."""

import json
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection

import pytest

from dalsegno import File
from dalsegno.models import Message, Request, ToolCall, ToolSchema
from dalsegno.testing import ScriptedServer

PNG, PDF = File(data=b"\x89PNG\r\n\x1a\npixels"), File(data=b"%PDF-1.7 pages", name="bill.pdf")
PNG_64, PDF_64 = b64encode(PNG.data).decode(), b64encode(PDF.data).decode()
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG_64}", f"data:application/pdf;base64,{PDF_64}"
MARK = {"cache_control": {"type": "ephemeral"}}
TEXT = {"type": "text", "text": "Look"}
OBJECT = {"type": "object", "properties": {"a": {"type": "string"}}}

CHAT_IMAGE = {"type": "image_url", "image_url": {"url": PNG_URL}}
CHAT_PDF = {"type": "file", "file": {"filename": "bill.pdf", "file_data": PDF_URL}}
INPUT_IMAGE = {"type": "input_image", "image_url": PNG_URL, "detail": "auto"}
INPUT_PDF = {"type": "input_file", "filename": "bill.pdf", "file_data": PDF_URL}
CALL = {"type": "function_call", "call_id": "a", "name": "scan", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "Found."}


def source(media_type, data):
    return {"source": {"type": "base64", "media_type": media_type, "data": data}}


IMAGE = {"type": "image", **source("image/png", PNG_64)}
DOCUMENT = {"type": "document", "title": "bill.pdf", **source("application/pdf", PDF_64)}


def user(*parts):
    return {"role": "user", "content": parts}


def chat(*turns, **fields):
    return "/v1/chat/completions", {"model": "m", "messages": turns, **fields}


def responses(*items, **fields):
    return "/v1/responses", {"model": "m", "input": items or "Hi", **fields}


def messages(*turns, **fields):
    return "/v1/messages", {"model": "m", "max_tokens": 99, "messages": turns, **fields}


def send(path, body):
    """The status, and the request that the script saw or else the reason for refusing it."""
    seen = []
    server = ScriptedServer(lambda request: seen.append(request) or "Fine.")
    with server, closing(HTTPConnection(server.url.removeprefix("http://"))) as client:
        client.request("POST", path, json.dumps(body))
        with client.getresponse() as response:
            return response.status, *seen, *server.rejections


@pytest.mark.parametrize(
    "sent",
    [
        chat(user(TEXT, CHAT_IMAGE, CHAT_PDF)),
        responses(user({"type": "input_text", "text": "Look"}, INPUT_IMAGE, INPUT_PDF)),
        messages(user(IMAGE, DOCUMENT, TEXT | MARK)),
        messages(user(TEXT, IMAGE, DOCUMENT)),
    ],
)
def test_a_script_sees_a_users_files(sent):
    assert send(*sent)[1].messages == (Message("user", "Look", files=(PNG, PDF)),)


@pytest.mark.parametrize(
    "sent",
    [
        responses(
            CALL, OUTPUT | {"output": [{"type": "input_text", "text": "Look"}, INPUT_IMAGE, INPUT_PDF]}
        ),
        messages(
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "scan", "input": {}}]},
            user({"type": "tool_result", "tool_use_id": "a", "content": [TEXT, IMAGE, DOCUMENT]}),
            tools=[{"name": "scan", "input_schema": OBJECT}],
        ),
    ],
)
def test_a_script_sees_a_tools_files(sent):
    assert send(*sent)[1].messages[-1] == Message("tool", "Look", tool_call_id="a", files=(PNG, PDF))


def test_a_script_sees_a_responses_request_in_no_providers_format():
    sent = responses(
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "Looking."},
        CALL,
        OUTPUT,
        instructions="Be brief.",
        tools=[{"type": "function", "name": "scan", "parameters": OBJECT, "strict": False}],
        text={"format": {"type": "json_schema", "name": "output", "schema": OBJECT}},
        max_output_tokens=50,
        store=False,
    )
    history = (
        Message("user", "Go"),
        Message("assistant", "Looking.", (ToolCall("a", "scan", "{}"),)),
        Message("tool", "Found.", tool_call_id="a"),
    )
    tools = (ToolSchema("scan", "", OBJECT),)
    assert send(*sent) == (200, Request("Be brief.", history, tools, (), OBJECT, {"max_tokens": 50}))


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (chat(user(CHAT_IMAGE | {"image_url": PNG_URL})), "expected an object"),
        (chat(user(CHAT_IMAGE | {"image_url": {"url": PNG_64}})), "data URL"),
        (chat(user(CHAT_IMAGE | {"image_url": {"url": PDF_URL}})), "is not one of"),
        (chat(user(CHAT_PDF | {"file": {"file_data": PDF_URL}})), "filename"),
        (chat(user(IMAGE)), "can't have a 'image' part"),
        (chat({"role": "tool", "tool_call_id": "a", "content": [CHAT_IMAGE]}), "A tool message can't have"),
        (chat(user(TEXT), stream_options={"include_usage": True}), "only allowed when 'stream'"),
        (responses(OUTPUT), "answers no call"),
        (responses(CALL), "followed at once"),
        (responses(CALL | {"id": "call_1"}, OUTPUT), "must begin with 'fc'"),
        (responses(CALL, OUTPUT | {"is_error": True}), "Unknown parameter: 'input[1].is_error'"),
        (responses(CALL | {"call_id": "a" * 65}), "64 characters"),
        (responses({"type": "reasoning", "id": "rs_1"}, CALL, OUTPUT), "'input[0].summary'"),
        (responses({"role": "tool", "content": "Found."}), "Invalid role"),
        (responses({"role": "assistant", "content": [{"type": "input_text", "text": "Hi"}]}), "'input_text'"),
        (responses(user(TEXT)), "'text'"),
        (responses(user(INPUT_IMAGE | {"image_url": {"url": PNG_URL}})), "expected a string"),
        (responses(user(INPUT_PDF | {"file_data": PDF_64})), "data URL"),
        (responses(user(INPUT_PDF | {"filename": None})), "filename"),
        (responses(max_tokens=50), "Unknown parameter: 'max_tokens'"),
        (responses(seed=1), "Unknown parameter: 'seed'"),
        (responses(max_output_tokens=15), ">= 16"),
        (responses(tools=[{"type": "function", "function": {"name": "scan"}}]), "'tools[0].name'"),
        (
            responses(tools=[{"type": "function", "name": "a", "parameters": OBJECT, "strict": True}]),
            "strict",
        ),
        (responses(text={"format": {"type": "json_schema", "json_schema": {}}}), "'text.format.name'"),
        (messages(user(CHAT_IMAGE)), "no `image_url` block"),
        (messages({"role": "assistant", "content": [IMAGE]}), "no `image` block"),
        (messages(user(IMAGE | source("image/jpeg", PNG_64))), "is labelled image/jpeg"),
        (messages(user(IMAGE | source("image/png", PNG_URL))), "Invalid Base64"),
        (messages(user(IMAGE | source("application/pdf", PDF_64))), "is not one of"),
        (messages(user(IMAGE | {"title": "scan.png"})), "Extra inputs"),
        (messages(user(*[TEXT | MARK] * 5)), "maximum of 4"),
        (messages(user(TEXT), cache_control={"type": "forever"}), "ephemeral"),
        (messages(user(TEXT), stream=True, stream_options={}), "Extra inputs"),
    ],
)
def test_a_wrong_shape_is_refused(sent, complaint):
    status, reason = send(*sent)
    assert status == 400
    assert complaint in reason
