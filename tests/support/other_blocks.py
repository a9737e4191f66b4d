"""A program for the environment that has `speculators` and `dflash`. It imports no specjax.

Its argument is a JSON list of cases. Each loads a drafter with the package's own class, and saves
the logits and the confidence of a block at each anchor, with the text as its drafts.
"""

import json
import sys

import numpy as np
import torch
import transformers


def states_of(target, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    return model, model(tokens, output_hidden_states=True).hidden_states


def z_lab(target, head, tokens, anchors):
    from dflash import model as dflash

    config = transformers.AutoConfig.from_pretrained(head)
    model = getattr(dflash, config.architectures[0]).from_pretrained(head, dtype=torch.float32)
    target, states = states_of(target, tokens)
    context, size = dflash.extract_context_feature(states, model.target_layer_ids), model.block_size
    for anchor in anchors:
        block = torch.tensor([[tokens[0, anchor]] + [model.mask_token_id] * (size - 1)])
        scale = config.dflash_config.get("input_embedding_scale", 1)
        hidden = model(
            position_ids=torch.arange(anchor + size)[None],
            noise_embedding=scale * target.get_input_embeddings()(block),
            target_hidden=context[:, :anchor],
        )[:, 1:]
        logits = model.compute_logits(hidden, target.lm_head)
        if selector := getattr(model, "candidate_selector", None):
            given = hidden[0, :, None], logits[0, :, None], tokens[0, anchor : anchor + size - 1]
            _, candidates, q = selector.select(*given, temperature=1)
            logits = torch.zeros_like(given[1]).scatter(-1, candidates, q).log().swapaxes(0, 1)
        yield logits[0], torch.zeros(0)


def speculators(target, head, tokens, anchors):
    """Its forward pass is that of training, so the loss's mask leaves it one anchor to draw."""
    from speculators import SpeculatorModel, SpeculatorModelConfig

    loaded = SpeculatorModel.from_pretrained(head, dtype=torch.float32)
    config = SpeculatorModelConfig.from_pretrained(head)
    config.transformer_layer_config._attn_implementation = "eager"  # which loading resets
    model, (_, states) = type(loaded)(config).eval(), states_of(target, tokens)
    model.load_state_dict(loaded.state_dict())
    context = torch.cat([states[i] for i in model.target_layer_ids], -1)
    for anchor in anchors:
        mask = (torch.arange(tokens.shape[1]) == anchor)[None]
        given = context, tokens, mask, states[-1], torch.zeros_like(tokens)
        hidden, logits, *_ = model._backbone_forward(*given, max_anchors=1)
        hidden, logits = (x[:, int(not config.sample_from_anchor) :] for x in (hidden, logits))
        previous, confidence = tokens[:, anchor : anchor + hidden.shape[1]], torch.zeros(1, 0)
        if markov := getattr(model, "markov_head", None):
            logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
        if judge := getattr(model, "confidence_head", None):
            both = [hidden, markov.prev_embeddings(previous)] if markov else []
            confidence = judge(
                torch.cat(both, -1) if config.confidence_head_with_markov else hidden
            )
        if selector := getattr(model, "candidate_selector", None):
            candidates, scores = selector.select(logits, hidden, previous)
            logits = torch.full_like(logits, -torch.inf).scatter(-1, candidates, scores)
        yield logits[0], confidence[0].sigmoid()


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        read = {"speculators": speculators, "z-lab": z_lab}[case["package"]]
        with torch.no_grad():
            found = read(
                case["target"], case["head"], torch.tensor([case["tokens"]]), case["anchors"]
            )
            logits, confidence = map(torch.stack, zip(*found, strict=True))
        np.savez(case["head"] + ".npz", logprobs=logits.log_softmax(-1), confidence=confidence)
