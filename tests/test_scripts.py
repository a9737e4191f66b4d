"""The scripts, with tiny models in place of those on the hub, and tiny budgets."""

import dataclasses
import json
import os
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

import specjax
from tests.support.checkpoints import write_llama
from tests.support.training import PROMPTS
from tests.support.training import train as train_briefly

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def script(monkeypatch, stand_ins):
    monkeypatch.syspath_prepend(SCRIPTS)
    return lambda name: runpy.run_path(str(SCRIPTS / f"{name}.py"))["main"]


@pytest.fixture
def train(monkeypatch):
    """Stands in for `train`. It takes the same arguments, and its result has the same fields."""
    names = [field.name for field in dataclasses.fields(specjax.distill.Result)]
    result = SimpleNamespace(**{name: [0.5] if "slots" in name else 0.5 for name in names})
    stand_in = mock.create_autospec(specjax.distill.train, return_value=result)
    monkeypatch.setattr(specjax.distill, "train", stand_in)
    return stand_in


@pytest.mark.parametrize("name", ["align_base_draft", "cheaper_draft", "train_head"])
def test_a_recipe_calls_train_rightly(script, train, capsys, name):
    script(name)()
    assert train.call_args.kwargs.get("loss", "js") in specjax.distill.losses.BY_NAME
    assert "0.500" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["audit_int8", "audit_power", "compare_formats", "structured_output"]
)
def test_a_script_that_is_too_slow_to_run_still_imports(script, name):
    assert script(name).__doc__


def test_schema_coverage_counts_and_resumes(script, capsys):
    schemas = [{"type": "integer"}, {"properties": {"a": {"$dynamicRef": "#"}}}]
    Path("in.jsonl").write_text("".join(json.dumps({"schema": x}) + "\n" for x in schemas))
    for _ in range(2):
        script("schema_coverage")("a/target", Path("in.jsonl"), Path("out.jsonl"), generations=0)
        printed = capsys.readouterr().out
        assert "Accepted: 1 of 2" in printed
        assert "Valid walks: 30 of 30.\nRefused 1: The keyword $dynamicRef" in printed


@pytest.mark.real
def test_long_life(script, capsys):
    script("long_life")(calls=1)
    assert "\n| 1 | " in capsys.readouterr().out


def test_compare_drafts(script, capsys, monkeypatch):
    """The draft is not quantised, so that its programs are those of the commands' tests."""
    monkeypatch.setattr(specjax, "load", lambda name, load=specjax.load, **_: load(name))
    script("compare_drafts")("a/target", ["a/135M"], task=["qa"], num_draft=4)
    assert "| a/135M | 0." in capsys.readouterr().out


@pytest.mark.real
def test_compare_drafts_times_a_trimmed_draft(script, capsys, folders):
    train_briefly(folders["llama"], folders["near"], "trimmed", vocab=32, steps=1)
    script("compare_drafts")(str(folders["llama"]), ["./trimmed"], task=["qa"], limit=1, timed=1)
    assert re.search(r"\| ./trimmed \| 0.\d+ \| [\d.]+ \| \d", capsys.readouterr().out)


@pytest.mark.real
def test_grpo_saves_its_policy_and_is_measured(script, capsys):
    script("grpo")(steps=2, out=Path("policy"))
    assert specjax.generate(specjax.load("./policy"), "Hi", max_new_tokens=2).tokens
    script("measure_grpo")(steps=1)
    assert "\n| 0 | " in capsys.readouterr().out


@pytest.mark.real
def test_measure_engine(script, capsys, folders):
    models = str(folders["llama"]), str(folders["near"])
    script("measure_engine")(*models, count=2, max_new_tokens=4, turns=1)
    printed = capsys.readouterr().out
    assert (printed.count("| 2 of 2 |"), printed.count(", 0 compiled.")) == (3, 3)


@pytest.mark.real
def test_soak_server(script, capsys, tmp_path):
    folder = write_llama(tmp_path / "long", max_position_embeddings=4096)
    script("soak_server")(str(folder), requests=80)
    assert "WRONG" not in capsys.readouterr().out


@pytest.mark.real
def test_compare_verifiers(script, capsys):
    script("compare_verifiers")("a/target", "a/135M", count=2)
    assert "| coupled | " in capsys.readouterr().out


@pytest.mark.real
def test_worst_case(script, capsys):
    script("worst_case")("a/target", "a/135M", batch=[2], turns=1, max_new_tokens=8)
    assert "\n| 2 | " in capsys.readouterr().out


@pytest.fixture
def known_shapes(monkeypatch, tiny):
    """Batches take the shapes of cli/test_batch.py, and so share its programs."""

    def generate_batch(*arguments, real=specjax.generate_batch, **options):
        shapes = {"draft": tiny("near"), "num_draft": 4, "batch_size": 3, "max_new_tokens": 8}
        return real(*arguments, **options | shapes)

    monkeypatch.setattr(specjax, "generate_batch", generate_batch)


@pytest.mark.usefixtures("known_shapes")
def test_batch_scaling(script, capsys):
    script("batch_scaling")("a/target", [8, 16])
    assert capsys.readouterr().out.endswith("| 0 |\n")


@pytest.mark.real
def test_compare_training(script, capsys):
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    variants = ["{}", '{"average": true, "prompt_scores": true}']
    base = '{"part": "adapters", "shard_size": 4, "max_new_tokens": 8, "shards": 1}'
    script("compare_training")("a/target", "a/135M", Path("prompts.txt"), variants, base, 0)
    assert capsys.readouterr().out.count("| 0 | 0.00 | 0.0 | 0.") == 2


@pytest.mark.real
def test_time_start(script, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ["XDG_CACHE_HOME"])  # so that it is put back
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    script("time_start")()
    assert "| Longer request, to its second round's end | " in capsys.readouterr().out


@pytest.mark.real
@pytest.mark.parametrize(
    ("options", "row"),
    [({"temperature": 1.0}, "fixed tree of 3"), ({"speed": True}, "trees allowed")],
)
def test_trees_are_compared_with_chains(script, capsys, options, row):
    script("compare_trees")(
        prompts=Path("question.jsonl"), max_new_tokens=16, tree=3, chain=2, **options
    )
    assert re.search(rf"\| {row} \|.* [1-4]\.\d\d \|", capsys.readouterr().out)
