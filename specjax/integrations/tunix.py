"""A rollout engine for Tunix."""

import re
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from specjax.distill import Learner
from specjax.errors import ModelError, OptionError, needing_extra
from specjax.generation import Completion, generate_batch
from specjax.models import Pretrained

with needing_extra("tunix", "specjax.integrations.tunix"):
    from tunix.rl import common, reshard
    from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

__all__ = ["Rollout"]

_NAMES = {
    r"embedder\.input_embedding": "model.embed_tokens.weight",
    r"final_norm\.w": "model.norm.weight",
    r"lm_head\.w": "lm_head.weight",
    r"(layers\.\d+)\.attn\.([qkvo]_proj|[qk]_norm)\.w": r"model.\1.self_attn.\2.weight",
    r"(layers\.\d+)\.attn\.([qkv])_bias": r"model.\1.self_attn.\2_proj.bias",
    r"(layers\.\d+\.mlp\.\w+_proj)\.kernel": r"model.\1.weight",
    r"(layers\.\d+\.\w+_layernorm)\.w": r"model.\1.weight",
}
"""From the names of Tunix's Llama 3, Qwen2 and Qwen3 to those of their checkpoints."""


class Rollout(BaseRollout):
    """Writes Tunix's rollouts with exact speculation, in the trainer's own process.

    Give `ClusterConfig` a `functools.partial` of it, with `target` and any options, as its
    `rollout_engine`. The cluster gives the other arguments.

    Args:
        target: The actor's checkpoint, from `specjax.load`, which also sets the rollouts' mesh and
            format. Its weights are replaced by the actor's.
        rollout_actor: A Llama 3, Qwen2 or Qwen3 of Tunix.
        tokenizer: Tunix's adapter.
        mesh: The actor's mesh.
        rollout_config: Unused, since each call brings its own.
        lora_scale: The alpha over the rank of the actor's LoRA, if it has one.
        learner: Gives the draft, and is trained on each batch of rollouts.
        **options: Those of `generate_batch`, such as `draft` and `batch_size`.

    Attributes:
        policy: The target with the weights of the latest rollouts.
        completions: Those of the latest call, with their statistics.

    Raises:
        ModelError: If the actor has a weight that the target lacks, or one of another shape.
        OptionError: If a LoRA has no `lora_scale`, or both `learner` and `draft` are given.
    """

    def __init__(
        self,
        target: Pretrained,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None = None,
        rollout_config: RolloutConfig | None = None,
        lora_scale: float | None = None,
        learner: Learner | None = None,
        **options: Any,
    ) -> None:
        if learner and "draft" in options:
            raise OptionError("A learner gives the draft, so leave out draft.")
        self.policy, self.completions = target, list[Completion]()
        self._actor, self._tokenizer, self._options = rollout_actor, tokenizer, options
        self._lora_scale, self._learner, self._calls = lora_scale, learner, 0
        self._followed: list[weakref.ref[Array]] = []
        self._follow_actor()

    def generate(
        self, prompts: list[str], rollout_config: RolloutConfig, **_: object
    ) -> RolloutOutput:
        """As in Tunix's own sampler, the end token is left out and logprobs follow temperature."""
        self._follow_actor()
        config, ids = rollout_config, [self._encode(prompt) for prompt in prompts]
        options = {
            "max_new_tokens": config.max_tokens_to_generate,
            "temperature": config.temperature,
            "top_p": config.top_p,
            "top_k": config.top_k,
            "stop_tokens": config.eos_tokens or [self.eos_id()],
            "seed": self._next_seed(config.seed),
        }
        if self._learner:
            options["draft"] = self._learner.draft
        self.completions = outs = generate_batch(self.policy, ids, **options | self._options)
        if self._learner:
            self._learner.update(self.policy, ids, outs)
        sizes = [len(out.tokens) - (out.tokens[-1] in options["stop_tokens"]) for out in outs]
        cut = list(zip(outs, sizes, strict=True))
        logprobs = [np.array(out.sampling_logprobs[:size], np.float32) for out, size in cut]
        width = max(config.max_prompt_length, *map(len, ids))
        return RolloutOutput(
            text=[out.text for out in outs],
            logits=None,
            tokens=[np.array(out.tokens[:size], np.int32) for out, size in cut],
            left_padded_prompt_tokens=np.array(
                [[self.pad_id()] * (width - len(prompt)) + prompt for prompt in ids], np.int32
            ),
            logprobs=logprobs if config.return_logprobs else None,
        )

    def get_per_token_logps(
        self, prompt_tokens: Int[Array, "batch prompt"], completion_tokens: Int[Array, "batch new"]
    ) -> Float[Array, "batch new"]:
        """By the actor itself, so that they round as the trainer's do."""
        return common.compute_per_token_logps(
            *nnx.split(self._actor),
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            pad_id=self.pad_id(),
            eos_id=self.eos_id(),
        )

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        if filter_types is not None:
            params = reshard.reshard_pytree(params, nnx.state(self._actor, filter_types))
        nnx.update(self._actor, params)

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        return self._actor

    def _follow_actor(self) -> None:
        """Tunix announces no new weights when the trainer shares the actor, so this looks."""
        arrays = jax.tree.leaves(nnx.state(self._actor, nnx.Param))
        if [id(held()) for held in self._followed] != list(map(id, arrays)):
            weights = dict(_named_weights(self._actor))
            self.policy = self.policy.with_weights(weights, lora_scale=self._lora_scale)
            self._followed = list(map(weakref.ref, arrays))

    def _encode(self, prompt: str) -> list[int]:
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return list(self._tokenizer.dedup_bos_ids(start + self._tokenizer.encode(prompt)))

    def _next_seed(self, given: Any) -> int:
        """Each call has noise of its own, and a run repeats. Tunix's seed may be a JAX key."""
        self._calls += 1
        is_key = jax.dtypes.issubdtype(getattr(given, "dtype", int), jax.dtypes.prng_key)
        words = np.ravel(jax.random.key_data(given) if is_key else 0 if given is None else given)
        return int(np.random.SeedSequence([*words.tolist(), self._calls]).generate_state(1)[0])


def _named_weights(actor: nnx.Module) -> Iterator[tuple[str, Array]]:
    """Tunix keeps a matrix as inputs by outputs, with an axis for the attention heads."""
    for path, variable in nnx.to_flat_state(nnx.state(actor, nnx.Param)):
        own, _, factor = ".".join(map(str, path)).partition("_lora_")
        name, array = _checkpoint_name(own), variable[...]
        if array.ndim > 1 and "embed_tokens" not in name:
            has_one_output_axis = factor == "a" or (not factor and "o_proj" in name)
            array = array.reshape(
                (-1, array.shape[-1]) if has_one_output_axis else (len(array), -1)
            ).T
        yield (name.replace("weight", f"lora_{factor.upper()}") if factor else name), array


def _checkpoint_name(own: str) -> str:
    for pattern, name in _NAMES.items():
        if found := re.fullmatch(pattern, own):
            return found.expand(name)
    raise ModelError(f"The actor has the weight {own}. Rollout reads Llama 3, Qwen2 and Qwen3.")
