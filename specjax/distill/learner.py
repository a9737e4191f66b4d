"""`specjax.distill.Learner`: keeps a draft up with a target that is being trained."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from specjax.distill import step
from specjax.distill.budget import learning_rate
from specjax.distill.data import responses
from specjax.distill.data.packing import Batch, assign_rows, pack
from specjax.distill.data.shard import Sample
from specjax.distill.defaults import learner_settings
from specjax.distill.models import Given, Models
from specjax.distill.objective import Objective
from specjax.errors import ModelError, NumericalError, OptionError, PromptError, StorageError
from specjax.files import check_version, replacing
from specjax.generation.request import Prompt
from specjax.generation.scoring import Continuation, paired_ids
from specjax.machine import allocating
from specjax.models import Head, Pretrained
from specjax.placement import fetch
from specjax.text.chat import ChatOptions

FORMAT_VERSION = 1

_OF_A_RUN = "data layers vocab max_new_tokens epochs held_out shard_size quantize speculate"
_OF_A_RUN += " head_type head_layers"
"""The settings that say how `train` gets its data or cuts its draft."""


class Update(NamedTuple):
    """What one call of `Learner.update` did.

    Attributes:
        steps: The optimiser's steps.
        tokens: The response tokens that it trained on.
        loss: Their mean loss.
        alpha: The draft's acceptance on them, sum(min(p, q)), each from before its own step.

    Examples:
        >>> import specjax
        >>> specjax.distill.Update(steps=2, tokens=500, loss=0.1, alpha=0.7).alpha
        0.7
    """

    steps: int
    tokens: int
    loss: float
    alpha: float


class Learner:
    """Trains a draft or a head in memory, on the rollouts that its target has just made.

    This is online speculative decoding (Liu et al., arXiv 2310.07177), with the losses and the step
    of `train`. As a policy drifts under reinforcement learning, a frozen draft is accepted less
    often, and this one follows it.

    Args:
        target: A model from `load`.
        draft: The model or the head to start from, or its name. It must not be quantised.
        **settings: Those fields of `Settings` that say how to train, such as `temperature`, `loss`,
            `learning_rate`, `part` and `sequence_length`. The rate warms up and then holds.

    Attributes:
        settings: All of them, with their defaults.
        steps: The optimiser's steps so far.

    Raises:
        OptionError: If a setting is invalid, or is only for `train`.
        ModelError: If the draft does not suit the target, or training does not fit in memory.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> learner = specjax.distill.Learner(target, "HuggingFaceTB/SmolLM2-135M")
        >>> prompts = ["Once upon a time"]
        >>> outs = specjax.generate_batch(target, prompts, n=2, temperature=1.0, max_new_tokens=8)
        >>> learner.update(target, prompts, outs).steps
        1
        >>> draft = learner.draft
    """

    def __init__(self, target: Pretrained, draft: Given, **settings: object) -> None:
        if not isinstance(target, Pretrained) or not isinstance(draft, Given):
            raise OptionError("A Learner takes a target and a draft from specjax.load.")
        if unused := [name for name in _OF_A_RUN.split() if settings.get(name) is not None]:
            raise OptionError(f"{unused[0]} is a setting of train. A Learner is given its data.")
        models = Models(target, draft, False, settings, None)
        self.settings, self.steps = learner_settings(settings, models), 0
        self._student = student = models.load(self.settings)
        self._objective = Objective.of(student.description.config, target.placement, self.settings)
        parameters = student.initial_parameters(None)
        shortlist = None if parameters.shortlist is None else np.asarray(parameters.shortlist)
        self._fixed = student.fixed_weights(shortlist)
        self._state = step.initial_state(parameters, self._objective)
        self._identity = student.fingerprint(student.draft)
        self._draft: Pretrained | Head | None = None

    @property
    def draft(self) -> Pretrained | Any:  # `Any` stands for a `Head`, as in `load`
        """The draft as it is now, to pass as `draft=`. Its shapes never change.

        With the CPU kernels a model is rounded to int8, as the commands decode with it.
        """
        if self._draft is None:
            student, parameters = self._student, self._state.student
            parameters = fetch(parameters) if self._objective.placement.mesh else parameters
            self._draft = student.as_decoded(student.to_draft(parameters))
        return self._draft

    def update(
        self, target: Pretrained, prompts: Iterable[Prompt], completions: Iterable[Continuation]
    ) -> Update:
        """Trains on each completion once, towards the target's distributions at its tokens.

        One pass of the target scores them, so they may have been written under older weights.

        Args:
            target: The target as it is now. It differs from the first only in its weights.
            prompts: Each is a prompt as `generate` takes it.
            completions: As `specjax.score` takes them: one for each prompt, or n for each. Only
                what lies within `sequence_length` of the prompt's start is used.

        Returns:
            The steps, the tokens, and the loss and the acceptance on them.

        Raises:
            PromptError: If `score` would refuse them, or no completion has a token to train on.
            ModelError: If the target is of another shape.
            NumericalError: If the loss was NaN or infinite. The learner is then as before the call.
        """
        first = self._student.target
        if not isinstance(target, Pretrained) or _outline(target) != _outline(first):
            raise ModelError(f"This Learner is for {first.name} with any weights, not {target!r}.")
        placement, totals = self._objective.placement, list[Any]()
        with allocating("training", "Lower the Learner's batch_size or sequence_length."):
            state = jax.tree.map(lambda x: x.copy(), self._state)  # a step uses its state up
            fixed = self._student.fixed_for(target, self._fixed)
            train_step = step.train_step_on(self._objective.placement)
            for batch in self._batches(target, self._samples(target, prompts, completions)):
                rate = learning_rate(self.settings.learning_rate, self.steps + len(totals), 0)
                given = state, step.put_batch(batch, placement), np.float32(rate), fixed
                state, *figures = train_step(self._objective, *given)
                totals.append(figures)
            sums, norm = jax.tree.map(lambda *x: np.sum(x, 0), *fetch(totals))
        if not np.isfinite(sums.loss + norm):
            raise NumericalError("The loss or its gradient was NaN or infinite. Lower the rate.")
        self._state, self._draft, self.steps = state, None, self.steps + len(totals)
        return Update(len(totals), int(sums.tokens), float(sums.loss / sums.tokens), sums.alpha)

    def save(self, path: str | Path) -> None:
        """Writes the trained weights and the optimiser's state to one file, for `restore`.

        Args:
            path: The file. One that is there is replaced only when the new one is whole.

        Raises:
            StorageError: If it cannot be written.
        """
        arrays = {name: np.asarray(fetch(x), order="C") for name, x in _named(self._state).items()}
        facts = {"version": str(FORMAT_VERSION), "steps": str(self.steps), **self._facts()}

        def write() -> None:
            with replacing(Path(path).expanduser(), SafetensorError) as temporary:
                save_file(arrays, temporary, facts)

        self._objective.placement.hosts.first(write)

    def restore(self, path: str | Path) -> None:
        """Goes on from a saved state. The learner must have the same first draft and settings.

        Args:
            path: A file from `save`.

        Raises:
            StorageError: If the file is missing or damaged, or is another learner's.
        """
        path, wanted = Path(path).expanduser(), _named(self._state)
        try:
            with safe_open(path, framework="numpy") as file:
                facts = file.metadata() or {}
                check_version(path, facts["version"], FORMAT_VERSION)
                if others := [name for name, x in self._facts().items() if facts[name] != x]:
                    raise StorageError(f"{path} was saved by a Learner with another {others[0]}.")
                arrays, steps = (
                    {name: file.get_tensor(name) for name in wanted},
                    int(facts["steps"]),
                )
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise StorageError(f"{path} is not a whole saved Learner ({error!s:.200}).") from error
        if any((x.shape, x.dtype) != (arrays[n].shape, arrays[n].dtype) for n, x in wanted.items()):
            raise StorageError(f"{path} is damaged: an array has another shape.")
        leaves = [
            jax.make_array_from_callback(like.shape, like.sharding, arrays[name].__getitem__)
            for name, like in wanted.items()
        ]
        self._state = jax.tree.unflatten(jax.tree.structure(self._state), leaves)
        self._draft, self.steps = None, steps

    def _facts(self) -> dict[str, str]:
        """What a state means nothing without. The rate and the loss may change on the way."""
        settings = self.settings
        return {"draft": self._identity, "part": settings.part, "optimizer": settings.optimizer}

    def _samples(
        self, target: Pretrained, prompts: Iterable[Prompt], completions: Iterable[Continuation]
    ) -> list[Sample]:
        chat, length = ChatOptions.of(vars(self.settings)), self.settings.sequence_length
        samples = [
            Sample(np.concatenate([prompt, new])[:length], len(prompt))
            for prompt, new in paired_ids(target, prompts, completions, chat)
            if len(new) and len(prompt) < length
        ]
        if not samples:
            raise PromptError(
                f"No completion has a token within sequence_length={length} to train on."
            )
        return samples

    def _batches(self, target: Pretrained, samples: list[Sample]) -> Iterator[Batch]:
        """Each step's rows. They are scored only then, since a head's states are large."""
        settings, share = self.settings, self._student.shares_openings
        rows = assign_rows(samples, settings.sequence_length, share)
        rng = np.random.default_rng([settings.seed, self.steps])
        order = rng.permutation(len(rows))
        shape, layers = (settings.accumulate, settings.batch_size), self._student.target_layers
        for start in range(0, len(rows), settings.rows):
            own = [rows[i] for i in order[start : start + settings.rows]]
            scored = iter(responses.score(target, [*itertools.chain(*own)], settings, layers))
            own = [[next(scored) for _ in row] for row in own] + [[]] * (settings.rows - len(own))
            yield pack(own, settings.sequence_length, share).for_update(shape, rng)


def _outline(target: Pretrained) -> tuple[object, ...]:
    return target.config, target.tokenizer, target.mesh


def _named(state: step.TrainState) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
