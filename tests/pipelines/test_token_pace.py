import asyncio

import pytest
from support.pipelines import agent, fails

from dalsegno import Budget, BudgetExceededError, Ensemble, Task, Usage, ValidationError
from dalsegno.models import AnthropicModel, Model, OpenAIModel, Reply
from dalsegno.testing import FakeClock, ScriptedServer


class Counting(Model):
    """Uses as many tokens as the prompt's first word says."""

    tokens_per_minute = 1_000

    def __init__(self, clock):
        self.sent, self._clock, self._began = [], clock, clock.now()

    async def complete(self, request):
        tokens = int(request.messages[0].text.split()[0])
        self.sent.append((self._clock.now() - self._began, tokens))
        await asyncio.sleep(0)
        return Reply("ok", usage=Usage(1, tokens, 0, 0))


def asking(model, **options):
    return Ensemble([Task("{text}", agent=agent(model=model))], **options)


def test_runs_at_once_keep_within_the_allowance_though_the_estimates_are_far_too_low(clock):
    model = Counting(clock)
    assert all(each.is_complete for each in asking(model).map([{"text": "300"}] * 12))
    in_a_minute = [sum(n for at, n in model.sent if start <= at < start + 60) for start, _ in model.sent]
    assert max(in_a_minute) == 900


def test_a_request_larger_than_the_allowance_gets_a_minute_to_itself(clock):
    model = Counting(clock)
    for text in "100", "50000 " + "word " * 40_000, "100", "100":
        asking(model).run({"text": text})
    assert [at for at, _ in model.sent[:3]] == [0, 60, 120]


def test_a_request_that_is_never_sent_holds_nobody_up(clock):
    model = Counting(clock)
    twice = [Task(text, agent=agent(model=model)) for text in ("100", "800 " + "word " * 500)]
    fails(BudgetExceededError, Ensemble(twice, budget=Budget(max_model_calls=1)).run)
    asking(model).run({"text": "100 " + "word " * 500})
    assert model.sent == [(0, 100), (0, 100)]


@pytest.mark.parametrize(("adapter", "path"), [(OpenAIModel, "/v1"), (AnthropicModel, "")])
def test_models_of_one_endpoint_share_the_allowance(adapter, path):
    with FakeClock() as clock, ScriptedServer(respond=lambda request: "ok") as server:
        began, url = clock.now(), server.url.removesuffix("/v1") + path
        for _ in range(3):  # each reply reports 120 tokens
            asking(adapter("m", base_url=url, api_key="none", tokens_per_minute=250)).run({"text": "Hi"})
        assert clock.now() - began == 60
    assert "tokens_per_minute" in str(fails(ValidationError, adapter, "m", tokens_per_minute=0))
