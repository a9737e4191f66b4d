"""Heads against the packages whose formats they are."""

import numpy as np
import pytest

import specjax
from tests.support.heads import LAYER, drafted_logprobs
from tests.support.packages import run_there, write_target
from tests.support.training import train

pytestmark = [pytest.mark.real, pytest.mark.long]

TOKENS = np.random.default_rng(0).integers(256, size=24).tolist()
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 16, "rope_theta": 500.0}
WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 9, "use_sliding_window": True}
THEIRS = {
    "plain": ("speculators", {}, {"norm_before_residual": False}),
    "joint": ("speculators", {"rope_parameters": LLAMA_3}, {"norm_before_fc": True}),
    "each": (
        "speculators",
        {"attention_bias": True},
        {"fc_norm": True, "norm_output": True, "target_layer_ids": [0, 3, 5, 8]},
    ),
    "qwen": ("speculators", {"model_type": "qwen3", "head_dim": 16} | WINDOW, {}),
    "forge": ("specforge", {}, {}),
    "forge-flags": ("specforge", {}, {"fc_norm": True}),
}
OURS = {"new": None, "tuned-joint": "joint", "tuned-qwen": "qwen", "tuned-forge": "forge"}


@pytest.fixture(scope="module")
def made(their_python, tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    write_target(root / "target")

    def run(heads):
        cases = [
            {"package": package, "target": str(root / "target"), "head": str(root / name)}
            | {"tokens": TOKENS, "layer": LAYER | layer, "flags": flags}
            for name, (package, layer, flags) in heads.items()
        ]
        for case in cases:
            if case["package"] == "speculators":
                case["flags"] = {"norm_before_residual": True} | case["flags"]
        run_there(their_python, "other_heads.py", cases)

    run(THEIRS)
    for name, start in OURS.items():
        sizes = {"steps": 2, "held_out": 2} | ({} if start else {"vocab": 100})
        train(root / "target", start and root / start, root / name, head=True, **sizes)
    run(dict.fromkeys(OURS, ("speculators", {}, {})))
    return root


@pytest.mark.parametrize("name", [*THEIRS, *OURS])
def test_the_logits_of_three_steps_are_the_packages(made, backend, name):
    target, head = (specjax.load(made / folder, backend=backend) for folder in ("target", name))
    expected = np.load(made / f"{name}.npy")
    for length in 2, 7, 20:
        # In training, `speculators` holds a window still for all of a round's steps.
        slots = 1 if "qwen" in name and length > 9 else 3
        found = drafted_logprobs(target, head, TOKENS, length)
        np.testing.assert_allclose(found[:slots], expected[:slots, length - 2], atol=2e-3)
