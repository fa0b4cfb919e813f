# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-operators fuzz

demo: .venv/.package
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -n auto

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/.dev
	$(BIN)/python scripts/fuzz.py --graphs 10000
	$(BIN)/python scripts/fuzz.py --graphs 250 --damage
	ONNXKILN_TEST_EVERY_TOOL=1 ONNXKILN_TEST_QUANTIZED_GRAPHS=0-1000 $(BIN)/pytest -n auto \
		tests/test_onnxruntime_tools.py tests/compiler/test_quantized_graphs.py

bench: .venv/.bench
	$(BIN)/python benchmarks/networks.py --chart docs/performance.svg
	$(BIN)/python benchmarks/networks.py --scaling
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/layers.py --products
	$(BIN)/python benchmarks/decoding.py
	$(BIN)/python benchmarks/gradients.py
	$(BIN)/python benchmarks/trees.py
	$(BIN)/python benchmarks/trees.py --loading
	$(BIN)/python benchmarks/scoring.py
	$(BIN)/python benchmarks/exported.py

bench-operators: .venv/.bench
	$(BIN)/python benchmarks/operators.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ .venv/.package

.venv/.bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[bench]'
	touch $@ .venv/.package
