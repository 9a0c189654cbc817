"""The arguments and options that several commands share, and how their text is read."""

from typing import Annotated, Literal

from typer import Argument, Option

from dalsegno.errors import ValidationError

TargetArgument = Annotated[
    str, Argument(help="The pipeline: file.py[:name] or module[:name].", show_default=False)
]
RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or a unique prefix.", show_default=False)]
StoreOption = Annotated[
    str | None,
    Option(
        "--store",
        metavar="PATH|URL",
        help="The journal; by default $DALSEGNO_STORE, else in the nearest .dalsegno.",
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON value on standard output.")]
Strict = Annotated[bool, Option("--strict", help="Exit with 1 if the result is degraded.")]
Inputs = Annotated[
    list[str] | None, Option("--input", "-i", metavar="KEY=VALUE", help="An input; repeatable.")
]
Labels = Annotated[list[str] | None, Option("--label", metavar="KEY=VALUE", help="A label; repeatable.")]
OnChangeOption = Annotated[
    Literal["keep", "redo"] | None,
    Option("--on-change", help="What to do with work that was done before the pipeline changed."),
]
By = Annotated[str | None, Option("--by", metavar="NAME", help="Who decides; by default your user name.")]


def pairs(items: list[str] | None, option: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise ValidationError(f"{option} got {item!r}. Write it as KEY=VALUE.")
        if found.setdefault(key, value) != value:
            raise ValidationError(f"{option} got two values for {key!r}. Give one.")
    return found
