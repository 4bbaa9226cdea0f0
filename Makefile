PYTHON ?= python3
BIN := .venv/bin
BASE := .venv/.base
READY := .venv/.ready
OLDEST := .venv/oldest
PYTEST := $(BIN)/pytest -n 2
# Python compiles what it imports, which is a small part of what is installed.
INSTALL := pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all test-quantization test-oldest test-gpu bench-gpu lint docs setup

# Without ARGS, all 60 bundled prompts: the default 18 are too few for a clear verdict on a busy machine.
run: $(BASE)
	@$(BIN)/python -m specloop.train_eval $(or $(ARGS),data.limit=null)

test: SELECTED := -m "not slow"
test: lint test-quantization
	$(PYTEST) -m "not slow" $(ARGS)

test-all: lint test-quantization .venv/.ray
	$(PYTEST) $(ARGS)

# torchao is kept apart, since transformers imports it at every start if it can, which is slow and noisy.
test-quantization: .venv/quantization/.ready
	PYTHONPATH=.venv/quantization $(BIN)/pytest -q $(SELECTED) tests/target/test_quantization.py tests/target/test_fp8.py \
		tests/benchmark/test_sections.py::test_fp8 tests/evaluation/test_lossless_flips.py

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/pytest -n 2 -m "not slow" $(ARGS)

# With the machine's own Python: it needs torch, triton, transformers and pytest, and no install or download.
test-gpu:
	$(PYTHON) -m tests.on_gpu $(ARGS)

bench-gpu:
	$(PYTHON) -m experiments.gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/python docs/make_api.py

setup: $(READY)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "specloop needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv

# Not quiet: torch can take minutes to download.
$(BASE): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable .
	@touch $@

$(READY): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/$(INSTALL) --constraint constraints.txt --editable ".[dev]"
	@touch $@ $(BASE)

.venv/quantization/.ready: $(READY)
	$(BIN)/$(INSTALL) --constraint constraints.txt --no-deps --upgrade --target $(@D) torchao
	@touch $@

.venv/.ray: $(READY)
	$(BIN)/$(INSTALL) --constraint constraints.txt --editable ".[dev,ray]"
	@touch $@

$(OLDEST)/.ready: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/$(INSTALL) --constraint constraints-oldest.txt --editable ".[dev]"
	@touch $@
