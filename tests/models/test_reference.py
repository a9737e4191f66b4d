"""Against transformers, on real checkpoints."""

import numpy as np
import pytest

import specjax
from tests.support.hub import require
from tests.support.reference import reference_logits
from tests.support.rollout import logits_of

pytestmark = pytest.mark.real

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "Why is the sky blue? 你好 🦜"}]


@pytest.mark.parametrize(("name", "prompt"), [(SMOL, CHAT), ("gpt2", "The capital of France is")])
def test_logits_and_greedy_text(transformers, backend, name, prompt):
    require(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    whole = reference.generate(**inputs, do_sample=False, max_new_tokens=32)[0].tolist()
    start = inputs["input_ids"].shape[1]

    model = specjax.load(name, dtype="float32", backend=backend)
    out = specjax.generate(model, prompt, max_new_tokens=32)
    assert model.tokenizer.encode(prompt) == whole[:start]
    assert out.tokens == whole[start:]
    assert out.text == tokenizer.decode(whole[start:], skip_special_tokens=True)
    np.testing.assert_allclose(
        logits_of(model, whole), reference_logits(reference, whole), atol=2e-3
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("HuggingFaceTB/SmolLM3-3B", "model.safetensors.index.json"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "model.safetensors"),
    ],
)
def test_greedy_text_is_that_of_transformers_up_to_a_near_tie(transformers, name, weights):
    """In bfloat16, as users run it. transformers reads the text once, in float32."""
    require(name, weights=weights)
    model, tokenizer = specjax.load(name), transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert model.tokenizer.encode(CHAT) == prompt
    out = specjax.generate(model, CHAT, max_new_tokens=48)
    drafted = specjax.generate(model, CHAT, draft=model, num_draft=4, max_new_tokens=48)
    assert (drafted.tokens, drafted.stats.acceptance_rate) == (out.tokens, 1)
    del model
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    logits = reference_logits(reference, prompt + out.tokens)[len(prompt) - 1 : -1]
    gaps = logits.max(-1) - logits[np.arange(len(logits)), out.tokens]
    assert gaps.max() < 0.05


@pytest.mark.parametrize(
    ("target", "draft", "prompt", "plain_jax"),
    [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", SMOL, CHAT, False),
        ("gpt2", "distilgpt2", "The sea is", True),
    ],
)
def test_a_real_draft_gives_the_plain_text(target, draft, prompt, plain_jax):
    require(target, draft)
    target = specjax.load(target, backend="jax" if plain_jax else None)
    draft = specjax.load(draft, backend=target.backend, quantize=None if plain_jax else "int8")
    out = specjax.generate(target, prompt, draft=draft, max_new_tokens=48)
    assert out.tokens == specjax.generate(target, prompt, max_new_tokens=48).tokens
    assert 0.4 < out.stats.alpha < 1
