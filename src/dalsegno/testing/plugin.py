"""The pytest plugin: one fixture, and no hooks. Nothing else is imported until a test asks for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from dalsegno.testing.sandbox import Sandbox


@pytest.fixture
def dalsegno_sandbox(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sandbox]:
    """A fake clock, a temporary store and fresh breakers for every pipeline, and no real model."""
    from dalsegno.testing.sandbox import Sandbox

    with Sandbox(tmp_path_factory.mktemp("dalsegno")) as sandbox:
        yield sandbox
