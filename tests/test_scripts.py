"""The recipes, with tiny models in place of those on the hub, and tiny budgets."""

import runpy
from pathlib import Path

import pytest

import specjax
from tests.support.hub import pretending
from tests.support.training import PROMPTS, SMALL

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def script(monkeypatch, folders, tmp_path):
    hub = pretending(lambda name: folders["near" if "135M" in name else "llama"])

    def briefly(*models, train=specjax.distill.train, **settings):
        cuts = {name: size for name, size in [("layers", 1), ("vocab", 100)] if name in settings}
        tiny = SMALL | cuts | {"steps": 1, "minutes": None, "prompts": settings["prompts"]}
        return train(*models, **settings | tiny)

    monkeypatch.setattr(specjax.distill, "train", briefly)
    monkeypatch.chdir(tmp_path)
    with hub:
        yield lambda name: runpy.run_path(str(SCRIPTS / f"{name}.py"))["main"]


@pytest.mark.parametrize(
    ("name", "out"), [("align_base_draft", "aligned"), ("cheaper_draft", "cheaper")]
)
def test_a_recipe_runs_without_prompts(script, name, out):
    script(name)()
    assert specjax.load(f"checkpoints/{out}").tokenizer


@pytest.mark.real
def test_the_recipe_for_a_head_runs_without_prompts(script):
    script("train_head")()
    assert specjax.load("checkpoints/head").description.is_head


def test_compare_drafts(script, capsys):
    script("compare_drafts")("a/target", ["a/135M"], task=["qa"])
    assert "| a/135M | 0." in capsys.readouterr().out


@pytest.mark.real
def test_compare_verifiers(script, capsys):
    script("compare_verifiers")("a/target", "a/135M", count=2)
    assert "| coupled | " in capsys.readouterr().out


@pytest.mark.real
def test_worst_case(script, capsys):
    script("worst_case")("a/target", "a/135M", batch=[2], turns=1, max_new_tokens=8)
    assert "\n| 2 | " in capsys.readouterr().out


def test_batch_scaling(script, capsys):
    script("batch_scaling")("a/target", [8, 16])
    assert capsys.readouterr().out.endswith("| 0 |\n")


@pytest.mark.real
def test_compare_losses(script, capsys):
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    script("compare_losses")(Path("prompts.txt"), seeds=1)
    assert capsys.readouterr().out.count("| hybrid |") == 4
