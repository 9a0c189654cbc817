"""The example of a pydantic-ai agent, with a loopback server in place of the provider."""

from docs.pages import block

from dalsegno.testing import ScriptedServer, call


def test_the_agent_refunds_the_order_with_five_lines_changed(reader):
    example = block("pydantic-ai.md", "py")
    with ScriptedServer(call("refund", order=7), "It is refunded.") as server:
        reader.variables |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "test-key"}
        assert reader.run_python(example) == "It is refunded.\n"
    assert server.requests[1].body["messages"][-1]["content"] == "Order 7 is refunded."
    assert example.count("  # ") == 5
