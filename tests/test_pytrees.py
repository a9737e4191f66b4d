from dataclasses import dataclass, field, make_dataclass

import jax
import pytest

from specjax import verify
from specjax.pytrees import check_pytrees, register_distinct


def test_no_two_verifiers_have_one_structure():
    names = "block", "rejection", "coupled", "top-k:1", "lenience:0.5", "gap:0.5", "typical:0.5"
    structures = [jax.tree.structure(verify.verifier(name)) for name in names]
    assert [structures.count(structure) for structure in structures] == [1] * len(names)


def test_a_distinct_class_keeps_its_static_fields_out_of_the_leaves():
    @register_distinct
    @dataclass(frozen=True)
    class Scaled:
        value: float
        times: int = field(metadata={"static": True})

    assert jax.tree.map(lambda x: x + 1, Scaled(1.0, 3)) == Scaled(2.0, 3)


@pytest.mark.parametrize("alike", [True, False])
def test_programs_are_dropped_only_for_a_part_that_could_pass_for_another(monkeypatch, alike):
    one, other = (
        jax.tree_util.register_dataclass(make_dataclass("Part", fields))(*[1.0] * len(fields))
        for fields in ("x", "y" if alike else "yz")
    )
    confused = jax.tree.structure(one) == jax.tree.structure(other)
    dropped = []
    monkeypatch.setattr(jax, "clear_caches", lambda: dropped.append(True))
    for part in one, one, other, other, one:
        check_pytrees(**{f"part {alike}": part})
    assert len(dropped) == 2 * confused
