"""What the real GPU compiler makes of two layers of Llama's shapes."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from specjax.ops.hopper import OLDEST_JAX

pytestmark = pytest.mark.compiler

SCRIPT = Path(__file__).parents[2] / "scripts/inspect_compiled.py"


def inspect(flags, prelude=""):
    """`prelude` runs once the script's imports are done, to plant a fault."""
    code = (
        f"import runpy, sys; sys.path.insert(0, {str(SCRIPT.parent)!r})\n"
        f"script = runpy.run_path({str(SCRIPT)!r})\n{prelude}\nscript['run'](script['main'])"
    )
    command = [sys.executable, "-c", code, "--json", "--layers", "2", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_lean(found):
    faults = "cache_bytes_copied", "weight_bytes_copied", "sorts", "tf32_products"
    assert {name: found[name] for name in faults if found[name]} == {}


def test_a_layer_is_at_most_12_kernels_and_4_more_to_split_a_blocks_attention():
    for found in inspect("--devices 1 --program layer --attention cudnn"):
        assert 4 < found["kernels_for_a_token"] <= 12
        assert 4 < found["kernels_for_a_block"] <= 16


@pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX, reason="It cannot compile that kernel.")
@pytest.mark.parametrize("flags", ["--batch 1", "--batch 8"])
def test_with_the_hopper_kernel_a_block_takes_no_more_than_a_token(flags):
    (found,) = inspect(f"--devices 1 --program layer --attention hopper {flags}")
    assert 4 < found["kernels_for_a_block"] <= found["kernels_for_a_token"] <= 12


@pytest.mark.parametrize(
    "flags",
    [
        "--program round --batch 8 --k 2",
        "--program round --batch 8 --k 7 --block",
        "--program round --batch 1 --k 3 --tree 15",
        "--program round --batch 8 --k 3 --tree 15 --block",
        "--program plain --batch 8 --dtype float32",
        "--program round --batch 1 --k 2 --pair experts",
        "--program plain --batch 8 --pair experts --quantize int8",
        "--program round --batch 1 --k 2 --pair hybrid --layers 4 --attention xla",
    ],
)
def test_a_round_is_one_graph_and_copies_nothing(flags):
    (found,) = inspect(f"--devices 1 {flags}")
    assert_lean(found)
    assert (found["graphs"], found["outside_graphs"]) == (1, {})


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_round_widens_no_weights_in_memory(quantize):
    (found,) = inspect(f"--devices 1 --batch 1 --program round --k 3 --quantize {quantize}")
    assert_lean(found)
    assert (found["graphs"], found["outside_graphs"]) == (1, {})
    assert found["temporary_bytes"] < 2 * 4096 * 4096 / 2  # half of the target's smallest matrix


def test_a_prompt_widens_four_bit_weights_a_matrix_at_a_time():
    flags = "--devices 1 --batch 1 --program prefill --quantize int4 --prefill-capacity 4096"
    (found,) = inspect(flags)
    assert_lean(found)
    assert found["temporary_bytes"] < 2 * 2 * 28672 * 4096  # the largest, and all activations


def test_auto_waits_at_most_twice():
    (found,) = inspect("--devices 1 --program auto --batch 1")
    assert_lean(found)
    assert found["graphs"]
    assert found["waits"] <= 2


def test_on_four_devices_a_layer_sums_twice_and_the_logits_are_gathered():
    (found,) = inspect("--devices 4 --program plain --batch 8")
    assert_lean(found)
    assert found["collectives"] == {"all-reduce": 1 + 2 * 2, "all-gather": 1}
    assert found["waits"] == 0


@pytest.mark.parametrize("flags", ["--batch 1", "--batch 8", "--batch 1 --attention xla"])
def test_prefill_needs_little_beside_a_long_cache(flags):
    (found,) = inspect(f"--devices 1 --program prefill {flags}")
    assert_lean(found)
    assert found["temporary_bytes"] < 0.4e9  # less than these layers' caches for one row


def test_the_train_step_multiplies_in_bfloat16():
    for found in inspect("--program train"):
        assert found["tf32_products"] == 0
        assert bool(found["collectives"]) == (found["devices"] > 1)


def test_the_report_shows_each_fault_where_there_is_one():
    faults = """
import jax, sys
from specjax.ops import caches, xla
sys.modules["specjax.ops.attention"]._ON_A_GPU["jax"] = caches.KeyValues.empty
sys.modules["specjax.sampling.keys"].short_scan = jax.lax.scan
sys.modules["specjax.sampling.distribution"]._top = lambda x, *_: x >= x.sort()[..., -9:-8]
xla.product = lambda contract, a, b: contract(a, b)
"""
    (found,) = inspect("--devices 1 --program plain --batch 8 --dtype float32", faults)
    half_of_each_cache = 2 * 2 * (8 * 8 * 2048 * 128 * 4)
    assert found["cache_bytes_copied"] == half_of_each_cache
    assert found["waits"] == 1
    assert found["sorts"]
    assert found["tf32_products"]
