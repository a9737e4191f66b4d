"""The train step's speed, on random rows, with the trainer's default settings."""

from time import perf_counter

import jax
import numpy as np

from accelerator.limits import fastest
from specjax.distill import Settings, step
from specjax.distill.data.packing import Batch
from specjax.distill.objective import Objective
from specjax.distill.students import ModelStudent
from specjax.placement import Placement


def defaults(config, mesh) -> tuple[Objective, Batch]:
    """The trainer's own settings for the default device, and a step's worth of random rows."""
    settings = Settings()
    shape = 1, settings.batch_size * (mesh.size if mesh else 1), settings.sequence_length
    objective = Objective.of(config, Placement.on(mesh), settings)
    return objective, _random_rows(shape, settings.top_logprobs, config.vocab_size)


def measure(draft, mesh, flops: float) -> dict:
    """Utilisation counts 6 operations a weight, and attention's, but nothing computed twice."""
    config, devices = draft.config, mesh.size if mesh else 1
    objective, batch = defaults(config, mesh)
    _, rows, length = batch.tokens.shape
    student = ModelStudent(draft, draft, Settings()).initial_parameters(None)
    weights = sum(
        w.size for n, w in student.weights.items() if "layers" in n or n == config.head_name
    )
    state = step.initial_state(student, objective)
    del student
    batch = step.put_batch(batch, objective.placement) if mesh else jax.device_put(batch)

    def update():
        nonlocal state
        state, sums, _ = step.train_step_on(objective.placement)(
            objective, state, batch, np.float32(1e-5)
        )
        return state, sums

    start = perf_counter()
    jax.block_until_ready(update())
    first, seconds = perf_counter() - start, fastest(update, turns=3)
    each = 6 * weights + 6 * config.layers * config.heads * config.head_size * length
    return {
        "rows": rows,
        "tokens_per_second": rows * length / seconds,
        "flop_utilisation": each * rows * length / seconds / (flops * devices),
        "compile_seconds": max(0, first - seconds),
    }


def _random_rows(shape: tuple[int, ...], top: int, vocab: int) -> Batch:
    tokens = np.random.default_rng(0).integers(vocab, size=shape, dtype=np.int32)
    return Batch(
        tokens=tokens,
        positions=np.broadcast_to(np.arange(shape[-1], dtype=np.int32), shape),
        segments=np.zeros(shape, np.int32),
        response=np.ones(shape, bool),
        top_tokens=(tokens[..., None] + np.arange(top, dtype=np.int32)) % vocab,
        top_logprobs=np.full((*shape, top), -np.log(2 * top), np.float32),
    )
