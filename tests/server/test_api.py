"""Through OpenAI's own client. A regex makes the random model write what a test needs."""

import json
import re

import httpx
import jsonschema
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

import specjax

CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"]}
SCHEMA |= {"$defs": {"n": {"enum": [1, 2]}}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
KEY = {"Authorization": "Bearer secret"}


def chat(client, **body):
    return client.chat.completions.create(model="tiny", messages=CHAT, **body)


def forcing(text):
    return {"extra_body": {"regex": re.escape(text)}}


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="This server has 'tiny'"):
        client.completions.create(model="other", prompt="Hi")


def test_a_completion_is_that_of_generate(client, target, tiny):
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 3, "presence_penalty": 0.5}
    drafting = {"draft": tiny("near"), "num_draft": 4, "batch_size": 3, "max_new_tokens": 16}
    outs = specjax.generate_batch(target, ["Hello"], n=2, **options, **drafting)
    reply = client.completions.create(
        model="tiny", prompt=["Hello"] * 2, n=2, logprobs=2, **options
    )
    assert [(x.index, x.text) for x in reply.choices] == list(enumerate(x.text for x in outs * 2))
    assert reply.choices[1].logprobs.token_logprobs == pytest.approx(outs[1].logprobs, abs=1e-4)
    assert {len(top) for top in reply.choices[1].logprobs.top_logprobs} == {2}
    new = 2 * sum(len(out.tokens) for out in outs)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, new)


def test_a_stop_string_in_a_whole_reply_and_in_a_stream(client):
    body = {"model": "tiny", "prompt": [1, 2], "seed": 0, "logit_bias": dict.fromkeys(b"abc", 50)}
    text = client.completions.create(**body).choices[0].text
    body["stop"] = text[-4:]
    (choice,) = client.completions.create(**body).choices
    assert (choice.text, choice.finish_reason) == (text.partition(text[-4:])[0], "stop")
    chunks = client.completions.create(**body, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_the_halves_of_a_character_have_names_and_offsets(client):
    reply = client.completions.create(model="tiny", prompt="Hi", logprobs=0, **forcing("aéb"))
    found = reply.choices[0].logprobs
    assert found.tokens == ["a", r"\xc3", r"\xa9", "b", "</s>"]
    assert found.text_offset == [0, 1, 2, 2, 3]


def test_a_stream_adds_up_to_the_whole_reply(client):
    body = {"n": 2, "seed": -1, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 3}
    whole = chat(client, **body)
    *chunks, last = chat(client, **body, stream=True, stream_options={"include_usage": True})
    assert last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        own = [x.choices[0] for x in chunks if x.choices[0].index == choice.index]
        assert "".join(x.delta.content for x in own) == choice.message.content
        assert [entry for x in own for entry in x.logprobs.content] == choice.logprobs.content
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert own[0].delta.role == "assistant"


def test_a_response_format_is_enforced(client):
    class Answer(pydantic.BaseModel):
        sure: bool

    reply = client.chat.completions.parse(model="tiny", messages=CHAT, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed, Answer)
    free = chat(client, response_format={"type": "json_object"}, max_tokens=9)
    assert free.choices[0].message.content.startswith("{")


def test_reasoning_and_a_call_come_apart_and_can_be_sent_back(client):
    call = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
    body = {"model": "tiny", "messages": CHAT, "tools": TOOLS[:1]} | forcing(
        f"<think>So</think>Ok {call}"
    )
    with client.chat.completions.stream(**body) as stream:
        replies = stream.get_final_completion(), client.chat.completions.create(**body)
    for (choice,) in (reply.choices for reply in replies):
        message, (found,) = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content) == ("So", "Ok")
        assert (found.function.name, found.function.arguments) == ("f", '{"a": 1}')
        assert choice.finish_reason == "tool_calls"
    later = [*CHAT, message, {"role": "tool", "tool_call_id": found.id, "content": "2"}]
    assert client.chat.completions.create(model="tiny", messages=later, max_tokens=1).choices


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "g"}}])
def test_a_call_can_be_required(client, choice):
    (call,) = chat(client, tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls
    assert call.function.name in ("fg" if choice == "required" else "g")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature: Input should be a valid number"),
        ({"n": 129}, "n: Input should be less than or equal to 128"),
        ({"stop": ["a"] * 65}, "stop: "),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"999": 1}}, "999"),
        ({"audio": {"voice": "a"}}, "audio: This server does not support it"),
        ({"messages": [{"role": "user"}]}, "Message 1"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "no room"),
        ({"tools": [{"type": "web"}]}, "A tool must be"),
        ({"tool_choice": "required"}, "no such function"),
        ({"regex": "(", "stream": True}, "regex"),
    ],
)
def test_a_bad_request_gets_its_cause(client, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(client, extra_body=body)


def test_the_guards(client):
    def status(path, content=None, kind="application/json", headers=KEY):
        method, headers = "POST" if content else "GET", headers | {"Content-Type": kind}
        reply = httpx.request(
            method, str(client.base_url.join(path)), content=content, headers=headers
        )
        assert reply.is_success or reply.json()["error"]["message"]
        return reply.status_code

    assert status("/health", headers={}) == 200
    assert status("/metrics", headers={}) == status("models", headers={"Authorization": "x"}) == 401
    assert status("nothing") == 404
    assert status("completions", b"{}", "text/plain") == 415
    assert status("completions", iter([b" " * 30_000] * 2)) == 413
    for content in b"{", b"[]", b"\xff", b"[" * 9000, b'{"model": "tiny", "prompt": "\\ud800"}':
        assert status("completions", content) == 400


def test_metrics_give_the_acceptance(client):
    chat(client, max_tokens=30)
    text = httpx.get(str(client.base_url.join("/metrics")), headers=KEY).text
    found = {x.name: x.value for each in text_string_to_metric_families(text) for x in each.samples}
    alpha = found["specjax_overlap_total"] / found["specjax_judged_total"]
    assert 0 < found["specjax_acceptance"] == pytest.approx(alpha)
    assert found["specjax_pending"] == 0
