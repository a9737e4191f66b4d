"""Tiny random models that transformers builds."""

import copy

SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
NO_IDS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
"""Some families' default ids lie outside a tiny vocabulary."""


def randomize(model, scale=0.2):
    import torch

    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += scale * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer += scale * torch.randn_like(buffer)
    return model


def random_model(kind, **changes):
    import transformers

    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | NO_IDS | changes))
    # Only eager attention applies Gemma 2's cap.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomize(model)


def reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([list(tokens)])).logits[0].numpy()
