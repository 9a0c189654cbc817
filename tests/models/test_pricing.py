from datetime import UTC, datetime
from unittest.mock import Mock

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot
from support.model_calls import anthropic_message, read

from dalsegno.models import pricing


@pytest.mark.parametrize("name", ["claude-haiku-4-5", "claude-opus-4-1", "claude-sonnet-4-5"])
@pytest.mark.parametrize("fresh", [7, 300_000])
def test_the_cost_is_the_one_that_genai_prices_gives(name, fresh):
    usage = {
        "input_tokens": fresh,
        "output_tokens": 50,
        "cache_read_input_tokens": 900,
        "cache_creation_input_tokens": 400,
        "cache_creation": {"ephemeral_1h_input_tokens": 150},
    }
    counts = genai_prices.Usage(
        input_tokens=fresh + 1300,
        output_tokens=50,
        cache_read_tokens=900,
        cache_write_tokens=400,
        cache_write_1h_tokens=150,
    )
    expected = genai_prices.calc_price(counts, name, provider_id="anthropic").total_price
    assert read("anthropic", anthropic_message(usage=usage), name).usage.cost == pytest.approx(
        float(expected)
    )


@pytest.mark.parametrize("tier", ["", "priority", "flex"])
def test_every_listed_price_is_exact_at_each_size_and_date(monkeypatch, tier):
    providers = [each for each in get_snapshot().providers if each.id in ("openai", "anthropic", "deepseek")]
    varying = [
        (provider.id, model.id)
        for provider in providers
        for model in provider.models
        if model.is_match(model.id) and ("Tiered" in repr(model.prices) or "Constraint" in repr(vars(model)))
    ]
    assert len(varying) > 10
    for provider, model in varying[::3]:
        tariff = pricing.listed_tariff(model, "http://127.0.0.1", provider)
        for moment in (datetime(2025, 1, 1, 18, tzinfo=UTC), datetime(2027, 1, 1, 2, tzinfo=UTC)):
            monkeypatch.setattr(pricing, "datetime", Mock(now=Mock(return_value=moment)))
            for size in (500, 200_000, 200_001, 272_001):
                expected = genai_prices.calc_price(
                    genai_prices.Usage(input_tokens=size, output_tokens=50, cache_read_tokens=100),
                    model,
                    provider_id=provider,
                    genai_request_timestamp=moment,
                    price_context={"service_tier": tier} if tier else None,
                )
                cost = tariff(pricing.Tokens(size, 50, cache_read=100, service_tier=tier))
                assert cost == pytest.approx(float(expected.total_price), rel=1e-9), (model, moment, size)
