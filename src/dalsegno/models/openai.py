"""A model at OpenAI, or at a server that speaks one of its two APIs."""

from __future__ import annotations

import re
from types import EllipsisType
from typing import Literal

from dalsegno.failures import Failure, Kind
from dalsegno.models.adapter import Adapter
from dalsegno.models.base import Request
from dalsegno.models.connection import Provider
from dalsegno.models.formats.base import WireFormat
from dalsegno.models.formats.chat import CHAT
from dalsegno.models.formats.responses import RESPONSES
from dalsegno.models.pricing import Price
from dalsegno.models.settings import chat_only, token_limit
from dalsegno.runtime.clock import Duration
from dalsegno.validation import Validator

_CHAT_ONLY = re.compile(r"-search-(preview|api)|audio|^o1-(mini|preview)|^gpt-3\.5-turbo-16k")
_RESPONSES_ONLY = re.compile(
    r"-(pro|codex|cyber|law|healthcare)\b|^codex|research|computer-use|daybreak|rosalind"
)
_NO_TOOLS_ON_CHAT = re.compile(r"-astra|^gpt-6\.\d+-sol")  # they can't stop reasoning
_LEAST_OUTPUT_TOKENS = 16  # that OpenAI's Responses API takes as a limit


class OpenAIModel(Adapter):
    """A model at OpenAI, or at any server that speaks Chat Completions or Responses.

    Settings may have either API's spelling. Responses requests have `store: false` and carry the whole
    history. Responses lacks `seed`, `stop`, `n` above 1, the penalties, `logit_bias`, `logprobs`,
    `prediction`, `audio` and `web_search_options`. A request with one of them goes to Chat Completions, or is
    a `bad_request` if it must use Responses. A `max_tokens` under 16 and the search and audio models also
    default to Chat Completions.

    The Pro, Codex and research models need Responses, as do Astra and later Sol models when they have tools.
    GPT-5.6, `gpt-6-sol` and the Luna and Terra models get `reasoning_effort="none"` by default when they have
    tools on Chat Completions, or tools and a `temperature`.

    Anthropic's own settings, such as `thinking` and `top_k`, are not sent to OpenAI, Azure, Gemini, Groq or
    Mistral. Gemini is not sent `seed`, `store` or the penalties, which it refuses.

    These endpoints get an output's schema in their JSON-schema mode:

    - OpenAI and Azure, from GPT-4o. The mode is strict if no field is optional. The schema may bound numbers
      and lists.
    - Gemini, Mistral, xAI, OpenRouter, Fireworks and Groq's gpt-oss, if no tools are offered and the schema
      has no bounds.
    - A self-hosted Chat Completions server, if no tools are offered. The schema may bound numbers, lists and
      strings.

    The schema must be an object with named fields. It stays in the prompt only if it holds a `dict`, `Any`, a
    set, a tuple, a pattern, a discriminated union, recursion, over 1,000 enum values, or a string format that
    the endpoint lacks.

    Args:
        name: The provider's name for the model.
        api: Default: "responses" at OpenAI's own address, unless the model or a setting needs "chat",
            and "chat" elsewhere.
        base_url: The address, with its `/v1`. Default: `$OPENAI_BASE_URL`, else OpenAI's.
        api_key: Default: `$OPENAI_API_KEY`, unless `base_url` is some other address.
        timeout: Seconds after which one request is given up. Default: 600.
        requests_per_minute: A pace that all runs in this process keep together.
        tokens_per_minute: The same for input and output tokens, in any 60 seconds.
        price: US dollars per million input and output tokens. Default: the price in genai-prices.
    """

    provider = Provider(
        id="openai",
        client_class="AsyncOpenAI",
        default_url="https://api.openai.com/v1",
        key_variables=("OPENAI_API_KEY",),
        account_headers=("OpenAI-Organization", "OpenAI-Project"),
    )

    def __init__(
        self,
        name: str,
        *,
        api: Literal["responses", "chat"] | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: Duration | EllipsisType = ...,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        price: Price | tuple[float, float] | None = None,
    ) -> None:
        super().__init__(
            name,
            base_url=base_url,
            api_key=api_key,
            timeout=timeout,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            price=price,
        )
        with Validator(type(self).__name__) as problems:
            problems.expect(api in (None, "responses", "chat"), "api", api, '"responses" or "chat"')
        self._api = api

    @property
    def api(self) -> Literal["responses", "chat"]:
        """The API that is used, unless it is the default and a request's settings need the other."""
        is_new = self._connection.is_at("api.openai.com") and not _CHAT_ONLY.search(self._base_model)
        return self._api or ("responses" if is_new else "chat")

    @property
    def _base_model(self) -> str:
        return self.model_id.removeprefix("ft:").partition(":")[0]

    def _format(self, request: Request) -> WireFormat:
        if self.api == "chat":
            return CHAT
        has_tools = request.tools or request.withheld_tools
        model = self._base_model
        needs_responses = _RESPONSES_ONLY.search(model) or (has_tools and _NO_TOOLS_ON_CHAT.search(model))
        missing = chat_only(request.settings, with_extra_body=self._api is None)
        is_short = (token_limit(request.settings) or _LEAST_OUTPUT_TOKENS) < _LEAST_OUTPUT_TOKENS
        if (missing or is_short) and not (self._api or needs_responses):
            return CHAT
        if missing:
            cure = f"{self.model_id} needs that API" if needs_responses else 'Or pass api="chat"'
            raise Failure(
                Kind.BAD_REQUEST,
                f"The Responses API has no {' and no '.join(missing)}. Take it out of the settings. {cure}.",
            )
        return RESPONSES
