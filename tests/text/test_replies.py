import itertools

import pytest

from specjax.text.reasoning import KNOWN
from specjax.text.replies import Call, Reply, ReplyFormat

THINK, CHANNEL = KNOWN[:2]
TOOLS = ReplyFormat(THINK, tools={"add", "now"})
ADD, NOW = Call("add", {"a": "</tool_call>"}), Call("now", {})
ARGUMENTS = '{"a": "</tool_call>"}'
HERMES = f'<tool_call>\n{{"name": "add", "arguments": {ARGUMENTS}}}\n</tool_call>'
CASES = [
    (ReplyFormat(), " <think>a</think> ", Reply("", " <think>a</think> ")),
    (TOOLS, "<think>\nSo.\n</think>\n\nYes. \n", Reply("So.", "Yes. \n")),
    (TOOLS, "<think>Cut short </th", Reply("Cut short </th")),
    (TOOLS, "<thin", Reply("", "<thin")),
    (TOOLS, "Write <think> a </think>", Reply("", "Write <think> a </think>")),
    (TOOLS._replace(is_reasoning=True), "So.</think>Yes", Reply("So.", "Yes")),
    (ReplyFormat(CHANNEL), "<|channel>thought\nSo.\n<channel|>Yes", Reply("So.", "Yes")),
    (TOOLS, f"<think>a</think>Wait.\n{HERMES}\n{HERMES}", Reply("a", "Wait.", (ADD, ADD))),
    (TOOLS, f"One {HERMES} two", Reply("", "One two", (ADD,))),
    (TOOLS, '<tool_call>[{"name": "now", "arguments": {}}]</tool_call>', Reply(calls=(NOW,))),
    (
        TOOLS,
        f'{{"name": "add", "parameters": {ARGUMENTS}}}; {{"name": "now"}}',
        Reply(calls=(ADD, NOW)),
    ),
    (TOOLS, '<|python_tag|>{"name": "now", "parameters": {}}', Reply(calls=(NOW,))),
    (TOOLS, '[TOOL_CALLS] [{"name": "now", "arguments": {}}]', Reply(calls=(NOW,))),
    (TOOLS, f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}", Reply(calls=(ADD, NOW))),
    *[
        (TOOLS, text, Reply(content=text))
        for text in (HERMES[:30], '{"name": "Ann"}', 'A <tool_call>{"name": "now", "arguments": 1}')
    ],
]


@pytest.mark.parametrize(("form", "text", "expected"), CASES)
def test_a_reply_is_split_and_a_stream_takes_nothing_back(form, text, expected):
    assert form.read(text) == expected
    stages = [*(form.read(text[:end], ended=False) for end in range(len(text) + 1)), expected]
    for earlier, later in itertools.pairwise(stages):
        assert later.reasoning.startswith(earlier.reasoning)
        assert later.content.startswith(earlier.content)


def test_text_is_not_held_back_without_need():
    assert TOOLS.read("<think>So.</think>Yes, and <to", ended=False) == Reply("So.", "Yes, and")
