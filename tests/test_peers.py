"""compare_peers.py, on tiny models, with programs that answer as llama.cpp's do."""

import functools
import importlib
import json
import runpy
from pathlib import Path

import pytest

import specjax

SCRIPTS = Path(__file__).parents[1] / "scripts"
ANSWERS = {
    "llama-bench": """echo '[{"avg_ts": 50}]'""",
    "llama-completion": """case "$*" in *"-fa off"*) ms=1000;; *) ms=2000;; esac
echo "common_perf_print:    sampling time =     100.00 ms
common_perf_print: prompt eval time =    $ms.00 ms /     3 tokens
common_perf_print:        eval time =    1900.00 ms /    10 runs" >&2""",
    "llama-speculative-simple": """case "$*" in *q4-draft*"n-max 2"*) n=16;;
*"n-max 2"*) n=14;; *) n=4;; esac
echo "encoded    3 tokens in    9.000 seconds
decoded   $n tokens in    2.000 seconds" >&2""",
}
"""Two drafts decode fastest, but plain decoding without flash attention reads the prompt sooner."""
OURS = {"bfloat16": (4.0, 4.0, 2.0), "int8": (2.0, 3.0, 1.0), "int4": (1.0, 2.0, 0.5)}
"""Seconds for a prompt, and for 11 tokens without the draft and with it."""


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return lambda name: importlib.import_module(f"peers.{name}")


@pytest.fixture
def main(part, folders, tmp_path):
    """Runs the script, and returns its tables."""
    for name, answer in ANSWERS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{answer}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "prompts.txt").write_text("Hi\nBye\n")
    given = dict.fromkeys(["binaries", "gguf_8", "gguf_4", "gguf_draft", "out"], tmp_path)
    given |= {"target": str(folders["llama"]), "draft": str(folders["near"])}
    given |= {"prompts": tmp_path / "prompts.txt", "max_new_tokens": 24}

    def run(**flags):
        runpy.run_path(str(SCRIPTS / "compare_peers.py"))["main"](**given | flags)
        return (tmp_path / "peers.md").read_text()

    return run


@pytest.fixture
def brief(main, part, monkeypatch):
    """A race against Q4_0 alone, in which ours take the times in `OURS` and int8's texts differ."""

    def decode(weights, draft, prompt, budget):
        reading, plain, fast = OURS[weights]
        digest = str(weights == "int8" and draft is None)
        return part("race").Timing(reading, 0, fast if draft else plain, 11, digest)

    monkeypatch.setattr(specjax, "load", lambda _, dtype=None, quantize=None: dtype or quantize)
    monkeypatch.setattr(part("ours"), "_decode", decode)
    return functools.partial(main, peer=["llama-4"], with_extras=False)


def test_the_best_for_decoding_and_for_the_whole_request_both_race(brief):
    tables = brief()
    rows = [
        "| llama.cpp, Q4_0 (Q8_0 draft, k = 2) | 7.0 |",
        "| llama.cpp, Q4_0 (plain, -fa off) | 5.0 |",
        "| Prompt at int8 over bfloat16 | 2.00 with the draft; 2.00 plain |",
        "| Decoding at int4 over int8 | 2.00 with the draft; 1.50 plain |",
        "| Decoding over our own plain decoding | bfloat16 2.00; int8 3.00; int4 4.00 |",
        "| Decoding at int4 over the best of llama.cpp, Q4_0 | 3.14 |",
        "| 2.00: specjax, int4 (draft, lookup) over llama.cpp, Q4_0 (plain, -fa off) |",
        "| bfloat16 yes; int8 NO; int4 yes |",
    ]
    assert [row for row in rows if row not in tables] == []
    assert [x for x in ("llama.cpp, Q8_0", "16 bits", "transformers", "start") if x in tables] == []


def test_a_four_bit_draft_is_tried_if_it_is_given(brief):
    assert "| llama.cpp, Q4_0 (Q4_0 draft, k = 2) | 8.0 |" in brief(gguf_draft_4=Path("q4-draft"))


def test_a_run_resumes_and_a_new_final_keeps_the_heats(brief, tmp_path):
    tables = brief()
    (tmp_path / "times.json").unlink()
    (tmp_path / "llama-completion").write_text(
        f"#!/bin/sh\n{ANSWERS['llama-completion'].replace('ms=2000', 'exit 1')}\n"
    )
    assert brief() == tables
    for name in ANSWERS:
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
    assert brief() == tables
    for flags in {"max_new_tokens": 32}, {"peer": ["llama-8"]}:
        with pytest.raises(specjax.StorageError, match="another comparison"):
            brief(**flags)


def test_a_notebook_without_the_prompts_times_is_refused(brief, tmp_path):
    (tmp_path / "times.json").write_text(json.dumps({"version": 1, "settings": {}, "results": {}}))
    with pytest.raises(specjax.StorageError, match="timed only decoding"):
        brief()


def test_a_peer_needs_its_file(brief):
    with pytest.raises(specjax.OptionError, match="--peer llama-16 needs --gguf-16"):
        brief(peer=["llama-16"])


def test_a_longer_answer_does_not_make_the_whole_request_faster(part):
    race = part("race")
    runs = {"short": [race.Timing(3, 0, 1, 8)], "long": [race.Timing(3, 0, 4, 32)]}
    assert set(race.speeds(runs, [race.Prompt("", [0] * 6)]).values()) == {(8, 2, 2)}


@pytest.mark.real
def test_it_races_every_peer_and_measures_the_extras(main, monkeypatch, tmp_path):
    monkeypatch.setattr("peers.system.second_start", lambda command: 1.0)
    monkeypatch.setattr("peers.system.bandwidth", lambda: 1e9)
    tables = main(gguf_16=tmp_path)
    rows = "best of transformers", "best of llama.cpp, 16 bits", "Perplexity of int4", "384 tokens"
    rows += "8-bit draft", "transformers 1.0 s", "bfloat16 yes; int8 yes; int4 yes"
    assert [row for row in rows if row not in tables] == []
    assert (tmp_path / "peers.png").exists()
    assert main(gguf_16=tmp_path) == tables


def test_one_family_is_measured_beside_llama_cpp(
    main, part, folders, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(part("system"), "bandwidth", lambda: 1e9)
    measure = runpy.run_path(str(SCRIPTS / "measure_family.py"))["main"]
    given = {"binaries": tmp_path, "gguf": tmp_path, "prompts": tmp_path / "prompts.txt"}
    measure(str(folders["llama"]), turns=1, **given)
    printed = capsys.readouterr().out
    assert "Decoding, llama.cpp: 50.0 tokens/s" in printed
    assert "auto over plain" in printed
