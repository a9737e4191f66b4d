import json

import numpy as np
import pytest

import specjax
from specjax.draft import drafter
from specjax.generation import calibration, timing
from specjax.models import as_target
from specjax.testing.table import toy_model


@pytest.fixture
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.usefixtures("all_widths")
def test_measured_costs_are_positive_and_never_fall(tiny):
    target = tiny("llama")
    costs = timing.measure(target, drafter([tiny("near"), "lookup"], target), 2, 1)
    assert costs.verify.shape == (2, 2)
    assert all((x > 0).all() and (np.diff(x) >= 0).all() for x in costs[:3])
    assert (costs.verify[1] >= costs.verify[0]).all()


def test_a_draft_with_a_short_context_does_not_seem_free():
    target = toy_model(0, context_length=1024)
    costs = timing.measure(
        as_target(target), drafter(toy_model(1, context_length=100), target), 1, 1
    )
    assert costs.draft[0] == costs.draft[1]


def test_stored_costs_make_a_seed_repeat(tiny, home, monkeypatch):
    options = {"draft": tiny("near"), "temperature": 1.0, "seed": 0, "max_new_tokens": 60}
    first = specjax.generate(tiny("llama"), "abababab", **options)
    monkeypatch.setattr(calibration, "measure", lambda *_: pytest.fail("it measured again"))
    *_, last = specjax.stream(tiny("llama"), "abababab", **options)
    assert first.stats.accepted
    assert last.completion.tokens == first.tokens


@pytest.mark.parametrize(
    "change", [{"draft": "damaged"}, {"draft": [1, -1]}, {"verify": [[1, 1]]}, {"version": 2}]
)
def test_costs_that_cannot_be_used_are_measured_again(tiny, home, change):
    parts = tiny("llama"), drafter("lookup", None), 1
    calibration.calibration(*parts)
    (path,) = home.glob("specjax/calibration/*.json")
    whole = path.read_text()
    path.write_text(json.dumps(json.loads(whole) | change))
    assert calibration.calibration(*parts).verify.shape == (8, 2)
    assert path.read_text() == whole


def test_each_pair_and_batch_has_its_own(tiny, home):
    lookup, model = (drafter(choice, None) for choice in ("lookup", tiny("near")))
    for name, part, batch in [("llama", lookup, 1), ("llama", lookup, 2), ("llama", model, 1)]:
        calibration.calibration(tiny(name), part, batch)
    calibration.calibration(tiny("far"), model, 1)  # other weights cost the same
    assert len(list(home.glob("specjax/calibration/*.json"))) == 3


def test_a_cache_that_cannot_be_written_only_warns(tiny, home, monkeypatch):
    monkeypatch.setattr(calibration, "_unsaved", {})
    (home / "specjax").touch()
    parts = tiny("llama"), drafter("lookup", None), 1
    with pytest.warns(UserWarning, match="Cannot write"):
        first = calibration.calibration(*parts)
    assert calibration.calibration(*parts).verify is first.verify
