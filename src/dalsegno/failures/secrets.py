from collections.abc import Iterator
from contextlib import contextmanager

registered: set[str] = set()


def register_secret(value: str | None) -> None:
    if value and len(value) >= 6:
        registered.add(value)


@contextmanager
def hiding(deps: object) -> Iterator[None]:
    yield
