import email.utils
import json
import logging
import time
from types import SimpleNamespace

import pytest

import specjax
from specjax.measure.endpoint import client
from specjax.measure.endpoint.speeds import speeds
from specjax.text.chat import as_chat
from tests.support.provider import reply, serving

KEY = "sk-not-to-be-seen"
AT_ONCE = {"Retry-After": "0"}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving() as server:
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The client's wait before each request, which is noted and skipped."""
    waits = []
    monkeypatch.setattr(client, "time", SimpleNamespace(**vars(time) | {"sleep": waits.append}))
    return waits


@pytest.fixture
def collect(server, waits, tmp_path):
    def collect(*script, count=3, **options):
        server.script[:] = script
        prompts = [as_chat(f"Question {i}") for i in range(count)]
        return specjax.collect(server.url, "m", prompts, tmp_path / "out.jsonl", **options)

    collect.records = lambda: list(
        map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    )
    return collect


def test_it_asks_for_what_it_records_and_nothing_more(collect, server):
    assert collect(temperatures=[0, 1], top_p=0.9) == 0
    records = collect.records()
    assert [r["temperature"] for r in records] == [0, 1, 1, 0, 0, 1]
    assert [r["temperature"] for r in server.asked] == [0, 1, 1, 0, 0, 1]
    first = server.asked[0]
    assert (first["path"], first["key"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (first["top_p"], records[0]["top_p"], "top_k" in first) == (0.9, 0.9, False)
    assert KEY not in str(records)
    rate = 15 / sum(r["seconds"] for r in records if r["temperature"] == 1)
    assert list(speeds(records))[1].tokens_per_second == pytest.approx(rate)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({}, "empty reply"),
        (reply(""), "empty completion"),
        (reply(None), "empty completion"),
        ({"body": "<html>"}, "malformed"),
        ({"body": reply()["body"][:30]}, "truncated"),
        (reply() | {"missing": 9}, "truncated"),
        ({"body": '{"choices": []}'}, "no choices"),
        ({"body": '{"error": {"message": "Busy"}}'}, "an error: Busy"),
        ({"status": 500, "body": "Oops"}, "500: Oops"),
        ({"status": 400, "body": '{"error": "Too long"}'}, "400: Too long"),
        (reply(reasoning_content="Hm"), "reasoning_content"),
        (reply() | {"drip": 0.05}, "within 1 s"),
    ],
)
def test_a_bad_reply_is_named_and_loses_nothing(collect, server, bad, message):
    with pytest.raises(specjax.EndpointError, match=f"{message}.* 2 of the 3"):
        collect(reply("First"), bad, retries=0, timeout=1)
    collect(reply("Second"))
    assert [r["completion"] for r in collect.records()] == ["First", "Second", "Hello"]
    assert len(server.asked) == 4


@pytest.mark.parametrize("as_date", [False, True])
def test_it_waits_as_long_as_it_is_told(collect, waits, as_date):
    wait = email.utils.formatdate(time.time() + 100, usegmt=True) if as_date else "100"
    collect({"status": 429, "headers": {"Retry-After": wait}}, count=1)
    assert waits == [0, pytest.approx(100, abs=5)]


def test_it_backs_off_when_it_is_told_no_wait(collect, waits):
    collect(*[{"status": 503}] * 8, count=1, retries=8)
    assert waits == pytest.approx([0, 0.5, 1, 2, 4, 8, 16, 30, 30], abs=0.4)


def test_it_does_not_wait_for_hours(collect):
    with pytest.raises(specjax.EndpointError, match="wait of 9000 s"):
        collect({"status": 429, "headers": {"Retry-After": "9000"}})


def test_the_cap_counts_retries(collect, server):
    assert collect({"status": 503, "headers": AT_ONCE}, max_requests=3) == 1
    assert (len(server.asked), len(collect.records())) == (3, 2)


def test_a_dead_endpoint_is_given_up_on(collect, server):
    with pytest.raises(specjax.EndpointError, match="0 of the 50"):
        collect(*[{"status": 503, "headers": AT_ONCE}] * 99, count=50, retries=1)
    assert len(server.asked) == 6


def test_prompts_that_are_refused_block_no_others(collect):
    with pytest.raises(specjax.EndpointError, match="2 of the 7"):
        collect(reply(), *[{"status": 400}] * 5, count=7)


def test_the_key_is_never_shown_or_redirected(collect, server, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(specjax.EndpointError, match="OPENAI_API_KEY") as caught:
        collect({"status": 500, "body": KEY, "headers": AT_ONCE}, {"status": 401, "body": KEY})
    assert KEY not in caplog.text + str(caught.value)
    with pytest.raises(specjax.EndpointError, match="307"):
        collect({"status": 307, "headers": {"Location": server.url + "/other"}})
    assert len(server.asked) == 3


def test_other_settings_do_not_join_a_file(collect):
    collect(count=1)
    with pytest.raises(specjax.StorageError, match="top_k was None"):
        collect(top_k=5)


@pytest.mark.parametrize("url", ["{host}", "ftp://{host}", "http://", ""])
def test_a_bad_url_is_refused(server, url, tmp_path):
    url = url.format(host=f"127.0.0.1:{server.server_port}")
    with pytest.raises(specjax.OptionError, match="must be a URL"):
        specjax.collect(url, "m", ["Hi"], tmp_path / "out.jsonl")
