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
