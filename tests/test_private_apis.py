"""Each use of a dependency's private API has a test that fails when that API moves.

These uses are tested elsewhere:

| Private API | Test |
|---|---|
| `http.client`'s `fp.raw._sock` | `test_the_body_is_read` |
| the frames that connect a socket | `test_a_connect_timeout_never_arrived` |
| botocore's `_endpoint._needs_retry` | `test_botocores_retries_are_off_too` |
| `BaseTool._run` and `_arun` | `test_a_tool_that_handles_its_errors_cannot_hide_an_unknown_outcome` |
| `ChatAnthropic._make_message_chunk_from_anthropic_event` | `test_a_stream_gives_what_the_whole_reply_does` |
| `json.encoder.c_make_encoder` | every test that writes an event; the stored fixtures pin its output |
| `os.environ._data` | every test of a secret in the environment |
| the Agents SDK's `AgentRunner` | `test_a_model_from_anywhere_is_recorded` |
| its models' `_client` and `_get_request_settings` | `test_a_cut_off_reply_is_no_answer_and_is_paid_for` |
| its `_agent_instance`, `_is_agent_tool`, `_current_agent`, `prepare_arguments` | `test_needs_approval_*` |
| its `_agent_ref`, and the closure of `handoff` | `test_handoffs_may_cycle_*` |
| its `_model_responses` | `test_a_pause_for_approval_does_not_let_the_model_repeat_*` |
| its `_wait_for_turn_event_consumption` | `test_a_replay_starts_no_call_that_a_slow_reader_*` |
| its `_failure_error_function` | `test_what_a_replay_could_not_honour_is_refused_unsent` |
| openai's `_build_request` and `_prepare_url` | `test_the_provider_gets_what_it_would_without_us` |
| the Agents SDK's `_mcp_tool_binding` and `_mcp_server_ref` | `test_a_prefetched_mcp_tools_error_is_seen_*` |
| httpx's `_transport`, `_mounts` and `_pool` | `test_a_client_serves_runs_on_different_event_loops_*` |
| the SDK clients' `_client` | `test_the_clients_settings_hold_and_it_stays_as_it_was` |
| their `_build_request` | `test_a_lone_surrogate_is_replaced` |
| their attributes, such as `_custom_headers` | `test_only_the_first_request_is_built_by_the_sdk_*` |
| httpx's `_transport_for_url` | `test_the_proxy_that_the_client_found_is_used` |
| httpx's `_build_redirect_request` | `test_a_redirect_is_followed_as_by_the_sdk` |
| LangGraph's `__pregel_durability` and `checkpoint_map` | `test_an_unknown_outcome_waits_for_a_person` |
| `ChatOpenAI._get_request_payload` | `test_chat_openai_converts_each_message_once` |
| `create_agent`'s frame | `test_langchains_retries_and_fallbacks_are_refused_by_name` |
| `StreamMessagesHandler` and its `seen` | `test_a_replay_gives_the_same_chunks` |
| `_AstreamEventsCallbackHandler` | `test_events_have_the_text_once_*` |
| pydantic-ai's `_refresh_http_client`, `_provider` and `_client` | `test_one_agent_serves_runs_in_*` |
| its `_messages_ctx_var` | `test_a_cut_off_reply_degrades_the_run` |
| the name of its task in `AgentRunEvents` | `test_a_reader_who_stops_early_reads_the_same_in_a_replay` |
| that task's `self`, and its `_result_yielded` | `test_after_an_error_of_pydantic_ais_reader_*` |
| LangGraph's `__pregel_call`, and its loop's `tick` | `test_equal_streams_that_one_reader_takes_in_step_*` |
| the frames of its `run_with_retry` | `test_after_an_error_of_the_reader_of_a_graph_around_the_agent` |
| `run_manager` in the frames of LangChain's chains | `test_after_with_retry_has_caught_the_error_*` |
| the task and the queue of `astream_events` | `test_after_an_error_of_a_reader_of_events_*` |
| the frames and callbacks with which code waits for a pool | `test_changed_code_is_noticed_without_*` |
| those in which `run_stream_sync` waits | `test_a_sync_stream_whose_instructions_have_changed_*` |
| the frames in which frameworks' tasks wait for each other | `test_the_time_in_the_system_prompt_*` |
| pydantic-ai's frames that raise `ModelRetry` | `test_the_frameworks_timeout_is_no_refusal`, and MCP's |
| the SDK clients' `_make_status_error_from_response` | `test_errors_are_the_sdks_own` |
| aiohttp's `TCPConnector._create_connection` | `test_a_handshake_that_hangs_never_arrived` |
| its `StreamReader._buffer` | `test_what_arrived_before_a_connection_broke_is_read` |
| pydantic's `_use_prebuilt` | every test of a typed output, since an unknown keyword raises |
| how pydantic makes a model's instance | `test_an_unknown_key_is_found_past_validators_*` |
"""

import asyncio
import errno
import http.client
import inspect
import socket
import ssl
from typing import Annotated
from unittest.mock import Mock

import psycopg
import pydantic
import pytest
import requests
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import StructuredTool, tool
from langchain_openai import ChatOpenAI
from langgraph.types import Command

import dalsegno
from dalsegno import AgentExecutionError, OutcomeUnknownError, Recovery, testing
from dalsegno.failures import classify
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.spec.unknown_keys import UnknownKeys
from dalsegno.testing import ScriptedServer, call

pytestmark = pytest.mark.usefixtures("clock")


def openai(server, **options):
    return ChatOpenAI(model="scripted", base_url=f"{server.url}/v1", api_key="scripted-api-key", **options)


def anthropic(server):
    return ChatAnthropic(model="scripted", base_url=server.url, api_key="scripted-api-key", max_tokens=100)


@pytest.fixture(params=["sync", "async"])
def ask(request):
    def ask(model, *tools, **options):
        middleware = RecoveryMiddleware(Recovery.none(), tools=[dalsegno.tool(t, **options) for t in tools])
        agent, state = create_agent(model, tools, middleware=[middleware]), {"messages": "Pay"}
        return agent.invoke(state) if request.param == "sync" else asyncio.run(agent.ainvoke(state))

    return ask


@pytest.mark.parametrize("model", [openai, anthropic])
def test_a_chat_models_name_and_clients_are_found(ask, model):
    """`_get_ls_params`, `_client`, `_async_client`, and the SDKs' base classes of clients and resources."""
    server = ScriptedServer(respond=lambda _: testing.http(500, "Down."))
    with server, pytest.raises(AgentExecutionError) as caught:
        ask(model(server))
    assert (caught.value.failure.source, len(server.requests)) == (f"{model.__name__}:scripted", 1)


@pytest.mark.parametrize(("model", "body"), [(openai, {"choices": None}), (anthropic, {"content": None})])
def test_an_error_in_an_integrations_parser_is_a_malformed_reply(ask, model, body):
    """The frames `_create_chat_result` and `_format_output`."""
    with ScriptedServer(testing.http(200, body)) as server, pytest.raises(AgentExecutionError) as caught:
        ask(model(server))
    assert caught.value.failure.kind == "malformed_output"


def test_the_parser_of_openais_responses_has_its_name():
    from langchain_openai.chat_models import base

    assert base._construct_lc_result_from_responses_api.__name__ == "_construct_lc_result_from_responses_api"


def test_langgraphs_rejection_of_a_result_is_no_refusal(ask):
    """The frame `ToolNode._normalize_tool_response`."""

    @tool
    def pay():
        """Pay."""
        return Command(update={"messages": []})

    with ScriptedServer(call("pay")) as server, pytest.raises(OutcomeUnknownError, match="rejected"):
        ask(openai(server), pay, refusals=[ValueError])


def test_langchains_rejection_of_a_result_is_no_refusal(ask):
    """The frames `BaseTool.run` and `BaseTool.arun`."""

    def pay():
        """Pay."""
        return "paid, with no artifact"

    async def apay():
        return pay()

    both = StructuredTool.from_function(pay, apay, response_format="content_and_artifact")
    with ScriptedServer(call("pay")) as server, pytest.raises(OutcomeUnknownError, match="rejected"):
        ask(openai(server), both, refusals=[ValueError])


def test_asyncios_error_for_several_addresses_never_arrived(monkeypatch):
    """The frame `create_connection`, which merges the errors into a plain `OSError`."""
    with socket.socket() as first, socket.socket() as second:  # bound, and not listening
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", each.getsockname()) for each in (first, second)]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
        with pytest.raises(OSError, match="Multiple exceptions") as caught:
            asyncio.run(asyncio.open_connection("localhost", 9))
    assert classify(caught.value).kind == "connection"


def test_a_streamed_body_of_requests_is_left_unread():
    """`Response._content`."""
    with ScriptedServer(testing.http(503, "Down.")) as server:
        body = {"model": "scripted", "messages": [{"role": "user", "content": "Hello"}]}
        with requests.post(f"{server.url}/v1/chat/completions", json=body, stream=True, timeout=10) as reply:
            assert classify(requests.HTTPError(response=reply)).kind == "overloaded"
            assert reply.raw.read() == b"Down."


@pytest.mark.parametrize(
    "transfer",
    [
        lambda peer: socket.SocketIO(peer, "r").readinto(bytearray(1)),
        lambda peer: http.client.HTTPConnection.send(Mock(sock=peer, debuglevel=0), b"x"),
        lambda peer: ssl.SSLSocket.read(Mock(_sslobj=peer), 1),
        lambda peer: ssl.SSLSocket.send(Mock(_sslobj=peer), b"x"),
    ],
)
def test_a_route_that_is_lost_after_connecting_may_have_carried_the_request(transfer):
    """The standard library's frames that read and write."""
    fail = Mock(side_effect=OSError(errno.EHOSTUNREACH, "No route to host"))
    with pytest.raises(OSError, match="No route") as caught:
        transfer(Mock(recv_into=fail, sendall=fail, read=fail, write=fail))
    innermost = caught.value.__traceback__
    while innermost.tb_next.tb_frame.f_globals["__name__"] != "unittest.mock":
        innermost = innermost.tb_next
    innermost.tb_next = None  # a real socket has no Python frames
    assert classify(caught.value).kind == "connection_lost"


def test_psycopg_waits_for_every_reply_in_the_method_that_the_store_overrides():
    assert list(inspect.signature(psycopg.Connection.wait).parameters) == [
        "self",
        "gen",
        "interval",
        "timeout",
    ]
    for method in (psycopg.Cursor.execute, psycopg.Cursor.executemany, psycopg.Connection.commit):
        assert "wait" in method.__code__.co_names


def test_an_unknown_key_is_found_past_validators_that_make_and_use_instances():
    class Dish(pydantic.BaseModel):
        allergens: list[str] = []

        @pydantic.model_validator(mode="after")
        def checked(self):
            assert "allergens" in self.model_dump()
            return self

    class Menu(pydantic.BaseModel):
        starter: Annotated[Dish, pydantic.BeforeValidator(lambda _: Dish())]
        main: Dish

    keys = UnknownKeys(pydantic.TypeAdapter(Menu).core_schema)
    assert keys.find('{"starter": 1, "main": {"Allergens": ["nut"]}}') == ["main.Allergens"]
