"""What must be right on a device before its speed matters. A new feature adds a row to `CHECKS`.

Each check returns its figures, and raises if they are wrong. The models are tiny, except where the
shape itself chooses a kernel.
"""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from accelerator import shapes, training
from specjax import ops
from specjax.distill import Settings, step
from specjax.distill.students import ModelStudent
from specjax.generation import policies
from specjax.generation.calibration import calibration
from specjax.machine import default_device
from specjax.models.loading import Storage
from specjax.ops import fused
from specjax.ops.formats import FORMATS
from specjax.policies.costs import Costs
from specjax.sampling import distribution
from specjax.testing.basics import expect
from specjax.testing.models import single_pass
from specjax.testing.reference import filtered

_HEADS = {
    "Llama-3.1-8B": fused.Shape(32, 8, 128, "bfloat16"),
    "Llama-3.2-1B": fused.Shape(32, 8, 64, "bfloat16"),
    "Gemma-3-1B": fused.Shape(4, 1, 256, "bfloat16", windows=(None, 512)),
    "Gemma-2-9B": fused.Shape(16, 8, 256, "bfloat16", cap=50.0, windows=(4096,)),
}
_NEAR_TIE = {"float32": 1e-4, "bfloat16": 0.03}
"""How far below the best logit a greedy token may be, by rounding. The logits' deviation is 0.3."""
_LONGEST_PROMPT, _NEW = 1002, 48
"""It crosses 1,024, where plain attention reads more of its cache, and wraps a window's ring."""


def greedy(dtype: str, num_draft: int | str, name: str = "tiny target", tree: int = 0) -> dict:
    """Speculative against plain text. They may part only at a near-tie, as float32 judges it."""
    target = shapes.random_model(name, Storage.choose(dtype, None, "jax"))
    exact = jax.tree.map(lambda x: x.astype(jnp.float32), target)
    exact = replace(exact, dtype="float32", attention=None)
    noise = np.random.default_rng(0)
    draft = jax.tree.map(lambda x: x * noise.normal(1, 0.1, x.shape).astype(x.dtype), target)
    prompts = [noise.integers(target.vocab_size, size=n).tolist() for n in (1, 7, _LONGEST_PROMPT)]
    complete = partial(specjax.generate_batch, target, prompts, max_new_tokens=_NEW)
    with mock.patch.object(policies, "calibration", _as_if_cheap):
        plain, outs = complete(), complete(draft=draft, num_draft=num_draft, tree=tree)
    gap = max(map(partial(_largest_gap, exact), prompts * 2, plain + outs))
    accepted = sum(out.stats.accepted for out in outs)
    expect(gap <= _NEAR_TIE[dtype], f"A greedy token is {gap:.2g} below the best logit.")
    expect(accepted, "No draft was accepted.")
    identical = sum(a.tokens == b.tokens for a, b in zip(plain, outs, strict=True))
    return {
        "attention": target.attention or "xla",
        "identical": f"{identical} of {len(prompts)}",
        "largest_gap": gap,
        "accepted": accepted,
    }


def block_drafter() -> dict:
    """A random DSpark's drafts on this device's attention, against those in float32 on XLA's."""
    storage, random = Storage.choose("bfloat16", None, "jax"), np.random.default_rng(0)
    pair = [make("tiny target", storage) for make in (shapes.random_model, shapes.random_block)]
    exact = jax.tree.map(lambda x: x.astype(jnp.float32) if x.ndim == 2 else x, pair)
    exact = [replace(model, dtype="float32", attention=None) for model in exact]
    tokens = random.integers(pair[0].vocab_size, size=(3, _LONGEST_PROMPT + _NEW), dtype=np.int32)
    lengths = np.array([1, 7, _LONGEST_PROMPT + 20], np.int32)  # the last block crosses 1,024
    found, expected = (
        _block_logits(target, specjax.draft.drafter(head, target), tokens, lengths)
        for target, head in (pair, exact)
    )
    error = float(np.abs(found - expected).max())
    expect(error <= _NEAR_TIE["bfloat16"], f"A draft's logit is {error:.2g} from float32's.")
    return {"attention": pair[1].attention or "xla", "largest_error": error}


@jax.jit
def _block_logits(target, drafter, tokens, lengths):
    """Each slot's logits, with token 1 as every draft."""
    options, k = specjax.Options(), drafter.head.config.drafts
    state = specjax.init(
        jax.random.key(0), target, drafter, tokens, lengths, options, capacity=2048
    )
    given = state.tokens, state.lengths, jnp.full_like(lengths, k), k, target.vocab_size
    context = specjax.draft.Context(*given, lambda logits, *_: (jnp.ones_like(lengths), logits))
    return drafter.propose(state.draft, context)[0].probs


def _as_if_cheap(*models_and_batch) -> Costs:
    """The draft is as large as its target, so by its true costs auto would never run it."""
    costs = calibration(*models_and_batch)
    plain = np.broadcast_to(costs.verify[0], costs.verify.shape)
    return costs._replace(draft=costs.verify[0] / 10, verify=plain)


def _largest_gap(model, prompt: list[int], out: specjax.Completion) -> float:
    text = prompt + out.tokens
    logits = single_pass(model, np.pad(text, (0, _LONGEST_PROMPT + _NEW - len(text))))
    logits = logits[len(prompt) - 1 : len(text) - 1]
    return float((logits.max(-1) - logits[np.arange(len(logits)), out.tokens]).max())


def attention() -> dict:
    """Each attention that the device has against the definition, at real models' heads.

    A CPU's plain attention is the definition, so there a GPU's is run in its place.
    """
    device, errors = default_device(), {}
    platform = "gpu" if device.platform == "cpu" else device.platform
    for name, shape in _HEADS.items():
        errors[f"xla, {name}"] = fused.largest_error("jax", shape, device, 4, platform)
        for kernel in fused.DEFAULTS.get(device.platform), "hopper":
            if kernel and not fused.why_unsuited(kernel, shape, device):
                errors[f"{kernel}, {name}"] = fused.largest_error(kernel, shape, device, tiles=4)
    expect(max(errors.values()) <= fused.TOLERANCE, f"The largest errors are {errors}.")
    return errors


def quantized(name: str) -> dict:
    """A format's product against float32's with the same weights, for a round and for a prompt."""
    kind = FORMATS[name]
    kind.check_device(default_device())
    random = np.random.default_rng(0)
    weight = ops.prepare(random.standard_normal((1024, 2048), np.float32), "jax", name)
    matrix, errors = np.asarray(ops.unpack(weight)), {}
    for rows in 5, 512:
        x = random.standard_normal((rows, 2048), np.float32)
        found, expected = np.asarray(jax.jit(kind.multiply)(weight, x)), x @ matrix.T
        errors[f"{rows} rows"] = float(np.abs(found - expected).max() / expected.std())
    expect(max(errors.values()) < _NEAR_TIE["bfloat16"], f"The largest errors are {errors}.")
    return errors


def law() -> dict:
    """Sampled texts against exact enumeration, and the filters against a sort of 262,144 logits."""
    specjax.testing.check_verifier("block")
    logits, errors = 3 * np.random.default_rng(0).standard_normal(2**18, np.float32), []
    for options in {"top_k": 50}, {"top_p": 0.9}, {"top_k": 1000, "top_p": 0.95}:
        rows = specjax.Options(temperature=1.0, **options).for_rows(1)
        found = jax.jit(distribution)(logits[None, None], rows)[0, 0]
        errors.append(float(np.abs(found - filtered(logits, temperature=1.0, **options)).sum() / 2))
    # A sum in float32 may put the cut of top-p a token or two away, each of about 1e-5.
    expect(max(errors) < 1e-4, f"The filters are {max(errors):.2g} from a sort's.")
    return {"total_variation_of_the_filters": max(errors)}


def train_step() -> dict:
    """With the trainer's defaults, the first loss is float32's, and a few steps lower it."""
    draft = shapes.random_model("tiny draft", Storage.choose("float32", None, "jax"))
    objective, batch = training.defaults(draft.config, None)
    student = ModelStudent(draft, draft, Settings()).initial_parameters(None)
    first = jax.tree.map(lambda x: x[0], batch)
    exact = step.evaluate(objective._replace(dtype="float32"), student, first)
    state, losses = step.initial_state(student, objective), []
    for _ in range(8):
        state, sums, _ = step.train_step_on(objective.placement)(
            objective, state, batch, np.float32(1e-3)
        )
        losses.append(float(sums.loss / sums.tokens))
    expected = float(exact.loss / exact.tokens)
    expect(abs(losses[0] - expected) < 0.01 * expected, f"The loss is {losses[0]}, not {expected}.")
    expect(losses[-1] < losses[0], f"The loss does not fall: {losses}.")
    return {"dtype": objective.dtype, "first_loss": losses[0], "last_loss": losses[-1]}


CHECKS = {
    "greedy in bfloat16": partial(greedy, "bfloat16", 4),
    "greedy in float32": partial(greedy, "float32", 2),
    "greedy under auto": partial(greedy, "bfloat16", "auto"),
    "greedy with a window": partial(greedy, "bfloat16", 2, "tiny window"),
    "greedy with experts": partial(greedy, "bfloat16", 2, "tiny experts"),
    "greedy with recurrent layers": partial(greedy, "bfloat16", 2, "tiny hybrid"),
    "greedy with a tree": partial(greedy, "bfloat16", 2, "tiny window", tree=7),
    "block drafter": block_drafter,
    "attention": attention,
    "eight bits": partial(quantized, "int8"),
    "four bits": partial(quantized, "int4"),
    "sampled law": law,
    "train step": train_step,
}
