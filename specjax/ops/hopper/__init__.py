"""specjax's own kernels for a round on an H100 or H200, written in Pallas for Mosaic GPU.

A round's pass has few rows, so it should take as long as its weights take to read. But a GPU's
memory stands idle between one kernel and the next, and a layer has a dozen. These kernels use
programmatic dependent launch: each starts while those before it still run, and a product fetches
its first weights into the L2 cache as it waits for its input.

`linear` and `cache` decide what the kernels can take. Pallas is slow to import, so they import the
modules that use it only when a kernel is first traced.
"""
