"""Optional dependencies."""

from importlib import import_module
from types import ModuleType

from dalsegno.errors import ValidationError


def require(module: str, *, extra: str) -> ModuleType:
    """Import a module that comes with an extra, or raise an error that says how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ValidationError(
            f"This needs dalsegno's {extra!r} extra ({error.name} is not installed). "
            f'In a clone of dalsegno, run: pip install ".[{extra}]"'
        ) from None
