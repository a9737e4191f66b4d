"""The loaders against the published formulas, written in NumPy on the checkpoint's own names.

test_families.py compares with transformers itself, but needs torch.
"""

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from tests.support import checkpoints
from tests.support.rollout import logits_of

TOKENS = np.arange(30)
AGES = TOKENS[:, None] - TOKENS
EXPONENTS = np.arange(0, 12, 2) / 12


def attention(queries, keys, values, scale, window=np.inf):
    """Each is [tokens, heads, size]."""
    keys, values = (x.repeat(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = np.exp(scale * np.einsum("thd,shd->hts", queries, keys))
    scores *= (AGES >= 0) & (window > AGES)
    weights = scores / scores.sum(-1, keepdims=True)
    return np.einsum("hts,shd->thd", weights, values).reshape(len(TOKENS), -1)


def rotated(x, frequencies):
    pairs = (x[..., :6] + 1j * x[..., 6:]) * np.exp(1j * TOKENS[:, None, None] * frequencies)
    return np.concatenate([pairs.real, pairs.imag], -1)


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def llama(tensors, frequencies, windows=(np.inf, np.inf), gemma=False):
    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * (weight(name) + gemma)

    def weight(name):
        return tensors[f"model.{name}.weight"].astype(np.float64)

    x = weight("embed_tokens")[TOKENS] * (48**0.5 if gemma else 1)
    for i, layer in enumerate(["layers.0", "layers.1"]):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((y @ weight(f"{layer}.self_attn.{n}_proj").T).reshape(30, -1, 12) for n in "qkv")
        if gemma:
            q, k = norm(q, f"{layer}.self_attn.q_norm"), norm(k, f"{layer}.self_attn.k_norm")
        q, k = rotated(q, frequencies[i]), rotated(k, frequencies[i])
        y = attention(q, k, v, (200 if gemma else 12) ** -0.5, windows[i])
        y = y @ weight(f"{layer}.self_attn.o_proj").T
        x = x + (norm(y, f"{layer}.post_attention_layernorm") if gemma else y)
        y = norm(x, f"{layer}.{'pre_feedforward' if gemma else 'post_attention'}_layernorm")
        gate, up = (y @ weight(f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        y = gelu(gate) if gemma else gate / (1 + np.exp(-gate))
        y = (y * up) @ weight(f"{layer}.mlp.down_proj").T
        x = x + (norm(y, f"{layer}.post_feedforward_layernorm") if gemma else y)
    logits = norm(x, "norm") @ tensors.get("lm_head.weight", weight("embed_tokens")).T
    return 9 * np.tanh(logits / 9) if gemma else logits


def assert_loads_as(folder, definition, *arguments, **options):
    expected = definition(load_file(folder / "model.safetensors"), *arguments, **options)
    np.testing.assert_allclose(logits_of(specjax.load(folder), TOKENS), expected, atol=1e-3)


def test_llama_3_slows_only_the_frequencies_that_turn_rarely(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 32}
    base = 500**-EXPONENTS
    smooth = np.interp(32 * base / (2 * np.pi), [1, 4], [0, 1])
    folder = checkpoints.write_llama(tmp_path, rope_theta=500.0, rope_scaling=rope)
    assert_loads_as(folder, llama, [base * (smooth + (1 - smooth) / 8)] * 2)


def test_mistral_has_its_window_on_every_layer(tmp_path):
    folder = checkpoints.write_llama(tmp_path, model_type="mistral", sliding_window=8)
    assert_loads_as(folder, llama, [1e4**-EXPONENTS] * 2, (8, 8))


def test_gemma_3_scales_the_rotary_embedding_of_its_global_layers_only(tmp_path):
    rope = {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "rope_local_base_freq": 300.0}
    frequencies = 300**-EXPONENTS, 1e6**-EXPONENTS / 3
    folder = checkpoints.write_gemma(tmp_path, **rope)
    assert_loads_as(folder, llama, frequencies, (8, np.inf), gemma=True)


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "a trained head"])
def test_a_tied_matrix_under_either_name_and_a_head_that_has_parted_from_it(tmp_path, stored):
    folder = checkpoints.write_llama(tmp_path, tie_word_embeddings=True)
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    if stored != "a trained head":
        checkpoints.edit_tensors(folder, lambda all: all.update({head: all[embedding].copy()}))
    expected = llama(load_file(folder / "model.safetensors"), [1e4**-EXPONENTS] * 2)
    dropped = {"embedding": head, "head": embedding}.get(stored)
    checkpoints.edit_tensors(folder, lambda all: all.pop(dropped, None))
    model = specjax.load(folder)
    assert model.config.tied == (stored != "a trained head")
    np.testing.assert_allclose(logits_of(model, TOKENS), expected, atol=1e-3)


def gpt2(tensors):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def linear(x, name):
        return x @ tensors[f"h.0.{name}.weight"] + tensors[f"h.0.{name}.bias"]

    x = tensors["wte.weight"][TOKENS] + tensors["wpe.weight"][: len(TOKENS)]
    qkv = linear(norm(x, "h.0.ln_1"), "attn.c_attn").reshape(30, 3, 2, 16).swapaxes(0, 1)
    x = x + linear(attention(*qkv, 16**-0.5), "attn.c_proj")
    x = x + linear(gelu(linear(norm(x, "h.0.ln_2"), "mlp.c_fc")), "mlp.c_proj")
    return norm(x, "ln_f") @ tensors["wte.weight"].T


def test_gpt2(folders):
    assert_loads_as(folders["gpt2"], gpt2)
