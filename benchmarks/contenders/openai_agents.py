"""The OpenAI Agents SDK, on Chat Completions like the others."""

from agents import (
    Agent,
    ModelBehaviorError,
    ModelRetrySettings,
    ModelSettings,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    SQLiteSession,
    function_tool,
    retry_policies,
)
from openai import AsyncOpenAI

from benchmarks.contenders.pipeline import ATTEMPTS, FIRST_WAIT, TURN_LIMIT, Pipeline, Setup, given
from benchmarks.workload import INSTRUCTIONS, MODEL, ROLE


class Defaults(Pipeline):
    model_class = OpenAIChatCompletionsModel

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.client = AsyncOpenAI(base_url=setup.url, api_key=setup.key)
        self.agent = Agent(
            name=ROLE,
            instructions=INSTRUCTIONS,
            model=self.model_class(MODEL, self.client),
            tools=[function_tool(setup.tool, timeout=setup.tool_timeout)],
        )
        self.config = RunConfig(tracing_disabled=True)
        self.limits = given(max_turns=setup.max_turns)

    async def ask(self, prompt, book: str, **options) -> str:
        result = await Runner.run(self.agent, prompt, run_config=self.config, **self.limits, **options)
        return result.final_output

    async def ask_streaming(self, prompt: str):
        async for event in Runner.run_streamed(self.agent, prompt, run_config=self.config).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta


class Recovering(Defaults):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.client.max_retries = 0  # the runner does the retrying
        policy = retry_policies.any(
            retry_policies.provider_suggested(),
            retry_policies.retry_after(),
            retry_policies.network_error(),
            lambda context: isinstance(context.error, ModelBehaviorError),  # a 200 with no choices
        )
        retry = ModelRetrySettings(
            max_retries=ATTEMPTS - 1, backoff={"initial_delay": FIRST_WAIT, "max_delay": 30}, policy=policy
        )
        self.agent.model_settings = ModelSettings(retry=retry)
        if setup.has_effect:  # a model that is told of an error would repeat the effect
            self.agent.tools = [
                function_tool(setup.tool, timeout=setup.tool_timeout, failure_error_function=None)
            ]
        self.config.tool_not_found_behavior = "return_error_to_model"
        self.limits = {"max_turns": TURN_LIMIT, **self.limits}


class CheckedModel(OpenAIChatCompletionsModel):
    """A response does not carry the finish reason, so this can't tell that an answer was cut off."""

    async def get_response(self, *args, **options):
        response = await super().get_response(*args, **options)
        if not any(item.type != "message" or item.content for item in response.output):
            raise ModelBehaviorError("The reply is empty.")
        return response


class Checked(Recovering):
    model_class = CheckedModel


class WithSession(Defaults):
    """A session keeps each finished turn, so a run with no new input goes on from the last one."""

    async def ask(self, prompt, book: str) -> str:
        session = SQLiteSession(book, self.setup.store)
        try:
            return await super().ask(prompt, book, session=session)
        finally:
            session.close()

    async def resume(self, book: str) -> str:
        return await self.ask([], book)
