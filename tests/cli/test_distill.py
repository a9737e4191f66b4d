import dataclasses
import inspect
import json

import pytest

from specjax.cli import distill, main
from specjax.distill import Result, Settings
from tests.support.training import PROMPTS, SMALL


def test_every_setting_is_a_flag():
    assert {f.name for f in dataclasses.fields(Settings)} <= {
        *inspect.signature(distill).parameters
    }


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["distill", *map(str, arguments)])
    return stopped.value.code, *capsys.readouterr()


@pytest.mark.real
def test_it_trains_on_a_file_once_it_has_a_budget_that_will_do(folders, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("id,ask\n" + "".join(f"1,{p}\n" for p in PROMPTS))
    arguments = ["--target", folders["llama"], "--draft", folders["far"], "--out", tmp_path / "run"]
    arguments += ["--prompts", tmp_path / "a.csv", "--field", "ask", "--json"]
    for name in "sequence_length", "max_new_tokens", "held_out", "shard_size":
        arguments += f"--{name.replace('_', '-')}", SMALL[name]  # as other runs, to share programs
    code, _, errors = run(capsys, *arguments, "--minutes", 1e-4)
    assert code and "Give at least --minutes" in errors
    code, output, errors = run(capsys, *arguments, "--steps", 1)
    assert (code, json.loads(output)["steps"]) == (0, 1)
    assert "will take about" in errors and "held-out acceptance" in errors


@pytest.mark.parametrize(
    ("after", "more", "last_line"),
    [
        (0.8, (), "Use it with --draft mine"),
        (0.6, (), "keep that one"),
        (0.71, ("--layers", 4), "specjax plan --target large --draft small --draft mine"),
        (0.01, ("--layers", 4), "do not use it"),
    ],
)
def test_the_closing_advice_follows_the_measurement(monkeypatch, capsys, after, more, last_line):
    alphas = {"alpha_before": 0.7, "alpha_after": after, "held_out_alpha": after}
    alphas |= {"speedup_before": 1.4, "speedup_after": 2 * after, "margin_of_gain": 0.05}
    result = Result(**alphas, held_out_alpha_start=0.1, best_step=5, steps=5, tokens=9, seconds=1)
    monkeypatch.setattr("specjax.distill.train", lambda **_: result)
    _, output, _ = run(capsys, "--target", "large", "--draft", "small", "--out", "mine", *more)
    assert last_line in output.splitlines()[-1]
    assert ("Use it" in output) == (after > 0.75)
    assert f"1.40 before, {2 * after:.2f} after" in output
