"""GRPO (Shao et al., arXiv 2402.03300) with speculative rollouts, in specjax and Optax alone.

A LoRA learns to go on with a story without the letter e. A `Learner` keeps the draft up with it.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import specjax

POLICY, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENINGS = ["At dawn, a tall man", "Long ago, a small fox", "That night, our ship", "On Monday, I"]
GROUP, NEW_TOKENS, LENGTH = 4, 40, 48
RANK, ADAPTED = 8, 8
"""The LoRA is on the last MLPs' outputs, so that the backward pass is short."""
OPTIMIZER = optax.adam(5e-3)


def reward(text):
    """The share of the distinct words that have no e. Saying one word again gains nothing."""
    words = [word for word in text.lower().split() if word.isalpha()]
    return len({word for word in words if "e" not in word}) / max(len(words), NEW_TOKENS / 2)


def new_lora(model):
    weights, random, lora = model.named_weights(), np.random.default_rng(0), {}
    for name in [name for name in weights if "down_proj" in name][-ADAPTED:]:
        (outputs, inputs), module = weights[name].shape, name.removesuffix(".weight")
        lora[f"{module}.lora_A"] = jnp.asarray(random.normal(size=(RANK, inputs)) / inputs**0.5)
        lora[f"{module}.lora_B"] = jnp.zeros((outputs, RANK))
    return lora


@jax.jit
def improve(lora, state, base, tokens, weights):
    """With one update for each batch, GRPO's ratio is 1 and its clipping never acts."""

    def loss(lora):
        model = base.with_weights(lora, lora_scale=1.0)
        positions = jnp.broadcast_to(jnp.arange(LENGTH), tokens.shape)
        logits, _ = model(tokens, positions, model.init_cache(*tokens.shape))
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return (weights[:, 1:] * surprise).sum() / len(tokens)

    updates, state = OPTIMIZER.update(jax.grad(loss)(lora), state)
    return optax.apply_updates(lora, updates), state


def batch_of(prompts, outs, rewards):
    """The texts, and for each new token its text's advantage over its length."""
    groups = rewards.reshape(-1, GROUP)
    advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-6)
    tokens, weights = np.zeros((len(outs), LENGTH), np.int32), np.zeros((len(outs), LENGTH), "f")
    for row, (out, advantage) in enumerate(zip(outs, advantages.flat, strict=True)):
        prompt = prompts[row // GROUP]
        text = [*prompt, *out.tokens][:LENGTH]
        tokens[row, : len(text)] = text
        weights[row, len(prompt) : len(text)] = advantage / len(out.tokens)
    return tokens, weights


def rollouts(policy, prompts, draft, seed):
    options = {"temperature": 1.0, "max_new_tokens": NEW_TOKENS, "batch_size": GROUP}
    return specjax.generate_batch(policy, prompts, n=GROUP, draft=draft, seed=seed, **options)


def train(steps):
    """Yields the policy, the prompts, the draft and the mean reward of each step."""
    base, trainable = specjax.load(POLICY), specjax.load(POLICY, backend="jax", dtype="float32")
    learner = specjax.distill.Learner(base, DRAFT, sequence_length=4 * LENGTH, batch_size=1)
    prompts, lora = [base.tokenizer.encode(text) for text in OPENINGS], new_lora(base)
    state = OPTIMIZER.init(lora)
    for step in range(steps):
        policy = base.with_weights(lora, lora_scale=1.0)
        outs = rollouts(policy, prompts, learner.draft, seed=step)
        rewards = np.array([reward(out.text) for out in outs])
        print(
            f"Step {step}: reward {rewards.mean():.2f}, {json.dumps(outs[0].text):.70}", flush=True
        )
        yield policy, prompts, learner.draft, rewards.mean()
        lora, state = improve(lora, state, trainable, *batch_of(prompts, outs, rewards))
        learner.update(policy, prompts, outs)


def main(steps: int = 25, out: Path | None = None) -> None:
    """--out is a new folder for the policy of the last rollouts."""
    for step, (policy, *_) in enumerate(train(steps), 1):
        if out and step == steps:
            policy.save(out)


if __name__ == "__main__":
    specjax.cli.run(main)
