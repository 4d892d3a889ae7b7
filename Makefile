# Each target first sets up .venv if it has to. `make PYTHON=python3.15 test` picks the interpreter.
PYTHON ?= python3
CONFIG ?= configs/spiral.toml
BIN := .venv/bin
USES_INTERNALS := tests/solver/accuracy/test_times_and_misuse.py tests/solver/accuracy/test_switches.py tests/native/test_engine.py

.PHONY: train test test-oldest test-all lint bench bench-quick

train: .venv/.base
	$(BIN)/python -m experiments.train $(CONFIG)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

# The oldest JAX that is supported is the last for Python 3.11.
CANDIDATES := python3.11 $(wildcard $(HOME)/.pyenv/versions/3.11*/bin/python3)
OLDEST_PYTHON ?= $(shell for p in $(CANDIDATES); do $$p -c 'import ensurepip' 2>/dev/null && echo $$p && break; done)
test-oldest:
ifeq ($(OLDEST_PYTHON),)
	@echo "No Python 3.11 was found, so the oldest JAX is not tested."
else
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --editable . pytest pytest-xdist
	.venv-oldest/bin/python -m pytest -n 2 --dist worksteal $(USES_INTERNALS)
endif

test-all: .venv/.dev
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 $(BIN)/python -m pytest -n 2 --dist worksteal -m ""

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.base
	$(BIN)/python -m benchmarks

bench-quick: .venv/.base
	$(BIN)/python -m benchmarks --quick

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
