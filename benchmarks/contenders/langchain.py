"""LangChain's `create_agent`, which is a LangGraph graph, with no checkpointer."""

import asyncio

from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelCallLimitMiddleware,
    ModelRefusalMiddleware,
    ModelRetryMiddleware,
    ToolRetryMiddleware,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.exceptions import ModelError
from langchain_openai import ChatOpenAI

from benchmarks.contenders.pipeline import ATTEMPTS, FIRST_WAIT, TURN_LIMIT, Pipeline, Setup, given
from benchmarks.workload import INSTRUCTIONS, MODEL


def build_agent(setup: Setup, max_retries: int | None = None, **options):
    model = ChatOpenAI(
        model=MODEL,
        base_url=setup.url,
        api_key=setup.key,
        use_responses_api=False,
        **given(max_retries=max_retries),
    )
    agent = create_agent(model, [setup.tool], system_prompt=INSTRUCTIONS, **options)
    agent.step_timeout = setup.tool_timeout  # a tool has no timeout of its own
    return agent


class Defaults(Pipeline):
    async def __aenter__(self):
        self.agent = self.build()
        return self

    def build(self):
        return build_agent(self.setup)

    async def ask(self, prompt: str, book: str) -> str:
        state = await self.agent.ainvoke({"messages": [{"role": "user", "content": prompt}]})
        return state["messages"][-1].text

    async def ask_streaming(self, prompt: str):
        update = {"messages": [{"role": "user", "content": prompt}]}
        async for token, _ in self.agent.astream(update, stream_mode="messages"):
            yield token.content


class Recovering(Defaults):
    """The middleware does the retrying, since it also sees faults that the SDK's retries don't."""

    def build(self, *checks):
        tool_retry = ToolRetryMiddleware(max_retries=ATTEMPTS - 1, initial_delay=FIRST_WAIT)
        middleware = [
            ModelCallLimitMiddleware(run_limit=TURN_LIMIT, exit_behavior="error"),
            ModelRetryMiddleware(max_retries=ATTEMPTS - 1, initial_delay=FIRST_WAIT, on_failure="error"),
            ModelRefusalMiddleware(),
            *([] if self.setup.has_effect else [tool_retry]),  # a retry would repeat the effect
            *checks,
        ]
        return build_agent(self.setup, max_retries=0, middleware=middleware)


class Checked(Recovering):
    def build(self):
        @wrap_tool_call
        async def time_out(request, handler):
            return await asyncio.wait_for(handler(request), self.setup.tool_timeout)

        agent = super().build(reject_non_answers, time_out)
        agent.step_timeout = None
        return agent


@wrap_model_call
async def reject_non_answers(request, handler):
    response = await handler(request)
    reply = response.result[-1]
    finish = reply.response_metadata.get("finish_reason")
    if finish in ("length", "content_filter"):
        raise ModelError(f"The reply ended with {finish}.")
    if not (reply.content or reply.tool_calls or reply.additional_kwargs.get("refusal")):
        raise EmptyReplyError("The reply is empty.")
    return response


class EmptyReplyError(ModelError):
    is_retryable = True
