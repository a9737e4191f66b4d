import jax
import numpy as np
import pytest

from specjax.sampling import History, Options, adjust, distribution
from specjax.testing.reference import next_probs

PROMPT, OUTPUT, DRAFTS = [3, 3, 19], [5, 3, 5], [7, 7, 7]
LOGITS = 2 * np.random.default_rng(0).normal(size=(4, 20)).astype(np.float32)


@jax.jit
def _probabilities(options):
    history = History(np.array([[*PROMPT, *OUTPUT, 9, 9]]), np.array([3]), np.array([6]))
    logits = adjust(LOGITS[None], options, history, np.array([DRAFTS]), np.arange(4))
    return distribution(logits, options)[0]


def probabilities(**options):
    return _probabilities(Options(**{"temperature": 1.0} | options).for_rows(1))


def test_presence_and_frequency_follow_openais_formula():
    for slot, found in enumerate(probabilities(presence_penalty=0.7, frequency_penalty=-0.3)):
        counts = np.bincount(OUTPUT + DRAFTS[:slot], minlength=20)
        expected = jax.nn.softmax(LOGITS[slot] - counts * -0.3 - (counts > 0) * 0.7)
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 0.7},
        {"frequency_penalty": 0.7},
        {"repetition_penalty": 1.8},
        {"logit_bias": {7: 5.0}},
        {"repetition_penalty": 1.8, "logit_bias": {3: -4.0, 7: 5.0, 0: -np.inf}},
        {"min_new_tokens": 5, "stop_tokens": [0, 7], "min_p": 0.1, "top_p": 0.9},
    ],
)
def test_each_slot_sees_the_drafts_before_it(options):
    for slot, found in enumerate(probabilities(**options)):
        output = OUTPUT + DRAFTS[:slot]
        expected = next_probs(LOGITS[slot], PROMPT, output, Options(temperature=1.0, **options))
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.real
@pytest.mark.parametrize("seed", range(20))
def test_it_matches_transformers_processors(transformers, seed):
    import torch

    random = np.random.default_rng(seed)
    temperature, penalty, top_p, min_p = random.uniform([0.3, 0.5, 0.5, 0], [2, 2, 1, 0.2]).tolist()
    top_k, least = random.integers([1, 2], [25, 8]).tolist()
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor({(3,): 2.0, (7,): -1.5}),
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), least, [1, 5]),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    options |= {"logit_bias": {3: 2.0, 7: -1.5}, "repetition_penalty": penalty}
    for slot, found in enumerate(
        probabilities(min_new_tokens=least, stop_tokens=[1, 5], **options)
    ):
        before = torch.tensor([PROMPT + OUTPUT + DRAFTS[:slot]])
        expected = processors(before, torch.tensor(LOGITS[slot : slot + 1])).softmax(-1)[0]
        np.testing.assert_allclose(found, expected, atol=1e-5)
