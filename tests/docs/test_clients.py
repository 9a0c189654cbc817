"""The loop on the page about wrapped clients."""

from docs.pages import block

from dalsegno.testing import ScriptedServer, call


def test_the_loop_charges_once_and_changes_five_lines(reader):
    example = block("clients.md", "py")
    use = (
        'output = checkout.run({"order": "Charge 5."})\nprint(output.raw, [e.result for e in output.effects])'
    )
    with ScriptedServer(call("charge", amount=5), "Done.") as server:
        reader.variables |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "test-key"}
        assert reader.run_python(f"{example}\n{use}") == "Done. ['Charged 5.']\n"
    assert example.count("# new") + example.count("# changed") == 5
