"""Each message is read once, and the model is still sent what LangChain alone would send."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from support.chat_models import openai

from dalsegno import WorkflowError, workflow
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.integrations.langchain.history import History
from dalsegno.models import langchain_chat_openai
from dalsegno.testing import ScriptedServer, call
from dalsegno.workflows.external import fingerprint

pytestmark = pytest.mark.usefixtures("clock")

SCRIPT = call("look", words=["é"]), [call("look", words=["b"]), call("look", words=["c"])], "Seen."


def look(words: list[str]):
    """Look."""
    return f"{words} is there"


@wrap_model_call
async def editing(request, handler):
    """Changes the history and the model in place, once they have been sent."""
    if len(request.messages) > 3:
        request.messages[0].content[0]["text"] = "Look again"
        request.messages[1].tool_calls[0]["args"]["words"].append("more")
        request.messages[2].content = "[cleared]"
        request.model.top_p = 0.5
    return await handler(request)


@wrap_model_call
async def copying(request, handler):
    return await handler(
        request.override(model=request.model.model_copy(update={"max_tokens": 500 + len(request.messages)}))
    )


@pytest.mark.parametrize("options", [{}, {"model": "o3"}, {"streaming": True, "stream_usage": True}])
def test_the_requests_are_those_of_langchain_alone(options):
    def bodies(*middleware):
        with ScriptedServer(*SCRIPT) as server:
            agent = create_agent(
                openai(server, **options), [look], system_prompt="Be brief.", middleware=middleware
            )
            asyncio.run(agent.ainvoke({"messages": [HumanMessage([{"type": "text", "text": "Look"}])]}))
        return [each.body for each in server.requests]

    assert bodies(editing, RecoveryMiddleware(), copying) == bodies(editing, copying)


def test_chat_openai_converts_each_message_once(monkeypatch):
    base, converted = langchain_chat_openai.langchain_openai.chat_models.base, []
    convert = base._convert_message_to_dict
    monkeypatch.setattr(
        base, "_convert_message_to_dict", lambda each: converted.append(each) or convert(each)
    )
    with ScriptedServer(*SCRIPT) as server:
        create_agent(openai(server), [look], middleware=[RecoveryMiddleware()]).invoke({"messages": "Look"})
    assert len(converted) == len(server.requests[-1].body["messages"]) == 6


def test_a_replay_asks_again_after_a_history_was_edited_in_place():
    question, executions = HumanMessage("Look"), []

    def ask():
        executions.append(agent.invoke({"messages": [question]})["messages"][-1].text)
        assert len(executions) == 3

    with ScriptedServer("First.", "Second.") as server:
        agent = create_agent(openai(server), middleware=[RecoveryMiddleware()])
        for go in (workflow(ask).run, workflow(ask).resume):
            with pytest.raises(WorkflowError):
                go(run_id="r")
        question.content = "Look again"
        workflow(ask).resume("r")
    assert executions == ["First.", "First.", "Second."]


@pytest.mark.parametrize("text", ["é", "\udcff"])
def test_a_history_has_the_key_that_stored_runs_have_for_it(text):
    calls = [{"id": each, "name": "look", "args": {"n": 1}} for each in "12"]
    results = [ToolMessage(said, tool_call_id=each, name="look") for each, said in ("1b", "2a")]
    history = History([HumanMessage("z"), HumanMessage(text), AIMessage("", tool_calls=calls), *results])
    assert history.fingerprint() == fingerprint(
        [
            ["human", None, "z", []],
            ["human", None, text, []],
            ["ai", None, "", [("look", {"n": 1})] * 2],
            ["tool", "look", "a", []],
            ["tool", "look", "b", []],
        ]
    )
