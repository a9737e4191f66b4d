import functools
import io
import json
import re
import sys

import pytest
import typer

import specjax
from specjax.cli import main, pair
from specjax.cli.flags import Models
from specjax.cli.output import print_stream
from specjax.generation.policies import POLICIES
from specjax.generation.settings import Settings
from tests.support import checkpoints

KEYS = {"speedup", "plain_tokens_per_second", "tokens_per_second", "tokens_per_round", "identical"}
KEYS |= {"request_speedup", "request_tokens_per_second", "prompt_tokens_per_second"}


def test_generate_prints_the_text_and_the_comparison(run, tiny):
    out = run("generate", "--compare", "Hi").out
    chat = [{"role": "user", "content": "Hi"}]
    assert out.startswith(specjax.generate(tiny("llama"), chat, max_new_tokens=20).text)
    for line in r"acceptance +0\.\d", "tokens per round", "plain decoding .*tokens/s", "match +yes":
        assert re.search(line, out)
    assert re.search(r"whole request +[\d.]+x .* [\d.]+ tokens/s against [\d.]+\n", out)


def test_raw_skips_the_template_and_json_is_all_of_standard_output(run, tiny):
    document = json.loads(run("generate", "--raw", "--json", "Hi").out)
    assert document["tokens"] == specjax.generate(tiny("llama"), "Hi", max_new_tokens=20).tokens
    assert document["stats"]["prompt_tokens"] == 2


@pytest.mark.parametrize("choice", ["auto", "int8"])
def test_the_draft_is_int8_if_asked_or_if_there_are_kernels(folders, backend, choice, capsys):
    paths = str(folders["llama"]), str(folders["near"])
    pair.Pair.open(Models(*paths, draft_quantize=choice, backend=backend)).load_draft()
    assert ("int8" in capsys.readouterr().err) == (choice == "int8" or backend != "jax")


@pytest.fixture
def passed(run, monkeypatch):
    """Gives the options that some flags pass to `generate`, and compiles nothing for them."""

    def passed(*flags):
        seen = {}

        def spy(target, prompt, generate=specjax.generate, **options):
            seen.update(options)
            return generate(target, prompt, max_new_tokens=1)

        with monkeypatch.context() as patch:
            patch.setattr(specjax, "generate", spy)
            run("generate", "--json", *flags, "Hi")
        return seen

    return passed


def test_every_option_is_a_flag(passed):
    options = {"temperature": 1.5, "seed": 3, "top_k": 9, "top_p": 0.8, "min_p": 0.02}
    options |= {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": -1.0}
    options |= {"verifier": "coupled", "top_logprobs": 2, "min_new_tokens": 5, "num_draft": 3}
    flags = [x for name, value in options.items() for x in ("--" + name.replace("_", "-"), value)]
    flags += ["--logit-bias", "65=3", "--logit-bias", "66=-inf", "--stop", "z", "--draft", "lookup"]
    options |= {"logit_bias": {65: 3, 66: -float("inf")}, "stop": ["z"], "draft": "lookup"}
    seen = passed(*flags)
    assert {name: seen[name] for name in options} == options
    assert seen["stop_tokens"] is None
    assert seen.keys() == Settings.__annotations__.keys() - {"cache", "constraint"}


def test_num_draft_takes_any_registered_policy(passed, run, monkeypatch):
    assert passed()["num_draft"] == "auto"
    assert "num_draft" in run("generate", "--num-draft", "mine", "Hi", status=1).err
    monkeypatch.setitem(POLICIES, "mine", lambda *_: specjax.policies.DraftPolicy())
    assert passed("--num-draft", "mine")["num_draft"] == "mine"


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"specjax {specjax.__version__}\n"


def test_a_chat_goes_on_from_its_cache(run, tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\nAnd then?\n"))
    output = run("generate", "--chat", "Hi")
    chat = [{"role": "user", "content": "Hi"}]
    first = specjax.generate(tiny("llama"), chat, max_new_tokens=20).text
    chat += [{"role": "assistant", "content": first}, {"role": "user", "content": "And then?"}]
    second = specjax.generate(tiny("llama"), chat, max_new_tokens=20).text
    assert output.out == f"{first}\n\n{second}\n\n"
    cached = [int(count) for count in re.findall(r"(\d+) of \d+ prompt tokens", output.err)]
    assert cached[0] == 0 < cached[1]


def test_drafts_and_corrections_have_their_colours(tiny, capsys):
    pieces = [
        specjax.Piece(text="a", tokens=list(b"abc"), drafted=4, accepted=2),
        specjax.Piece(text="bcde", tokens=list(b"de"), drafted=1, accepted=1, completion="whole"),
    ]
    print_stream(pieces, tiny("llama").tokenizer)
    green, red = (functools.partial(typer.style, fg=colour) for colour in ("green", "red"))
    assert capsys.readouterr().out == f"{green('a')}{green('b')}{red('c')}{green('d')}e\n\n"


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
    assert re.search(r"overall( +[\d.]+){3}x( +[\d.]+){2} *\n", out.partition("whole request")[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", " "], "empty"),
        (["generate", "x" * 600], "context of 512"),
        (["generate", "--top-p", "2", "Hi"], "top_p"),
        (["generate", "--verifier", "best", "Hi"], "verifier"),
        (["generate", "--logit-bias", "five", "Hi"], "ID=AMOUNT"),
        (["generate", "--logit-bias", "999=1", "Hi"], "id 999"),
        (["generate", "--template-args", '{"tools": [{}]}', "Hi"], "would ignore 'tools'"),
        (["generate", "--top-logprobs", "2", "Hi"], "needs --json"),
        (["generate"], "Give a prompt"),
        (["generate", "--chat", "--raw"], "cannot be used with --raw"),
        (["generate", "--prompts", "long.txt"], "needs --out"),
        (["generate", "--prompts", "long.txt", "--out", "o"], "long.txt, line 2: .*context"),
        (["generate", "--quantize", "int3", "Hi"], "--quantize"),
        (["generate", "--target", "./nowhere", "Hi"], "no folder"),
        (["generate", "--draft", "other", "Hi"], "tokenizers differ"),
        (["generate", "--tree", "999", "Hi"], "tree must be"),
        (["generate", "--target", "other", "--tree", "3", "Hi"], "recurrent layers"),
        (["bench", "--prompts", "nowhere.jsonl"], "Cannot read nowhere.jsonl"),
        (["bench", "--prompts", "long.txt"], "long.txt, line 2: .*context"),
        (["generate", "--prompts", "long.txt", "--out", "long.txt/o"], "Cannot write long.txt/o"),
        (["plan", "--plot", "long.txt/plan.png"], "Cannot write long.txt/plan.png"),
        (["plan", "--plot", "x" * 300], "Cannot write x"),
        (["sweep", "--out", "long.txt/sweep"], "Cannot write long.txt/sweep"),
    ],
)
def test_errors_come_before_any_weights_are_read(run, monkeypatch, tmp_path, arguments, message):
    checkpoints.write_tokenizer(checkpoints.write_hybrid(tmp_path / "other"), shift=1)
    (tmp_path / "long.txt").write_text("short\n" + "x" * 600)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pair, "read_model", lambda *_: pytest.fail("weights were read"))
    output = run(*arguments, status=1)
    assert re.search(f"Error: .*{message}", output.err)
    assert not output.out
