"""Keep a test away from production's stores and from real models, in every thread of the process."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Self
from unittest.mock import patch

from dalsegno.engine.meters import Meter
from dalsegno.engine.runner import Runner
from dalsegno.journal.locations import StoreHandle
from dalsegno.journal.sqlite import MEMORY, SQLiteStore
from dalsegno.journal.store import Store
from dalsegno.models import Model, Reply, Request
from dalsegno.models.adapter import Adapter
from dalsegno.models.base import OnText
from dalsegno.runs import Runs
from dalsegno.runtime import clock
from dalsegno.testing.clock import FakeClock
from dalsegno.testing.external_swaps import RefusedModel
from dalsegno.testing.model import ScriptedModel
from dalsegno.testing.server import is_served
from dalsegno.workflows.external import ExternalModel

live_model: ContextVar[Model | None] = ContextVar("dalsegno_live_model", default=None)  # of a `replay`


class RealModelError(AssertionError):
    """A test was about to use a model that may be real.

    It is raised before a run's first step or, in a workflow, before the step that first names the model or
    fallback. No `except` in the workflow catches it.
    """


class Sandbox:
    """What the `dalsegno_sandbox` fixture gives. Without pytest, write `with Sandbox(folder):`.

    It changes the whole process while it lasts, since a test's threads don't inherit its context.

    Attributes:
        clock: The clock of every run. Breakers belong to a clock, so they start fresh.
        store: The file that replaces every store but ":memory:". Child processes get it as
            `$DALSEGNO_STORE`.
        runs: The runs in that store.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.clock = FakeClock()
        self.store = Path(folder).resolve() / "runs.db"
        self.runs = Runs(self.store)
        self._allowed: list[object] = []
        self._changes = ExitStack()

    def allow(self, *models: object) -> None:
        """Allow these models, given as objects or by name, such as your own fake or a local server."""
        self._allowed += models

    def __enter__(self) -> Self:
        self._changes.enter_context(self.clock)
        self._changes.enter_context(patch.object(clock, "_REAL", self.clock))
        self._redirect_stores()
        self._guard_models()
        return self

    def __exit__(self, *error: object) -> None:
        self._changes.close()

    def _redirect_stores(self) -> None:
        original, temporary = StoreHandle.get, SQLiteStore(self.store)

        def get(handle: StoreHandle) -> Store:
            given = handle._location
            is_private = (given.location if isinstance(given, Store) else given) == MEMORY
            return original(handle) if is_private else temporary

        self._changes.enter_context(patch.object(StoreHandle, "get", get))
        self._changes.callback(_set_default_store, os.environ.get("DALSEGNO_STORE"))
        _set_default_store(str(self.store))

    def _guard_models(self) -> None:
        """Refuse a real model when a run first names it, or when an adapter is called outside a run."""
        original_check, original_complete, original_stream = (
            Runner.check_models,
            Adapter.complete,
            Adapter.stream,
        )

        def check_models(runner: Runner, models: Sequence[Model], meters: Sequence[Meter]) -> None:
            self._refuse_real(*models)
            original_check(runner, models, meters)

        async def complete(model: Adapter, request: Request) -> Reply:
            self._refuse_real(model)
            return await original_complete(model, request)

        async def stream(model: Adapter, request: Request, on_text: OnText) -> Reply:
            self._refuse_real(model)
            return await original_stream(model, request, on_text)

        self._changes.enter_context(patch.object(Adapter, "stream", stream))
        self._changes.enter_context(patch.object(Runner, "check_models", check_models))
        self._changes.enter_context(patch.object(Adapter, "complete", complete))

    def _refuse_real(self, *models: Model) -> None:
        if real := list(dict.fromkeys(model.name for model in models if not self._permits(model))):
            is_external = isinstance(models[0], ExternalModel)
            cure = (
                "Point it at a ScriptedServer"
                if is_external
                else "Run swap(pipeline, model=ScriptedModel(...))"
            )
            raise RealModelError(
                f"This test would use {' and '.join(real)}, which may be real. {cure}, or call the "
                f"sandbox's allow({real[0]!r})."
            )

    def _permits(self, model: Model) -> bool:
        given = getattr(model, "chat_model", model)  # a LangChain model, as the user knows it
        is_allowed = any(x is given or x == model.name for x in self._allowed)
        is_fake = isinstance(model, ScriptedModel | RefusedModel) or is_served(model)
        return is_fake or is_allowed or model is live_model.get()


def _set_default_store(location: str | None) -> None:
    if location is None:
        os.environ.pop("DALSEGNO_STORE", None)
    else:
        os.environ["DALSEGNO_STORE"] = location
