import asyncio
import gc
import json
import weakref
from copy import deepcopy
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.model_calls import SEARCH, anthropic_message, ask, completion, read, request, sent, turn

from dalsegno import Agent, Ensemble, Failure, Task, TaskExecutionError
from dalsegno.models import Message, ToolCall
from dalsegno.testing import ScriptedServer, call

THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
ENDPOINTS = [
    ("openai", "gpt-5-mini", {}),
    ("openai", "gemini-3-pro", {}),
    ("openai", "deepseek-chat", {}),
    ("openai", "mistral-small", {}),
    ("anthropic", "claude-sonnet-4-5", THINKING),
]

texts = st.sampled_from(["", " \n", "Text", "\ud83d"])
calls = st.builds(
    ToolCall,
    id=st.sampled_from(["", "call_1", "functions.search:0", "abcDEF123", "x" * 90, "5feceb66f"]),
    name=st.sampled_from(["search", "", "multi_tool_use.parallel", "x" * 90]),
    arguments=st.sampled_from(["{}", "", '{"a": ', "[1]", "null", '{"a": NaN}', '{"a": 1e999}']),
)


@st.composite
def histories(draw):
    history = [Message("user", draw(texts))]
    for made in draw(st.lists(st.lists(calls, max_size=3), max_size=4)):
        history.append(Message("assistant", draw(texts), tuple(made), provider_data={"from": "elsewhere"}))
        history += [Message("tool", draw(texts), (), c.id, draw(st.booleans())) for c in made]
        history += [Message("user", text) for text in draw(st.lists(texts, min_size=not made, max_size=2))]
    return history


@pytest.mark.parametrize(("provider", "name", "options"), ENDPOINTS)
def test_any_history_is_accepted(provider, name, options):
    with ScriptedServer(respond=lambda request: "Fine.") as server, asyncio.Runner() as runner:
        model = getattr(server, provider)(name)

        @settings(max_examples=60, deadline=None, database=None)
        @given(histories())
        def check(history):
            reply = runner.run(model.complete(request(*history, tools=(SEARCH,), settings=options)))
            assert reply.text == "Fine."

        check()


def test_a_conversation_survives_every_change_of_provider():
    with ScriptedServer(respond=lambda request: [call("search"), call("search")]) as server:
        history = ["Go"]
        for provider, name, options in [*ENDPOINTS, *reversed(ENDPOINTS), *ENDPOINTS]:
            model = getattr(server, provider)(name)
            history += turn(ask(model, *history, tools=(SEARCH,), settings=options))
    assert (len(server.requests), server.rejections) == (15, [])


def test_results_stay_with_their_calls_when_ids_are_replaced():
    made = (ToolCall("", "search", '{"n": 1}'), ToolCall("b", "search", '{"n": 2}'), ToolCall("", "x", "{}"))
    results = [Message("tool", text, (), id) for text, id in [("two", "b"), ("one", ""), ("three", "")]]
    turns = sent("openai", "Go", Message("assistant", "", made), *results, name="mistral-small")["messages"]
    answers = {message["tool_call_id"]: message["content"] for message in turns[3:]}
    assert [answers[made["id"]] for made in turns[2]["tool_calls"]] == ["one", "two", "three"]


def test_invalid_arguments_stay_visible():
    said = Message("assistant", "", (ToolCall("a", "search", '{"query": '),))
    body = sent("anthropic", "Go", said, Message("tool", "Not JSON", (), "a", True), tools=(SEARCH,))
    assert body["messages"][1]["content"][0]["input"] == {"invalid_arguments": '{"query":'}
    assert body["messages"][2]["content"][0]["is_error"] is True


def test_user_turns_in_a_row_become_one():
    assert sent("openai", "One", "Two", system="")["messages"] == [{"role": "user", "content": "One\n\nTwo"}]


def test_reasoning_goes_back_only_to_the_model_that_made_it():
    made = {"id": "a", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    signed = {**made, "extra_content": {"google": {"thought_signature": "abc"}}}
    fields = {"reasoning_content": "Hm", "reasoning_details": [{"data": "xyz"}], "tool_calls": [signed]}
    with ScriptedServer(completion(**fields), "Fine.", "Fine.") as server:
        history = ["Go", *turn(ask(server.openai("one")))]
        ask(server.openai("one"), *history)
        ask(server.openai("another"), *history)
    plain = {"role": "assistant", "content": "Text", "tool_calls": [made]}
    assert [r.body["messages"][2] for r in server.requests[1:]] == [plain | fields, plain]
    assert sent("openai", *history, name="one")["messages"][2] == plain


def test_reasoning_goes_back_under_the_name_that_vllm_and_ollama_give_it():
    made = {"id": "a", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    with ScriptedServer(completion(reasoning="Hm", tool_calls=[made]), "Fine.") as server:
        ask(server.openai(), "Go", *turn(ask(server.openai())))
    assert server.requests[1].body["messages"][2]["reasoning"] == "Hm"


def test_thinking_blocks_go_back_unchanged_and_in_place():
    content = [
        {"type": "thinking", "thinking": "", "signature": "abc"},
        {"type": "text", "text": "First words. "},
        {"type": "tool_use", "id": "a", "name": "search", "input": {"query": "tides"}},
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "text", "text": "More words."},
        {"type": "tool_use", "id": "b", "name": "search", "input": {}},
    ]
    with ScriptedServer(anthropic_message("tool_use", content=content), "Fine.") as server:
        reply = ask(server.anthropic(), "Go", tools=(SEARCH,), settings=THINKING)
        stored = json.dumps(reply.provider_data)
        history = turn(replace(reply, provider_data=json.loads(stored)))
        ask(server.anthropic(), "Go", *history, withheld_tools=(SEARCH,), settings=THINKING)
    assert server.requests[1].body["messages"][1]["content"] == content
    assert server.requests[1].body["thinking"] == THINKING["thinking"]
    assert "words" not in stored
    assert "tides" not in stored


def test_thinking_is_dropped_from_where_the_history_was_edited():
    with ScriptedServer(respond=lambda request: call("search")) as server:
        history = ["Go"]
        for step in range(4):
            if step == 2:
                history[2] = replace(history[2], text="[clipped]")
            options = {"thinking": {"type": "adaptive"}}
            history += turn(ask(server.anthropic(), *history, tools=(SEARCH,), settings=options))
    openers = [said["content"][0]["type"] for said in server.requests[-1].body["messages"][1::2]]
    assert openers == ["thinking", "tool_use", "thinking"]


def test_manual_thinking_waits_for_a_foreign_tool_loop_to_end():
    foreign = ["Go", *turn(read("openai", call("search")))]
    assert "thinking" not in sent("anthropic", *foreign, tools=(SEARCH,), settings=THINKING)
    ended = [*foreign, Message("assistant", "Done."), "Again"]
    assert "thinking" in sent("anthropic", *ended, tools=(SEARCH,), settings=THINKING)


def test_a_plain_reply_stores_nothing(provider):
    assert read(provider, call("search")).provider_data is None


def test_blank_text_between_thinking_blocks_does_not_reorder_them():
    content = [
        {"type": "thinking", "thinking": "One", "signature": "abc"},
        {"type": "text", "text": "\n\n"},
        {"type": "tool_use", "id": "a", "name": "search", "input": {}},
        {"type": "thinking", "thinking": "Two", "signature": "def"},
        {"type": "tool_use", "id": "b", "name": "search", "input": {}},
    ]
    with ScriptedServer(anthropic_message("tool_use", content=content), "Fine.") as server:
        history = turn(ask(server.anthropic(), "Go", tools=(SEARCH,)))
        ask(server.anthropic(), "Go", *history, tools=(SEARCH,))
    assert server.requests[1].body["messages"][1]["content"] == [content[0], *content[2:]]


def test_thinking_survives_the_journal_and_a_resume(tmp_path):
    def search(query: str) -> str:
        """Search."""
        return query

    steps = [call("search", query="a"), call("search", query="b"), Failure("bad_request", "No."), "Done."]
    with ScriptedServer(*steps) as server:
        agent = Agent(role="R", goal="G", tools=[search], model=server.anthropic(), settings=THINKING)
        ensemble = Ensemble(tasks=[Task("Go", agent=agent)], store=tmp_path / "runs.db")
        with pytest.raises(TaskExecutionError) as caught:
            ensemble.run()
        assert ensemble.resume(caught.value.run_id).raw == "Done."
    openers = [said["content"][0]["type"] for said in server.requests[-1].body["messages"][1::2]]
    assert openers == ["thinking", "thinking"]


@pytest.mark.parametrize(("provider", "name", "options"), ENDPOINTS)
def test_a_request_is_the_same_whatever_was_sent_before_it(provider, name, options):
    with ScriptedServer(respond=lambda request: "Fine.") as server, asyncio.Runner() as runner:
        model = getattr(server, provider)(name)

        @settings(max_examples=15)
        @given(histories(), histories(), st.sampled_from(["Be brief.", "Be kind."]))
        def check(history, other, system):
            stops = [n for n, each in enumerate(history) if n and each.role != "tool"]
            requests = [request(*history[:n], tools=(SEARCH,), settings=options) for n in stops]
            later = [history, history, [history[0], *other[1:]]]  # a retry, and then a rewritten history
            requests += [request(*each, system=system, tools=(SEARCH,)) for each in later]
            for each in requests:
                runner.run(model.complete(each))
                runner.run(model.complete(deepcopy(each)))  # of which nothing can have been kept
                assert server.requests[-1].body == server.requests[-2].body

        check()


def test_a_conversation_is_not_kept_past_its_messages(provider):
    with ScriptedServer(call("search"), "Fine.") as server:
        model, history = getattr(server, provider)(), [Message("user", "Go")]
        history += turn(ask(model, *history, tools=(SEARCH,)))
        ask(model, *history, tools=(SEARCH,))
    messages = [weakref.ref(message) for message in history]
    history.clear()
    gc.collect()
    assert [message() for message in messages] == [None] * 3


def test_a_number_that_json_lacks_goes_back_as_the_server_gave_it():
    with ScriptedServer(completion(extra_content={"score": float("nan")})) as server:
        history = turn(ask(server.openai()))
        with pytest.raises(Exception, match="not well formed"):  # this server is stricter than that one
            ask(server.openai(), "Go", *history, "Go on")
    assert str(server.requests[1].body["messages"][2]["extra_content"]) == "{'score': nan}"
