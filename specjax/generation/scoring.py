"""`specjax.score`: the target's log-probabilities of given completions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from specjax.errors import NumericalError, OptionError, PromptError, located
from specjax.generation.completion import Completion
from specjax.generation.reading import read_texts
from specjax.generation.request import Prompt, encode
from specjax.machine import allocating
from specjax.models import Model, Target, as_target
from specjax.ops import Block
from specjax.programs import program
from specjax.pytrees import check_pytrees
from specjax.sampling.values import check_whole, is_whole, real
from specjax.text.chat import ChatOptions

Continuation = Completion | Prompt


@dataclass(frozen=True, kw_only=True)
class Score:
    """What the target makes of one completion.

    Attributes:
        tokens: The completion's ids.
        logprobs: Each one's log-probability, given the prompt and the tokens before it.
        is_greedy: Whether each is the likeliest token in its place, so that greedy decoding would
            write the whole completion.

    Examples:
        >>> import specjax
        >>> (found,) = specjax.score(specjax.testing.toy_model(0), [[0]], [[1, 2]])
        >>> found.tokens, len(found.logprobs)
        ([1, 2], 2)
    """

    tokens: list[int]
    logprobs: list[float]
    is_greedy: bool


def score(
    target: Model,
    prompts: Iterable[Prompt],
    completions: Iterable[Continuation],
    *,
    temperature: float = 1.0,
    batch_size: int = 8,
    template_args: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
    allow_special: bool = False,
) -> list[Score]:
    """Scores completions in teacher-forced passes of the target, with no decoding.

    The figures agree with `Completion.logprobs` up to rounding. A mesh divides each batch over its
    "data" axis. If it spans several hosts, all of them give the same arguments.

    Args:
        target: A model from `load`, or any `Model`.
        prompts: Each is a prompt as `generate` takes it.
        completions: Each is a `Completion`, a list of ids or text. Text is encoded by itself, with
            no end token. There is one for each prompt, or n for each, as `generate_batch` gives.
        temperature: Divides the logits. It gives the `sampling_logprobs` of decoding at that
            temperature with no other option.
        batch_size: The number that are read at once.
        template_args: As in `generate`.
        continue_final_message: As in `generate`.
        allow_special: As in `generate`.

    Returns:
        A score for each completion, in order.

    Raises:
        PromptError: If a prompt or a completion is malformed, the two do not fit in the context
            together, or their numbers do not match.
        OptionError: If another argument is out of range.
        NumericalError: If the target's logits are NaN.

    Examples:
        >>> import numpy as np, specjax
        >>> target = specjax.testing.toy_model(0)
        >>> out = specjax.generate(target, [0, 1], max_new_tokens=4)
        >>> (found,) = specjax.score(target, [[0, 1]], [out])
        >>> found.is_greedy, np.allclose(found.logprobs, out.logprobs)
        (True, True)
    """
    model, chat = (
        as_target(target),
        ChatOptions(template_args, continue_final_message, allow_special),
    )
    check_pytrees(target=model)
    check_whole("batch_size", batch_size, least=1)
    if (divisor := real("temperature", temperature, " above 0", lambda t: t > 0)).ndim:
        raise OptionError("temperature takes one number.")
    hosts = model.placement.hosts
    pairs = hosts.own(paired_ids, model, prompts, completions, chat)
    hosts.require_alike("prompts or completions", lambda: [[*map(list, pair)] for pair in pairs])
    texts = [np.concatenate(pair) for pair in pairs]
    # Texts of like length share a batch, which leaves the least padding.
    order = sorted((i for i, (_, new) in enumerate(pairs) if len(new)), key=lambda i: len(texts[i]))
    scores = [Score(tokens=[], logprobs=[], is_greedy=True) for _ in pairs]
    found = read_texts(
        model,
        lambda *chunk: _score_chunk(*chunk, model.placement.put(divisor)),
        [texts[i][:-1] for i in order],
        [texts[i][1:] for i in order],
        max(1, min(batch_size, 1 << (len(order) - 1).bit_length())),
    )
    with allocating(f"scoring a batch of {batch_size}", "Lower batch_size."):
        for i, columns in zip(order, found, strict=True):
            logprobs, is_best = (column[len(pairs[i][0]) - 1 :] for column in columns)
            if np.isnan(logprobs).any():
                raise NumericalError(f"The target's logits were NaN or infinite in completion {i}.")
            tokens, is_greedy = pairs[i][1].tolist(), bool(is_best.all())
            scores[i] = Score(tokens=tokens, logprobs=logprobs.tolist(), is_greedy=is_greedy)
    return scores


def paired_ids(
    target: Target,
    prompts: Iterable[Prompt],
    completions: Iterable[Continuation],
    chat: ChatOptions,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ids of each completion, after those of its prompt."""
    asked, written = _listed("prompts", prompts), _listed("completions", completions)
    if bool(asked) != bool(written) or len(written) % max(1, len(asked)):
        raise PromptError(
            f"There are {len(written)} completions of {len(asked)} prompts. Give the same number "
            "of each prompt."
        )
    pairs, n = [], len(written) // max(1, len(asked))
    for index, prompt in enumerate(asked):
        with located(f"Prompt {index}"):
            ids = encode(target, prompt, ChatOptions.of(chat._asdict(), prompt))
        for place in range(index * n, (index + 1) * n):
            with located(f"Completion {place}"):
                pairs.append((ids, _completion_ids(target, written[place], len(ids))))
    return pairs


def _listed(name: str, given: object) -> list:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise PromptError(f"{name} must be a list, not {given!r:.80}.")
    return list(given)


def _completion_ids(target: Target, given: Any, prompt_length: int) -> np.ndarray:
    if isinstance(given, str):
        if target.tokenizer is None:
            raise PromptError("This model has no tokenizer.json. Give token ids.")
        given = target.tokenizer.encode_continuation(given)
    given = given.tokens if isinstance(given, Completion) else given
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple) or not all(map(is_whole, given)):
        raise PromptError(f"It must be a Completion, text or a list of ids, not {given!r:.80}.")
    if outside := [token for token in given if not 0 <= token < target.vocab_size]:
        last = target.vocab_size - 1
        raise PromptError(f"It has the id {outside[0]}, but the model's are 0 to {last}.")
    # The last token is only predicted, so it needs no position of its own.
    if prompt_length + len(given) - 1 > target.context_length:
        raise PromptError(
            f"Its {len(given)} tokens and its prompt's {prompt_length} do not fit in the model's "
            f"context of {target.context_length}."
        )
    return np.array(given, np.int32)


@program(donate=["cache"])
def _score_chunk(
    target: Target,
    block: Block,
    cache: PyTree,
    following: Int[Array, "rows length"],
    temperature: Float[Array, ""],
) -> tuple[tuple[Array, Array], PyTree]:
    output = target.read_block(block, cache)
    logits = output.logits.astype(jnp.float32) / temperature
    chosen = jnp.take_along_axis(logits, following[..., None], -1)[..., 0]
    found = chosen - jax.nn.logsumexp(logits, -1), chosen == logits.max(-1)
    return found, target.commit_block(output.cache, block)
