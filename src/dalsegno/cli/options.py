"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Target = Annotated[str, Argument(help="The pipeline: file.py[:name] or module[:name].", show_default=False)]
RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or a unique prefix.", show_default=False)]
Store = Annotated[
    str | None,
    Option(
        "--store", metavar="PATH|URL", help="The journal; by default $DALSEGNO_STORE, else .dalsegno/runs.db."
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON value on standard output.")]
Strict = Annotated[bool, Option("--strict", help="Exit with 1 if the result is degraded.")]
Inputs = Annotated[
    list[str] | None, Option("--input", "-i", metavar="KEY=VALUE", help="An input; repeatable.")
]
Labels = Annotated[list[str] | None, Option("--label", metavar="KEY=VALUE", help="A label; repeatable.")]
By = Annotated[str | None, Option("--by", metavar="NAME", help="Who decides; by default your user name.")]
