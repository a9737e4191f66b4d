import numpy as np
import pytest

import specjax
from tests.support.hub import require
from tests.support.rollout import logits_of
from tests.support.training import train

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    "name",
    [pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.long), "distilgpt2"],
)
def test_transformers_takes_the_export_as_an_assistant(name, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    require(name)
    train(name, name, tmp_path, layers=2, vocab=1000, steps=3, max_new_tokens=8, held_out=2)
    target = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    draft, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype="float32", output_loading_info=True
    )
    assert not any(report.values())
    ids = AutoTokenizer.from_pretrained(tmp_path)("The sea is", return_tensors="pt").input_ids
    ours = logits_of(specjax.load(tmp_path, dtype="float32"), ids[0].tolist())
    np.testing.assert_allclose(ours, draft(ids).logits[0].detach(), atol=2e-3)
    options = {"do_sample": False, "max_new_tokens": 12}
    assisted = target.generate(ids, assistant_model=draft, **options)
    assert torch.equal(assisted, target.generate(ids, **options))
