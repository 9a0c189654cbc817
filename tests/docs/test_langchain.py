"""The examples for LangChain, as one program, with a loopback server in place of the provider."""

from docs.pages import block

from dalsegno.testing import ScriptedServer, call


def test_the_agent_recovers_alone_and_is_recorded_in_a_workflow_or_an_ensemble(reader):
    alone = block("langchain.md", "py", 1)
    rest = block("langchain.md", "py", 2), block("langchain.md", "py", 3), block("langchain.md", "py", 4)
    replies = [reply for order in (7, 8, 9) for reply in (call("refund", order=order), f"{order} is done.")]
    with ScriptedServer("", *replies) as server:  # the first reply is empty
        reader.variables |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "test-key"}
        reader.variables["LANGSMITH_TRACING"] = "false"
        assert reader.run_python("\n".join([alone, *rest])) == "7 is done.\n8 is done.\n9 is done.\n"

    recorded = [effect.result for run in reader.runs.list() for effect in reader.runs.get(run.run_id).effects]
    assert sorted(recorded) == ["Order 8 is refunded.", "Order 9 is refunded."]
    assert alone.count("  # ") <= 5
