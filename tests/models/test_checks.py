"""Which replies are answers. The texts are model-written, after the formats of each model family."""

import json

import pytest
from support.model_calls import request

from dalsegno.models import Finish, Message, Reply, ToolCall, ToolSchema
from dalsegno.models.checks import check_model_reply
from dalsegno.outputs import Usage

TOOLS = (ToolSchema("get_tide", "", {}), ToolSchema("moor", "", {}))
ARGUMENTS = '{"port": "Brest"}'
CALL = f'{{"name": "get_tide", "arguments": {ARGUMENTS}}}'
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
OPENAI = {"id": "call_1", "type": "function", "function": {"name": "get_tide", "arguments": ARGUMENTS}}

CALLS = {
    "hermes": HERMES,
    "no arguments": '<tool_call>{"name": "moor"}</tool_call>',
    "qwen-coder": "<function=get_tide>\n<parameter=port>\nBrest\n</parameter>\n</function>",
    "qwen-agent": f"✿FUNCTION✿: get_tide\n✿ARGS✿: {ARGUMENTS}",
    "seed": "<seed:tool_call><function=get_tide><parameter=port>Brest</parameter></function>",
    "llama json": f'<|python_tag|>{{"type": "function", "name": "get_tide", "parameters": {ARGUMENTS}}}',
    "llama built-in": '<|python_tag|>get_tide.call(port="Brest")',
    "llama tags": f"<function=get_tide>{ARGUMENTS}</function>",
    "llama list": '[get_tide(port="Brest"), moor()]',
    "old mistral": f"[TOOL_CALLS][{CALL}]",
    "mistral": f"[TOOL_CALLS]get_tide[ARGS]{ARGUMENTS}",
    "mistral, no tokens": f"get_tide{ARGUMENTS}",
    "deepseek 3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_tide\n"
    f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>",
    "deepseek 3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_tide<｜tool▁sep｜>{ARGUMENTS}",
    "dsml": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="get_tide">\n</｜DSML｜invoke>',
    "harmony": f"<|channel|>commentary to=functions.get_tide <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "harmony, no tokens": f"assistantcommentary to=functions.get_tide json{ARGUMENTS}",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_tide:0"
    f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
    "glm": "<tool_call>get_tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n</tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="get_tide">\n</invoke>\n</minimax:tool_call>',
    "tool_code": '```tool_code\nget_tide(port="Brest")\n```',
    "gemini": '```tool_code\nprint(default_api.get_tide(port="Brest"))\n```',
    "gemini tag": "<call:default_api:get_tide{port:Brest}/>",
    "gemma": '<|tool_call>call:get_tide{port:<|"|>Brest<|"|>}<tool_call|>',
    "claude": '<function_calls>\n<invoke name="get_tide">\n<parameter name="port">Brest</parameter>',
    "old claude": "<invoke>\n<tool_name>get_tide</tool_name>\n<parameters>\n<port>Brest</port>",
    "cohere": f'<|START_ACTION|>[{{"tool_call_id":"0", "tool_name":"get_tide", "parameters": {ARGUMENTS}}}]',
    "old cohere": f'Action: ```json\n[{{"tool_name": "get_tide", "parameters": {ARGUMENTS}}}]\n```',
    "granite": f"<|tool_call|>[{CALL}]",
    "phi": f"functools[{CALL}]",
    "nemotron": f"<TOOLCALL>[{CALL}]</TOOLCALL>",
    "lfm": '<|tool_call_start|>[get_tide(port="Brest")]<|tool_call_end|>',
    "react": f"Thought: I should look it up.\nAction: get_tide\nAction Input: {ARGUMENTS}",
    "react json": f'{{"thought": "Look it up.", "action": "get_tide", "action_input": {ARGUMENTS}}}',
    "json": CALL,
    "arguments first": f'{{"arguments": {ARGUMENTS}, "name": "get_tide"}}',
    "python dict": "{'name': 'get_tide', 'arguments': {'port': 'Brest'}}",
    "fenced": f"```json\n{json.dumps(json.loads(CALL), indent=2)}\n```",
    "openai": json.dumps({"tool_calls": [OPENAI]}, indent=2),
    "tool_use": f'{{"type": "tool_use", "name": "get_tide", "id": "toolu_1", "input": {ARGUMENTS}}}',
    "python": 'get_tide(port="Brest")',
    "cut in the arguments": '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Br',
    "cut after the name": '{"name": "get_tide", "argu',
    "cut in the name": '<tool_call>\n{"name": "get_',
    "cut before the name": "<tool_call>",
}


def check(text, **fields):
    return check_model_reply(Reply(text), request(**{"tools": TOOLS, **fields}))


@pytest.mark.parametrize("preamble", ["", "One moment.\n", "I'll check the format of that:\n\n"])
@pytest.mark.parametrize("family", CALLS)
def test_a_call_written_as_text_is_no_answer(family, preamble):
    checked = check(preamble + CALLS[family])
    assert (checked.failure.kind, checked.reply.tool_calls) == ("malformed_output", ())
    assert "written as text" in checked.correction
    assert "Brest" not in str(checked.failure.to_dict())


@pytest.mark.parametrize(
    "text",
    [
        f"{HERMES}\nHigh tide is at six.",
        f"Sure. {HERMES}",
        f"Checking the tide <tool_call>{CALL}</tool_call>",
        f"好的。\n{HERMES}",
        f"Here is the function call:\n```json\n{CALL}\n```",
        f"Let me look.\n```json\n{CALL}\n```\nPlease wait a moment.",
        f"Action: get_tide\nAction Input: {ARGUMENTS}\nObservation: six\nFinal Answer: At six.",
        f"<think>I need the tool.</think>{HERMES}",
        f"`{CALL}`",
        f"I would like to check that:\n{HERMES}",
        f"The table shows no entry, so a lookup is due:\n{HERMES}",
        f"{HERMES} and then I will confirm it.",
        f"The log shows that it is overdue.\n{HERMES}",
    ],
)
def test_prose_around_a_call_does_not_make_it_an_answer(text):
    assert "as text" in check(text).failure.message


@pytest.mark.parametrize("family", [name for name in CALLS if "```" not in CALLS[name]])
def test_an_answer_may_show_a_call(family):
    assert check(f"A call looks like this:\n\n```\n{CALLS[family]}\n```").failure is None
    assert check(f"Take this:\n```\n{CALLS[family]}\n```\nThe server turns it into a call.").failure is None


@pytest.mark.parametrize(
    "text",
    [
        "Use `get_tide(port)` for the tide, and moor() to stay.",
        f"Qwen sends `<tool_call>{CALL}</tool_call>`, which the server parses.",
        f"A bare {CALL} is ignored by most servers.",
        f"<tool_call>{CALL}</tool_call> is what Hermes models produce.",
        f"For example:\n{HERMES}",
        f"Let me show you the syntax:\n{HERMES}",
        f"It said:\n> {CALL}",
        f"```json\n{CALL}\n```\nThis is the format that the API expects.",
        'To see the tide, run:\n```python\nget_tide(port="Brest")\n```',
        'The tools:\nget_tide(port="Brest") gives the tide.\nmoor() ties up.',
        f"It is at six. For the record, the call was:\n```json\n{CALL}\n```",
        f"Let's look at an example:\n```\n{HERMES}\n```",
        '```python\nimport tides\nget_tide(port="Brest")\n```',
        "Decision: approved\nAction: moor",
        "<action>moor</action>",
        "The tag is <tool_call>",
        '{"name": "moor", "depth": 4}',
        '{"name": "get_tide", "description": "The tide.", "parameters": {"type": "object"}}',
        f'{{"summary": "One step.", "steps": [{CALL}]}}',
        json.dumps({"advice": "<function=get_tide>{}</function>"}),
        HERMES.replace("get_tide", "get_tides"),
    ],
)
def test_an_answer_may_speak_of_calls(text):
    checked = check(text)
    assert (checked.failure, checked.reply.text) == (None, text)


def test_a_call_counts_only_if_its_tool_is_offered_or_withheld():
    assert check(HERMES, tools=()).failure is None
    assert "Tools are off" in check(HERMES, tools=(), withheld_tools=TOOLS).correction


@pytest.mark.parametrize("text", [CALL, f"```json\n{CALL}\n```", f"Here it is:\n[{CALL}]"])
def test_a_typed_answer_may_look_like_a_call(text):
    assert check(text, output_schema={"properties": {"name": {}, "arguments": {}}}).failure is None
    assert check(text, output_schema={"properties": {"name": {}, "age": {}}}).failure


THOUGHTS = [
    ("<think>", "</think>"),
    ("\n<THINKING>\n", "\n</THINKING>\n\n"),
    ("<reasoning>", "</reasoning>"),
    ("<thought>", "</thought>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
    ("<think></think><think>", "</think>"),
    ("", "\n</think>\n\n"),
    ("", " </think> "),
    ("", "</seed:think>"),
]


@pytest.mark.parametrize(("opening", "closing"), THOUGHTS)
def test_leading_thinking_is_kept_apart(opening, closing):
    checked = check(f"{opening}They are rude.{closing}At six.")
    assert (checked.failure, checked.reply.text, checked.reply.reasoning) == (
        None,
        "At six.",
        "They are rude.",
    )


@pytest.mark.parametrize(("opening", "closing"), THOUGHTS)
def test_thinking_alone_is_no_answer(opening, closing):
    assert "only thinking" in check(f"{opening}They are rude.{closing}").failure.message
    assert not opening or "only thinking" in check(f"{opening}They are").failure.message


@pytest.mark.parametrize(
    "text",
    [
        "R1 wraps its thoughts in <think> and </think> tags.",
        "Remove <think>.*</think> from the text.",
        "`<think>` opens the block.",
        "<think> tags hold a model's reasoning.",
        "The block ends with </think>, and the answer follows.",
        "Split on `</think>`.",
        'Split on "</think>" first.',
        "Strip this:\n```\nhmm\n</think>\n```",
        '{"stop": "done.</think>"}',
        "analysis of the tides shows two a day.",
        '<case><reasoning kind="legal">Lost.</reasoning></case>',
        "  Indented.\n",
    ],
)
def test_an_answer_that_mentions_thinking_is_untouched(text):
    checked = check(text)
    assert (checked.failure, checked.reply.text, checked.reply.reasoning) == (None, text, "")


@pytest.mark.parametrize(("text", "partial"), [("<think>Rude.</think>At", "At"), ("<think>Ru", "")])
def test_the_text_of_a_cut_off_reply_has_no_thinking(text, partial):
    failure = check_model_reply(Reply(text, finish=Finish.TRUNCATED), request()).failure
    assert (failure.kind, failure.partial_text) == ("truncated", partial)


PARAGRAPH = " ".join(f"Step {n} is to check the tide." for n in range(30)) + "\n\n"
LOOPS = {
    "word": "It is " + "very " * 300,
    "word and a stop": "It is" + " very" * 300 + ".",
    "mark": "!" * 1000,
    "sentence": "I am sorry, I will check again. " * 40 + "I am so",
    "line": "I will check again.\n" * 60,
    "paragraph": PARAGRAPH * 7,
    "chinese": "潮水" * 500,
    "broken row": "| Brest | 6 |\n" * 100 + "| Bre",
    "endless list": "- The tide is high.\n" * 400,
    "open array": '{"depths": [' + "0, " * 500,
}
REPETITIVE = {
    "table": "| Port | Tide |\n|---|---|\n" + "| n/a | n/a |\n" * 500,
    "csv": "port,tide\n" + "none,0\n" * 500,
    "matrix": "0 0 0 0\n" * 500,
    "list": "- No change\n" * 100,
    "numbered": "".join(f"{n}. No change\n" for n in range(500)),
    "rule": "Done.\n" + "-" * 2000,
    "refrain": "The song:\n" + "Roll the old chariot along, and we'll all hang on behind, my boys\n" * 8,
    "array": json.dumps([{"ok": True}] * 500),
    "json lines": '{"ok": true}\n' * 500,
    "then an ending": "very " * 300 + "high tide.",
    "trailing space": "At six." + "\n" * 2000,
}


@pytest.mark.parametrize("name", LOOPS)
def test_text_that_repeats_to_the_end_is_no_answer(name):
    assert "repeated itself" in check(LOOPS[name]).failure.message


@pytest.mark.parametrize("name", REPETITIVE)
def test_an_answer_may_be_repetitive(name):
    assert check(REPETITIVE[name]).failure is None


def kind(tokens, *messages, calls=(), **fields):
    reply = Reply("At six.", calls, Usage(1, *tokens, None))
    failure = check_model_reply(reply, request(*messages, **fields)).failure
    return failure and failure.kind


@pytest.mark.parametrize(
    "settings", [{"max_tokens": 30}, {"max_completion_tokens": 30}, {"extra_body": {"max_tokens": 30}}]
)
def test_a_reply_that_used_exactly_its_limit_is_cut_off(settings):
    assert [kind((9, used), settings=settings) for used in (29, 30, 31)] == [None, "truncated", None]
    assert kind((9, 30), settings=settings, calls=(ToolCall("1", "moor", "{}"),)) == "truncated"


PROSE = "The tide at Brest is high today. " * 2000  # about 16,000 tokens


@pytest.mark.parametrize(
    "text", [PROSE, "今天布雷斯特的潮水很高。" * 4000, json.dumps([*range(9000)])], ids=len
)
def test_a_prompt_that_was_read_in_part_has_overflowed(text):
    assert kind((4096, 5), text) == kind((4096, 5), "Go", Message("tool", text)) == "context_overflow"
    assert kind((4096, 5), system=text) == "context_overflow"


def test_a_count_that_can_be_right_or_is_no_window_passes():
    assert kind((14_000, 5), PROSE) is None
    assert kind((999, 5), PROSE) is None
    assert kind((None, None), PROSE) is None
    assert kind((2048, 5), ("Brest" + " " * 200 + "=" * 80 + "\n") * 500) is None
    assert kind((4096, 5), PROSE, settings={"context_management": {"edits": []}}) is None
