PYTHON ?= python3
BIN := .venv/bin
KERNELS := CMakeLists.txt $(wildcard specjax/ops/kernels/*)

.PHONY: run test test-real lint

run: .venv/installed
	$(BIN)/specjax generate --target HuggingFaceTB/SmolLM2-1.7B-Instruct \
		--draft HuggingFaceTB/SmolLM2-135M-Instruct --compare \
		"Write a Python function that merges two sorted lists."

test: .venv/installed
	$(BIN)/pytest -n 2

test-real: .venv/installed
	$(BIN)/pip install --quiet --editable '.[reference]'
	$(BIN)/pytest -m real

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
