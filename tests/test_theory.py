import numpy as np
import pytest

from specjax import OptionError, theory


@pytest.mark.parametrize(
    ("alpha", "k", "speed", "operations"),
    [(0.6, 2, 1.96, 1.53), (0.8, 5, 3.69, 1.63), (0.9, 2, 2.71, 1.11), (0.9, 10, 6.86, 1.60)],
)
def test_table_1_of_leviathan_et_al(alpha, k, speed, operations):
    assert theory.speedup(alpha, k, 0) == pytest.approx(speed, abs=0.005)
    assert theory.operations(alpha, k, 0) == pytest.approx(operations, abs=0.005)


def test_the_ends_of_the_range():
    assert theory.expected_tokens(1.0, 4) == 5
    assert theory.expected_tokens(0.0, 4) == 1
    assert theory.expected_tokens(0.7, 0) == 1


def test_acceptance_is_the_overlap():
    assert theory.acceptance(np.array([0.6, 0.4]), np.array([0.8, 0.2])) == pytest.approx(0.8)


def test_the_drafts_cost_counts_once_for_each_draft():
    assert theory.speedup(0.5, 2, cost=0.2) == pytest.approx(1.75 / 1.4)
    assert theory.operations(0.5, 2, cost=0.2) == pytest.approx(3.4 / 1.75)


def test_the_best_number_of_drafts():
    assert theory.best_num_draft(0.6, 0.1) == 3  # 2, 3 and 4 give 1.63, 1.67 and 1.65
    assert theory.best_num_draft(0.1, 0.5) == 0
    assert theory.best_num_draft(0.9, 0.0, limit=7) == 7


@pytest.mark.parametrize("arguments", [(1.2, 4, 0), (0.5, -1, 0), (0.5, 4, -1)])
def test_values_out_of_range(arguments):
    with pytest.raises(OptionError):
        theory.speedup(*arguments)
