# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-windows clients lint bench bench-operators fuzz

demo: .venv/.package
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -n auto

# It needs wine and micromamba, and 1.4 GB in build/wine.
test-windows: .venv/.dev
	$(BIN)/python scripts/wine.py

# optimum needs an older transformers than the other tests do, so Hugging Face's clients get a folder of their own.
clients: .venv/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0 "transformers>=5" requests
	rm -rf .venv/clients
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-compile --target .venv/clients \
		fastembed==0.10.0 loguru mmh3 py-rust-stemmers optimum==2.1.0 optimum-onnx==0.1.0 \
		sentence-transformers==5.7.0 transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/.dev
	$(BIN)/python scripts/fuzz.py --graphs 10000
	$(BIN)/python scripts/fuzz.py --graphs 250 --damage
	ONNXKILN_TEST_EXAMPLES=12 $(BIN)/pytest -n auto tests/ops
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
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/wheels.py
	$(BIN)/python benchmarks/browser.py
	$(BIN)/python benchmarks/microcontrollers.py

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
