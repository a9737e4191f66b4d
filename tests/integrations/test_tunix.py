"""Against Tunix's own models and its GRPO learner."""

import functools
import importlib

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import specjax
from tests.support import checkpoints

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

SIZES = {"num_layers": 2, "vocab_size": 259, "embed_dim": 48, "hidden_dim": 80, "num_heads": 4}
SIZES |= {"head_dim": 12, "num_kv_heads": 2, "rope_theta": 10**6, "norm_eps": 1e-6}


def mesh_of(device):
    return jax.sharding.Mesh(np.array([[jax.devices()[device]]]), ("fsdp", "tp"))


@pytest.fixture
def tokenizer(folders, transformers):
    path = str(folders["llama"] / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=path, eos_token="</s>", pad_token="<s>"
    )


def pair(family, folder):
    """An actor with random weights, and a target of its shape with others."""
    module = importlib.import_module(f"tunix.models.{family}.model")
    actor = getattr(module, family.title())(module.ModelConfig(**SIZES), rngs=nnx.Rngs(0))
    random = np.random.default_rng(0)
    state = nnx.state(actor, nnx.Param)
    nnx.update(actor, jax.tree.map(lambda x: 0 * x + 0.3 * random.normal(size=x.shape), state))
    extra = {
        "qwen2": {"q_proj.bias": 48, "k_proj.bias": 24, "v_proj.bias": 24},
        "qwen3": {"q_norm.weight": 12, "k_norm.weight": 12},
    }.get(family, {})
    added = {
        f"model.layers.{i}.self_attn.{name}": np.ones(size, np.float32)
        for i in range(2)
        for name, size in extra.items()
    }
    config = {"head_dim": 12, "rms_norm_eps": 1e-6, "rope_theta": 10**6}
    checkpoints.write_llama(folder, model_type=family.replace("llama3", "llama"), **config)
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update(added))
    return actor, specjax.load(folder)


def with_lora(actor):
    import qwix

    provider = qwix.LoraProvider(module_path=".*_proj", rank=2, alpha=4)
    actor = qwix.apply_lora_to_model(actor, provider, rngs=nnx.Rngs(0), **actor.get_model_input())
    nnx.update(actor, jax.tree.map(lambda x: x + 0.05, nnx.state(actor, nnx.LoRAParam)))
    return actor


def assert_on_policy(rollout):
    from tunix.rl.rollout.base_rollout import RolloutConfig

    config = RolloutConfig(8, temperature=1.0, max_prompt_length=12, return_logprobs=True)
    out = rollout.generate(["Hi", "Hi", "Hello you"], config)
    assert out.left_padded_prompt_tokens.shape == (3, 12)
    assert out.text[0] != out.text[1]
    assert out.text != rollout.generate(["Hi", "Hi", "Hello you"], config).text
    padded = [np.pad(x, (0, 8 - len(x)), constant_values=rollout.pad_id()) for x in out.tokens]
    theirs = rollout.get_per_token_logps(out.left_padded_prompt_tokens, np.array(padded))
    for ours, row in zip(out.logprobs, theirs, strict=True):
        np.testing.assert_allclose(ours, row[: len(ours)], atol=2e-3)


@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3"])
def test_rollouts_have_the_actors_logprobs(family, tmp_path, tokenizer):
    from tunix.generate.tokenizer_adapter import TokenizerAdapter

    from specjax.integrations.tunix import Rollout

    actor, target = pair(family, tmp_path)
    given = {"tokenizer": TokenizerAdapter(tokenizer), "draft": target, "num_draft": 3}
    assert_on_policy(Rollout(target, rollout_actor=actor, **given))
    with pytest.raises(specjax.OptionError, match="lora_scale"):
        Rollout(target, rollout_actor=(adapted := with_lora(actor)), **given)
    assert_on_policy(Rollout(target, rollout_actor=adapted, lora_scale=2, **given))


@pytest.mark.parametrize(("lora", "apart"), [(False, False), (False, True), (True, True)])
def test_grpo_trains_with_it(tmp_path, tokenizer, lora, apart):
    """Tunix syncs the weights only if the rollouts are on a mesh apart from the trainer's."""
    from tunix.rl import rl_cluster
    from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
    from tunix.rl.rollout.base_rollout import RolloutConfig

    from specjax.integrations.tunix import Rollout

    actor, target = pair("qwen3", tmp_path)
    learner = specjax.distill.Learner(target, target, sequence_length=64)
    training = {"actor_optimizer": optax.adam(0.01), "eval_every_n_steps": 9, "max_steps": 2}
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh_of(0))
        | {rl_cluster.Role.ROLLOUT: mesh_of(int(apart))},
        rollout_engine=functools.partial(Rollout, target, learner=learner, lora_scale=2),
        training_config=rl_cluster.RLTrainingConfig(**training),
        rollout_config=RolloutConfig(8, max_prompt_length=12),
    )
    cluster = rl_cluster.RLCluster(
        actor=with_lora(actor) if lora else actor,
        reference=nnx.clone(actor),
        tokenizer=tokenizer,
        cluster_config=config,
    )
    name = "model.layers.0.mlp.up_proj.weight"
    before = cluster.rollout.policy.named_weights()[name]

    def reward(prompts, completions, **_):
        return [float(sum(map(str.isascii, text))) for text in completions]

    grpo = GRPOLearner(cluster, reward_fns=[reward], algo_config=GRPOConfig(num_generations=4))
    grpo.train([{"prompts": np.array(["Hi", "Hello"])}] * 2)
    assert learner.steps >= 2
    assert not np.allclose(cluster.rollout.policy.named_weights()[name], before)
    assert_on_policy(cluster.rollout)
