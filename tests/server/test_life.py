"""Clients that leave, a full queue, signals, and an audit."""

import re
import signal
import subprocess
import sys
import time

import openai
import pytest

import specjax
from specjax.cli import main
from specjax.server import listening
from specjax.text.chat import as_chat
from tests.support.hub import require

ASK = {"model": "tiny", "prompt": "Hi", "max_tokens": 400, "extra_body": {"min_tokens": 400}}


def eventually(condition):
    for _ in range(6000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_before_any_token_cancels(gate, serving, stream):
    with serving() as (client, engine):
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(**ASK, n=5, stream=stream, timeout=0.5)
        assert eventually(lambda: next(engine._worker._indices) >= 5 and not engine.pending)
        gate.open()


def test_a_full_queue_is_told_to_wait_until_a_stream_is_closed(gate, serving):
    with serving(max_waiting=0) as (client, engine):
        gate.allow()
        stream = client.completions.create(**ASK, n=3, stream=True)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            client.completions.create(**ASK)
        stream.close()
        assert eventually(lambda: not engine.pending)
        gate.open()


def test_a_port_that_is_taken_is_named_before_any_model_is_read(capsys):
    with listening.bound("127.0.0.1", 0) as taken, pytest.raises(SystemExit):
        taken.listen()
        main(["serve", "--target", "./missing", "--port", str(taken.getsockname()[1])])
    assert "Cannot listen on '127.0.0.1'" in capsys.readouterr().err


def test_without_the_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "specjax.server.routes", None)
    with pytest.raises(SystemExit):
        main(["serve", "--target", "./missing"])
    assert "pip install '.[serve]'" in capsys.readouterr().err


@pytest.mark.real
def test_the_command_drains_on_sigterm(folders, monkeypatch):
    monkeypatch.setenv("SPECJAX_API_KEY", "secret")
    flags = "--target", folders["llama"], "--name", "tiny", "--port", "0", "--batch-size", "1"
    command = sys.executable, "-m", "specjax", "serve", *flags
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search(r"http://127.0.0.1:\S+", x) for x in server.stderr)))
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=url[0], api_key="wrong").models.list()
            client = openai.OpenAI(base_url=url[0], api_key="secret")
            stream = client.completions.create(**ASK, n=100, stream=True)
            server.send_signal(signal.SIGTERM)
            assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 100
            assert server.wait(60) == 143
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()


@pytest.mark.real
@pytest.mark.parametrize(
    ("verifier", "verdict"), [("block", "consistent"), ("top-k:20", "inconsistent")]
)
def test_an_audit_finds_it_honest(serving, tmp_path, monkeypatch, verifier, verdict):
    """A random model's bytes are no text, so this takes real ones."""
    require(*(names := ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"]))
    target, draft = specjax.load(names[0]), specjax.load(names[1], quantize="int8")
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    prompts, out = (
        [as_chat(f"Tell a story of {i} cats.") for i in range(24)],
        tmp_path / "collected.jsonl",
    )
    with serving(target, draft=draft, verifier=verifier, batch_size=1, seed=0) as (client, _):
        specjax.collect(str(client.base_url), "tiny", prompts, out, max_new_tokens=60)
    assert specjax.audit(target, out).verdict == verdict
