"""Checkpoints that were published quantised, as their own packages write and read them."""

import importlib
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import jax
import numpy as np
import pytest

import specjax
from tests.support.reference import random_model, reference_logits
from tests.support.rollout import logits_of

pytestmark = pytest.mark.real

PACKERS = Path(__file__).parents[2] / "build/packers"
TOKENS = np.random.default_rng(0).integers(3, 90, size=40).tolist()
SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def linears(model):
    import torch

    modules = model.named_modules()
    return {n: m for n, m in modules if isinstance(m, torch.nn.Linear) and n != "lm_head"}


def rewrite(folder, reference, pack, settings):
    """Saves a model with its layers' matrices packed, and loads the values that they stand for."""
    from safetensors.torch import load_file, save_file

    reference.save_pretrained(folder)
    path, stored = folder / "model.safetensors", {}
    plain = {name: x.clone() for name, x in load_file(path).items()}
    for name, weight in plain.items():
        if weight.ndim > 1 and "proj" in name and "bias" not in name:
            tensors, plain[name] = pack(name, weight)
            stored |= tensors
        else:
            stored[name] = weight.clone()
    path.unlink()
    save_file({name: x.float().contiguous() for name, x in plain.items()}, path, {"format": "pt"})
    reference.load_state_dict(type(reference).from_pretrained(folder).state_dict())
    path.unlink()
    save_file({name: x.contiguous() for name, x in stored.items()}, path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def assert_kept(folder, reference, bits, **held):
    """The values are the package's, the logits follow, and the matrices stay small."""
    model, expected = specjax.load(folder, **held), reference.state_dict()
    for name, found in model.named_weights().items():
        if name in expected:
            np.testing.assert_allclose(found, expected[name], rtol=1e-6, err_msg=name)
    logits = reference_logits(reference, TOKENS)
    np.testing.assert_allclose(logits_of(model, TOKENS), logits, atol=2e-3)
    matrix = next(w for name, w in model.tensors().items() if name.endswith("up.weight"))
    assert 8 * sum(x.nbytes for x in jax.tree.leaves(matrix)) <= bits * np.prod(matrix.shape)
    return model


def packer(module, monkeypatch):
    """One module of a package, without the package's own imports, which need a GPU's libraries."""
    package, *_ = parts = module.split(".")
    if not (PACKERS / package).is_dir():
        pytest.skip(f"{package} is not in {PACKERS}, where `make test-real` puts it")
    for depth in range(1, len(parts)):
        bare = ModuleType(name := ".".join(parts[:depth]))
        bare.__path__ = [str(PACKERS.joinpath(*parts[:depth]))]
        monkeypatch.setitem(sys.modules, name, bare)
    return importlib.import_module(module)


def grid(weight, groups, bits):
    """A float16 scale and a zero point for each group, in which no weight lies off the grid."""
    import torch

    by_group = torch.stack([weight[:, groups == g] for g in range(groups.max() + 1)], 1)
    low, high = by_group.amin(-1).clamp(max=0), by_group.amax(-1).clamp(min=0)
    scales = ((high - low) / (2**bits - 4)).half().float()
    return scales, (-low / scales).round() + 1


def as_linear(weight):
    import torch

    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


@pytest.mark.parametrize(
    ("preset", "bits"),
    [
        ("W4A16", 4.5),
        ("W4A16_ASYM", 4.5),
        ("W8A16", 8.5),
        ("W8A8", 8.5),
        ("FP8", 8.25),
        ("FP8_DYNAMIC", 8.25),
        ("FP8_BLOCK", 8.25),
        ("NVFP4A16", 6),
        ("MXFP4A16", 5),
    ],
)
def test_compressed_tensors(backend, tmp_path, preset, bits):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    reference, quantized = (random_model("qwen2", **SIZES) for _ in range(2))
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(quantized, config)
    for name, module in linears(quantized).items():
        weight, how, shape = module.weight.data, module.quantization_scheme.weights, None
        rows, columns = (1, *(shape := module.weight_scale.shape))[-2:]
        groups = weight.reshape(rows, len(weight) // rows, columns, -1)
        if (whole := getattr(module, "weight_global_scale", None)) is not None:
            whole.data = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), how, whole)
        module.weight_scale.data, module.weight_zero_point.data = (
            scale.view(shape),
            zero.view(shape),
        )
        rounded = quantization.fake_quantize(weight, scale, zero, how, global_scale=whole)
        linears(reference)[name].weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(quantized)
    compressor.compress_model(quantized)
    quantized.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_kept(tmp_path, reference, bits, backend=backend, dtype="float32")


@pytest.mark.parametrize(
    ("kind", "held"),
    [("qwen3", {}), ("qwen3_moe", {}), ("qwen3_moe", {"mesh": "model=4"})],
    ids=str,
)
def test_fp8(transformers, tmp_path, kind, held):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=settings))

    def pack(name, weight):
        codes, scales = (tensors := quantize.convert({name: weight})).values()
        return tensors, codes.float() * scales.repeat_interleave(32, 0).repeat_interleave(64, 1)

    reference = random_model(kind, head_dim=32, **SIZES, **EXPERTS)
    rewrite(tmp_path, reference, pack, settings.to_dict())
    assert_kept(tmp_path, reference, 8.5, **held)


@pytest.mark.parametrize("held", [{}, {"backend": "jax"}, {"mesh": "model=4"}], ids=str)
def test_awq(monkeypatch, tmp_path, held):
    import torch

    gemm = packer("awq.modules.linear.gemm", monkeypatch)

    def pack(name, weight):
        scales, zeros = grid(weight, torch.arange(weight.shape[1]) // 64, 4)
        own = gemm.WQLinear_GEMM.from_linear(as_linear(weight), 4, 64, False, scales.T, zeros.T)
        values = gemm.dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, 64).T
        return own.state_dict(prefix=name.removesuffix("weight")), values

    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}
    rewrite(tmp_path, reference := random_model("qwen2", **SIZES), pack, settings)
    assert_kept(tmp_path, reference, 5, **held)


@pytest.mark.parametrize(("bits", "desc_act"), [(4, False), (4, True), (8, True)])
def test_gptq(monkeypatch, backend, tmp_path, bits, desc_act):
    import torch

    kernels = packer("auto_gptq.nn_modules.qlinear.qlinear_cuda", monkeypatch)

    def pack(name, weight):
        outputs, inputs = weight.shape
        order = np.random.default_rng(0).permutation(inputs) if desc_act else np.arange(inputs)
        groups = torch.tensor(order // 64, dtype=torch.int32)
        own = kernels.QuantLinear(bits, 64, inputs, outputs, False)
        own.pack(as_linear(weight), *grid(weight, groups, bits), groups)
        return own.state_dict(prefix=name.removesuffix("weight")), own(torch.eye(inputs)).T

    settings = {"quant_method": "gptq", "bits": bits, "group_size": 64, "desc_act": desc_act}
    rewrite(tmp_path, reference := random_model("qwen2", **SIZES), pack, settings)
    model = assert_kept(tmp_path, reference, bits + 1.1, backend=backend)
    specjax.testing.check_model(model, tolerance=2e-3 * (backend == "jax"))
    with pytest.raises(specjax.ModelError, match="published quantised"):
        model.with_weights(model.named_weights())
    model.save(tmp_path / "plain")
    assert_kept(tmp_path / "plain", reference, 32)
    if desc_act:
        with pytest.raises(specjax.ModelError, match="desc_act"):
            specjax.load(tmp_path, mesh="model=2")


@pytest.mark.parametrize("held", [{}, {"backend": "jax"}, {"mesh": "model=2"}], ids=str)
def test_gpt_oss_in_mxfp4(tmp_path, held):
    """Writing it needs a GPU's kernels, so the codes are random, and transformers reads them."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name, weight):
        if weight.ndim == 2:
            return {name: weight.clone()}, weight
        groups = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, groups, dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    reference = random_model("gpt_oss", num_local_experts=6, head_dim=16, sliding_window=8)
    rewrite(tmp_path, reference, pack, {"quant_method": "mxfp4"})
    assert_kept(tmp_path, reference, 5, **held)
