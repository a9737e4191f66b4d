PYTHON ?= python3
NEW_PYTHON ?= python3.12
BIN := .venv/bin
KERNELS := CMakeLists.txt $(wildcard specjax/ops/kernels/*)

.PHONY: run quick accelerator cuda-compiler test test-real test-compiler test-extras test-long \
	test-jax test-oldest test-newest test-arm wheel lint

run: .venv/installed
	$(BIN)/specjax generate --target HuggingFaceTB/SmolLM2-1.7B-Instruct \
		--draft HuggingFaceTB/SmolLM2-135M-Instruct --compare \
		"Write a Python function that merges two sorted lists."

quick: .venv/installed
	$(BIN)/specjax bench --target HuggingFaceTB/SmolLM2-360M-Instruct --draft lookup \
		--prompts scripts/editing.jsonl --limit 2

# It installs nothing: it uses this clone's environment if there is one, unless PYTHON is given.
accelerator:
	$(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON)) \
		scripts/accelerator_check.py $(FLAGS)

# XLA's GPU compiler, 2.4 GB, in a folder of its own so that all else stays on the CPU.
cuda-compiler: .venv/installed
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	folder=build/cuda/$$version && { test -d $$folder || { \
		$(BIN)/pip install --quiet --no-deps --upgrade --target $$folder.partial \
			jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version nvidia-cudnn-cu13 \
			'nvidia-cublas==13.*' 'nvidia-cuda-nvcc==13.*' 'nvidia-cuda-nvrtc==13.*' \
			'nvidia-cuda-runtime==13.*' 'nvidia-nvjitlink==13.*' 'nvidia-nvvm==13.*' && \
		mv $$folder.partial $$folder; }; }

test: .venv/tools
	$(BIN)/pytest -n 2 --dist worksteal

# AWQ and GPTQ get a folder of their own, since one brings a package named tests. Only their packing
# code is used, and where they do not install, those tests are skipped.
test-real: .venv/tools
	$(BIN)/pip install --quiet --editable '.[reference]'
	-$(BIN)/pip install --quiet --no-deps --upgrade --target build/packers \
		autoawq==0.2.9 auto-gptq==0.7.1
	$(BIN)/pytest -n 2 --dist worksteal -m 'real and not long'

test-compiler: .venv/tools cuda-compiler
	$(BIN)/pytest -n 2 --dist worksteal -m compiler tests/scale/test_compiled.py

# Tunix holds back some of our dependencies, so it gets an environment of its own.
test-extras:
	$(PYTHON) -m venv build/extras
	build/extras/bin/pip install --quiet --editable '.[test,tunix,lm-eval]'
	build/extras/bin/pytest -n 2 --dist worksteal -m extras tests/integrations tests/test_docs.py

test-long: .venv/tools
	$(BIN)/pip install --quiet --editable '.[reference]'
	$(BIN)/pytest -n 2 --dist worksteal -m long

# A wheel that was built once must serve both ends of the range of JAX.
test-jax: test-oldest test-newest

test-oldest: wheel
	.ci/test-wheel $(PYTHON) build/jax/oldest --requirement .ci/oldest.txt

test-newest: wheel
	.ci/test-wheel $(NEW_PYTHON) build/jax/newest 'jax>=0.12'

test-arm: .venv/installed
	.ci/test-arm

wheel:
	rm -rf build/jax
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir build/jax .

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/tools: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch .venv/installed $@
