"""Which kind of device a model is on. That decides its caches, its kernels and its loops."""

import os
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

_OWN_PRODUCTS = "xla_gpu_enable_triton_gemm"


def default_device(mesh: Mesh | None = None) -> Any:
    """Where new arrays go: this host's first device of a mesh, or by `jax.default_device`."""
    if mesh is not None:
        return (mesh.local_devices or list(mesh.devices.flat))[0]
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def device_of(arrays: Any) -> Any | None:
    """A device that holds the first array of a pytree. None if it is traced or only a shape."""
    first = next(iter(jax.tree.leaves(arrays)), None)
    sharding = None if isinstance(first, jax.core.Tracer) else getattr(first, "sharding", None)
    if sharding is None or isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        return None
    return min(sharding.addressable_devices or sharding.device_set, key=lambda device: device.id)


def note_platform(model: Any) -> None:
    """Sets a frozen model's static `platform` from its weights.

    JAX rebuilds a pytree whenever it moves or traces it. So the field follows `jax.device_put`,
    and keeps its value under `jax.jit`, where the weights no longer say where they are.
    """
    if (device := device_of(model.weights)) is not None or model.platform is None:
        object.__setattr__(model, "platform", (device or default_device()).platform)


def platform_of(model: object) -> str:
    """One of "cpu", "gpu" and "tpu". A model that does not say is on the default device."""
    return getattr(model, "platform", None) or default_device().platform


def compiler_options(target: object, drafter: object) -> dict[str, Any]:
    """What decoding's programs are compiled with. A choice in `XLA_FLAGS` is left to stand.

    On a GPU, XLA's own products of a few rows are split along their sum, which takes another kernel
    to add up. cuBLAS's take in the residual instead. But for cuBLAS, XLA would pad and so copy any
    matrix with a side that is no multiple of 8, such as GPT-2's vocabulary.
    """
    matrices = (np.shape(x) for x in jax.tree.leaves((target, drafter)) if np.ndim(x) == 2)
    aligned = all(side % 8 == 0 for shape in matrices for side in shape)
    chosen = _OWN_PRODUCTS in os.environ.get("XLA_FLAGS", "")
    return {_OWN_PRODUCTS: False} if platform_of(target) == "gpu" and aligned and not chosen else {}
