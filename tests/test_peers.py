"""compare_peers.py, on tiny models, with programs that answer as llama.cpp's do."""

import functools
import runpy
from pathlib import Path

import pytest

import specjax

SCRIPTS = Path(__file__).parents[1] / "scripts"
ANSWERS = {
    "llama-bench": """echo '[{"avg_ts": 50}]'""",
    "llama-completion": "echo 'prompt eval time = 9.0 ms / 3 tokens"
    "\n  eval time = 2000.0 ms / 10 runs' >&2",
    "llama-speculative-simple": 'case "$*" in *"n-max 2"*) n=14;; *) n=4;; esac\n'
    'echo "decoded $n tokens in 2.000 seconds" >&2',
}


@pytest.mark.real
def test_it_races_each_peer_at_its_best(monkeypatch, folders, tmp_path):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr("peers.system.second_start", lambda command: 1.0)
    for name, answer in ANSWERS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{answer}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "prompts.txt").write_text("Hi\nBye\n")
    main = functools.partial(
        runpy.run_path(str(SCRIPTS / "compare_peers.py"))["main"],
        *[tmp_path] * 5,
        *(str(folders[name]) for name in ("llama", "near")),
        tmp_path / "prompts.txt",
    )
    main(max_new_tokens=24)
    table = (tmp_path / "peers.md").read_text()
    assert "| llama.cpp, Q8_0 (draft, k = 2) | 7.0 |" in table
    assert (tmp_path / "peers.png").exists()
    main(max_new_tokens=24)
    assert (tmp_path / "peers.md").read_text() == table
    with pytest.raises(specjax.StorageError, match="another comparison"):
        main(max_new_tokens=32)
