from hypothesis import given, settings
from hypothesis import strategies as st

from dalsegno.failures import Category, classify, classify_response, redact

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

FIELDS = """error errors message code type status details metadata raw loc msg retryDelay choices
    finish_reason candidates content text stop_reason promptFeedback blockReason response output
    base_resp status_code error_code resets_at headers"""
PIECES = """password token api_key = : " ' \\ Bearer Basic :// @ ? & key= ; , . ) ] [redacted] sk- hunter22
    Ab1Ab1Ab1Ab1Ab1 cookie: None { <html> data: 429 --password -u mysql -p ... [ DB_PASS= -c
    upstream returned 503 tokens limit requested resets at 2030-13-45 9999-12-31T23:59-99:99"""
HEADERS = "retry-after retry-after-ms date x-ratelimit-reset x-amzn-errortype x-ratelimit-limit-tokens"

texts = st.text() | st.lists(st.sampled_from([*PIECES.split(), " ", "\n"]), max_size=14).map("".join)
bodies = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS.split()), inner, max_size=4)
    ),
    max_leaves=12,
)
headers = st.dictionaries(st.sampled_from(HEADERS.split()), texts | st.datetimes().map(str), max_size=3)


@seeded
@given(st.sampled_from([200, 400, 429, 500]) | st.integers(0, 999), headers, bodies | st.binary())
def test_any_reply_is_classified(status, headers, body):
    failure = classify_response(status, headers, body)
    assert failure.status_code == status
    assert failure.message
    assert failure.category is not Category.SEVERE
    assert failure.kind != "connection"


@seeded
@given(st.integers(400, 599), bodies)
def test_nothing_is_retried_against_the_servers_advice(status, body):
    assert not classify_response(status, {"x-should-retry": "false"}, body).retryable


@seeded
@given(bodies)
def test_the_words_of_a_bug_do_not_change_its_kind(argument):
    assert classify(RuntimeError(argument)).kind == "unexpected"


@seeded
@given(texts)
def test_redacting_twice_changes_nothing_more(text):
    once = redact(text)
    assert redact(once) == once


def test_a_body_nested_past_the_recursion_limit_is_classified():
    assert classify_response(500, {}, "[" * 100_000).kind == "overloaded"
