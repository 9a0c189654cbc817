"""Resolve a model's address, and the API key that may be sent there."""

from __future__ import annotations

import hashlib
import ipaddress
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal
from urllib.parse import SplitResult, urlsplit

from dalsegno.errors import ValidationError
from dalsegno.validation import is_url

# OpenTelemetry's `gen_ai.provider.name` for each host that has one. The first match counts.
_PROVIDER_NAMES = {
    r"api\.openai\.com": "openai",
    r"api\.anthropic\.com": "anthropic",
    r"(openai|cognitiveservices)\.azure\.com": "azure.ai.openai",
    r"ai\.azure\.com": "azure.ai.inference",
    r"generativelanguage\.googleapis\.com": "gcp.gemini",
    r"([\w-]+-)?aiplatform\.googleapis\.com": "gcp.vertex_ai",
    r"bedrock[\w-]*\.[\w-]+\.(amazonaws\.com|api\.aws)": "aws.bedrock",
    r"cohere\.(ai|com)": "cohere",
    r"deepseek\.com": "deepseek",
    r"groq\.com": "groq",
    r"mistral\.ai": "mistral_ai",
    r"moonshot\.(ai|cn)": "moonshot_ai",
    r"perplexity\.ai": "perplexity",
    r"x\.ai": "x_ai",
}


@dataclass(frozen=True)
class Provider:
    """An official SDK, and the environment variables that it reads.

    Attributes:
        id: The name of its module, and its name in genai-prices.
        account_headers: Headers that the SDK fills in from the environment.
    """

    id: Literal["openai", "anthropic"]
    client_class: str
    default_url: str
    key_variables: tuple[str, ...]
    account_headers: tuple[str, ...] = ()

    @property
    def url_variable(self) -> str:
        return f"{self.id.upper()}_BASE_URL"

    def connect(self, base_url: str | None, api_key: str | None) -> ProviderConfig:
        """Read the environment. Its credentials are sent only to the address that it names."""
        home = (os.environ.get(self.url_variable, "").strip() or self.default_url).rstrip("/")
        url = base_url.strip().rstrip("/") if base_url else home
        keys = [api_key or ""]
        if url == home:
            keys += [os.environ.get(variable, "") for variable in self.key_variables]
        return ProviderConfig(
            provider=self,
            url=url,
            key=next(filter(None, map(str.strip, keys)), ""),
            is_explicit=bool(base_url),
            withheld_headers=() if url == home else self._ambient_headers(),
        )

    def _ambient_headers(self) -> tuple[str, ...]:
        lines = os.environ.get(f"{self.id.upper()}_CUSTOM_HEADERS", "").split("\n")
        return (*self.account_headers, *(line.partition(":")[0].strip() for line in lines if ":" in line))


@dataclass(frozen=True)
class ProviderConfig:
    """A model's address and key, from its arguments and the environment. An empty `key` means none."""

    provider: Provider
    url: str = field(repr=False)
    key: str = field(repr=False)
    is_explicit: bool
    withheld_headers: tuple[str, ...]

    def check(self, model: str) -> None:
        """Raise `ValidationError` if no request could work."""
        if not is_url(self.url):
            raise ValidationError(f"Set {self.provider.url_variable} to an http:// or https:// address.")
        if not (self.key.isascii() and self.key.isprintable()):
            raise ValidationError(f"The API key of {model} has a character that no key has. Copy it again.")
        if self.key or (self.is_explicit and self.is_self_hosted):
            return
        variable = self.provider.key_variables[0]
        fix = f"Set {variable}, or pass api_key="
        if self.is_explicit:
            fix = f"Pass api_key= ({variable} is sent only to the address that the environment names)"
        if self.url != self.provider.default_url:
            fix += ". For a server that checks no key, any text will do"
        raise ValidationError(f"{model} has no API key for {self.host}. {fix}.")

    @cached_property
    def parts(self) -> SplitResult:
        return urlsplit(self.url)

    def url_of(self, path: str) -> str:
        return self.parts._replace(path=self.parts.path.rstrip("/") + path).geturl()

    @property
    def wants_key_header(self) -> bool:
        """Azure's classic endpoints want a key in `api-key`, and an Entra token in `Authorization`."""
        return "/openai/deployments/" in self.parts.path and bool(self.key) and not self.key.startswith("eyJ")

    @property
    def host(self) -> str:
        return self.parts.hostname or ""

    @property
    def port(self) -> int:
        return self.parts.port or (443 if self.parts.scheme == "https" else 80)

    @cached_property
    def provider_name(self) -> str | None:
        names = (name for host, name in _PROVIDER_NAMES.items() if re.search(rf"(^|\.){host}$", self.host))
        return next(names, None)

    @property
    def address(self) -> str:
        """The host and port, with no credentials."""
        return self.parts.netloc.rpartition("@")[2]

    @cached_property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or bool(self._ip and self._ip.is_loopback)

    @cached_property
    def is_self_hosted(self) -> bool:
        """Whether the address is one that no public provider would have."""
        return (
            self.parts.scheme == "http"
            or bool(self._ip and self._ip.is_private)
            or "." not in self.host
            or self.host.endswith((".local", ".localhost", ".internal"))
        )

    def is_at(self, *domains: str) -> bool:
        return any(f".{self.host}".endswith(f".{domain}") for domain in domains)

    @cached_property
    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None


def key_digest(key: str) -> str:
    """Return a digest that tells keys apart and is safe to print."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]
