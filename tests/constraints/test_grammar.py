import functools
import json
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

import specjax
from specjax import OptionError, Options, PerPrompt, verify
from specjax.cli import main
from specjax.constraints.batch import Constrained
from specjax.constraints.grammar import Grammar
from specjax.draft import Lookup, Proposal
from specjax.grammar import automaton, regex_pattern
from specjax.pytrees import register_distinct
from specjax.testing.table import Table, toy_model
from specjax.text.spelling import spellings
from tests.support import laws
from tests.support.rollout import repeated, rollout

WORDS = [b"\0", b"a", b"b", b"ab", b"c"]
REGEX = "(a|b){1,3}c(ab)?"
TEXTS = [
    a + b + c + "c" + d for a in "ab" for b in ("", *"ab") for c in ("", *"ab") for d in ("", "ab")
]
TARGET = toy_model(0, vocab_size=5)
DRAFT = Table(TARGET.logits + 0.8 * toy_model(1, vocab_size=5).logits)
PROMPT, LENGTH, ROWS = [1, 2, 4, 1, 2], 7, 20_000
SCHEMA = {"properties": {"é": {"enum": ["🙂", 7]}, "n": {"minimum": 1, "maximum": 2}}}
SCHEMA["required"] = ["é", "n"]


def constrained_law(tokens=()):
    """Plain decoding's, from the list of texts and not from an automaton."""
    text = b"".join(WORDS[token] for token in tokens)
    if text.endswith(b"\0"):
        return {tokens + (0,) * (LENGTH - len(tokens)): 1.0}
    legal = [any(f"{t}\0".encode().startswith(text + word) for t in TEXTS) for word in WORDS]
    weights = np.exp(np.float64(TARGET.logits[(*PROMPT, *tokens)[-2:]])) * legal
    return {
        outcome: chance * weights[token] / weights.sum()
        for token in np.flatnonzero(legal).tolist()
        for outcome, chance in constrained_law((*tokens, token)).items()
    }


@register_distinct
@dataclass(frozen=True)
class Unmasked(Lookup):
    """Drafts evenly from every token, so that an illegal one comes in each slot."""

    def propose(self, state, context):
        shape = len(context.lengths), context.num_draft
        key = jax.random.fold_in(jax.random.key(7), context.lengths.sum())
        probs = jnp.full((*shape, 5), 0.2)
        return Proposal(jax.random.randint(key, shape, 0, 5), probs, context.limits), state


@functools.cache
def grammar(regex):
    return Grammar.of(automaton.over_words(regex_pattern(regex), WORDS), end_token=0)


def decoded(draft, verifier, run=rollout):
    options = Options(temperature=1.0, max_new_tokens=LENGTH, num_draft=4)
    parts = TARGET, specjax.draft.drafter(draft, TARGET), verify.verifier(verifier), options
    rows = *repeated(PROMPT, ROWS), len(PROMPT) + LENGTH
    return run(jax.random.key(0), *parts, *rows, constraint=grammar(REGEX))


def fit(state):
    return laws.p_value(state.tokens[:, len(PROMPT) :], constrained_law())


DRAFTS = {"plain": None, "model": DRAFT, "both": [DRAFT, Lookup(2)], "unmasked": Unmasked()}
CASES = [("both", "block"), ("unmasked", "block")] + [
    pytest.param(*case, marks=pytest.mark.real)
    for case in [("plain", "block"), ("model", "coupled"), ("unmasked", "rejection")]
]


@pytest.mark.parametrize(("draft", "verifier"), CASES)
def test_the_law_is_that_of_constrained_plain_decoding(draft, verifier):
    state = decoded(DRAFTS[draft], verifier)
    assert fit(state) > laws.LEVEL
    assert bool(state.counts.accepted.any()) == (draft != "plain")


def test_the_law_fails_if_illegal_drafts_are_dropped_after_they_are_drawn(monkeypatch):
    def peeking(self, proposal, limits):
        legal = jnp.cumprod(self.allows(proposal.tokens), -1).sum(-1)
        counts = jnp.minimum(proposal.counts, legal)
        return proposal._replace(counts=counts), jnp.zeros(proposal.tokens.shape, bool)

    monkeypatch.setattr(Constrained, "edit", peeking)
    assert fit(decoded(Unmasked(), "rejection", rollout.__wrapped__)) < laws.LEVEL


def edited(regex, tokens, counts, limits):
    tokens = jnp.array(tokens)
    given = Proposal(tokens, jax.nn.one_hot(tokens, 5), jnp.array(counts))
    return Constrained.start([grammar(regex)], len(tokens)).edit(given, jnp.array(limits))


def test_the_only_choice_is_drafted_in_place_of_another_or_of_none():
    found, forced = edited("(a|b)cca", [[1, 2, 2, 2]] * 3, [4, 1, 0], [4, 3, 4])
    assert found.counts.tolist() == [4, 3, 0]
    assert found.tokens[0].tolist() == found.probs[0].argmax(-1).tolist() == [1, 4, 4, 1]
    assert forced[0].tolist() == [False, True, True, True]


def test_drafts_that_followed_a_replaced_one_are_dropped():
    found, _ = edited("c(a|b)+", [[4, 1, 2, 1], [1, 1, 2, 1]], [4, 4], [4, 4])
    assert found.counts.tolist() == [4, 1]


def test_a_copied_draft_ends_before_a_token_that_is_forbidden():
    found, _ = edited("(a|b)+", [[1, 2, 4, 1], [4, 1, 1, 1]], [4, 4], [4, 4])
    assert found.counts.tolist() == [2, 0]


def test_a_users_loop_takes_a_constraint_for_each_row(tiny):
    target, regex = tiny("llama"), "[a-c]{3}-x{2,5}"
    constraints = [specjax.constraint(target, regex=regex), None]
    parts = target, Lookup(), verify.verifier("block"), Options(max_new_tokens=12)
    state = rollout(jax.random.key(0), *parts, *repeated([72, 105], 2), 14, constraint=constraints)
    held, free = (state.tokens[row, 2 : state.lengths[row]].tolist() for row in range(2))
    assert re.fullmatch(regex, target.tokenizer.decode(held[:-1]))
    assert free == specjax.generate(target, [72, 105], max_new_tokens=12).tokens
    assert state.status.tolist() == [specjax.Status.STOP, specjax.Status.LENGTH]


class Model:
    @classmethod
    def model_json_schema(cls):
        return SCHEMA


@pytest.mark.parametrize(
    "draft", ["near", *(pytest.param(n, marks=pytest.mark.real) for n in ("head", "dspark"))]
)
def test_rows_have_their_own_grammars_and_a_new_one_compiles_nothing(tiny, compilations, draft):
    def complete(regex, **options):
        grammars = {"json_schema": PerPrompt([Model, None, None, SCHEMA])}
        grammars |= {"regex": PerPrompt([None, regex, None, None])}
        budgets = {"max_new_tokens": PerPrompt([60, 60, 9, 3]), "batch_size": 2}
        return specjax.generate_batch(tiny("llama"), ["Hi"] * 4, **grammars | budgets | options)

    fast = {"draft": [tiny(draft), "lookup"]}
    plain, outs = complete("[a-c]{3}-x+"), complete("[a-c]{3}-x+", **fast)
    assert [out.tokens for out in outs] == [out.tokens for out in plain]
    jsonschema.validate(json.loads(outs[0].text), SCHEMA)
    assert (outs[0].finish_reason, outs[3].finish_reason) == ("stop", "length")
    assert outs[0].stats.tokens_per_round > 1.5
    assert outs[2].tokens == specjax.generate(tiny("llama"), "Hi", max_new_tokens=9).tokens
    compilations.clear()
    other = complete(r"\d{20}|no", temperature=1.0, seed=0, **fast)[1]
    assert re.fullmatch(r"\d{20}|no", other.text)
    assert compilations == []


@pytest.mark.real
@pytest.mark.parametrize(("mesh", "verifier"), [("data=2,model=4", "block"), (None, "top-k:200")])
def test_a_mesh_and_a_lossy_verifier_keep_to_the_grammar(tiny, mesh, verifier):
    options = {"draft": "lookup", "verifier": verifier, "json_schema": SCHEMA, "temperature": 1.0}
    for out in specjax.generate_batch(
        tiny("llama", mesh=mesh), ['{"é": 8}'] * 3, seed=0, **options
    ):
        jsonschema.validate(json.loads(out.text), SCHEMA)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"json_schema": {}}, "both"),
        ({"stop": "a"}, "leave out stop"),
        ({"min_new_tokens": 1}, "min_new_tokens"),
        ({"stop_tokens": []}, "end token"),
        ({"regex": "("}, "not a valid Python regex"),
        ({"regex": r"(a)\1"}, "backreference"),
    ],
)
def test_what_cannot_go_with_a_grammar(tiny, options, named):
    with pytest.raises(OptionError, match=named):
        specjax.generate(tiny("llama"), "Hi", **{"regex": "a"} | options)


def test_the_bytes_of_sentencepiece_tokens():
    decoder = json.dumps({"type": "Sequence", "decoders": [{"type": "ByteFallback"}]})
    found = spellings(dict(enumerate(["<s>", "<0xE2>", "▁né"])), {0: False}, decoder)
    assert found == {1: b"\xe2", 2: " né".encode()}
    with pytest.raises(specjax.ModelError, match="byte-level"):
        spellings({}, {}, json.dumps({"type": "WordPiece"}))


@pytest.mark.real
def test_a_job_with_schemas_is_valid_by_the_audit(folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    (tmp_path / "in.jsonl").write_text(
        '{"prompt": "A"}\n{"prompt": "B", "json_schema": {"const": 5}}'
    )
    job = "--prompts", "in.jsonl", "--out", "out.jsonl", "--json-schema", "schema.json"
    for command in ["generate", "--target", str(folders["llama"]), *job], ["audit", "out.jsonl"]:
        with pytest.raises(SystemExit, match="0"):
            main(command)
    assert "Valid responses: 2 of 2 (100.0%)" in capsys.readouterr().out
    assert '"completion": "5"' in (tmp_path / "out.jsonl").read_text()
