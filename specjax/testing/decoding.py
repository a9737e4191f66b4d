"""Checks whole completions against plain decoding, and against one uncached pass of the target."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from specjax.draft import Drafter
from specjax.generation import Completion, PerPrompt, generate_batch
from specjax.models import Model
from specjax.sampling import Options
from specjax.testing.basics import expect
from specjax.testing.models import single_pass
from specjax.testing.reference import next_probs
from specjax.verify import Verifier

NUM_DRAFT = 4
TOLERANCE = 1e-3
"""How far float32 rounding may move a probability or a logprob. It is a generous guess."""

_MAX_NEW_TOKENS = 24
"""Several rounds, even if every draft is accepted."""
_BATCH_SIZE = 3
"""Far fewer rows than cases, so that each row is reused."""
_PADDED_LENGTH = 64
"""Longer than any prompt with its completion, so that the reference pass compiles once."""
_DEFAULTS = {x.name: x.default for x in fields(Options) if not x.metadata.get("static")}
"""Every option that may differ between prompts, so that the model's own defaults do not apply."""
_DEFAULTS |= {"max_new_tokens": _MAX_NEW_TOKENS, "stop": None, "seed": 0}


class _Case(NamedTuple):
    """A prompt, and the options that differ from `_DEFAULTS`."""

    prompt: list[int]
    options: dict[str, Any]


def check_decoding(target: Model, drafter: Drafter, verifier: Verifier) -> None:
    """Runs the cases in which speculation tends to go wrong, all mixed in one batch."""

    def complete(cases: list[_Case], draft: Drafter | None) -> list[Completion]:
        options: dict[str, Any] = {"draft": draft, "verifier": verifier, "num_draft": NUM_DRAFT}
        for name, default in _DEFAULTS.items():
            options[name] = PerPrompt([case.options.get(name, default) for case in cases])
        return generate_batch(target, [c.prompt for c in cases], batch_size=_BATCH_SIZE, **options)

    random = np.random.default_rng(1)
    prompts = [repetitive_prompt(target, size, random) for size in (30, 7, 1)]
    greedy = complete([_Case(prompt, {}) for prompt in prompts], None)
    cases = [case for pair in zip(prompts, greedy, strict=True) for case in _cases(*pair)]
    outs, plain = complete(cases, drafter), complete(cases, None)
    reordered = complete(cases[::-1], drafter)[::-1]
    for case, out, without, again in zip(cases, outs, plain, reordered, strict=True):
        where = f"For the prompt {case.prompt} with {case.options}"
        same = out.tokens == again.tokens and out.stats.accepted == again.stats.accepted
        expect(same, f"{where}, the result depends on the other rows of the batch.")
        _check_tokens(target, case, out, verifier.exact, where)
        if verifier.exact and not case.options.get("temperature"):
            found, wanted = ((o.tokens, o.text, o.finish_reason) for o in (out, without))
            expect(found == wanted, f"{where}, plain decoding gives {wanted}, not {found}.")


def repetitive_prompt(target: Model, size: int, random: np.random.Generator) -> list[int]:
    """Returns a prompt of few different tokens, so that a drafter which copies finds matches."""
    return random.choice(random.integers(target.vocab_size, size=3), size).tolist()


def _cases(prompt: list[int], greedy: Completion) -> Iterator[_Case]:
    """Yields cases that end the greedy completion in every slot, and some that change it."""
    tokens, text = greedy.tokens, greedy.text
    options: list[dict[str, Any]] = [{"max_new_tokens": n} for n in range(1, 2 * NUM_DRAFT + 3)]
    for at in range(NUM_DRAFT + 2):
        options += [
            {"stop_tokens": [tokens[at]]},
            {"stop_tokens": tokens[at : at + 2], "max_new_tokens": 3},
            {"stop_tokens": [tokens[at]], "min_new_tokens": at + 2},
            {"stop": text[at : at + 3] or None},
        ]
    options += [
        {"logit_bias": {tokens[0]: -np.inf, prompt[-1]: 2.0}},
        {"logit_bias": {prompt[-1]: 8.0}, "frequency_penalty": 1.0},
        {"logit_bias": {prompt[-1]: 8.0}, "repetition_penalty": 1.7, "presence_penalty": 0.4},
        {"temperature": 1e-6},
        {"temperature": 1.0, "top_k": 2, "repetition_penalty": 1.3},
        {"temperature": 0.8, "top_p": 0.7, "logit_bias": {tokens[1]: -np.inf}},
        {"temperature": 2.0, "min_p": 0.3, "frequency_penalty": -0.2},
    ]
    return (_Case(prompt, given) for given in options)


def _check_tokens(target: Model, case: _Case, out: Completion, exact: bool, where: str) -> None:
    """Checks each token, its two logprobs and the ending against one pass over the whole text."""
    prompt, given = case
    options = Options(**{name: value for name, value in given.items() if name != "stop"})
    text = prompt + out.tokens
    logits = single_pass(target, text + [0] * (_PADDED_LENGTH - len(text)))[len(prompt) - 1 :]
    for at, token in enumerate(out.tokens):
        raw = logits[at, token] - np.logaddexp.reduce(logits[at])
        expect(abs(out.logprobs[at] - raw) < TOLERANCE, f"{where}, token {at} has a wrong logprob.")
        p = next_probs(logits[at], prompt, out.tokens[:at], options)[token]
        right = p > 0 and abs(np.exp(out.sampling_logprobs[at]) - p) < TOLERANCE
        expect(right or not exact, f"{where}, token {at} does not follow the options.")
    ends = [at + 1 for at, token in enumerate(out.tokens) if token in options.stop_tokens]
    ending = (ends[0], "stop") if ends else (given.get("max_new_tokens", _MAX_NEW_TOKENS), "length")
    found = len(out.tokens), out.finish_reason
    expect(found == ending or given.get("stop"), f"{where}, it ends as {found}, not {ending}.")
