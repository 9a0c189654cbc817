"""`dalsegno locate`: the location assistant."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dalsegno.cli.options import JsonOption, StoreOption
from dalsegno.cli.terminal import print_json, say
from dalsegno.errors import ValidationError

if TYPE_CHECKING:
    from dalsegno.locate import FinalOutput


def locate(
    query: Annotated[
        str | None, typer.Argument(help="A question about a place, in English or Korean.")
    ] = None,
    addresses: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A CSV file with OpenAddresses' columns.")
    ] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The address file's encoding.")] = "utf-8",
    nominatim: Annotated[str | None, typer.Option(metavar="URL", help="A Nominatim server.")] = None,
    user_agent: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Your application's name, for the Nominatim server.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="PROVIDER:NAME", help="A model that helps to read the question.")
    ] = None,
    max_retries: Annotated[int, typer.Option(min=0, max=10, help="Retries after a transient fault.")] = 1,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For each lookup or model call.")] = 10,
    language: Annotated[
        str | None, typer.Option(metavar="en|ko", help="The answer's language, if not the question's.")
    ] = None,
    as_json: JsonOption = False,
    graph: Annotated[
        bool, typer.Option("--graph", help="Print the graph as Mermaid, and ask nothing.")
    ] = False,
    store: StoreOption = None,  # unused: a question is not journaled
) -> None:
    """Find a place: precisely if a lookup can, else say what is known of its city."""
    from dalsegno.locate import AddressFile, ModelParser, Nominatim, build_graph

    if graph:
        typer.echo(build_graph().get_graph().draw_mermaid(with_styles=False), nl=False)
        return
    if query is None:
        raise ValidationError('Give a question, as in: dalsegno locate "Where is Kaivokatu 2, Helsinki?"')
    if addresses is not None and nominatim is not None:
        raise ValidationError("There can be one precise lookup. Give either --addresses or --nominatim.")
    if language not in (None, "en", "ko"):
        raise ValidationError("--language is not one that the assistant speaks. Give en or ko.")

    server = None if nominatim is None else Nominatim(nominatim, user_agent=user_agent, timeout=timeout)
    assistant = build_graph(
        precise_lookup=server if addresses is None else AddressFile(addresses, encoding=encoding),
        parser=None if model is None else ModelParser(model),
        timeout=timeout,
    )
    state = assistant.invoke({"input": query, "max_retries": max_retries, "language": language})
    _finish(state["final_output"], as_json)


def _finish(answer: "FinalOutput", as_json: bool) -> None:
    if as_json:
        print_json(answer)
    else:
        say(_as_text(answer))
    if answer["status"] == "failed":
        raise typer.Exit(1)


def _as_text(answer: "FinalOutput") -> str:
    diagnostics = answer["diagnostics"]
    errors = [*diagnostics["side_errors"], *diagnostics["errors"]]
    causes = [error for error in errors if error["message"] not in answer["message"]]
    details = [
        f"path: {' > '.join(answer['recovery_path'])}",
        *dict.fromkeys(f"{error['operation']}: {error['category']}: {error['message']}" for error in causes),
    ]
    lines = [f"{answer['status']}: {answer['message']}", *(f"  {detail}" for detail in details)]
    return "\n".join(lines)
