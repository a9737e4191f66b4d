"""An environment with other packages' heads, and a target for them."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import checkpoints
from tests.support.heads import LAYER


@pytest.fixture(scope="session")
def their_python(tmp_path_factory):
    """They need an older transformers. The new environment borrows this one's torch."""
    if given := os.environ.get("SPECULATORS_PYTHON"):
        return given
    folder = tmp_path_factory.mktemp("speculators")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (next(folder.glob("lib/*/site-packages")) / "outer.pth").write_text(site.getsitepackages()[0])
    pip = folder / "bin/pip", "install", "--quiet"
    subprocess.run([*pip, "speculators==0.9.0", "torch==2.13.0", "torchvision==0.28.0"], check=True)
    subprocess.run([*pip, "--no-deps", "specforge==0.2.0", "dflash==0.1.0"], check=True)
    # Heads need neither, and their builds may not be those of the borrowed torch.
    subprocess.run([pip[0], "uninstall", "--yes", "torchvision", "torchaudio"], check=True)
    return folder / "bin/python"


def run_there(python, script, cases):
    command = [python, "-P", Path(__file__).with_name(script), json.dumps(cases)]
    subprocess.run(command, check=True, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})


def write_target(folder):
    """A Llama of eight layers, as transformers writes it."""
    import transformers

    config = transformers.AutoConfig.for_model(**LAYER | {"num_hidden_layers": 8})
    config.initializer_range, config.eos_token_id = 0.2, checkpoints.END
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    checkpoints.write_tokenizer(folder)
    return folder
