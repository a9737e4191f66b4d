import dataclasses

import numpy as np
import pytest

import specjax
from specjax.measure.estimates import ratio
from specjax.testing.table import Table, toy_model

TARGET = Table(2 * toy_model(0, vocab_size=12).logits, 512)
DRAFT = Table(TARGET.logits + 2 * toy_model(1, vocab_size=12).logits, 512)
PROMPTS = [[i, 1] for i in range(6)]


@pytest.fixture(scope="module")
def found():
    grid = {"verifiers": ["top-k:3"], "temperatures": [0, 0.5, 2], "curve_top_k": 2}
    return specjax.sweep(TARGET, PROMPTS, draft=DRAFT, max_new_tokens=200, **grid)


@pytest.mark.real
def test_the_control_has_no_damage_and_a_lossy_rule_buys_tokens(found):
    plain, exact, lossy, cut = found.verifiers
    assert [row["lossy"] for row in found.verifiers] == [False, False, True, False]
    assert plain["distance_per_token"].value == exact["distance_per_token"].value == 0
    assert abs(plain["log_loss"].value - exact["log_loss"].value) < 4 * exact["log_loss"].error
    assert lossy["tokens_per_round"].value > exact["tokens_per_round"].value
    assert lossy["distance_per_token"].value > 0.1
    assert cut["log_loss"].value < exact["log_loss"].value
    assert [span["end"] for span in lossy["log_loss_by_position"]] == [50, 100, 150, 200]


def test_plain_top_k_is_as_far_from_p_as_the_mass_that_it_drops():
    only = specjax.sweep(
        TARGET, [[3, 4]], draft=DRAFT, verifiers=["top-k:3"], temperatures=[], max_new_tokens=1
    )
    p = np.exp(TARGET.logits[3, 4])
    dropped = np.sort(p)[:-3].sum() / p.sum()
    assert only.verifiers[-1]["distance_per_token"] == (pytest.approx(dropped, abs=1e-5), None)


def test_acceptance_is_the_overlap(found, tmp_path):
    rows = {(row["temperature"], row["top_k"]): row for row in found.temperatures}
    assert list(rows) == [(0, None), (0.5, None), (0.5, 2), (2, None), (2, 2)]
    for row in rows.values():
        assert row["acceptance"].value == pytest.approx(row["overlap"].value, abs=0.04)
    assert rows[2, None]["overlap"].value > rows[2, 2]["overlap"].value + 0.1
    dataclasses.replace(found, verifiers=[]).save(tmp_path)
    assert [plot.name for plot in tmp_path.glob("*.png")] == ["temperatures.png"]
    assert "| Acceptance" in (tmp_path / "tables.md").read_text()


def test_errors_are_of_prompts_and_not_of_tokens():
    assert ratio([100, 0], [100, 100]) == (0.5, 0.5)
    assert ratio([], []) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": None}, "needs a draft"),
        ({"num_draft": "auto"}, "num_draft"),
        ({"num_draft": specjax.policies.DraftPolicy()}, "num_draft"),
        ({"regex": "a+"}, "free text"),
        ({"constraint": object()}, "free text.*constraint"),
        ({"verifiers": "top-k:3"}, "list of names"),
        ({"verifiers": ["top-q:3"]}, "top-q"),
        ({"temperatures": [-1]}, "temperature"),
        ({"answers": ["1"]}, "each of the 6"),
        ({"top_q": 1}, "no option"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(specjax.OptionError, match=message):
        specjax.sweep(TARGET, PROMPTS, **{"draft": DRAFT} | options)
