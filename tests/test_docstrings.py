"""Runs the examples in docstrings, with tiny models in place of those on the hub."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import httpx
import pytest

import specjax
from tests.support.provider import reply
from tests.test_surface import public

PACKAGE = Path(specjax.__file__).parent
SLOW = "distill.trainer", "distill.learner", "measure.", "testing."
"""Their examples train or draw many samples."""


def modules_with_examples():
    for path in sorted(PACKAGE.rglob("*.py")):
        name = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        if ">>> " in path.read_text(encoding="utf-8"):
            yield pytest.param(name, marks=[pytest.mark.real] * name.startswith(SLOW))


@pytest.fixture
def stand_in_api(monkeypatch):
    """Every HTTP request gets a completion, and opens no socket."""
    answer = httpx.MockTransport(lambda request: httpx.Response(200, text=reply()["body"]))
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer.handle_request)


@pytest.mark.usefixtures("stand_ins", "stand_in_api")
@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_examples_run(name):
    module = importlib.import_module(f"specjax.{name}".removesuffix(".__init__"))
    results = doctest.testmod(module, optionflags=doctest.ELLIPSIS, verbose=False)
    assert results.attempted
    assert not results.failed


PUBLIC = [pytest.param(value, id=name) for _, name, value in public(specjax) if callable(value)]


@pytest.mark.parametrize("value", PUBLIC)
def test_each_public_name_has_an_example_and_describes_its_arguments(value):
    text = inspect.getdoc(value)
    assert ">>> " in text
    if inspect.isfunction(inspect.unwrap(value)):
        assert re.search(r"^(Returns|Yields|Raises):$", text, re.MULTILINE)
        parameters = inspect.signature(value).parameters.values()
        named = [p.name for p in parameters if p.kind != p.VAR_KEYWORD]
        assert [name for name in named if f"\n    {name}: " not in text] == []
