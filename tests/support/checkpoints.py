"""Tiny random checkpoints in Hugging Face's layout."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from specjax.models.families import FAMILIES, Fields, mtp

END, VOCAB = 256, 259
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def write_tokenizer(folder, *, shift=0, template=TEMPLATE, added=("</s>", "<s>")):
    """A token for each byte, whose id is the byte plus `shift`, and then the added tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {b: chr(b) for b in printable} | {b: chr(256 + i) for i, b in enumerate(others)}
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocab = {letter: (byte + shift) % 256 for byte, letter in letters.items()}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": END + i, "content": text, "special": True, **flags}
            for i, text in enumerate(added)
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    settings = {"eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_llama(folder, *, noise=0.0, dtype=np.float32, vocab=VOCAB, width=48, **changes):
    mlp, keys = width * 5 // 3, width // 2
    config = {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "eos_token_id": END,
    }
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    if changes.get("model_type") == "gemma3_text":
        layer |= {f"{side}_feedforward_layernorm": (width,) for side in ("pre", "post")}
        layer |= {f"self_attn.{name}_norm": (12,) for name in "qk"}
    shapes = {f"model.layers.{i}.{n}.weight": s for i in range(2) for n, s in layer.items()}
    shapes["model.norm.weight"] = (width,)
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = (vocab, width)
    return _write(write_tokenizer(folder), config | changes, shapes, noise, dtype)


def write_gemma(folder, **changes):
    """Its first layer has a window of 8."""
    config = {"head_dim": 12, "query_pre_attn_scalar": 200, "sliding_window": 8}
    config |= {"sliding_window_pattern": 2, "final_logit_softcapping": 9.0}
    return write_llama(folder, model_type="gemma3_text", **config | changes)


def write_family(folder, kind, *, noise=0.0, parts=(), **changes):
    """Any family, with the tensors that specjax expects. Other tests check those."""
    config = {"model_type": kind, "vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 80}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"max_position_embeddings": 512, "eos_token_id": END} | changes
    shapes = {
        family.body * (name != "lm_head.weight") + name: shape
        for family in (FAMILIES[kind], *parts)
        for source in family.all_sources(family.config(Fields(config, kind))).values()
        for name, shape in source.parts.items()
    }
    return _write(write_tokenizer(folder), config, shapes, noise, np.float32)


def write_hybrid(folder, **changes):
    """Qwen3.5 with experts: a layer of DeltaNet, one of attention, and its MTP layer."""
    config = {"full_attention_interval": 2, "head_dim": 16, "linear_num_key_heads": 2}
    config |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 68}
    config |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    config |= {"shared_expert_intermediate_size": 24}
    return write_family(folder, "qwen3_5_moe_text", parts=[mtp.FAMILY], **config | changes)


def write_gemma4(folder):
    """It has everything that any size has: embeddings for each layer, borrowed keys and experts."""
    config = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 8, "num_hidden_layers": 3}
    config |= {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    config |= {"hidden_size_per_layer_input": 12, "num_kv_shared_layers": 1}
    config |= {"attention_k_eq_v": True, "enable_moe_block": True, "num_experts": 4}
    config |= {"top_k_experts": 2, "moe_intermediate_size": 20}
    return write_family(folder, "gemma4_text", **config)


def write_gpt2(folder):
    width = 32
    config = {"model_type": "gpt2", "vocab_size": VOCAB, "n_embd": width, "n_head": 2}
    config |= {"n_layer": 1, "n_positions": 512, "eos_token_id": END}
    modules = {
        "h.0.ln_1": (width,),
        "h.0.attn.c_attn": (width, 3 * width),
        "h.0.attn.c_proj": (width, width),
        "h.0.ln_2": (width,),
        "h.0.mlp.c_fc": (width, 4 * width),
        "h.0.mlp.c_proj": (4 * width, width),
        "ln_f": (width,),
    }
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in modules.items()}
    shapes |= {"wte.weight": (VOCAB, width), "wpe.weight": (512, width)}
    return _write(write_tokenizer(folder, template=None), config, shapes, 0.0, np.float32)


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path)


def _write(folder, config, shapes, noise, dtype):
    tensors = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        base, extra = (np.random.default_rng([seed, i]).normal(size=shape) for i in (0, 1))
        scale = 0.2 * (base + noise * extra)
        tensors[name] = (scale + (len(shape) == 1 and name.endswith(("weight", "scalar")))).astype(
            dtype
        )
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
