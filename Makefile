PYTHON ?= python3
NEW_PYTHON ?= python3.12
BIN := .venv/bin
KERNELS := CMakeLists.txt $(wildcard specjax/ops/kernels/*)

.PHONY: run quick test test-real test-long test-jax test-oldest test-newest wheel lint

run: .venv/installed
	$(BIN)/specjax generate --target HuggingFaceTB/SmolLM2-1.7B-Instruct \
		--draft HuggingFaceTB/SmolLM2-135M-Instruct --compare \
		"Write a Python function that merges two sorted lists."

quick: .venv/installed
	$(BIN)/specjax bench --target HuggingFaceTB/SmolLM2-360M-Instruct --draft lookup \
		--prompts scripts/editing.jsonl --limit 2

test: .venv/tools
	$(BIN)/pytest -n 2 --dist worksteal

test-real: .venv/tools
	$(BIN)/pip install --quiet --editable '.[reference]'
	$(BIN)/pytest -n 2 --dist worksteal -m 'real and not long'

test-long: .venv/tools
	$(BIN)/pip install --quiet --editable '.[reference]'
	$(BIN)/pytest -n 2 --dist worksteal -m long

# A wheel that was built once must serve both ends of the range of JAX.
test-jax: test-oldest test-newest

test-oldest: wheel
	.ci/test-wheel $(PYTHON) build/jax/oldest --requirement .ci/oldest.txt

test-newest: wheel
	.ci/test-wheel $(NEW_PYTHON) build/jax/newest 'jax>=0.12'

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
