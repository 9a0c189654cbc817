"""Raw replies. The wordings follow the providers' own; the expected kinds are model-labelled."""

import json
import re

import pytest

from dalsegno.failures import classify_response
from dalsegno.failures.non_answers import error_inside
from dalsegno.failures.reply import read_error_reply
from dalsegno.failures.rules import RULES


def error(message="It failed.", **fields):
    return {"error": {"message": message, **fields}}


def google(message, *details):
    return error(message, status="RESOURCE_EXHAUSTED", details=list(details))


def relayed(raw, code=400):
    raw = raw if isinstance(raw, str) else json.dumps(raw)
    return error("Provider returned error", code=code, metadata={"raw": raw, "provider_name": "Acme"})


def minimax(code, message=""):
    return {"choices": None, "base_resp": {"status_code": code, "status_msg": message}}


def window(quota_id):
    return {"violations": [{"quotaId": quota_id}]}


SPENT = "You exceeded your current quota, please check your plan and billing details."

REPLIES = {
    "rate_limit": [
        (402, error("Not enough credits just now.", metadata={"reason": "in_flight_budget_exhausted"})),
        (429, error("Limit reached on requests per min (RPM): Limit 3. Purchase more credits to raise it.")),
        (429, google(SPENT, window("InputTokensPerModelPerMinute"))),
        (429, google(SPENT)),
        (429, error("Slow.", type="rate_limit_error", details={"error_code": "ramp_limit_exceeded"})),
        (429, {"message": "Too many tokens, please wait before trying again."}),
        (429, error("Too many parallel requests. Current limit: 0.5")),
        (403, {"message": "API rate limit exceeded for user 7."}),
        (400, {"__type": "com.amazonaws.dynamodb#ThrottlingException"}),
        (503, "<?xml version='1.0'?><Error><Code>SlowDown</Code><Message>Ease off.</Message></Error>"),
        (200, {"ok": False, "error": "ratelimited"}),
        (200, error(code=429)),
        (429, ""),
        (429, error(f"{SPENT} See https://docs.example/error-code#token-limit", code="insufficient_quota")),
        (429, error("Limit of 60 requests per minute reached.", type="insufficient_quota")),
        (429, error("Usage limit reached. Resets in 58s.", code="usage_limit_reached")),
        (429, google("Resource has been exhausted (e.g. check quota).")),
        (429, error("On tokens per min (TPM): Limit 9,000, Used 8,000, Requested 9,000.")),
        (429, error("Requested 500 tokens, with a limit of 60 requests per minute.")),
        (429, error("The number of request tokens has exceeded your rate limit.")),
        (429, error("Too many requests.", code="1113")),
        (429, error(code=1008)),
        (400, error("Rate limit exceeded.", type="invalid_request_error")),
        (400, error("At most 10 requests per minute.")),
        (400, error("请求过于频繁")),
        (400, relayed(error("Wait.", code=429))),
        (200, minimax(1002)),
        (200, {"error_code": 18, "error_msg": "Open api qps request limit reached"}),
    ],
    "quota": [
        (429, error(code="organization_usage_limit_exceeded")),
        (400, error(code="billing_hard_limit_reached")),
        (400, error(code="blocked_api_access")),
        (400, error("Your credit balance is too low to use the API.", type="invalid_request_error")),
        (429, google(SPENT, window("RequestsPerMinute"), window("RequestsPerDayPerProject"))),
        (429, google("Quota exceeded for requests_per_minute, limit: 0, model: pro")),
        (429, google("Your prepayment credits are depleted.")),
        (429, google("Your project has exceeded its monthly spending cap.")),
        (429, error("Rate limit of 50 per 86400s exceeded for UserByModelByDay.")),
        (429, error(f"litellm.RateLimitError: OpenAIException - {SPENT}", type="throttling_error")),
        (403, {"error": "Your new team doesn't have any credits yet."}),
        (429, error("Extra usage is required for long context requests.")),
        (429, google("This preview doesn't have a free quota tier.")),
        (400, error("You have reached your workspace API usage limits.")),
        (400, error("Quota has been exceeded.")),
        (403, error("Key limit exceeded (total limit).")),
        (403, error(errors=[{"reason": "quotaExceeded"}])),
        (401, error("ExceededBudget: User=7 over budget.")),
        (400, error(metadata={"error_type": "token_limit_exceeded"})),
        (402, error("Prompt is too long for what you can afford.")),
        (429, error("Bitte bezahlen.", code="1113")),
        (429, {"type": "error", "error": {"type": "1310", "message": "No."}}),
        (429, error("今日调用次数已达上限")),
        (429, error("您的限额将在 2031-01-01 08:00:00 重置")),
        (500, error("用户额度不足", type="new_api_error")),
        (429, error("当前分组上游负载已饱和，请稍后再试", code="insufficient_quota")),
        (429, error("残高が不足しています")),
        (429, error("Saldo insuficiente.")),
        (403, {"code": 30001, "message": "Sorry."}),
        (400, error("Make sure your account is in good standing.", code="Arrearage")),
        (403, error(code="AccountOverdueError")),
        (429, error(type="exceeded_current_quota_error")),
        (429, error("Free allocated quota exceeded.", code="Throttling.AllocationQuota")),
        (200, minimax(1008)),
        (200, {**minimax(2056), "choices": [{"message": {"content": "Half"}, "finish_reason": "stop"}]}),
        (200, {"error_code": 19, "error_msg": "Open api total request limit reached"}),
        (200, {"Response": {"Error": {"Code": "FailedOperation.FreeResourcePackExhausted"}}}),
        (200, {"code": 1113, "msg": "No.", "success": False}),
        (429, error("Your account is overdue.", type="rate_limit_error")),
        (529, error("Your plan has expired.", type="overloaded_error")),
        (429, error("You are over the 5-hour limit.")),
        (429, error("Slow down, and come back tomorrow.")),
        (429, error("That is all for now. Resets 4pm (UTC).")),
        (429, error("The usage limit has been reached")),
        (429, error("Subscription quota exceeded.")),
        (429, error("The quota of this key is used up.")),
        (429, {"error": "You've used all the included free usage"}),
        (404, relayed(error("Your credit balance is too low."), 404)),
    ],
    "context_overflow": [
        (413, error(type="request_too_large")),
        (429, error("Request too large for o3 on tokens per min (TPM): Limit 9000, Requested 9500.")),
        (400, error("Your input exceeds the context window of this model.")),
        (400, error("Please reduce the length of the messages or completion.")),
        (400, error("Invalid 'messages[3].content': string too long.", code="string_above_max_length")),
        (403, error("Input token count + max_tokens must be less than the context length of the model.")),
        (422, error("Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8193.")),
        (400, error("The decoder prompt (length 9000) is longer than the maximum model length of 8192.")),
        (400, error("The input token count is 40000 but the model only supports up to 32768.")),
        (400, error("Total number of tokens in the request exceeds 8192.")),
        (400, error("max_tokens must be at least 1, got -7.")),
        (400, error("Request payload size exceeds the limit: 20971520 bytes.")),
        (400, {"message": "Too many input tokens. Max input tokens: 8192"}),
        (500, error("Context size has been exceeded.", type="server_error")),
        (400, error("Provider returned error", metadata={"raw": json.dumps(error("prompt is too long"))})),
        (400, error("litellm.BadRequestError: " + repr(error("Input is too long for this model.")))),
        (400, error('Upstream error: "the prompt is too long"')),
        (413, "<html><head><title>413 Request Entity Too Large</title></head></html>"),
        (429, error("Rate limit reached on tokens per min (TPM): Limit 9,000, Used 0, Requested 9,001.")),
        (429, error("Your request needs 45000 tokens, and the plan has 30,000 input tokens per minute.")),
        (400, error("Tokens per minute: limit 6000, requested 12328.")),
        (429, error("The prompt is too long.", type="rate_limit_error")),
        (529, error("The prompt is too long.", type="overloaded_error")),
        (401, error("This model supports only 256K context.")),
        (400, error("Invalid request: it went over the model's limit, and exceeded 8192 tokens.")),
        (400, error("tokens in request more than max tokens allowed")),
        (400, error("total message size 10176584 exceeds limit 2097152")),
        (400, error("Range of input length should be [1, 30720]")),
        (400, error("Prompt 超长", code="1261")),
    ],
    "content_filter": [
        (400, error(innererror={"code": "ResponsibleAIPolicyViolation"})),
        (400, error("Output blocked by content filtering policy", type="invalid_request_error")),
        (400, error("Content Exists Risk")),
        (403, {"error": "Content violates usage guidelines."}),
        (403, error("Request blocked: prompt injection patterns detected")),
        (400, error("Invalid prompt: this request was flagged.", code="invalid_prompt")),
        (400, error("输入可能包含不安全或敏感内容", code="1301")),
        (200, minimax(1027)),
    ],
    "malformed_output": [
        (400, error(code="json_validate_failed", failed_generation="{")),
        (424, {"message": "Model produced invalid sequence as part of ToolUse."}),
        (500, {"error": "error parsing tool call: invalid character"}),
        (500, error("Failed to parse input at pos 12: <tool_call>")),
    ],
    "truncated": [
        (400, error(metadata={"error_type": "max_tokens_exceeded"})),
        (400, error("Could not finish the message because max_tokens was reached.")),
    ],
    "auth": [
        (400, error(details=[{"reason": "API_KEY_EXPIRED"}])),
        (400, error(details={"error_code": "organization_on_hold"})),
        (400, error("API key expired. Please renew it.")),
        (400, error("Invalid API key.")),
        (400, error("This organization has been disabled.")),
        (400, error("This region is not supported.")),
        (400, error("The free tier is not available in your country.", status="FAILED_PRECONDITION")),
        (400, error("Your organization must be verified to stream this model.")),
        (400, error("Project `7` is not allowed to use Publisher Model `m`")),
        (200, {"type": "error", "error": {"type": "authentication_error"}}),
        (401, error(type="invalid_request_error")),
        (403, "<!DOCTYPE html><title>Just a moment...</title><p>rate limit content policy</p>"),
        (429, error("Invalid API key. Try again later.", type="rate_limit_error")),
        (429, error(code="1311")),
        (500, error("无效的令牌")),
        (502, error("The upstream server returned 401.")),
        (200, minimax(1004)),
    ],
    "not_found": [
        (404, error(code="DeploymentNotFound")),
        (400, {"object": "error", "message": "No.", "type": "invalid_model"}),
        (400, error("Model Not Exist")),
        (400, error("acme/m is not a valid model ID")),
        (400, {"message": "The provided model identifier is invalid."}),
        (400, error("Unable to access non-serverless model acme/m.")),
        (400, error("The model `old` has been deprecated.")),
        (200, {"ok": False, "error": "channel_not_found"}),
        (410, "Gone"),
        (404, relayed("Not Found", 404)),
        (404, error("The model m does not exist. Try again later.")),
        (404, ""),
    ],
    "overloaded": [
        (429, error(code="resource_unavailable")),
        (429, {"object": "error", "message": "Service tier capacity exceeded for this model."}),
        (429, error("The system is experiencing high demand.")),
        (200, {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
        (200, error(type="server_error")),
        (409, error(status="ABORTED")),
        (498, ""),
        (500, "Internal Server Error"),
        (500, {"detail": "user not found"}),
        (503, "upstream connect error or disconnect/reset before headers"),
        (404, relayed("", 404)),
        (400, relayed("ERROR")),
        (400, error(f"litellm.BadRequestError: {error('The model is overloaded.', code=503)}")),
        (400, error("The model acme/m is currently loading")),
        (400, relayed(error("Oops.", code=503))),
        (400, error("Error from provider (Acme): Upstream request failed")),
        (400, error("Upstream provider ACME returned HTTP 502.", type="invalid_request_error")),
        (400, error(metadata={"error_type": "provider_unavailable"})),
        (400, error("The server had an error.", type="invalid_request_error")),
        (422, error("A transient error occurred.")),
        (400, error("Something broke. Please try again later.")),
        (400, {"status": 400, "title": "Bad Request", "detail": "DEGRADED function cannot be invoked"}),
        (404, error("The model is temporarily unavailable.", code="model_not_found")),
        (429, error("The engine is overloaded.", type="insufficient_quota")),
        (401, error("Authentication is temporarily unavailable.", code="invalid_api_key")),
        (400, error("该模型当前访问量过大", code="1305")),
        (500, error("Something broke.", type="invalid_request_error")),
        (500, error("CUDA error: invalid argument")),
        (200, minimax(1113)),
        (409, error("Another request is already in progress.")),
        (409, ""),
    ],
    "timeout": [
        (500, error("Request timed out.")),
        (200, error(type="timeout_error")),
        (408, {"message": "The model took too long."}),
        (504, "<html><title>504 Gateway Time-out</title></html>"),
        (400, relayed("Request timed out")),
        (400, {"__type": "ModelTimeoutException"}),
    ],
    "connection_lost": [
        (499, error(status="CANCELLED")),
        (
            400,
            {"success": False, "error": [{"code": 2005, "message": "Failed to get response from provider"}]},
        ),
        (400, error("litellm.BadRequestError: OpenAIException - Connection error.")),
    ],
    "unavailable": [(500, {"error": "model requires more system memory (9 GiB) than is free"}), (501, "")],
    "bad_request": [
        (400, error("max_tokens is too large: 9000. This model supports at most 4096 completion tokens.")),
        (400, error("max_tokens: 90000 > 64000, which is the maximum allowed number of output tokens")),
        (400, error("The maximum value for `max_tokens` is less than the `context_window` for this model")),
        (400, error("Invalid 'tools[0].function.name': string too long.", code="string_above_max_length")),
        (400, error("Invalid prompt: unsupported role.", code="invalid_prompt")),
        (400, error("The card was declined.", code="credit_card_declined")),
        (500, error("tools param requires --jinja flag")),
        (500, error("Conversation roles must alternate user/assistant")),
        (503, error("litellm.ServiceUnavailableError: litellm.BadRequestError: cannot fetch the image")),
        (501, error(type="not_supported_error")),
        (200, error(type="invalid_request_error")),
        (409, {"error": "That order exists."}),
        (400, relayed(error("Messages need the word json.", type="invalid_request_error"))),
        (400, relayed(error("", code="empty_array"))),
        (502, relayed(error("Only one image is allowed.", code=400), 502)),
        (500, {"detail": "Request to Acme failed: Error code: 400 - bad signature"}),
        (500, error("Invalid value for temperature.", type="server_error")),
        (500, error("Missing required parameter: messages.", type="api_error")),
        (500, error("top_p must be at most 1.", type="invalid_request_error")),
        (400, error("temperature must be at most 2. Try again later.", type="server_error")),
        (400, error("Invalid name: the server is overloaded")),
        (400, error("The video has over 60 frames per second.")),
        (400, error("max_tokens exceeds the limit of 4096 tokens.")),
        (500, error("image input is not supported - hint: you may need to provide the mmproj")),
        (500, error("this model is missing data required for image input")),
        (500, error("unsupported content[].type")),
        (500, error("qwen3 is not a multimodal model")),
        (404, error("No endpoints found that support image input")),
        (400, error("The token has exceeded its lifetime.")),
        (400, {"code": 500, "msg": "No name was given."}),
        (400, error("A table needs a column.", code=1113)),
        (200, minimax(2013)),
        (502, error("Acme API error 400: max_tokens is over 4096")),
    ],
}
CASES = [(kind, *reply) for kind, replies in REPLIES.items() for reply in replies]


@pytest.mark.parametrize(("kind", "status", "body"), CASES)
def test_a_reply_is_classified_by_its_meaning(kind, status, body):
    text = body if isinstance(body, str) else json.dumps(body)
    for spelling in (body, text, text.encode()):
        failure = classify_response(status, {}, spelling)
        assert (failure.kind, failure.status_code) == (kind, status)


ADVISED = [
    ("true", 400, error("Later.", type="invalid_request_error"), "overloaded"),
    ("true", 403, "", "overloaded"),
    ("true", 404, "", "overloaded"),
    ("true", 408, "", "timeout"),
    ("true", 429, "", "rate_limit"),
    ("true", 429, error(code="insufficient_quota"), "quota"),
    ("true", 400, error("The prompt is too long."), "context_overflow"),
    ("false", 503, "", "unavailable"),
    ("false", 504, "", "unavailable"),
    ("false", 429, "", "quota"),
    ("false", 409, "", "bad_request"),
    ("false", 400, error(code="tool_use_failed"), "bad_request"),
    ("false", 400, error("Upstream timed out."), "unavailable"),
    ("false", 401, "", "auth"),
    ("false", 200, error(type="overloaded_error"), "overloaded"),
    ("maybe", 503, "", "overloaded"),
]


@pytest.mark.parametrize(("advice", "status", "body", "kind"), ADVISED)
def test_x_should_retry_is_obeyed_unless_the_body_names_a_lasting_cause(advice, status, body, kind):
    failure = classify_response(status, {"X-Should-Retry": advice}, body)
    assert (failure.kind, failure.status_code) == (kind, status)


def counter(name, limit, remaining):
    return {f"anthropic-ratelimit-{name}-limit": limit, f"anthropic-ratelimit-{name}-remaining": remaining}


@pytest.mark.parametrize(
    ("headers", "message", "kind"),
    [
        ({"x-ratelimit-limit-tokens": "8000"}, "Requested 8001 tokens.", "context_overflow"),
        ({"x-ratelimit-limit-tokens": "8000"}, "Requested 8000 tokens.", "rate_limit"),
        ({"x-ratelimit-limit-requests": "60"}, "Requested 8001 tokens.", "rate_limit"),
        ({"x-ratelimit-limit-tokens": "8000"}, "Too many tokens per minute.", "rate_limit"),
        (counter("input-tokens", 8000, 8000), "Too many tokens per minute.", "context_overflow"),
        (counter("input-tokens", 8000, 7000), "Too many tokens per minute.", "rate_limit"),
        (counter("input-tokens", 8000, 8000), "Too many connections.", "rate_limit"),
        (counter("tokens", 8000, 8000) | counter("requests", 5, 0), "Too many tokens.", "rate_limit"),
        (counter("input-tokens", 80, 80) | counter("output-tokens", 80, 9), "Too many tokens.", "rate_limit"),
    ],
)
def test_headers_show_a_request_that_is_larger_than_the_whole_limit(headers, message, kind):
    assert classify_response(429, headers, error(message)).kind == kind


@pytest.mark.parametrize("extra", [minimax(0), {"code": 0, "message": "Success"}, {"code": "a-trace-id"}])
def test_a_code_beside_an_answer_is_no_error(extra):
    assert not error_inside({**extra, **choice("stop", content="Yes.")})


def test_every_rule_decides_some_case():
    replies = [read_error_reply(status, {}, body) for _, status, body in CASES]
    replies += [
        read_error_reply(status, {"x-should-retry": advice}, body) for advice, status, body, _ in ADVISED
    ]
    deciding = [next((rule for rule in RULES if rule.matches(reply)), None) for reply in replies]
    assert [rule for rule in RULES if rule not in deciding] == []


def test_every_phrase_is_found_in_some_case():
    texts = [read_error_reply(status, {}, body).text for _, status, body in CASES]
    phrases = [phrase for rule in RULES for phrase in rule.phrases]
    assert [phrase for phrase in phrases if not any(re.search(phrase, text) for text in texts)] == []


@pytest.mark.parametrize(
    ("name", "status", "kind"),
    [
        ("ServiceQuotaExceededException", 400, "quota"),
        ("ModelErrorException", 424, "overloaded"),
        ("ModelStreamErrorException", 424, "overloaded"),
        ("ModelTimeoutException", 408, "timeout"),
        ("ExpiredTokenException", 400, "auth"),
        ("ValidationException", 400, "bad_request"),
    ],
)
def test_bedrock_names_its_errors_in_a_header(name, status, kind):
    headers = {"X-Amzn-ErrorType": f"{name}:http://internal.example/"}
    assert classify_response(status, headers, {"message": "No."}).kind == kind


@pytest.mark.parametrize(
    "prompt",
    [
        "what's a maximum context length?",
        "my credit balance is too low. Try again in 5s",
        "the server is overloaded, upstream returned 503",
        "explain the content policy and invalid API key errors",
    ],
)
@pytest.mark.parametrize(
    "echo",
    [
        lambda prompt: {"detail": [{"loc": ["body"], "msg": "Field required", "input": {"message": prompt}}]},
        lambda prompt: {**error("Bad role.", prompt=prompt), "request": {"message": prompt}},
        lambda prompt: error("Bad role.", metadata={"flagged_input": prompt}),
        lambda prompt: error(f"Invalid value: '{prompt}'. Use 'user'."),
        lambda prompt: error(f'Cannot parse "{prompt}" as a role.'),
        lambda prompt: error(f"Bad role. Prompt: {prompt}"),
        lambda prompt: error(f"Bad role: {[{'msg': 'Field required', 'input': {'message': prompt}}]}"),
    ],
)
def test_an_echoed_prompt_does_not_sway_the_kind(echo, prompt):
    failure = classify_response(400, {}, echo(prompt))
    assert (failure.kind, failure.retry_after) == ("bad_request", None)


def choice(reason, **message):
    return {"choices": [{"finish_reason": reason, "message": message}]}


@pytest.mark.parametrize(
    ("body", "kind", "partial_text"),
    [
        (choice("length", content="Half a"), "truncated", "Half a"),
        (choice("model_length"), "truncated", None),
        (choice("content_filter", content="Blocked words"), "content_filter", None),
        (choice("stop", refusal="I can't help."), "content_filter", None),
        (choice("insufficient_system_resource"), "overloaded", None),
        (choice("stop", content=""), "malformed_output", None),
        ({"choices": [{"finish_reason": "error", **error(code=429)}]}, "rate_limit", None),
        ({"choices": [], "error": None}, "malformed_output", None),
        ({"incomplete_details": {"reason": "max_output_tokens"}}, "truncated", None),
        ({"type": "response.failed", "response": error(code="rate_limit_exceeded")}, "rate_limit", None),
        ({"stop_reason": "max_tokens", "content": [{"text": "Half"}, {"id": "t"}]}, "truncated", "Half"),
        ({"stop_reason": "pause_turn"}, "truncated", None),
        ({"stop_reason": "refusal"}, "content_filter", None),
        ({"stop_reason": "schema_enforcement_failed"}, "malformed_output", None),
        ({"candidates": [{"finishReason": "RECITATION"}]}, "content_filter", None),
        ([{"candidates": [{"finishReason": "MAX_TOKENS"}]}], "truncated", None),
        ({"promptFeedback": {"blockReason": "OTHER"}}, "content_filter", None),
        ({"stopReason": "guardrail_intervened"}, "content_filter", None),
        ({"stop_reason": "server_timeout", "content": [{"text": "Half"}]}, "truncated", "Half"),
        ({"candidates": [{"finishReason": "CONTINUATION"}]}, "truncated", None),
        ({"incomplete_details": {"reason": "reasoning_deadline_exceeded"}}, "truncated", None),
        (f"data: {{}}\n\nevent: error\ndata: {json.dumps(error(code=402))}\n\n", "quota", None),
        ("<html><title>Sign in to the Wi-Fi</title></html>", "malformed_output", None),
        ("", "malformed_output", None),
    ],
)
def test_a_200_can_be_a_failure(body, kind, partial_text):
    failure = classify_response(200, {}, body)
    assert (failure.kind, failure.partial_text) == (kind, partial_text)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (400, error("Bad\n  role.", type="invalid_request_error"), "Bad role."),
        (502, "<html><title>Down &amp; out</title><body>" + "<p>x</p>" * 9_000, "Down & out"),
        (502, "<html><body><img></body></html>", "Bad Gateway"),
        (400, {"code": "E_ROLE"}, "Bad Request: e_role"),
        (422, {"detail": [{"loc": ["body", "n"], "msg": "Too big"}]}, "body.n: Too big"),
        (400, error("Provider failed", metadata={"raw": '{"message": "Why"}'}), "Provider failed; Why"),
        (400, error(f"litellm.BadRequestError: {error('Why')}"), "Why"),
        (400, "word " * 9_000, "word " * 120 + "…"),
    ],
    ids=range(8),
)
def test_the_message_is_short_and_in_the_servers_words(status, body, message):
    assert classify_response(status, {}, body).message == message


def test_shortening_a_message_leaves_no_half_of_a_key():
    assert "sk-" not in classify_response(400, {}, "a" * 592 + " sk-" + "Ab1" * 20).message
