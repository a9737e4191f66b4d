"""The three ways to generate. They give the same tokens for the same prompt and seed."""

import contextlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Unpack

from specjax.errors import PromptError
from specjax.generation.completion import Completion, Piece
from specjax.generation.job import Job
from specjax.generation.request import Prompt, prepare
from specjax.generation.settings import Settings
from specjax.generation.sharing import pool_requests
from specjax.models import Model, as_target


def generate(target: Model, prompt: Prompt, **options: Unpack[Settings]) -> Completion:
    """Continues a prompt as the target would, and sooner if it is given a draft.

    Under an exact verifier, greedy output is the target's own text, and sampled output has the
    target's distribution (Leviathan et al., 2023; Chen et al., 2023).

    Args:
        target: A model from `load`.
        prompt: Raw text, a list of chat messages, or a list of token ids.
        draft: A smaller model, a head such as EAGLE-3, or "mtp" for the target's own MTP layer;
            "lookup"; a list of one of the former and "lookup"; or a `Drafter`. None decodes
            plainly.
        num_draft: Tokens drafted in each round. By default "auto": as many as pay, down to none.
            It may also be a `DraftPolicy`.
        tree: Check a tree of this many drafts, no deeper than `num_draft`. Under "auto" it allows
            trees up to this size, which are then used only where they pay.
        verifier: "block" (the default), "rejection" or "coupled", which are exact; "top-k:3",
            "lenience:0.5", "gap:0.6" or "typical:0.09", which change the output and draft 4 tokens
            a round by default; or a `Verifier`.
        max_new_tokens: 256 by default.
        min_new_tokens: Nothing ends the text within this many tokens.
        temperature: 0, the default, is greedy.
        top_k: Sample from the k likeliest tokens.
        top_p: Sample from the likeliest tokens that hold this much probability.
        min_p: Sample from tokens with this share of the likeliest one's probability.
        repetition_penalty: Above 1, discourages the tokens of the prompt and the output.
        presence_penalty: Taken from the logit of each token in the output.
        frequency_penalty: The same, for each time that it is there.
        logit_bias: A dict from ids to what is added to their logits. -inf bans a token.
        stop: A string, or several, that ends the text and is left out of it.
        stop_tokens: Ids that end the text, in place of the model's own.
        json_schema: A dict or a Pydantic model. The text is then JSON that is valid against it.
        regex: Or a regex that the whole text matches.
        constraint: Or a `Constraint`.
        top_logprobs: Also return the logprobs of this many likeliest tokens at each position.
        seed: Makes sampling repeatable.
        template_args: Variables of the chat template, such as `tools` and `enable_thinking`.
        continue_final_message: Go on from the assistant's opening words, which end the chat.
        allow_special: Let special tokens that are spelt in a chat's messages act as
            control tokens. Otherwise they are ordinary text.
        cache: A `PromptCache`, to go on from an earlier call without reading it again.

    Returns:
        The text and its tokens, their log-probabilities, and statistics.

    Raises:
        PromptError: If the prompt is empty, malformed or too long for the model.
        OptionError: If an option is unknown or out of range.
        ModelError: If the draft does not suit the target, or the caches would not fit in memory.
        NumericalError: If the target's logits are NaN or infinite.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> draft = specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> out = specjax.generate(target, "Once upon a time", draft=draft, max_new_tokens=8)
        >>> out.text == specjax.generate(target, "Once upon a time", max_new_tokens=8).text
        True
    """
    return _complete(checked_job(target, [prompt], 1, options))[0]


def generate_batch(
    target: Model,
    prompts: Iterable[Prompt],
    *,
    batch_size: int = 8,
    n: int = 1,
    **options: Unpack[Settings],
) -> list[Completion]:
    """Completes any number of prompts. As soon as one ends, the next takes its row of the batch.

    On a mesh of several hosts, each calls it with prompts of its own, or all with the same.

    Args:
        target: A model from `load`.
        prompts: Each is a prompt as `generate` takes it.
        batch_size: The number that are decoded at once.
        n: The samples to draw of each prompt, which is read only once.
        **options: Those of `generate`. `PerPrompt` gives one a value for each prompt.

    Returns:
        The completions, in the order of the prompts: the first one's samples, then the second's.

    Raises:
        SpecjaxError: As `generate` does. Every prompt and option is checked before any is decoded,
            except for the size of a later prompt's grammar.

    Examples:
        >>> import specjax
        >>> target = specjax.testing.toy_model(0)
        >>> outs = specjax.generate_batch(target, [[0], [1]], max_new_tokens=3)
        >>> [out.finish_reason for out in outs]
        ['length', 'length']
    """
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise PromptError(f"generate_batch takes a list of prompts, not {prompts!r:.80}.")
    hosts = as_target(target).placement.hosts
    requests, own = pool_requests(hosts, lambda: prepare(target, list(prompts), options, n=n))
    completions = _complete(Job(target, requests, batch_size, options))
    return [completions[place] for place in own]


def stream(target: Model, prompt: Prompt, **options: Unpack[Settings]) -> Generator[Piece]:
    """Continues a prompt as `generate` does, and gives the text as it comes.

    Args:
        target: A model from `load`.
        prompt: As `generate` takes it.
        **options: Those of `generate`.

    Yields:
        A piece for each round. Their texts join to the whole, and the last holds the completion.

    Raises:
        SpecjaxError: As `generate` does. The prompt and the options are checked at the call.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> pieces = list(specjax.stream(target, "Once upon a time", max_new_tokens=8))
        >>> "".join(piece.text for piece in pieces) == pieces[-1].completion.text
        True
    """
    return _pieces(checked_job(target, [prompt], 1, options))


def checked_job(
    target: Model, prompts: Sequence[Prompt], batch_size: int, options: Mapping[str, Any]
) -> Job:
    requests = as_target(target).placement.hosts.own(prepare, target, prompts, options)
    return Job(target, requests, batch_size, options)


def _pieces(job: Job) -> Generator[Piece]:
    with contextlib.closing(job.run(rounds=1)) as pieces:  # which hands the prompt cache back
        yield from (piece for _, piece in pieces)


def _complete(job: Job) -> list[Completion]:
    finished = {index: piece.completion for index, piece in job.run() if piece.completion}
    return [finished[index] for index in range(len(finished))]
