import json
import re
import subprocess
import sys

import pytest

import specjax
from specjax.cli import main, pair
from tests.support import checkpoints

KEYS = {"speedup", "plain_tokens_per_second", "tokens_per_second", "tokens_per_round", "identical"}


@pytest.fixture
def run(capsys, folders):
    def run(command, *arguments, status=0):
        models = "--target", folders["llama"], "--draft", folders["near"]
        with pytest.raises(SystemExit) as stopped:
            main([command, *map(str, (*models, "--max-new-tokens", 20, *arguments))])
        output = capsys.readouterr()
        assert stopped.value.code == status, output.err
        return output

    return run


def test_generate_prints_the_text_and_the_comparison(run, tiny):
    out = run("generate", "--compare", "Hi").out
    chat = [{"role": "user", "content": "Hi"}]
    assert out.startswith(specjax.generate(tiny("llama"), chat, max_new_tokens=20).text)
    for line in r"acceptance +0\.\d", "tokens per round", "plain decoding .*tokens/s", "match +yes":
        assert re.search(line, out)


def test_raw_skips_the_template_and_json_is_all_of_standard_output(run, tiny):
    output = run("generate", "--raw", "--json", "--draft-quantize", "int8", "Hi")
    document = json.loads(output.out)
    assert document["tokens"] == specjax.generate(tiny("llama"), "Hi", max_new_tokens=20).tokens
    assert document["stats"]["prompt_tokens"] == 2
    assert "int8" in output.err


def test_bench_reads_spec_bench_and_reports_by_task(run, tmp_path):
    lines = [{"category": name, "turns": ["Hi", "More"]} for name in ("qa", "coding", "stem")]
    (path := tmp_path / "question.jsonl").write_text("\n".join(map(json.dumps, lines)))
    document = json.loads(run("bench", "--prompts", path, "--json").out)
    assert {task: part["prompts"] for task, part in document["tasks"].items()} == {
        "qa": 1,
        "conversation": 2,
    }
    assert all(part.keys() >= KEYS for part in (document, *document["tasks"].values()))
    assert document["identical"] is True


def test_bench_has_prompts_of_its_own(run, tiny):
    out = run("bench", "--raw").out
    for text in "overall", "summarization", "verify at once", f"back end {tiny('llama').backend}":
        assert text in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", " "], "empty"),
        (["generate", "x" * 600], "context of 512"),
        (["generate", "--top-p", "2", "Hi"], "top_p"),
        (["generate", "--verifier", "best", "Hi"], "verifier"),
        (["generate", "--quantize", "int4", "Hi"], "--quantize"),
        (["generate", "--target", "./nowhere", "Hi"], "no folder"),
        (["generate", "--draft", "other", "Hi"], "tokenizers differ"),
        (["bench", "--prompts", "nowhere.jsonl"], "Cannot read nowhere.jsonl"),
        (["bench", "--prompts", "long.txt"], "long.txt, line 2: .*context"),
    ],
)
def test_errors_come_before_any_weights_are_read(run, monkeypatch, tmp_path, arguments, message):
    checkpoints.write_tokenizer(checkpoints.write_llama(tmp_path / "other"), shift=1)
    (tmp_path / "long.txt").write_text("short\n" + "x" * 600)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pair, "read_model", lambda *_: pytest.fail("weights were read"))
    output = run(*arguments, status=1)
    assert re.search(f"Error: .*{message}", output.err)
    assert not output.out


def test_the_module_runs_and_needs_no_torch(folders):
    command = [sys.executable, "-X", "importtime", "-m", "specjax", "generate", "--json", "Hi"]
    result = subprocess.run([*command, "--target", folders["gpt2"]], capture_output=True, text=True)
    assert json.loads(result.stdout)["stats"]["alpha"] is None
    assert not re.search(r"\| +(torch|transformers)$", result.stderr, re.MULTILINE)
