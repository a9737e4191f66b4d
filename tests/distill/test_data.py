import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax.distill import Settings
from specjax.distill.checkpoints import DataPosition
from specjax.distill.data import prompts, responses
from specjax.distill.data.corpus import Corpus
from specjax.distill.data.feed import Feed
from specjax.distill.data.rendering import as_sample
from specjax.distill.measuring import measure
from specjax.distill.store import Store
from specjax.distill.students import ModelStudent
from specjax.generation.job import Job
from specjax.generation.request import prepare
from specjax.text.chat import ChatOptions, as_chat
from tests.support import checkpoints
from tests.support.checkpoints import END
from tests.support.templates import SKIPPING
from tests.support.training import PROMPTS, SMALL

SIZES = {
    name: SMALL[name] for name in ("sequence_length", "max_new_tokens", "held_out", "shard_size")
}


def corpus(target, cache, limit=1e9, given=PROMPTS, **changes):
    settings = Settings(**SIZES, batch_size=1, **changes)
    read = given and prompts.read(given, target.description, settings, None, False)
    return Corpus(target, "digest", read, settings, Store(cache, cache, limit, target.placement))


def text(tokens):
    return bytes(int(token) for token in tokens if token < END).decode()


@pytest.mark.parametrize("temperature", [0.0, 0.6])
def test_scores_taken_while_writing_equal_those_of_a_second_pass(tiny, tmp_path, temperature):
    made = corpus(tiny("llama"), tmp_path, temperature=temperature, top_logprobs=4)
    for sample in made.shard(0).samples:
        assert (sample.scores.tokens == sample.tokens[sample.start :, None]).any(1).all()
        again = made.scored([sample._replace(scores=None)])[0].scores
        assert (sample.scores.tokens[:, 0] == again.tokens[:, 0]).all()
        np.testing.assert_allclose(sample.scores.logprobs, again.logprobs, atol=1e-3)


def test_acceptance_from_a_few_scores_is_that_of_the_whole_distributions(tiny, tmp_path):
    """Taking the tokens past the top four as one outcome would make it far too high."""

    def measured(top):
        made = corpus(tiny("llama"), tmp_path, top_logprobs=top)
        student = ModelStudent(tiny("far"), made.target, made.settings)
        return measure(made, student, student.draft).alpha, made.held_out().samples

    (exact, _), (estimate, samples) = measured(tiny("llama").vocab_size), measured(4)
    rest = np.mean([1 - np.exp(s.scores.logprobs).sum(1).mean() for s in samples])
    assert rest > exact + 0.1
    assert estimate == pytest.approx(exact, abs=0.05)


def test_the_targets_work_is_done_once_for_all_seeds_and_losses(tiny, tmp_path, monkeypatch):
    first = corpus(tiny("llama"), tmp_path).shard(0)
    monkeypatch.setattr(responses, "checked_job", lambda *_, **__: pytest.fail("wrote again"))
    assert corpus(tiny("llama"), tmp_path, seed=3, loss="tv").shard(0).seconds == first.seconds
    others = [{"temperature": 0.5}, {"given": PROMPTS[1:]}, {}]
    assert len({corpus(tiny("llama"), tmp_path, **other).folder for other in others}) == 3


def test_past_the_limit_only_text_is_kept(tiny, tmp_path):
    made = corpus(tiny("llama"), tmp_path, limit=300_000)
    assert [made.shard(i).samples[0].scores is None for i in range(3)] == [False, True, True]
    assert sum(path.stat().st_size for path in made.folder.iterdir()) < 300_000
    assert corpus(tiny("llama"), tmp_path).shard(1).samples[0].scores is not None


def test_a_damaged_shard_is_made_again(tiny, tmp_path):
    made = corpus(tiny("llama"), tmp_path)
    made.shard(0)
    (path,) = made.folder.iterdir()
    whole = load_file(path)
    for damaged in path.read_bytes()[:-5], path.read_bytes()[:-5] + b"12345", b"":
        path.write_bytes(damaged)
        with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
            made.shard(0)
        np.testing.assert_equal(load_file(path), whole)


def test_held_out_prompts_are_never_trained_on_even_if_repeated(tiny):
    given = prompts.read(PROMPTS * 2, tiny("llama").description, Settings(**SIZES), None, False)
    held, training = {*map(text, given.held_out)}, {text(s.tokens) for s in given.training}
    assert (len(held), len(given.training), held & training) == (8, 56, set())


@pytest.mark.parametrize(
    ("record", "prompt", "response"),
    [
        ({"prompt": "Q", "completion": "A"}, "user: Qassistant: ", "A"),
        ({"text": "Some text"}, "S", "ome text"),
    ],
)
def test_given_text(tiny, tmp_path, record, prompt, response):
    other = {name: "Other " + value for name, value in record.items()}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record) + "\n" + json.dumps(other))
    target, read = tiny("llama").description, prompts.read_prompts(path)
    sample = as_sample(next(read), target, ChatOptions(), raw=False, with_reply=True)
    assert (text(sample.tokens[: sample.start]), text(sample.tokens[sample.start :])) == (
        prompt,
        response,
    )
    assert (sample.tokens[-1] == END) == ("completion" in record)
    assert corpus(tiny("llama"), tmp_path, given=path, data="text").shard(0).samples[0].scores


@pytest.mark.parametrize("chat", [True, False])
def test_a_target_writes_its_own_prompts(tiny, tmp_path, chat):
    plain = checkpoints.write_tokenizer(checkpoints.write_llama(tmp_path / "plain"), template=None)
    made = corpus(tiny("llama") if chat else specjax.load(plain), tmp_path, given=None)
    written = [*made.prompts(-1), *made.prompts(0)] if chat else made.prompts(-1)
    assert len({prompt.tobytes() for prompt in written}) == len(written) > 3
    opening = [257, *b"user: "] if chat else [END]
    assert all(prompt[: len(opening)].tolist() == opening for prompt in written)


def test_each_shard_is_visited_before_any_is_visited_again(tiny, tmp_path):
    feed = Feed(corpus(tiny("llama"), tmp_path), 3, DataPosition())
    while feed.position.visit < 7:
        feed.next(draft=None)
        assert max(feed.position.uses) - min(feed.position.uses) <= 1
    assert sum(feed.position.uses) == 8


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["one", "one"], "at least two"),
        (["x" * 150, "y" * 600], "2 were too long"),
        (["a", ""], "Prompt 1"),
    ],
)
def test_prompts_that_cannot_be_trained_on(tiny, tmp_path, given, message):
    with pytest.raises(specjax.PromptError, match=message):
        corpus(tiny("llama"), tmp_path, given=given)


TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALL = {"function": {"name": "tide", "arguments": '{"bay": 1}'}}


@pytest.mark.parametrize("in_a_file", [False, True])
def test_given_chats_are_learnt_as_they_would_be_served(tmp_path, in_a_file):
    folder = checkpoints.write_llama(tmp_path / "model")
    checkpoints.write_tokenizer(folder, template=SKIPPING.replace("</s>", "</s>\n</s>"))
    model, replies = specjax.load(folder), {}
    for number, reply, written in [
        (1, {"content": "A", "reasoning_content": "R"}, "<think>\nR\n</think>\n\nA"),
        (2, {"content": None, "tool_calls": [CALL]}, '<think>\n\n</think>\n\n[tide {"bay": 1}]'),
    ]:
        replies[f"Q{number}</s>"] = {"role": "assistant", **reply}, written
    entries = [
        {"messages": [*as_chat(asked), reply], "tools": TOOLS}
        for asked, (reply, _) in replies.items()
    ]
    (path := tmp_path / "a.json").write_text(json.dumps(entries))
    examples = prompts._examples(path if in_a_file else entries, None, with_replies=True)
    for example, (asked, (_, written)) in zip(examples, replies.items(), strict=True):
        sample = as_sample(example, model.description, ChatOptions(), raw=False, with_reply=True)
        (request,) = prepare(model, [as_chat(asked)], {"template_args": {"tools": TOOLS}})
        assert sample.prompt.tolist() == request.tokens.tolist()
        assert sample.tokens[sample.start :].tolist() == [*written.encode(), END]


@pytest.mark.parametrize("given", [PROMPTS, None])
def test_template_arguments_shape_the_prompts_and_key_the_cache(tiny, tmp_path, given):
    target, folders = tiny("llama"), set()
    for arguments in None, {"eos_token": "END"}:
        made = corpus(target, tmp_path, given=given, template_args=arguments)
        ends = {bytes(prompt[-15:-12].astype(np.uint8)) for prompt in made.prompts(-1)}
        assert (ends == {b"END"}) == bool(arguments)
        folders.add(made.folder)
    assert len(folders) == 2
    with pytest.raises(specjax.OptionError, match="would ignore 'thinking'"):
        prompts.read(
            given, target.description, Settings(template_args={"thinking": 1}), None, False
        )


def test_reasoning_that_raw_text_has_no_place_for_is_named(tiny):
    entry = {"prompt": "a", "response": "b", "reasoning_content": "c"}
    example, target = prompts.as_example(entry, None, "Prompt 0"), tiny("llama").description
    with pytest.warns(UserWarning, match="reasoning is left out"):
        sample = as_sample(example, target, ChatOptions(), raw=True, with_reply=True)
    assert sample.tokens.tolist() == [*b"ab", END]


def test_a_templates_opening_is_read_once_for_each_row_and_changes_no_token(
    tiny, tmp_path, monkeypatch
):
    def run(job, run=Job.run):
        outs.append({})
        for index, piece in run(job):
            outs[-1][index] = piece.completion
            yield index, piece

    outs = []
    monkeypatch.setattr(Job, "run", run)
    made = corpus(tiny("llama"), tmp_path)
    made.shard(0)
    shard, prompts = made.shard(1), made.prompts(1)
    assert min(out.stats.cached_tokens for out in outs[1].values()) >= len("user: What is ")
    alone = responses.respond(tiny("llama"), prompts, made.settings, seed=4, top_logprobs=128)
    assert outs[2][0].stats.cached_tokens == 0
    np.testing.assert_equal(shard.samples, alone)


def test_data_that_runs_share_is_the_same_whichever_draft_helped_to_write_it(tiny, tmp_path):
    def written(draft):
        made = corpus(tiny("llama"), tmp_path / draft, speculate=True)
        made.draft = tiny(draft)
        assert made.folder.name != corpus(tiny("llama"), tmp_path).folder.name
        return made.shard(0).samples

    np.testing.assert_equal(written("near"), written("far"))
