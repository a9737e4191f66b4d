"""Gemma 4's assistant, on tiny random checkpoints that transformers writes."""

import numpy as np
import pytest

import specjax
from specjax import ModelError, OptionError, testing
from tests.support.checkpoints import write_tokenizer
from tests.support.drafters import two_steps
from tests.support.reference import NO_IDS, SIZES, random_model, randomize
from tests.support.training import train

pytestmark = pytest.mark.real

KINDS = ["sliding_attention", "full_attention"]
HEADS = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 16, "vocab_size": 260}
HEADS |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}


@pytest.fixture(scope="module")
def written(transformers, tmp_path_factory):
    root, layers = tmp_path_factory.mktemp("gemma4"), {"layer_types": KINDS * 2}
    target = random_model(
        "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=1, **layers | HEADS
    )
    text = (
        SIZES | NO_IDS | HEADS | {"hidden_size": 32, "num_hidden_layers": 2, "layer_types": KINDS}
    )
    config = transformers.Gemma4AssistantConfig(
        text_config=text | {"model_type": "gemma4_text", "num_kv_shared_layers": 2},
        backbone_hidden_size=64,
        use_ordered_embeddings=True,
        num_centroids=10,
        centroid_intermediate_top_k=4,
    )
    assistant = randomize(transformers.Gemma4AssistantForCausalLM(config))
    ordering = assistant.masked_embedding.token_ordering
    ordering.copy_(ordering.new_tensor(np.random.default_rng(0).permutation(260)))
    target.save_pretrained(write_tokenizer(root / "target"))
    assistant.save_pretrained(root / "assistant")
    return root, target, assistant


def load(written, **held):
    return [specjax.load(written[0] / name, **held) for name in ("target", "assistant")]


def test_two_steps_match_transformers(written, backend):
    import torch

    (_, reference, assistant), text, expected = written, [5, 9, 200, 31, 7, 88], []
    with torch.no_grad():
        read = reference.model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
        hidden = read.last_hidden_state[:, -1:]
        for token in text[-1], 42:
            embedded = reference.get_input_embeddings()(torch.tensor([[token]]))
            step = assistant(
                inputs_embeds=torch.cat([embedded, hidden], -1),
                position_ids=torch.tensor([[5]]),
                shared_kv_states=read.shared_kv_states,
            )
            hidden, logits = step.last_hidden_state, step.logits[0, 0]
            expected.append(logits.where(logits > logits.min(), -torch.inf).softmax(-1).numpy())

    target, head = load(written, backend=backend)
    np.testing.assert_allclose(two_steps(head, target, text, 42), expected, atol=1e-4)


def test_it_keeps_the_contract(written):
    target, head = load(written)
    testing.check_drafter([head, "lookup"], target)


def test_what_cannot_be_combined_is_refused(written, tmp_path):
    (target, head), root = load(written), written[0]
    random_model("llama", vocab_size=260).save_pretrained(tmp_path / "llama")
    with pytest.raises(ModelError, match="no keys of the kind"):
        specjax.draft.drafter(head, specjax.load(tmp_path / "llama"))
    with pytest.raises(OptionError, match="cannot run on a mesh"):
        specjax.draft.drafter(*load(written, mesh="data=2")[::-1])
    with pytest.raises(ModelError, match="Gemma 4 assistant, which cannot be trained"):
        train(target, root / "assistant", tmp_path / "run")
