"""The phrases that servers use for each cause, as regular expressions for `ErrorReply.text`."""

SHORT_WINDOW = (r"(per|/)[ _-]?(min(ute)?|sec(ond)?)(?![a-z])", r"\b([rt]p[ms]|qps)\b|每分钟|每秒")

A_LIMIT = (r"(requests?|calls?|tokens?) (per|limit)|quota|rate[ _-]?limit",)

SHORT_WAIT = (r"(try again|retry|resets?) (in|after) \d{1,2}(\.\d+)? ?(m?s|sec(ond)?s?)\b",)

LONG_WINDOW = (
    r"per[ _-]?(day|week|month)|per 86400s|\b[rt]pd\b",
    r"\b(daily|weekly|monthly|today's)\b.{0,40}(limit|quota|allocation|allowance|cap\b|threshold)",
    r"\b([2-9]|\d\d)[ -](hour|day) (\w+ )?(limit|quota|window)",
    r"(doesn't|does not) have a free quota",
    r"(try again|come back|resets?|renews?) (at |on )?(tomorrow|midnight|next (week|month|billing))",
    r"(每[日天周月]|[今当本][日周月]).{0,20}(上限|限额|额度|用完)",
)

RESET_BY_THE_CLOCK = (
    r"(resets?|renews?|try again)( at| on)? (\d{4}-\d\d-|\d\d?(:\d\d|\s?[ap]m))|将[在于].{8,30}重置",
)

NO_MONEY = (
    r"(credits?|balance) (is |are |has been )?(too low|depleted|exhausted|insufficient|not enough)",
    r"(insufficient|not enough|out of|no remaining) (\w+ ){0,3}(credits?|balance|quota)",
    r"(used all|have any|requires more|purchase more) (\w+ )?credits",
    r"(reached|exceeded|hit) .{0,50}(spend(ing)?|billing|credit) (limit|cap)",
    r"(spend(ing)?|billing( hard)?|credit|key) (limit|cap) (has been )?(reached|exceeded)",
    r"budget (has been |is )?exceeded|exceeded ?budget|crossed spend",
    r"extra usage is required|account is not active",
    r"(account|balance|payment)\b.{0,20}(overdue|in arrears)|overdue (balance|payment|account)",
    r"please (recharge|top[ -]up)|(plan|subscription|package|trial) (has |is )?expired",
    r"([余餘][额額]|[额額]度|配额|资源包|积分).{0,8}(不足|用[尽完盡]|耗尽)|欠[费費]|请.{0,4}充值",
    r"(残高|クレジット).{0,3}不足|(잔액|크레딧).{0,3}부족|недостаточно (средств|кредитов)",
    r"(saldo|solde|cr[eé]dit\w*) ins[uf]+i|guthaben.{0,20}(aufgebraucht|nicht aus)|unzureichendes guthaben",
)

ALLOWANCE_USED = (
    r"(reached|exceeded|hit) .{0,50}(usage|session) (limit|cap)",
    r"usage (limit|cap) (has been )?(reached|exceeded)",
    r"(quota|allowance|free tier)\b.{0,25}(exhausted|used up|not enough)",
    r"(exhausted|used (up|all)) (\w+ ){0,4}(quota|usage|allowance)",
    r"(subscription|plan|account|free|total) (\w+ )?quota (is |has been )?(exceeded|reached)",
)

BUSY = (
    r"overloaded|high (demand|traffic|load)|(server|service|system|model) (is )?(too )?busy",
    r"capacity exceeded|\b(at|no|insufficient|out of) capacity",
    r"\bdegraded\b|temporarily (unavailable|unable)",
    r"model\b.{0,60} is (currently |still )?(loading|warming up)",
    r"访问量过大|繁忙|过载",
)

TOO_FAST = (r"rate[ _-]?limit|too many (concurrent )?requests|throttl", r"速率限制|限流|频繁|并发数过高")

SERVER_FAULT = (
    r"internal (server |service )?error|server (had|encountered) an error|service unavailable|bad gateway",
    r"(transient|temporary) (\w+ )?(error|failure|issue|problem)|no healthy upstream",
    r"(try again|retry)( your request)? (later|shortly|in a (moment|few))|稍后[再重]试|内部错误|网络错误",
)

_UPSTREAM = r"\b(upstream|provider|backend|origin)\b"

# All that a gateway says when it does not know why the provider behind it failed.
UPSTREAM_FAILED = (
    rf"(error from )?{_UPSTREAM}( \w+)? (returned (an )?error|error|failed)",
    r"error from provider",
)

UPSTREAM_SILENT = (
    rf"(failed to (get|read) (a )?response from|no response from|(connect\w* to|reach)) (the )?{_UPSTREAM}",
    r"connection (was )?(error|reset|refused|lost|closed)|upstream connect error|socket hang up|econnreset",
)

TIMED_OUT = (rf"(request|{_UPSTREAM}) (timed out|timeout)|deadline exceeded|timeout error|请求超时",)

TOO_LONG = (
    r"(max(imum)?|model's) (context|prompt|input|sequence|model) (length|window|size)",
    r"(exceed\w*|longer than|greater than|larger than|too \w+ for|over) .{0,60}\bcontext\b(?! deadline)",
    r"context[ _]?(length|window|size|limit)[ _]?(has been |is |was )?(exceed|overflow|full|only)",
    r"less than the context length",
    r"(prompt|input|conversation|messages)( \S+){0,4} too (long|large)",
    r"(input|prompt) (token count|tokens?|length)\b.{0,60}(exceed|but the model only supports)",
    r"(total|number of) (\w+ )?tokens\b.{0,60}exceed",
    r"inputs.? tokens \+ .?max_new_tokens|inputs.? must have less than",
    r"reduce the length of the (messages|prompt|input)",
    r"too many (input tokens|total text bytes)|max_model_len|max_seq_len",
    r"max_tokens must be at least 1, got -\d",  # vLLM subtracts the prompt from the window
    r"(content|input|instructions|output|text)'?: string too long",
    r"(payload|request|body|messages?) size( \S+)? exceeds",
    r"range of input length|prompt exceeds max length|supports (only|up to|at most) \S+ (tokens of )?context",
    r"(prompt|输入|上下文|消息|tokens?).{0,12}(超长|过长|超[过出].{0,12}(长度|限制|上限))",
)

# A count of tokens and an excess, in either order. It may also be the output's limit, or a rate.
_TOKENS = r"\btokens\b|\btoken (limit|count|length|size)"
_EXCESS = r"exceed|too (many|long|large)|(over|above|(more|greater|larger) than) (\w+ ){0,2}(limit|max)"
TOO_MANY_TOKENS = (rf"(?m)^(?=.*({_TOKENS}))(?=.*({_EXCESS}|limit reached))",)
OUTPUT_LIMIT = (r"max_\w*tokens|maxtokens|budget_tokens|(output|completion) tokens?|^max tokens",)
ANY_RATE = (*TOO_FAST, *SHORT_WINDOW, *SHORT_WAIT, r"quota|please wait|try again later")

FILTERED = (
    r"content[ _]?(management |filtering |moderation )?(policy|filter)|content exists risk",
    r"(input|prompt|content|request|output|response) (was|has been|is) (flagged|filtered)",
    r"violat\w+ .{0,30}(usage|safety|content) (polic|guideline)|safety (system|filter|reasons)",
    r"requires moderation|inappropriate content|(blocked by|violated) .{0,30}guardrail|prompt injection",
    r"sensitive (content|information)|敏感(内容|信息|词)",
)

BAD_KEY = (
    r"(invalid|incorrect|missing|expired|no) (x-)?api[ _-]?key",
    r"api[ _-]?key (is |was |has )?(not valid|invalid|expired|not found|missing|reported as leaked)",
    r"(location|country|region|territory) (is )?not supported",
    r"not (available|allowed) (in|from) .{0,20}countr",
    r"(organization|account)( \S+){0,2} (has been|is) (disabled|suspended|restricted|deactivated)",
    r"security token .{0,30}(invalid|expired)|organization must be verified",
    r"not allowed to (use|access)\b.{0,20}model|(don't|does not|do not) have access to (the )?model",
    r"无效的令牌|令牌已过期|身份验证失败",
)

NO_SUCH_MODEL = (
    r"\bmodel:?( \S+){0,2} (was |is )?(not found|does not exist|doesn't exist|not exist)|模型不存在",
    r"(invalid|unknown|no such|not a valid) model(?! (param|output|response|input))",
    r"model identifier is invalid|on-demand throughput|no endpoints found|no healthy deployments",
    r"non-serverless model",
    r"model\b.{0,80}(decommissioned|been (deprecated|retired)|end of its life)",
)

BAD_GENERATION = (
    r"model (produced|generated) (an? )?invalid",
    r"(error parsing|failed to parse) tool call|failed to (call a function|generate json)",
    r"failed to parse input at pos|output that does not match the expected",
)

# The same request will always fail, though local servers and gateways report these with a 5xx.
CALLERS_FAULT = (
    r"requires --\w+|does not support|unsupported ?param|input is not supported",
    r"roles must alternate|jinja exception|at row \d+, column \d+",  # a chat template rejected the history
    r"(invalid|unknown|unrecognized|unsupported|missing( required)?) (request argument|param|schema|role)",
    r"(invalid|unsupported) (value|type)( for |: )|extra inputs are not permitted|参数(非法|有误|错误)",
)

# The model or the server takes no images, or no PDFs.
_MEDIA = r"\b(images?|image_url|vision|multi-?modal|pdfs?|documents?|input_file)\b"
NO_FILES = (
    rf"{_MEDIA}.{{0,30}}\b(not|only) (supported|enabled)|(n't|not) (support|accept)\w* .{{0,20}}{_MEDIA}",
    r"not a multi-?modal model|missing data required for image|at most 0 image|\bmmproj\b",
    r"(unsupported|unknown) (chat )?(content\[\]\.|(content )?part )type|that support (image|file) input",
)

# The message blames a part of the request, so any mention of a transient fault is about that part.
COMPLAINT = (
    r"\b(invalid|unsupported|unrecognized|malformed|unknown) (?!request|error|response|upstream)\w",
    r"\b(must|should) (be|have|contain|not)\b|(is|are|field) (required|not (supported|allowed|permitted))",
    r"参数(非法|有误|错误)",
)

LASTING_CONFLICT = (
    r"(?<!not )\bexists\b|duplicate|already (?!in progress|running|being|processing)|mismatch",
)
