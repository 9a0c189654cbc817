"""The rules that give an error reply its kind of failure. The first that matches decides."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dalsegno.failures import phrases as says
from dalsegno.failures.failure import Kind
from dalsegno.failures.hints import stated_wait
from dalsegno.failures.reply import ErrorReply
from dalsegno.failures.token_limits import exceeds_whole_limit


@dataclass(frozen=True)
class Rule:
    """Matches a reply with one of `statuses` that has one of `codes` or says one of `phrases`.

    `codes` are shell patterns, separated by spaces, for `ErrorReply.codes`. `phrases` are regular expressions
    for `ErrorReply.text`. A rule with neither goes by the status alone. The reply must also pass `when`, and
    say none of the phrases in `unless`.
    """

    kind: Kind
    statuses: Container[int] | None = None
    codes: str = ""
    phrases: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    when: Callable[[ErrorReply], bool] | None = None

    def matches(self, reply: ErrorReply) -> bool:
        if self.statuses is not None and reply.status not in self.statuses:
            return False
        named = (
            not (self.codes or self.phrases)
            or any(fnmatchcase(code, pattern) for pattern in self.codes.split() for code in reply.codes)
            or _says(reply, self.phrases)
        )
        return named and not _says(reply, self.unless) and (self.when is None or self.when(reply))


def _says(reply: ErrorReply, phrases: tuple[str, ...]) -> bool:
    return any(re.search(phrase, reply.text) for phrase in phrases)


def _gives_no_reason(reply: ErrorReply) -> bool:
    """Whether a gateway says that its provider failed, and neither of them says why."""
    rest, blamed = re.subn("|".join(says.UPSTREAM_FAILED), "", reply.text)
    words = set(re.findall(r"\w+", re.sub(r"\([\w .-]*\)", "", rest)))  # less the provider's name
    labels = {code for code in reply.codes if not re.search(r"\d$", code)}
    return blamed > 0 and words | labels <= _EMPTY_WORDS


def _is_a_limit(reply: ErrorReply) -> bool:
    """A 400 may speak of seconds or days for other reasons, such as a video's frames per second."""
    return reply.status != 400 or _says(reply, says.A_LIMIT)


def _names_no_short_wait(reply: ErrorReply) -> bool:
    wait = stated_wait(reply)
    return wait is None or wait > _SHORT_WAIT


def _complains(reply: ErrorReply) -> bool:
    return _says(reply, says.COMPLAINT)


def _asks_for_a_retry(reply: ErrorReply) -> bool:
    return reply.should_retry is True


_SHORT_WAIT = 120  # seconds
_EMPTY_WORDS = {
    "error",
    "unknown",
    "null",
    "none",
    "upstream",
    "provider",
    "api",
    "server",
    "invalid_request",
}

_IN_A_200 = range(300)
_SERVER = range(500, 600)
# A gateway may pass on any upstream fault as a 500, a 502 or an event in a stream.
_RELAYED = {*_IN_A_200, 500, 502}
_REJECTED = {*_RELAYED, 400, 403, 409, 413, 422, 424, 503, 529}
_LIMITED = {*_RELAYED, 400, 403, 429}
_CLIENT = {400, 404, 409, 422, 424}  # the statuses under which a transient fault may hide

_MAY_BE_TRANSIENT = (*says.SHORT_WINDOW, *says.SHORT_WAIT, *says.BUSY)
_SERVER_FAULTS = (*says.BUSY, *says.SERVER_FAULT)

# Labels that name a cause, whatever the status. Servers borrow some of them for transient faults, and then
# the message says so.
_LABELS = (
    # DashScope words its limit per minute as OpenAI words a spent account, but links to `#token-limit`.
    Rule(Kind.RATE_LIMIT, {429}, codes="link=token_limit throttling_allocation_quota", unless=(r"\bfree\b",)),
    Rule(Kind.RATE_LIMIT, codes="in_flight_budget_exhausted"),
    Rule(
        Kind.QUOTA,
        codes="""*insufficient_*balance *balance_insufficient *balance_not_enough *low_balance *arrear*
        *overdue insufficient_credit* credit_balance* credit_limit* *spend_limit* billing billing_*limit*
        billing_not_active payment_required budget_exceeded *_exceeds_budget service_quota_exceeded
        blocked_api_access *pack_exhausted *charge_resource_exhaust *free_tier_only set_limit_exceeded
        daily_limit* *per_day* *per_month*""",
    ),
    Rule(
        Kind.QUOTA,
        codes="insufficient_*quota exceeded_current_quota *_quota_failed *usage_limit* *quota_exhausted",
        unless=_MAY_BE_TRANSIENT,
    ),
    Rule(
        Kind.CONTEXT_OVERFLOW,
        codes="""context_length_exceeded *context_window_exceeded exceed_context_size tokens_limit_reached
        request_too_large payload_too_large string_too_long prompt_too_long""",
    ),
    Rule(
        Kind.CONTENT_FILTER,
        codes="""content_filter* content_blocked *policy_violation bio_policy cyber_policy
        moderation_blocked refusal prohibited_content safety recitation blocklist spii image_safety
        data_inspection_failed *sensitive_content_detected""",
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
        unless=_MAY_BE_TRANSIENT,
    ),
    Rule(
        Kind.NOT_FOUND,
        codes="""model_not_found model_decommissioned model_deprecated model_not_available invalid_model
        unknown_model unavailable_model deployment_not_found resource_not_found""",
        unless=_MAY_BE_TRANSIENT,
    ),
)

# Every limit looks like a 429. Waiting helps with a short window only, and its message often advertises
# a paid plan, so the short window is looked for before any talk of money.
_LIMITS = (
    Rule(Kind.QUOTA, _LIMITED - {400}, phrases=(r"\blimit:? 0(?![\d.]\d|\d)",)),
    Rule(Kind.CONTEXT_OVERFLOW, phrases=(r"request too large for\b",)),
    Rule(Kind.CONTEXT_OVERFLOW, {*_IN_A_200, 413, 429}, when=exceeds_whole_limit),
    Rule(Kind.CONTEXT_OVERFLOW, _LIMITED, phrases=says.SHORT_WINDOW, when=exceeds_whole_limit),
    Rule(Kind.RATE_LIMIT, _LIMITED, "*per_minute* *per_second*", says.SHORT_WINDOW, when=_is_a_limit),
    Rule(Kind.QUOTA, _LIMITED, phrases=says.LONG_WINDOW, when=_is_a_limit),
    Rule(Kind.QUOTA, phrases=says.NO_MONEY),
    Rule(Kind.QUOTA, phrases=says.ALLOWANCE_USED, when=_names_no_short_wait),
    Rule(Kind.QUOTA, {429}, phrases=says.RESET_BY_THE_CLOCK, when=lambda reply: stated_wait(reply) is None),
    Rule(Kind.QUOTA, {400}, codes="token_limit_exceeded", unless=says.TOO_LONG),
    Rule(Kind.QUOTA, {402}),
)

# A permanent cause that the message names counts for more than a status or a type that suggests a retry.
_PERMANENT = (
    Rule(Kind.BAD_REQUEST, {*_RELAYED, 404, 501}, phrases=says.NO_FILES),
    Rule(Kind.CONTEXT_OVERFLOW, {*_REJECTED, 401}, phrases=says.TOO_LONG, unless=says.SHORT_WINDOW),
    Rule(Kind.CONTEXT_OVERFLOW, {429}, phrases=says.TOO_LONG, unless=says.ANY_RATE),
    Rule(
        Kind.CONTEXT_OVERFLOW,
        {*_RELAYED, 400, 422},
        phrases=says.TOO_MANY_TOKENS,
        unless=(*says.ANY_RATE, *says.OUTPUT_LIMIT, *says.TIMED_OUT),
    ),
    Rule(Kind.CONTENT_FILTER, _REJECTED, phrases=says.FILTERED, unless=says.BUSY),
    Rule(Kind.AUTH, {*_REJECTED, 429}, phrases=says.BAD_KEY, unless=says.TOO_FAST),
    Rule(Kind.NOT_FOUND, {*_REJECTED, 404, 429} - {403, 503}, phrases=says.NO_SUCH_MODEL, unless=says.BUSY),
    Rule(Kind.MALFORMED_OUTPUT, _REJECTED, phrases=says.BAD_GENERATION),
    Rule(Kind.TRUNCATED, {400}, phrases=(r"could not finish the message because max_tokens",)),
    Rule(Kind.UNAVAILABLE, _RELAYED, phrases=(r"requires more (system|gpu) memory|unable to load model",)),
    Rule(Kind.BAD_REQUEST, _SERVER, codes="not_supported invalid_argument", phrases=says.CALLERS_FAULT),
    Rule(Kind.BAD_REQUEST, _SERVER, phrases=(r"litellm\.badrequesterror",), unless=_SERVER_FAULTS),
)

# And a transient cause counts for more than a status or a type that blames the request.
_TRANSIENT = (
    Rule(
        Kind.OVERLOADED,
        codes="""overloaded *_overloaded model_not_ready *capacity_exceeded *capacity_exhausted no_capacity
        resource_unavailable""",
    ),
    Rule(Kind.OVERLOADED, {*_IN_A_200, *_CLIENT, 401, 403, 429}, phrases=says.BUSY, unless=says.COMPLAINT),
    # Google words every limit as OpenAI words a spent account; its permanent ones were caught above.
    Rule(Kind.RATE_LIMIT, _LIMITED, codes="resource_exhausted"),
    Rule(Kind.QUOTA, phrases=(r"exceeded your current quota(?!.*retry in)",), unless=says.SHORT_WAIT),
    Rule(Kind.QUOTA, codes="quota_exceeded account_quota_exceeded", unless=says.SHORT_WAIT),
    Rule(Kind.QUOTA, {400, 403}, phrases=(r"quota (is |has been )?exceeded",)),
    Rule(Kind.RATE_LIMIT, _LIMITED, phrases=says.TOO_FAST, unless=says.COMPLAINT),
    Rule(Kind.TIMEOUT, {*_IN_A_200, *_CLIENT, 500}, phrases=says.TIMED_OUT, unless=says.COMPLAINT),
    Rule(Kind.CONNECTION_LOST, _CLIENT, phrases=says.UPSTREAM_SILENT, unless=says.COMPLAINT),
    Rule(Kind.OVERLOADED, _CLIENT, when=_gives_no_reason),
)

# Vendors give one number different meanings. So a number counts only in the field and under the status
# that its vendor uses, and only if the message named no cause.
_NUMBERS = (
    # Zhipu and Z.ai
    Rule(Kind.QUOTA, {*_IN_A_200, 429}, codes="code=1113 code=130[489] code=131[046-9] code=132[01]"),
    Rule(Kind.AUTH, {*_IN_A_200, 429}, codes="code=111[02] code=131[135]"),
    # MiniMax, in `base_resp.status_code`, and Baidu, in `error_code`
    Rule(Kind.QUOTA, _IN_A_200, codes="statuscode=1008 statuscode=2056 errorcode=1[79]"),
    Rule(
        Kind.RATE_LIMIT, _IN_A_200, codes="statuscode=1002 statuscode=2045 errorcode=18 errorcode=33650[12]"
    ),
    Rule(Kind.AUTH, _IN_A_200, codes="statuscode=1004 statuscode=2049 errorcode=6 errorcode=11[01]"),
    Rule(Kind.CONTENT_FILTER, _IN_A_200, codes="statuscode=102[67]"),
    Rule(Kind.BAD_REQUEST, _IN_A_200, codes="statuscode=2013 statuscode=1042 errorcode=33600[123]"),
    # SiliconFlow
    Rule(Kind.QUOTA, {403}, codes="code=30001"),
)

# Labels and words for a whole family, which count only when nothing above said more.
_FAMILIES = (
    Rule(
        Kind.RATE_LIMIT,
        codes="""rate_limit* *_rate_limit* ratelimited throttl* too_many_requests slow_down
        request_limit_exceeded provisioned_throughput_exceeded""",
    ),
    Rule(Kind.TIMEOUT, {*_IN_A_200, *_SERVER}, codes="timeout *_timeout deadline_exceeded"),
    Rule(Kind.TIMEOUT, _CLIENT, codes="model_timeout upstream_timeout gateway_timeout"),
    Rule(Kind.OVERLOADED, {409, 424}, codes="aborted model model_stream"),
    Rule(Kind.OVERLOADED, {*range(400, 408), *range(409, 419), 422, 423, 424, 501}, when=_asks_for_a_retry),
    Rule(
        Kind.AUTH,
        {*_IN_A_200, 400},
        codes="""authentication unauthenticated unauthorized permission permission_denied access_denied
        auth_failure*""",
    ),
    Rule(Kind.OVERLOADED, {*_IN_A_200, *_CLIENT}, phrases=says.SERVER_FAULT, unless=says.COMPLAINT),
    Rule(Kind.OVERLOADED, _CLIENT, codes="provider_unavailable service_unavailable", unless=says.COMPLAINT),
    Rule(Kind.NOT_FOUND, _IN_A_200, codes="not_found *_not_found"),
    Rule(Kind.BAD_REQUEST, _IN_A_200, codes="invalid_* bad_request validation unprocessable image_*"),
    Rule(Kind.BAD_REQUEST, {500, 502}, codes="invalid_request", when=_complains),
)

_STATUSES = (
    Rule(Kind.AUTH, {401, 403, 407, 451, 511}),
    Rule(Kind.NOT_FOUND, {404, 410}),
    Rule(Kind.TIMEOUT, {408, 504, 522, 524, 598, 599}),
    Rule(Kind.CONTEXT_OVERFLOW, {413}),
    Rule(Kind.RATE_LIMIT, {420, 429}),
    Rule(Kind.OVERLOADED, {425, 498}),
    Rule(Kind.OVERLOADED, {409}, unless=says.LASTING_CONFLICT),  # the SDKs take it for a lock's timeout
    Rule(Kind.CONNECTION_LOST, {499}),
    Rule(Kind.UNAVAILABLE, {501, 505}),
    Rule(Kind.BAD_REQUEST, range(300, 500)),
)

RULES = (*_LABELS, *_LIMITS, *_PERMANENT, *_TRANSIENT, *_NUMBERS, *_FAMILIES, *_STATUSES)


def kind_of(reply: ErrorReply) -> Kind:
    """Return the first matching rule's kind. A reply that no rule matches is a server fault."""
    return next((rule.kind for rule in RULES if rule.matches(reply)), Kind.OVERLOADED)
