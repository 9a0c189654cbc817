"""A model at Anthropic, or at a server that speaks its API."""

from collections.abc import Mapping

from dalsegno.models.adapter import Adapter
from dalsegno.models.base import Request
from dalsegno.models.connection import Provider
from dalsegno.models.formats.attachments import refuse_pdfs
from dalsegno.models.formats.base import WireFormat
from dalsegno.models.formats.messages import MESSAGES

CLAUDE_TIMEOUT = 3_600  # what Anthropic's SDK allows for 128,000 tokens


class AnthropicModel(Adapter):
    """A model at Anthropic, or at any server that speaks its Messages API. Needs the `anthropic` extra.

    Claude's `max_tokens` defaults to all that the model can give, and another model's to 16,000 plus any
    thinking budget. With tools, Claude's `cache_control` defaults to `{"type": "ephemeral"}`, and `None`
    turns that off. OpenAI's own settings, such as `seed` and `reasoning_effort`, are not sent. Nor does
    Claude get `temperature`, `top_p` or `top_k`, unless `extra_headers` names an `anthropic-version`.

    A thinking block is left out of the history once anything before it has changed, since its signature
    covers all of that. If a tool loop began without thinking, thinking stays off until that loop ends.

    From 4.5, Claude gets an output's schema in its JSON-schema mode if the schema has no bounds, at most 24
    optional fields and at most 16 unions. A self-hosted server gets it if no tools are offered, though
    llama.cpp ignores it. The other conditions are `OpenAIModel`'s.

    Args:
        name: The provider's name for the model.
        base_url: The address, without `/v1`. Default: `$ANTHROPIC_BASE_URL`, else Anthropic's.
        api_key: Default: `$ANTHROPIC_API_KEY` or `$ANTHROPIC_AUTH_TOKEN`, unless `base_url` is some
            other address.
        timeout: Seconds after which one request is given up. Default: 600, and for Claude up to an hour
            while it keeps writing.
        requests_per_minute: A pace that all runs in this process keep together.
        tokens_per_minute: The same for input and output tokens, in any 60 seconds.
        price: US dollars per million input and output tokens. Default: the price in genai-prices.
    """

    provider = Provider(
        id="anthropic",
        client_class="AsyncAnthropic",
        default_url="https://api.anthropic.com",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    )

    def _default_timeout(self) -> float:
        return CLAUDE_TIMEOUT if "claude" in self.model_id else super()._default_timeout()

    def _format(self, request: Request) -> WireFormat:
        return MESSAGES

    def _check_server(self, request: Request, headers: Mapping[str, str]) -> None:
        # Servers that translate Messages for another model skip the blocks that they do not know.
        connection = self._connection
        if headers.get("server") == "llama.cpp":
            refuse_pdfs(request, "llama.cpp")
        elif connection.is_at("deepseek.com", "minimax.io", "minimaxi.com"):
            refuse_pdfs(request, connection.host)
        super()._check_server(request, headers)
