from docs.pages import block

from dalsegno.testing import ScriptedServer, call


def test_the_first_example_refunds_an_order(reader):
    program = block("openai-agents.md", "py")
    with ScriptedServer(call("refund", order=7), "Refunded.") as server:
        reader.variables |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "test-key"}
        reader.variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
        assert reader.run_python(program) == "Refunded.\n"
    assert "Order 7 is refunded." in str(server.requests[-1].body)
    assert program.count("# new") + program.count("# changed") <= 5
