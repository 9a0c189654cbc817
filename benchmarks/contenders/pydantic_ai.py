"""pydantic-ai with no durability."""

from functools import wraps

from pydantic_ai import Agent, ModelRetry, UsageLimits
from pydantic_ai.capabilities import RaiseContentFilterError, RetryOnModelErrors
from pydantic_ai.capabilities.retry_on_model_errors import TRANSIENT_MODEL_ERRORS
from pydantic_ai.exceptions import ModelInvalidResponseError, OutputTokenLimitExceeded
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.contenders.pipeline import ATTEMPTS, FIRST_WAIT, TURN_LIMIT, Pipeline, Setup, given
from benchmarks.workload import INSTRUCTIONS, MODEL


class Defaults(Pipeline):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.limits = UsageLimits(**given(request_limit=setup.max_turns))
        self.model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=setup.url, api_key=setup.key))
        options = {"model": self.model, "tools": [setup.tool], **self.options()}
        self.agent = Agent(
            name="reader", instructions=INSTRUCTIONS, tool_timeout=setup.tool_timeout, **options
        )

    def options(self) -> dict[str, object]:
        return {}

    async def ask(self, prompt: str, book: str) -> str:
        return (await self.agent.run(prompt, usage_limits=self.limits)).output

    async def ask_streaming(self, prompt: str):
        async with self.agent.run_stream(prompt) as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                yield text


class Recovering(Defaults):
    def options(self) -> dict[str, object]:
        self.model.client.max_retries = 0  # the capability does the retrying
        self.limits = UsageLimits(request_limit=TURN_LIMIT)
        retry = RetryOnModelErrors(
            retry_on=(*TRANSIENT_MODEL_ERRORS, ModelInvalidResponseError),
            max_attempts=ATTEMPTS,
            initial_delay=FIRST_WAIT,
        )
        return {
            # With nothing to fall back on, this turns a truncated answer into an error.
            "model": FallbackModel(self.model, fallback_on=(OutputTokenLimitExceeded,)),
            "tools": [self.setup.tool if self.setup.has_effect else _retried(self.setup.tool)],
            "capabilities": [retry, RaiseContentFilterError()],
            "retries": ATTEMPTS - 1,
        }


def _retried(tool):
    """Wrap a tool so that it asks for another try by raising `ModelRetry`."""

    @wraps(tool)
    async def read(book: str, page: int) -> str:
        try:
            return await tool(book, page)
        except ConnectionError:
            raise ModelRetry("The connection failed. Try again.") from None

    return read
