"""The ways in which model families write a tool call. Each pattern captures the tool's `name`."""

import re

_NAME = r"(?:(?:functions|tools?|default_api)[.:])?(?P<name>[\w-]{1,128}+)"
_NAME_KEY = r"""["'](?:(?:tool|function|recipient)_?name|name|tool|function|action)["']\s*+:\s*+["']"""
_ARGUMENTS_KEY = r"""["'](?:(?:tool|action|function)_)?(?:arguments|args|parameters|params|input)["']\s*+:"""
_ID_OR_TYPE = r"""(?:["'](?:\w{0,10}id|type)["']\s*+:[^,{}]{1,80}+,\s*+)"""
_PYTHON_ARGUMENTS = r"""\(\s*+(?:\w++\s*+=|[){"'\d])"""

# A token or a tag that opens a call.
_OPENER = (
    r"(?:<(?!/)[^<>\s]{0,20}?"
    r"(?:tools?.?(?:call|sep|use|code|prefix)|function.?call|python_(?:tag|start)|start_action|\|plugin)"
    r"[^<>\s]{0,20}+>|\[TOOL_(?:CALLS?|REQUEST)\]|functools(?=\[)|```tool_(?:code|calls?)|^tool_code$)"
)


def _compile(*patterns: str) -> tuple[re.Pattern[str], ...]:
    return tuple(re.compile(pattern, re.IGNORECASE | re.MULTILINE) for pattern in patterns)


MARKUP = _compile(
    # GLM, Mistral, DeepSeek, Kimi, Gemma, Apertus, LFM, Olmo and Llama's python_tag
    rf"""{_OPENER}[\s\[{{"]{{0,20}}+(?:function\s*+<[^<>]{{1,20}}>|call:|print\()?{_NAME}""",
    # Hermes, Qwen, Granite, Phi, Nemotron and older Mistral
    rf"{_OPENER}[\s\[{{]{{0,20}}+{_ID_OR_TYPE}{{0,2}}{_NAME_KEY}{_NAME}",
    # Qwen-coder, Seed, Llama's function tags, Claude, MiniMax, Step and DeepSeek's DSML
    rf"""<[^<>\s]{{0,20}}?(?:invoke|function|tool_use|_call)(?: name)?\s?=\s?["']?{_NAME}""",
    rf"<[|｜]DSML[|｜]{_NAME}",
    rf'<\|open\|>\w{{0,8}}call tool="{_NAME}',
    rf"<(?:tool_name|name|function)>\s*+{_NAME}\s*+</\w++>\s*+(?:<param|<arg|\{{)",
    # Harmony
    rf"(?:(?:assistant)?(?:commentary|analysis) to=|assistant to=|\bto=(?=functions\.)){_NAME}",
    # Gemini
    rf"(?:print\(|<?call:|declaration:)?default_api[.:]{_NAME}[({{]",
    # Kimi, Mistral, Gemma, GLM and Functionary, from a server that drops special tokens
    rf"\bfunctions\.{_NAME}:\d",
    rf"(?<![\w-]){_NAME}(?:\[ARGS\]|\[CALL_ID\]|\s*+<arg_key>)",
    rf"\bcall:{_NAME}\{{",
    rf'^(?:>>>)?{_NAME}\s*+\{{\s*+"',
    # Llama's pythonic list
    rf"(?<![\w\])])\[\s*+{_NAME}{_PYTHON_ARGUMENTS}",
    # ReAct, Qwen-Agent, and the way that gateways show an earlier call
    rf"^[ *]*+Action[ *]*+:[ *`]*+{_NAME}(?:[\[(]|[\s*`]*+Action[ _]Input)",
    rf"^Thought:.*+\s*+Action: *+{_NAME}\s*+\Z",
    rf"(?:✿FUNCTION✿:|\[(?:tool[ _]call|calling tool):?) *+{_NAME}",
)

JSON = _compile(
    # The name comes first. A tool's definition, whose parameters are a schema, is no call.
    rf"""{_NAME_KEY}{_NAME}["']\s*+,\s*+{_ID_OR_TYPE}{{0,2}}{_ARGUMENTS_KEY}"""
    r"""(?!\s*+\{\s*+"type":\s*+"object",\s*+"properties":\s*+\{\s*+"\w++":\s*+\{)""",
    # The arguments come first.
    rf"""{_ARGUMENTS_KEY}(?:(?!{_ARGUMENTS_KEY})[\s\S]){{1,2000}}?[}}"]\s*+,\s*+{_NAME_KEY}{_NAME}["']""",
    # It is cut short after the name.
    rf"""{_NAME_KEY}{_NAME}["']?[\s,]*+(?:["']\w*+["']?)?\s*+\Z""",
)

# A line of Python, which is as often a piece of code that the answer offers.
PYTHON = _compile(rf"^[ `]*+(?:print\()?{_NAME}{_PYTHON_ARGUMENTS}")

# A call that is cut short before its name is whole. `name` is what there is of it.
CUT_SHORT = re.compile(
    rf"""{_OPENER}[\s\[{{]*+(?:["']\w*+["']?:?\s*+["']?|<\w*+=?)?(?P<name>[\w-]*+)\s*+\Z""", re.IGNORECASE
)
