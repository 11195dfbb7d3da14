# `make demo` and `make test` set up their own virtual environment. They need Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A file's tests stay on one worker, so that they share one Slurm or browser. WORKERS=0 uses none.
WORKERS ?= 2
PYTEST := pytest --numprocesses $(WORKERS) --dist loadfile

LOWEST := $(VENV)/lowest
CORE_TESTS := tests/readers tests/storage tests/test_estimator.py
BOUNDS_TESTS := tests/algorithms/test_exactness.py tests/algorithms/test_methods.py \
	tests/kernels/test_finder.py tests/seeding/test_levels.py

.PHONY: demo quick test test-bounds test-lowest lint

demo: $(VENV)/.core
	$(BIN)/dkm demo

quick: $(VENV)/.test
	$(BIN)/python -m $(PYTEST) -m 'not slow' $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m $(PYTEST) $(ARGS)

# With every memory access of the kernels checked.
test-bounds: $(VENV)/.test
	DKM_BOUNDSCHECK=1 $(BIN)/python -m $(PYTEST) $(BOUNDS_TESTS) $(ARGS)

# On the lowest version of each dependency that pyproject.toml allows.
test-lowest: $(LOWEST)/.test
	$(LOWEST)/bin/python -m $(PYTEST) $(CORE_TESTS) -k 'not long_ids' $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	touch $@

$(LOWEST)/.test: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet uv
	rm -rf $(LOWEST)
	$(BIN)/uv venv --quiet --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable '.[test-core]'
	touch $@

$(VENV)/.core: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
