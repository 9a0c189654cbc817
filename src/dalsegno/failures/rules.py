"""Which kind of failure an error reply is. The first rule that matches decides."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dalsegno.failures.failure import Kind
from dalsegno.failures.reply import Reply


@dataclass(frozen=True)
class Rule:
    """Matches a reply with one of `statuses` that has one of `codes` or says one of `phrases`.

    `codes` are shell patterns, separated by spaces, for `Reply.codes`. `phrases` are regular expressions
    for `Reply.text`. A rule with neither goes by the status alone.
    """

    kind: Kind
    statuses: Container[int] | None = None
    codes: str = ""
    phrases: tuple[str, ...] = ()

    def matches(self, reply: Reply) -> bool:
        if self.statuses is not None and reply.status not in self.statuses:
            return False
        return (
            not (self.codes or self.phrases)
            or any(fnmatchcase(code, pattern) for pattern in self.codes.split() for code in reply.codes)
            or any(re.search(phrase, reply.text) for phrase in self.phrases)
        )


_IN_A_200 = range(300)
_SERVER = range(500, 600)
# A gateway may pass on any upstream fault as a 500, a 502 or an event in a stream.
_RELAYED = {*_IN_A_200, 500, 502}
_REJECTED = {*_RELAYED, 400, 403, 413, 422, 424}
_LIMITED = {*_RELAYED, 403, 429}

# Labels with one meaning, whatever the status and the wording.
_CERTAIN = (
    Rule(Kind.RATE_LIMIT, codes="in_flight_budget_exhausted"),
    Rule(
        Kind.QUOTA,
        codes="""insufficient_quota insufficient_*balance insufficient_credit* credit_balance* credit_limit*
        *spend_limit* *usage_limit* billing billing_*limit* billing_not_active payment_required
        budget_exceeded *_exceeds_budget service_quota_exceeded blocked_api_access daily_limit* *per_day*
        *per_month*""",
    ),
    Rule(
        Kind.CONTEXT_OVERFLOW,
        codes="""context_length_exceeded *context_window_exceeded exceed_context_size tokens_limit_reached
        request_too_large payload_too_large string_too_long prompt_too_long""",
    ),
    Rule(
        Kind.CONTENT_FILTER,
        codes="""content_filter* content_blocked *policy_violation bio_policy cyber_policy
        moderation_blocked refusal prohibited_content safety recitation blocklist spii image_safety""",
    ),
    Rule(
        Kind.MALFORMED_OUTPUT,
        codes="""tool_use_failed json_validate_failed output_parse_failed malformed_function_call
        malformed_tool_call unexpected_tool_call invalid_model_output""",
    ),
    Rule(Kind.TRUNCATED, codes="max_tokens_exceeded"),
    Rule(
        Kind.AUTH,
        codes="""invalid_api_key api_key_* expired_token* expired_key invalid_auth unrecognized_client
        invalid_client_token_id incomplete_signature invalid_signature not_authorized invalid_grant
        invalid_client account_deactivated access_terminated organization_on_hold organization_restricted
        unsupported_country* cmek_key_disabled cmek_not_approved cmek_key_network_blocked
        *key_creator_not_member""",
    ),
    Rule(
        Kind.NOT_FOUND,
        codes="""model_not_found model_decommissioned model_deprecated model_not_available invalid_model
        unknown_model unavailable_model deployment_not_found resource_not_found""",
    ),
)

# Every limit looks like a 429. Waiting helps with a short window only, and its message often advertises
# a paid plan, so the short window is looked for before any talk of money.
_LIMITS = (
    Rule(Kind.QUOTA, _LIMITED, phrases=(r"\blimit:? 0(?![\d.]\d|\d)",)),
    Rule(Kind.CONTEXT_OVERFLOW, phrases=(r"request too large for\b",)),
    Rule(
        Kind.RATE_LIMIT,
        _LIMITED,
        codes="*per_minute* *per_second*",
        phrases=(r"(per|/)[ _-]?(min(ute)?|sec(ond)?)(?![a-z])", r"\b[rt]p[ms]\b"),
    ),
    Rule(
        Kind.QUOTA,
        _LIMITED,
        phrases=(
            r"per[ _-]?(day|week|month)|per 86400s|\b[rt]pd\b",
            r"\b(daily|weekly|monthly)\b.{0,40}(limit|quota|allocation|allowance|cap\b|threshold)",
            r"(doesn't|does not) have a free quota",
        ),
    ),
    Rule(
        Kind.QUOTA,
        phrases=(
            r"(credits?|balance) (is |are |has been )?(too low|depleted|exhausted|insufficient)",
            r"(insufficient|not enough|out of|no remaining) (\w+ )?(credits?|balance|quota)",
            r"(used all|have any|requires more|purchase more) (\w+ )?credits",
            r"(reached|exceeded|hit) .{0,50}(usage|spend(ing)?|billing|credit) (limit|cap)",
            r"(usage|spend(ing)?|billing( hard)?|credit|key) (limit|cap) (has been )?(reached|exceeded)",
            r"budget (has been |is )?exceeded|exceeded ?budget|crossed spend",
            r"extra usage is required|account is not active",
        ),
    ),
    Rule(
        Kind.OVERLOADED,
        codes="""overloaded *_overloaded model_not_ready *capacity_exceeded *capacity_exhausted no_capacity
        resource_unavailable""",
    ),
    Rule(
        Kind.OVERLOADED,
        {429},
        phrases=(
            r"overloaded|high (demand|traffic)|(server|service) is busy|temporarily unable to process",
            r"capacity exceeded|(at|no|insufficient|out of) capacity",
        ),
    ),
    # Google words every limit as OpenAI words a spent account; its lasting ones were caught above.
    Rule(Kind.RATE_LIMIT, _LIMITED, codes="resource_exhausted"),
    Rule(Kind.QUOTA, phrases=(r"exceeded your current quota(?!.*retry in)",)),
    Rule(Kind.QUOTA, codes="quota_exceeded"),
    Rule(Kind.QUOTA, {400, 403}, phrases=(r"quota (is |has been )?exceeded",)),
    Rule(Kind.QUOTA, {400}, codes="token_limit_exceeded"),
    Rule(Kind.QUOTA, {402}),
)

_TOO_LONG = (
    r"(max(imum)?|model's) (context|prompt|input|sequence|model) (length|window|size)",
    r"(exceed\w*|longer than|greater than|larger than|too \w+ for|over) .{0,60}\bcontext\b(?! deadline)",
    r"context[ _]?(length|window|size|limit)[ _]?(has been |is |was )?(exceeded|overflow|full|only)",
    r"less than the context length",
    r"(prompt|input|conversation|messages)( \S+){0,4} too (long|large)",
    r"(input|prompt) (token count|tokens?|length)\b.{0,60}(exceed|but the model only supports)",
    r"(total|number of) (\w+ )?tokens\b.{0,60}exceed",
    r"inputs.? tokens \+ .?max_new_tokens|inputs.? must have less than",
    r"reduce the length of the (messages|prompt|input)",
    r"too many (input tokens|total text bytes)|max_model_len|max_seq_len",
    r"max_tokens must be at least 1, got -\d",  # vLLM subtracts the prompt from the window
    r"(content|input|instructions|output|text)'?: string too long",
    r"(payload|request|body) size exceeds",
)

_FILTERED = (
    r"content[ _]?(management |filtering |moderation )?(policy|filter)|content exists risk",
    r"(input|prompt|content|request|output|response) (was|has been|is) (flagged|filtered)",
    r"violat\w+ .{0,30}(usage|safety|content) (polic|guideline)|safety (system|filter|reasons)",
    r"requires moderation|inappropriate content|(blocked by|violated) .{0,30}guardrail|prompt injection",
)

_BAD_KEY = (
    r"(invalid|incorrect|missing|expired|no) (x-)?api[ _-]?key",
    r"api[ _-]?key (is |was |has )?(not valid|invalid|expired|not found|missing|reported as leaked)",
    r"(location|country|region|territory) (is )?not supported",
    r"not (available|allowed) (in|from) .{0,20}countr",
    r"(organization|account) (has been|is) (disabled|suspended|restricted|deactivated)",
    r"security token .{0,30}(invalid|expired)|organization must be verified",
    r"not allowed to (use|access)\b.{0,20}model|(don't|does not|do not) have access to (the )?model",
)

_NO_SUCH_MODEL = (
    r"\bmodel:?( \S+){0,2} (was |is )?(not found|does not exist|doesn't exist|not exist)",
    r"(invalid|unknown|no such|not a valid) model(?! (param|output|response|input))",
    r"model identifier is invalid|on-demand throughput|no endpoints found|no healthy deployments",
    r"non-serverless model",
    r"model\b.{0,80}(decommissioned|been (deprecated|retired)|end of its life)",
)

_BAD_GENERATION = (
    r"model (produced|generated) (an? )?invalid",
    r"(error parsing|failed to parse) tool call|failed to (call a function|generate json)",
    r"failed to parse input at pos|output that does not match the expected",
)

# Local servers and gateways report these with a 5xx, though the same request will always fail.
_CALLERS_FAULT = (
    r"requires --\w+|does not support|unsupported ?param|input is not supported",
    r"roles must alternate|jinja exception|at row \d+, column \d+",  # a chat template rejected the history
    r"litellm\.badrequesterror",
)

# Faults that many servers name only in words, under a status that says little.
_WORDING = (
    Rule(Kind.CONTEXT_OVERFLOW, _REJECTED, phrases=_TOO_LONG),
    Rule(Kind.CONTENT_FILTER, _REJECTED, phrases=_FILTERED),
    Rule(Kind.AUTH, _REJECTED, phrases=_BAD_KEY),
    Rule(Kind.NOT_FOUND, _REJECTED - {403}, phrases=_NO_SUCH_MODEL),
    Rule(Kind.MALFORMED_OUTPUT, _REJECTED, phrases=_BAD_GENERATION),
    Rule(Kind.TRUNCATED, {400}, phrases=(r"could not finish the message because max_tokens",)),
    Rule(Kind.UNAVAILABLE, _RELAYED, phrases=(r"requires more (system|gpu) memory|unable to load model",)),
    Rule(Kind.BAD_REQUEST, _SERVER, codes="not_supported invalid_argument", phrases=_CALLERS_FAULT),
    Rule(Kind.RATE_LIMIT, _LIMITED, phrases=(r"rate[ _-]?limit|too many requests|throttl",)),
    Rule(Kind.TIMEOUT, {*_IN_A_200, 500}, phrases=(r"request timed out|deadline exceeded|timeout error",)),
)

# Labels for a whole family, which count only when nothing above said more.
_FAMILIES = (
    Rule(
        Kind.RATE_LIMIT,
        codes="""rate_limit* *_rate_limit* ratelimited throttl* too_many_requests slow_down
        request_limit_exceeded provisioned_throughput_exceeded""",
    ),
    Rule(Kind.TIMEOUT, {*_IN_A_200, *_SERVER}, codes="timeout *_timeout deadline_exceeded"),
    Rule(Kind.OVERLOADED, {409, 424}, codes="aborted model model_stream"),
    Rule(
        Kind.AUTH,
        {*_IN_A_200, 400},
        codes="authentication unauthenticated unauthorized permission permission_denied access_denied",
    ),
    Rule(Kind.NOT_FOUND, _IN_A_200, codes="not_found *_not_found"),
    Rule(Kind.BAD_REQUEST, _IN_A_200, codes="invalid_* bad_request validation unprocessable image_*"),
)

_STATUSES = (
    Rule(Kind.AUTH, {401, 403, 407, 451, 511}),
    Rule(Kind.NOT_FOUND, {404, 410}),
    Rule(Kind.TIMEOUT, {408, 504, 522, 524, 598, 599}),
    Rule(Kind.CONTEXT_OVERFLOW, {413}),
    Rule(Kind.RATE_LIMIT, {420, 429}),
    Rule(Kind.OVERLOADED, {425, 498}),
    Rule(Kind.CONNECTION_LOST, {499}),
    Rule(Kind.UNAVAILABLE, {501, 505}),
    Rule(Kind.BAD_REQUEST, range(300, 500)),
)

RULES = (*_CERTAIN, *_LIMITS, *_WORDING, *_FAMILIES, *_STATUSES)


def kind_of(reply: Reply) -> Kind:
    """The first matching rule's kind. What no rule explains is the server's own trouble."""
    return next((rule.kind for rule in RULES if rule.matches(reply)), Kind.OVERLOADED)
