PYTHON ?= python3
BIN := .venv/bin
# Each worker imports torch and transformers, so more than four gain little.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadgroup

.PHONY: demo test test-slow test-gpu lint check-install

demo: .venv/.installed
	$(BIN)/laplacer place graph=inception_v3 cluster=4xV100-pcie budget.seconds=5 out=out/demo

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

test-gpu: .venv/.installed-dev
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('This needs a GPU, and torch sees none.')"
	$(BIN)/pytest -q -m gpu
	$(BIN)/python benchmarks/gpu_accuracy.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

check-install: .venv/.installed-dev
	$(BIN)/python .ci/check_install.py

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile torch==2.13.0 -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q --no-compile torch==2.13.0 -e ".[dev]"
	touch $@
