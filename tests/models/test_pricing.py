import genai_prices
import pytest
from support.model_calls import anthropic_message, read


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
