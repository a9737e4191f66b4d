"""transformers' plain decoding of one row. It is a process of its own, to give its memory back."""

import importlib.util
import json
import subprocess
import sys
from time import perf_counter

_CONTEXT, _NEW = 256, 64


def measure(model: str | dict, seconds: float) -> dict:
    """`model` is a checkpoint's name, or a config to give random weights."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return {"skipped": "it is not installed"}
    command = [sys.executable, __file__, json.dumps(model)]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        return {"skipped": "it ran out of time"}
    if done.returncode:
        return {"skipped": f"it failed: {done.stderr.strip()[-200:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def _main(source: str | dict) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(source, str):
        model = AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16").to(device)
    else:
        with torch.device(device):
            config = AutoConfig.for_model(**source)
            model = AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()
    prompt = torch.arange(_CONTEXT, device=device)[None]

    def timed(new: int) -> float:
        start = perf_counter()
        options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": True, "top_k": 0}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()
        return perf_counter() - start

    # The warm-up meets every length, since a GPU's attention may prepare a kernel for each.
    _, short, long = map(timed, (1 + _NEW, 1, 1 + _NEW))
    print(json.dumps({"device": device, "tokens_per_second": _NEW / (long - short)}))


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
