"""Runs the examples in the docs, with tiny models in place of those on the hub."""

import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

from specjax.cli import main
from specjax.generation.policies import POLICIES

pytestmark = pytest.mark.usefixtures("stand_ins")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "checkpoints/README.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW = "accelerators.md", "distill.md", "extending.md", "heads.md", "lossy.md", "speed.md"
SLOW += "blocks.md", "engine.md", "rollouts.md", "tokenizers.md", "trees.md"
"""Their examples train, sweep, plan, draw many samples or compile for a mesh or a wide batch."""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("specjax ")]


def pages(having):
    marks = dict.fromkeys(SLOW, pytest.mark.real) | {"integrations.md": pytest.mark.extras}
    return [pytest.param(p, marks=marks.get(p.name, ()), id=p.name) for p in PAGES if having(p)]


@pytest.mark.parametrize("page", pages(lambda p: blocks(p, "python")))
def test_python_examples_run(page, monkeypatch):
    monkeypatch.setattr("specjax.testing.verifiers._ROWS", 4000)
    namespace = {"__name__": __name__}
    with mock.patch.dict(POLICIES):  # an example adds to it
        exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), namespace)
    assert "specjax" in namespace


@pytest.mark.parametrize("page", pages(commands))
def test_commands_succeed(page):
    for arguments in commands(page):
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        assert stopped.value.code == 0, arguments


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
