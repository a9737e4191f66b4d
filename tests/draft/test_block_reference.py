"""Block drafters against the packages whose formats they are."""

import numpy as np
import pytest

import specjax
from tests.support import blocks
from tests.support.heads import forced_drafts
from tests.support.packages import run_there, write_target
from tests.support.training import train

pytestmark = [pytest.mark.real, pytest.mark.long]

TOKENS, ANCHORS = np.random.default_rng(0).integers(256, size=32).tolist(), [1, 6, 20]
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
SHORT, LONG = (SLIDING | {"sliding_window": size} for size in (9, 64))
"""`speculators` measures a window from the anchor, and z-lab, as specjax does, from each row."""
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 4.0}
OWN = blocks.config_of("z-lab", "dflash")["dflash_config"] | {"target_layer_ids": [1, 4]}
TAPS = {"aux_hidden_state_layer_ids": [2, 5]}
THEIRS = {
    "z-lab": ("dflash", "z-lab", {"dflash_config": OWN, "layer": {"rope_scaling": YARN}}),
    "z-lab-usual-taps": ("dflash", "z-lab", {"dflash_config": {"mask_token_id": 7}}),
    "z-lab-scaled": ("dflash", "z-lab", {"dflash_config": OWN | SCALES, "layer": SHORT}),
    "z-lab-both-ways": ("dflash", "z-lab", {"is_causal": False, "layer": SHORT}),
    "z-lab-2": ("dflash2", "z-lab", {}),
    "dflash": ("dflash", "speculators", TAPS | {"layer": LONG}),
    "dflash-from-anchor": ("dflash", "speculators", {"sample_from_anchor": True, "trimmed": True}),
    "dflash2": ("dflash2", "speculators", {"layer": LONG}),
    "dspark": ("dspark", "speculators", {"trimmed": True, "layer": {"model_type": "llama"}}),
    "dspark-fill-in": ("dspark", "speculators", {"sample_from_anchor": False}),
}
OURS = {
    "new-dflash": {"head_type": "dflash", "vocab": 100},
    "new-dspark": {"head_type": "dspark", "head_layers": 2},
    "tuned-z-lab": {"draft": "z-lab"},
    "tuned-dspark": {"draft": "dspark"},
}


@pytest.fixture(scope="module")
def made(their_python, tmp_path_factory):
    root = tmp_path_factory.mktemp("blocks")
    target, packages = write_target(root / "target"), dict.fromkeys(OURS, "speculators")
    verifier = {"name_or_path": str(target), "architectures": ["LlamaForCausalLM"]}
    origin = {"algorithm": "dflash", "default_proposal_method": "greedy", "verifier": verifier}
    origin["proposal_methods"] = [{"proposal_type": "greedy", "speculative_tokens": 3}]
    for name, (method, packages[name], flags) in THEIRS.items():
        is_flat = packages[name] == "z-lab"
        own = {"num_target_layers": 8} if is_flat else {"speculators_config": origin}
        blocks.write_block(root / name, method, packages[name], **flags | own)
    for name, settings in OURS.items():
        start, settings = settings.get("draft"), {n: x for n, x in settings.items() if n != "draft"}
        train(target, start and root / start, root / name, steps=2, held_out=2, **settings)
    given = {"target": str(target), "tokens": TOKENS, "anchors": ANCHORS}
    cases = [given | {"package": x, "head": str(root / name)} for name, x in packages.items()]
    run_there(their_python, "other_blocks.py", cases)
    return root


@pytest.mark.parametrize("name", [*THEIRS, *OURS])
def test_the_logits_and_the_confidence_are_the_packages(made, backend, name):
    target, head = (specjax.load(made / folder, backend=backend) for folder in ("target", name))
    expected = np.load(made / f"{name}.npz")
    for anchor, logprobs, confidence in zip(ANCHORS, *expected.values(), strict=True):
        assert len(logprobs) == head.config.drafts
        found = forced_drafts(target, head, TOKENS, anchor + 1, len(logprobs))
        np.testing.assert_allclose(found.probs.clip(-99), logprobs.clip(-99), atol=2e-4)
        if head.config.confidence:
            np.testing.assert_allclose(found.confidence, confidence, atol=1e-5)
