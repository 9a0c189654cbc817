"""Compute the cost of a reply."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from dalsegno.errors import ValidationError

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice


@dataclass(frozen=True)
class Tokens:
    """One reply's tokens. The cache counts are parts of `input`, and reasoning is a part of `output`.

    `service_tier` and `speed` are what the reply says of how it was served, which may change its price.
    """

    input: int | None
    output: int | None
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # a part of `cache_write`
    service_tier: str = ""
    speed: str = ""


Tariff = Callable[[Tokens], float | None]


@dataclass(frozen=True)
class Price:
    """US dollars per million tokens. Tokens read from a cache cost `input` unless `cached_input` is set."""

    input: float
    output: float
    cached_input: float | None = None

    def __post_init__(self) -> None:
        rates = [self.input, self.output, 0 if self.cached_input is None else self.cached_input]
        if not all(map(is_rate, rates)):
            raise ValidationError(f"A price is US dollars per million tokens, 0 or more, not {self!r}.")

    def cost(self, tokens: Tokens) -> float | None:
        """Return the cost in US dollars, or `None` if a count of tokens is unknown."""
        if tokens.input is None or tokens.output is None:
            return None
        cached_rate = self.input if self.cached_input is None else self.cached_input
        fresh = tokens.input - tokens.cache_read
        return (fresh * self.input + tokens.cache_read * cached_rate + tokens.output * self.output) / 1e6


def is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


@lru_cache(maxsize=256)
def listed_tariff(model: str, url: str, provider: str) -> Tariff | None:
    """The model's prices in genai-prices: those of the provider at `url`, else those of `provider`."""
    import genai_prices

    one_each = genai_prices.Usage(input_tokens=1, output_tokens=1)
    places: list[dict[str, Any]] = [{"provider_api_url": url}, {"provider_id": provider}]
    for place in places:
        with suppress(LookupError):
            return partial(_listed_cost, genai_prices.calc_price(one_each, model, **place).model, {})
    return None


def _listed_cost(model: ModelInfo, known: dict[Hashable, Tariff], tokens: Tokens) -> float | None:
    """Choose the rates for this moment, this service and this size of prompt, and apply them."""
    from genai_prices.types import ModelPrice, TieredPrices, calc_unit_price

    if tokens.input is None:
        return None
    context = {name: value for name in ("service_tier", "speed") if (value := getattr(tokens, name))}
    rates = {
        name: calc_unit_price(rate, 1, tokens.input, 1) if isinstance(rate, TieredPrices) else rate
        for name, rate in vars(model.get_prices(datetime.now(UTC), context)).items()
    }
    if (key := tuple(rates.items())) not in known:
        known[key] = _linear(partial(_cost_at, ModelPrice(**rates)))
    return known[key](tokens)


def _linear(cost: Tariff) -> Tariff:
    """A tariff that depends on neither size nor time, as rates. The library takes 0.5 ms to apply one."""
    # One more token of each sort in turn. A count includes its parts, so the last three add to the first too.
    probes = [
        Tokens(0, 0),
        Tokens(1, 0),
        Tokens(0, 1),
        Tokens(1, 0, 1),
        Tokens(1, 0, 0, 1),
        Tokens(1, 0, 0, 1, 1),
    ]
    costs = [each for each in map(cost, probes) if each is not None]
    if len(costs) < len(probes):
        return cost
    base, fresh, output, read, written, written_1h = costs

    def tariff(tokens: Tokens) -> float | None:
        if tokens.input is None or tokens.output is None:
            return None
        if (
            tokens.cache_read + tokens.cache_write > tokens.input
            or tokens.cache_write_1h > tokens.cache_write
        ):
            return cost(tokens)  # the counts don't add up
        return (
            base
            + tokens.input * (fresh - base)
            + tokens.output * (output - base)
            + tokens.cache_read * (read - fresh)
            + tokens.cache_write * (written - fresh)
            + tokens.cache_write_1h * (written_1h - written)
        )

    return tariff


def _cost_at(rates: ModelPrice, tokens: Tokens) -> float | None:
    import genai_prices

    if tokens.input is None or tokens.output is None:
        return None
    try:
        usage = genai_prices.Usage(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
            cache_write_1h_tokens=tokens.cache_write_1h,
        )
        return float(rates.calc_price(usage)["total_price"])
    except (LookupError, ValueError):
        return None  # counts that don't add up must not lose a reply that was paid for
