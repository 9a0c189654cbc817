import pytest

from dalsegno.failures import classify_response

NOW = {"Date": "Tue, 01 Jan 2030 00:00:00 GMT"}
EPOCH = 1_893_456_000


def wait(headers, message="Slow down.", status=429, **fields):
    return classify_response(status, headers, {"error": {"message": message, **fields}}).retry_after


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"retry-after": "0"}, 0),
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        ({"retry-after-ms": "soon", "retry-after": "3"}, 3),
        ({**NOW, "retry-after": "Tue, 01 Jan 2030 00:01:10 GMT"}, 70),
        ({"retry-after": "Mon, 01 Jan 2001 00:00:00 GMT"}, 0),
        ({"x-ratelimit-reset-tokens": "1m2.5s"}, 62.5),
        ({**NOW, "x-ratelimit-reset": str(EPOCH + 40)}, 40),
        ({**NOW, "x-ratelimit-reset": str((EPOCH + 40) * 1_000)}, 40),
        ({**NOW, "anthropic-ratelimit-tokens-reset": "2030-01-01T00:00:12Z"}, 12),
        ({"x-ratelimit-reset-tokens": "0"}, None),
        *[({"retry-after": junk}, None) for junk in ("-1", "nan", "inf", "", "soon", "9" * 400)],
        (None, None),
    ],
)
def test_headers_give_a_wait(headers, seconds):
    assert wait(headers) == seconds


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        ("Please try again in 20ms.", 0.02),
        ("Try again in 1h2m3.5s.", 3_723.5),
        ("Retry after 1 second.", 1),
        ("Please wait 2 minutes and 5 seconds before retrying.", 125),
        ("Try again in 5 different ways.", None),
        ("Limit: 20 requests in 60 seconds.", None),
    ],
)
def test_a_message_gives_a_wait(message, seconds):
    assert wait({}, message) == seconds


def test_the_most_explicit_hint_wins():
    reset, details = {"x-ratelimit-reset-tokens": "4s"}, [{"retryDelay": "2s"}]
    assert wait({**reset, "retry-after": "1"}, "Retry in 3s.", details=details) == 1
    assert wait(reset, "Retry in 3s.", details=details) == 2
    assert wait(reset, "Retry in 3s.") == 3


def test_only_the_limit_that_was_hit_is_waited_for():
    resets = {"x-ratelimit-reset-requests": "3m", "x-ratelimit-reset-tokens": "8s"}
    assert wait({**resets, "x-ratelimit-remaining-requests": "0"}) == 180
    assert wait(resets, type="requests") == 180
    assert wait(resets) == 8
    assert wait(resets, status=500) is None


@pytest.mark.parametrize(("seconds", "kind"), [(3_600, "rate_limit"), (7_200, "quota")])
def test_a_limit_that_lasts_hours_is_a_quota(seconds, kind):
    failure = classify_response(429, {"retry-after": str(seconds)}, "")
    assert (failure.kind, failure.retry_after) == (kind, seconds)


@pytest.mark.parametrize(
    ("clock", "seconds", "kind"), [("00:00:40", 40, "rate_limit"), ("03:00:00", 10_800, "quota")]
)
@pytest.mark.parametrize(
    "reply",
    [
        lambda clock, _: ({}, {"message": f"Your window resets at 2030-01-01T{clock}.000Z."}),
        lambda clock, _: ({}, {"message": f"You regain access on 2030-01-01 at {clock} UTC."}),
        lambda clock, _: (
            {},
            {"message": f"Try again after 2030-01-01 {int(clock[:2]) + 8:02}{clock[2:]} +0800"},
        ),
        lambda clock, _: ({}, {"details": [{"metadata": {"quotaResetTimeStamp": f"2030-01-01T{clock}Z"}}]}),
        lambda _, seconds: ({}, {"resets_at": EPOCH + seconds}),
        lambda _, seconds: ({}, {"resets_in_seconds": seconds}),
        lambda _, seconds: ({}, {"metadata": {"headers": {"X-RateLimit-Reset": f"{EPOCH + seconds}000"}}}),
        lambda _, seconds: ({"anthropic-ratelimit-unified-reset": str(EPOCH + seconds)}, {}),
    ],
)
def test_a_time_of_reset_gives_the_wait_and_the_kind(reply, clock, seconds, kind):
    headers, error = reply(clock, seconds)
    failure = classify_response(429, NOW | headers, {"error": {"message": "Stop.", **error}})
    assert (failure.kind, failure.retry_after) == (kind, seconds)


@pytest.mark.parametrize(
    ("clock", "seconds", "kind"), [("00:00:40", 40, "rate_limit"), ("11:00:00", None, "quota")]
)
def test_a_distant_time_with_no_zone_gives_no_wait(clock, seconds, kind):
    failure = classify_response(429, NOW, f"Your limit will reset at 2030-01-01 {clock}")
    assert (failure.kind, failure.retry_after) == (kind, seconds)


@pytest.mark.parametrize(("left", "seconds", "kind"), [("0", 30_000, "quota"), ("900", None, "rate_limit")])
def test_a_daily_limit_counts_only_when_it_is_spent(left, seconds, kind):
    headers = {"x-ratelimit-reset-requests-day": "30000", "x-ratelimit-remaining-requests-day": left}
    failure = classify_response(429, headers, "")
    assert (failure.kind, failure.retry_after) == (kind, seconds)
