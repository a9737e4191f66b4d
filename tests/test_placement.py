import jax
import numpy as np
import pytest

from specjax.generation.bundles import bundle, unbundle
from specjax.placement import Placement, Resident

GPU = Placement("gpu")
CUBLAS, UNTUNED = {"xla_gpu_enable_triton_gemm": False}, {"xla_gpu_autotune_level": 0}


@pytest.mark.parametrize(
    ("shape", "dtype", "flags", "expected"),
    [
        ((16, 8), "float16", "", CUBLAS | UNTUNED),
        ((16, 8), "float16", "--xla_gpu_autotune_level=4", CUBLAS),
        ((16, 8), "float16", "--xla_gpu_enable_triton_gemm=true", {}),
        ((17, 8), "float16", "", {}),
        ((16, 8), "int8", "", {}),
    ],
)
def test_a_gpus_products_go_to_cublas_if_it_copies_nothing(
    monkeypatch, shape, dtype, flags, expected
):
    monkeypatch.setenv("XLA_FLAGS", flags)
    weights = [np.zeros(shape, dtype), np.zeros(3)]
    assert GPU.compiler_options(weights) == expected
    assert Placement("cpu").compiler_options(weights) == {}


def test_resident_arrays_are_sent_again_only_when_they_change():
    resident = Resident(Placement.on())
    first = resident.of({"budget": np.array([1, 2], np.int32)})
    assert resident.of({"budget": np.array([1, 2], np.int32)}) is first
    assert resident.of({"budget": np.array([1, 0], np.int32)})["budget"].tolist() == [1, 0]


def test_a_bundle_keeps_every_bit():
    floats = np.array([[-0.0, np.nan, 1e-40], [-np.inf, 1.5, 2]], np.float32)
    arrays = {"floats": floats, "counts": np.array([-1, 7], np.int32), "left out": None}
    found = unbundle(np.asarray(jax.jit(bundle)(arrays)), arrays)
    facts = [jax.tree.map(lambda x: (x.shape, x.dtype, x.tobytes()), t) for t in (found, arrays)]
    assert facts[0] == facts[1]
