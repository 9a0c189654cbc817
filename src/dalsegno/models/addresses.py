"""Where a framework's model is, and what follows from that: its breaker, its server and its price."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache

from dalsegno.failures import register_secret
from dalsegno.models.base import Model
from dalsegno.models.connection import key_digest
from dalsegno.models.openai import OpenAIModel
from dalsegno.models.pricing import Tariff, listed_tariff
from dalsegno.validation import is_url


@dataclass(frozen=True)
class ModelAddress:
    endpoint: Hashable | None = field(default=None, repr=False)
    served_by: tuple[str | None, str, int] | None = None
    tariff: Tariff | None = None


class AddressedModel(Model):
    """A model of another framework. A subclass sets `address` if it knows that."""

    takes_files = True
    address = ModelAddress()

    @property
    def endpoint(self) -> Hashable | None:
        return self.address.endpoint

    @property
    def served_by(self) -> tuple[str | None, str, int] | None:
        return self.address.served_by

    @property
    def has_price(self) -> bool:
        return self.address.tariff is not None


def model_address(provider: str, model: str, url: object, key: object) -> ModelAddress:
    """`url` and `key` are the SDK client's, or `None`. The key is hidden from now on."""
    return _address(provider, model, str(url or "").rstrip("/"), key if isinstance(key, str) else "")


@lru_cache(maxsize=256)
def _address(provider: str, model: str, url: str, key: str) -> ModelAddress:
    """The endpoint is the one that dalsegno's own model has there, so they share a breaker."""
    register_secret(key)
    tariff = listed_tariff(model, url, provider)
    if not is_url(url):
        return ModelAddress(tariff=tariff)
    return ModelAddress((url, model, key_digest(key)), OpenAIModel("any", base_url=url).served_by, tariff)
