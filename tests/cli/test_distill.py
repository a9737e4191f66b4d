import dataclasses
import inspect
import json

import pytest

from specjax.cli import distill, main
from specjax.distill import Settings
from tests.support.training import PROMPTS, SMALL


def test_every_setting_is_a_flag():
    assert {f.name for f in dataclasses.fields(Settings)} <= {
        *inspect.signature(distill).parameters
    }


@pytest.mark.real
def test_it_trains_on_a_file_within_a_budget_of_minutes(folders, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("id,question\n" + "".join(f"1,{p}\n" for p in PROMPTS))
    arguments = ["--target", folders["llama"], "--draft", folders["far"], "--out", tmp_path / "run"]
    arguments += ["--prompts", tmp_path / "a.csv", "--field", "question", "--minutes", 1e-4]
    for name in "sequence_length", "max_new_tokens", "held_out", "shard_size":
        arguments += f"--{name.replace('_', '-')}", SMALL[name]  # as other runs, to share programs
    with pytest.raises(SystemExit) as stopped:
        main(["distill", "--json", *map(str, arguments)])
    output = capsys.readouterr()
    assert (stopped.value.code, json.loads(output.out)["steps"]) == (0, 1)
    for text in "will take about", "held-out acceptance", "over its budget":
        assert text in output.err
