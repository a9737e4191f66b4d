"""The three ways to generate. They give the same tokens for the same prompt and seed."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Unpack

from specjax.errors import PromptError
from specjax.generation.completion import Completion, Piece
from specjax.generation.job import Job
from specjax.generation.request import Prompt
from specjax.generation.settings import Settings
from specjax.models import Model

_ROUNDS = 16  # between returns to Python, which is when Ctrl-C is heard


def generate(target: Model, prompt: Prompt, **options: Unpack[Settings]) -> Completion:
    """Continues a prompt as the target would, sooner if it has a draft.

    Args:
        target: A model from `load`.
        prompt: Raw text, a list of chat messages, or a list of token ids.
        draft: A smaller model with the same tokenizer, or a `Drafter`. None decodes plainly.
        num_draft: Tokens drafted in each round; 4 by default.
        verifier: "block" (the default), "rejection", or a `Verifier`.
        max_new_tokens: 256 by default.
        temperature: 0, the default, is greedy.
        top_k: Sample from the k likeliest tokens.
        top_p: Sample from the likeliest tokens that hold this much probability.
        stop_tokens: Ids that end the text, in place of the model's own.
        top_logprobs: Also return the logprobs of this many likeliest tokens at each position.
        seed: Makes sampling repeatable.
    """
    return _complete(Job(target, [prompt], 1, options))[0]


def generate_batch(
    target: Model, prompts: Iterable[Prompt], *, batch_size: int = 8, **options: Unpack[Settings]
) -> list[Completion]:
    """Completes any number of prompts, `batch_size` at a time, and returns them in order.

    The options are those of `generate`. `PerPrompt([...])` gives one a value for each prompt.
    """
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise PromptError(f"generate_batch takes a list of prompts, not {prompts!r:.80}.")
    return _complete(Job(target, list(prompts), batch_size, options))


def stream(target: Model, prompt: Prompt, **options: Unpack[Settings]) -> Iterator[Piece]:
    """Like `generate`, but yields a piece for each round. The last holds the whole completion."""
    return (piece for _, piece in Job(target, [prompt], 1, options).run(rounds=1))


def _complete(job: Job) -> list[Completion]:
    finished = {index: piece.completion for index, piece in job.run(_ROUNDS) if piece.completion}
    return [finished[index] for index in range(len(finished))]
