"""A program for the environment that has `speculators` and SpecForge. It imports no specjax.

Its argument is a JSON list of cases. Each makes a head if there is none, and saves its logits.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

SLOTS = 3


def randomise(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "verifier" not in name:
            weight.data = 0.15 * torch.randn_like(weight) + (weight.ndim == 1)


def features(target, tokens, layers):
    """transformers' last hidden state is normed, so each is taken from its layer."""
    model, states = transformers.AutoModel.from_pretrained(target, dtype=torch.float32), []
    for part in model.embed_tokens, *model.layers:
        part.register_forward_hook(lambda _, __, out: states.append(out))
    model(tokens)
    return torch.cat([states[i] for i in layers], -1)[:, :-1]


def lists(vocab):
    mask = torch.arange(vocab) % 4 > 0
    return mask, mask.nonzero()[:, 0] - torch.arange(int(mask.sum()))


def speculators_logits(target, head, tokens, layer, flags):
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from speculators.models.eagle3 import Eagle3DraftModel

    if not Path(head).exists():
        config = transformers.AutoConfig.for_model(**layer)
        t2d, d2t = lists(config.vocab_size)
        flags |= {"verifier_name_or_path": target, "draft_vocab_size": len(d2t), "ttt_steps": SLOTS}
        randomise(made := Eagle3DraftModel.from_training_args(config, t2d, d2t, **flags))
        made.save_pretrained(head)
    loaded = SpeculatorModel.from_pretrained(head, dtype=torch.float32)
    config = SpeculatorModelConfig.from_pretrained(head)
    config.transformer_layer_config._attn_implementation = "eager"  # which loading resets
    model, logits = Eagle3DraftModel(config).eval(), []
    model.load_state_dict(loaded.state_dict())
    model.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0]))
    states = features(target, tokens, loaded.target_layer_ids)
    model(states, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=SLOTS)
    return logits


def specforge_logits(target, head, tokens, layer, flags):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    t2d, d2t = lists(layer["vocab_size"])
    config = transformers.AutoConfig.for_model(**layer, **flags, draft_vocab_size=len(d2t))
    randomise(model := LlamaForCausalLMEagle3(config).eval())
    model.t2d, model.d2t = t2d, d2t
    model.save_pretrained(head)
    depth = transformers.AutoConfig.from_pretrained(target).num_hidden_layers
    states = model.project_hidden_states(features(target, tokens, (2, depth // 2, depth - 3)))
    size, cache, logits = states.shape[1], [[], []], []
    mask = torch.full((size, size), -torch.inf).triu(1)[None, None]
    for slot in range(SLOTS):
        embedded = model.embed_input_ids(tokens[:, 1:].roll(-slot, 1))
        states = model.backbone(embedded, states, cache, mask, torch.arange(size)[None])
        logits.append(model.compute_logits(states)[0])
    return logits


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        make = {"speculators": speculators_logits, "specforge": specforge_logits}[case["package"]]
        given = case["target"], case["head"], torch.tensor([case["tokens"]])
        with torch.no_grad():
            found = torch.stack(make(*given, case["layer"], case["flags"])).log_softmax(-1)
        np.save(case["head"] + ".npy", found.numpy())
