"""Tiny random EAGLE-3 heads for the tiny Llama, and their logits from the decoder."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import specjax
from specjax.draft import Context
from tests.support.checkpoints import VOCAB

LAYER = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
KEPT = np.flatnonzero(np.arange(VOCAB) % 4)


def write_head(folder, *, specforge=False, made_for=None, layer=None, **flags):
    shapes = {"self_attn.q_proj": (48, 96), "self_attn.o_proj": (48, 48), "mlp.down_proj": (48, 64)}
    shapes |= {f"self_attn.{name}_proj": (24, 96) for name in "kv"}
    shapes |= {f"mlp.{name}_proj": (64, 48) for name in ("gate", "up")}
    shapes |= dict.fromkeys(["hidden_norm", "input_layernorm", "post_attention_layernorm"], (48,))
    shapes = {f"{'midlayer' if specforge else 'layers.0'}.{n}": s for n, s in shapes.items()}
    shapes |= {"fc": (48, 144), "norm": (48,), "lm_head": (len(KEPT), 48)}
    if flags.get("fc_norm"):
        shapes |= {f"fc_norm.{i}": (48,) for i in range(3)}
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": (0.15 * random.normal(size=shape) + (len(shape) == 1)).astype(np.float32)
        for name, shape in shapes.items()
    }
    tensors |= {"d2t": KEPT - np.arange(len(KEPT)), "t2d": np.isin(np.arange(VOCAB), KEPT)}
    config = {
        "speculators_model_type": "eagle3",
        "speculators_config": {"verifier": {"name_or_path": made_for}},
        "transformer_layer_config": LAYER | (layer or {}),
        "eagle_aux_hidden_state_layer_ids": [1, 2, 1],
    }
    if specforge:
        config = LAYER | {"architectures": ["LlamaForCausalLMEagle3"]}
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 0]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(config | {"draft_vocab_size": len(KEPT)} | flags)
    )
    save_file(tensors, folder / "model.safetensors")
    return folder


def drafted_logprobs(target, head, tokens, length, slots=3):
    """[slots, draft vocab]: after a prompt of that length, with the next tokens as its drafts."""
    return forced_drafts(target, head, tokens, length, slots).probs


def forced_drafts(target, head, tokens, length, slots):
    """That row's proposal, with those logprobs as its `probs`."""
    made = _forced(target, specjax.draft.drafter(head, target), np.asarray(tokens), length, slots)
    made = jax.tree.map(lambda x: np.asarray(x)[0], made)
    return made._replace(probs=made.probs[:, head.tokens])


@jax.jit(static_argnums=4)
def _forced(target, drafter, tokens, length, slots):
    state = specjax.init(
        jax.random.key(0),
        target,
        drafter,
        tokens[None],
        length[None],
        specjax.Options(),
        capacity=64,
    )

    def sample(logits, drafts, slot):
        return tokens[length + slot][None], jax.nn.log_softmax(logits)

    rows = state.tokens, state.lengths, jnp.array([slots])
    return drafter.propose(state.draft, Context(*rows, slots, target.vocab_size, sample))[0]
