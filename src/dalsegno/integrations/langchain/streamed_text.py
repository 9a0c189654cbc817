"""Keep a retry from doubling the text that a reader of LangGraph's `messages` stream already has."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables.config import ensure_config, merge_configs, var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM

from dalsegno.failures.lineage import names
from dalsegno.models.base import OnText
from dalsegno.workflows.external import DeliveredText


class StreamedText:
    """Watches the attempts of one model call. After one has shown text, the later ones are kept quiet."""

    def __init__(self) -> None:
        handlers = getattr(ensure_config().get("callbacks"), "handlers", ())
        self._has_reader = any("langgraph.StreamMessagesHandler" in names(each) for each in handlers)
        self.delivered = DeliveredText()
        self._was_quiet = False

    @contextmanager
    def attempt(self, on_text: OnText | None) -> Iterator[None]:
        self._was_quiet = self._has_reader and bool(self.delivered.text)
        tokens = _Tokens(
            self.delivered.follow() if self._has_reader and not self._was_quiet else None, on_text
        )
        config = merge_configs(ensure_config(), {"callbacks": [tokens]})
        config["tags"] = [*config.get("tags", ()), *[TAG_NOSTREAM] * self._was_quiet]
        previous = var_child_runnable_config.set(config)
        try:
            yield
        finally:
            tokens.is_current = False
            var_child_runnable_config.reset(previous)

    async def finish(self, reply: AIMessage, agent: str) -> None:
        """Show the rest of a quiet attempt's reply, or raise if it does not go on from what was shown."""
        if self._was_quiet:
            rest = self.delivered.rest_of(str(reply.text), agent)
            await _Saying(message=reply.model_copy(update={"content": rest})).ainvoke([])


class _Tokens(BaseCallbackHandler):
    run_inline = True

    def __init__(self, follow: Callable[[str], str] | None, on_text: OnText | None) -> None:
        self._follow, self._on_text, self._loop = follow, on_text, asyncio.get_running_loop()
        self.is_current = True

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        if self.is_current and (text := str(chunk.text if chunk else token)):
            if self._follow:
                self._follow(text)
            if self._on_text:
                self._loop.call_soon_threadsafe(self._on_text, text)


class _Saying(BaseChatModel):
    """Puts a message in the stream. The graph then leaves out the reply with the same id."""

    message: AIMessage

    @property
    def _llm_type(self) -> str:
        return "dalsegno"

    def _generate(self, *args: Any, **options: Any) -> ChatResult:
        unbilled = self.message.model_copy(update={"usage_metadata": None})
        return ChatResult(generations=[ChatGeneration(message=unbilled)])
