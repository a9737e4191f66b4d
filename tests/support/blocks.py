"""Tiny random block drafters for the tiny Llama, in each package's format."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.checkpoints import VOCAB
from tests.support.heads import KEPT, LAYER

QWEN = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2, "head_dim": 16}
BLOCK, MASK, RANK = 4, 7, 8
MARKOV = {"markov_rank": RANK, "markov_head_type": "vanilla", "enable_confidence_head": True}
MARKOV |= {"confidence_head_with_markov": True}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK}
SELECTOR |= {"selector_top_k": 16}


def config_of(package, method, layer=None):
    """Each reads the target's embedding and its first layer's output."""
    layer, own = QWEN | (layer or {}), {"block_size": BLOCK, "mask_token_id": MASK}
    own |= {"dspark": MARKOV, "dflash2": SELECTOR}.get(method, {})
    if package == "speculators":
        own |= {"aux_hidden_state_layer_ids": [0, 1], "transformer_layer_config": layer}
        return own | {"speculators_model_type": method}
    own |= {"target_layer_ids": [-1, 0]}
    if package == "z-lab":
        name = "DFlash2DraftModel" if method == "dflash2" else "DFlashDraftModel"
        return layer | {"architectures": [name], "num_target_layers": 2, "dflash_config": own}
    no_heads = {"markov_rank": 0, "enable_confidence_head": False}
    return layer | no_heads | own | {"architectures": ["Qwen3DSparkModel"], "num_target_layers": 2}


def write_block(folder, method="dspark", package="speculators", trimmed=False, layer=None, **flags):
    each = {"self_attn.q_proj": (64, 48), "self_attn.o_proj": (48, 64), "mlp.down_proj": (48, 64)}
    each |= {f"self_attn.{name}_proj": (32, 48) for name in "kv"}
    each |= {f"self_attn.{name}_norm": (16,) for name in "qk"}
    each |= {f"mlp.{name}_proj": (64, 48) for name in ("gate", "up")}
    each |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (48,))
    shapes = {f"layers.{i}.{name}.weight": shape for i in range(2) for name, shape in each.items()}
    shapes |= {"fc.weight": (48, 96), "hidden_norm.weight": (48,), "norm.weight": (48,)}
    drafted = len(KEPT) if trimmed else VOCAB
    if method == "dspark":
        shapes |= {"markov_head.markov_w1.weight": (VOCAB, RANK)}
        shapes |= {"markov_head.markov_w2.weight": (drafted, RANK)}
        shapes |= {"confidence_head.proj.weight": (1, 48 + RANK), "confidence_head.proj.bias": (1,)}
    if method == "dflash2":
        for name in (f"layers.{i}.{part}_conv" for i in range(2) for part in ("attention", "mlp")):
            shapes |= {
                f"{name}.base_kernel": (2, 2, 48),
                f"{name}.kernel_projection.weight": (12, 48),
            }
        shapes |= {
            f"candidate_selector.{x}cessor_codebook": (VOCAB, RANK) for x in ("prede", "suc")
        }
        shapes |= {"candidate_selector.hidden_projection.weight": (RANK, 48)}
    shapes |= {"lm_head.weight": (drafted, 48)} if trimmed else {}
    random = np.random.default_rng(0)
    tensors = {
        name: (0.15 * random.normal(size=shape) + (len(shape) == 1)).astype(np.float32)
        for name, shape in shapes.items()
    }
    if trimmed:
        tensors |= {"d2t": KEPT - np.arange(len(KEPT)), "t2d": np.isin(np.arange(VOCAB), KEPT)}
    config = config_of(package, method, layer) | {"draft_vocab_size": drafted} | flags
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
